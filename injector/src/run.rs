//! One run of a [`Command`](crate::Command): its trace, and the delivery of its events.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::{io, thread};

use agent::Record;
use protocol::claim::{claim_and_lock, place_rings};
use protocol::job::Job;
use protocol::settings::Settings;
use report::View;
use tempfile::TempDir;
use trace::file::File;
use trace::folder::Folder;
use trace::message::Ending;

use crate::launch::drainer::Drainer;
use crate::launch::library;
use crate::launch::program::Program;
use crate::launch::watch::Watch;
use crate::records::{Delivery, Translator};

/// How a run went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The program's exit status.
    pub status: ExitStatus,
    /// Why events may be missing. There are none if the callback has had them all.
    pub warnings: Vec<String>,
    /// What the program wrote to a piped stdout, if [`Command::run`](crate::Command::run) or
    /// [`Child::wait_with_output`](crate::Child::wait_with_output) has read it.
    pub stdout: Vec<u8>,
    /// What it wrote to a piped stderr, on the same condition.
    pub stderr: Vec<u8>,
}

pub struct Run {
    pub program: Program,
    pub settings: Settings,
    pub folder: Folder,
    delivery: Delivery,
    drainer: Drainer,
    /// Keeps other runs from overwriting the trace.
    locks: Vec<File>,
    /// Holds the trace, unless the caller keeps it.
    temporary: Option<TempDir>,
}

impl Run {
    /// Claims a folder for a program that is about to start: `keep_in`, or else a temporary one.
    pub fn prepare(
        program: Program,
        settings: Settings,
        delivery: Delivery,
        keep_in: Option<&Path>,
    ) -> io::Result<Self> {
        let (folder, temporary) = match keep_in {
            Some(path) => (Folder::new(path)?, None),
            None => {
                let temporary = tempfile::tempdir_in(library::temporary_folder(&settings))?;
                (Folder::new(&temporary.path().join("trace"))?, Some(temporary))
            }
        };
        let claim = claim_and_lock(&folder, Job::alone(), settings.overwrite)
            .map_err(|error| io::Error::other(format!("cannot record into {:?}: {error}", folder.path())))?;
        if let Some(warning) = place_rings(&folder, &settings) {
            let _ = writeln!(io::stderr(), "inject: warning: {warning}");
        }
        let drainer = Drainer::new(&folder, &settings);
        Ok(Self { program, settings, folder, delivery, drainer, locks: claim.locks, temporary })
    }

    /// Passes events to `callback` until `try_wait` says that the program, process `pid`, has ended.
    pub fn follow(
        self,
        pid: u32,
        mut try_wait: impl FnMut() -> io::Result<Option<ExitStatus>>,
        mut callback: impl FnMut(Record),
    ) -> io::Result<Outcome> {
        let Self { program, settings, folder, delivery, drainer, locks, temporary } = self;
        let mut translator = Translator::new(delivery);
        let mut watch = Watch::new(drainer, &settings, None);
        watch.set_viewer(|image, event| {
            if let Some(record) = translator.record(image, event) {
                callback(record);
            }
        });
        let status = loop {
            match try_wait()? {
                Some(status) => break status,
                None => thread::sleep(watch.step()),
            }
        };
        watch.seal_child(pid, Ending::from_wait_status(status.into_raw()).unwrap_or_default());
        let is_outlived = watch.finish()?;
        let warnings = match program.obstacle {
            Some(obstacle) => vec![format!("{:?} ran untraced: {obstacle}", program.path)],
            None => {
                let view = View::open(folder.path(), Default::default()).map_err(io::Error::other)?;
                report::live::epilogue(&view, &Default::default(), true, None, None).warnings
            }
        };
        if is_outlived && temporary.is_none() {
            // The caller may have other threads, so it cannot be forked as `inject-run` is.
            let drainer = watch.into_drainer();
            thread::Builder::new().name("inject-writer".into()).spawn(move || {
                let _ = Watch::new(drainer, &settings, None).follow_to_the_end();
                folder.unlink_live();
                drop(locks);
            })?;
        } else {
            folder.unlink_live();
        }
        Ok(Outcome { status, warnings, stdout: Vec::new(), stderr: Vec::new() })
    }
}
