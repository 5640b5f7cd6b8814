//! Runs a program under the agent, from Rust.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, ExitStatus, Stdio};
use std::{env, io, thread};

use agent::{Events, Record};
use protocol::claim::claim;
use protocol::job::Job;
use report::View;
use trace::folder::Folder;
use trace::message::Ending;

use protocol::settings::Settings;

use crate::launch::exec::Exec;
use crate::launch::library;
use crate::launch::program::Program;
use crate::launch::watch::Watch;
use crate::records::Translator;

/// How a run went.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The program's.
    pub status: ExitStatus,
    /// Why events may be missing. There are none if the callback has had them all.
    pub warnings: Vec<String>,
}

/// A program to run under the agent. It is described as a [`std::process::Command`] is.
///
/// ```
/// use inject_run::{Command, Event, Events};
///
/// let mut bytes = 0;
/// let outcome = Command::new("ls").arg("/").events(Events::ALLOC).run(|record| {
///     if let Event::Alloc { size, .. } = record.event {
///         bytes += size;
///     }
/// })?;
/// assert!(outcome.status.success() && outcome.warnings.is_empty() && bytes > 0);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Command {
    words: Vec<OsString>,
    variables: BTreeMap<OsString, OsString>,
    folder: Option<PathBuf>,
    streams: [Option<Stdio>; 3],
    events: Events,
    trace: Option<PathBuf>,
}

impl Command {
    /// One that inherits the environment, the working directory and the standard streams.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let (words, variables, events) = (
            vec![program.as_ref().into()],
            env::vars_os().collect(),
            Events::HEAP | Events::MAPPINGS | Events::MODULES | Events::FUNCTIONS | Events::GPU,
        );
        Self { words, variables, folder: None, streams: Default::default(), events, trace: None }
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.words.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets a variable. Those that start with `INJECT_` are also settings of the recording.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.variables.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Takes a variable away.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.variables.remove(name.as_ref());
        self
    }

    /// Takes every variable away.
    pub fn env_clear(&mut self) -> &mut Self {
        self.variables.clear();
        self
    }

    /// Sets the working directory. A relative path to the program still starts at the caller's.
    pub fn current_dir(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.folder = Some(folder.as_ref().into());
        self
    }

    /// Sets the standard input, for the next run.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[0] = Some(stream.into());
        self
    }

    /// Sets the standard output, for the next run.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[1] = Some(stream.into());
        self
    }

    /// Sets the standard error, for the next run.
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[2] = Some(stream.into());
        self
    }

    /// Sets the events that the callback gets. The default is all of them. The variable `INJECT_FUNCTION` chooses
    /// the functions.
    pub fn events(&mut self, events: Events) -> &mut Self {
        self.events = events;
        self
    }

    /// Keeps the trace, with its call stacks, in a folder that is new or empty.
    pub fn trace(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.trace = Some(folder.as_ref().into());
        self
    }

    fn settings(&self) -> io::Result<Settings> {
        let families =
            [(Events::HEAP, "heap"), (Events::MAPPINGS, "map"), (Events::MODULES, "module"), (Events::GPU, "gpu")];
        let wanted: Vec<_> =
            families.iter().filter(|(family, _)| family.intersects(self.events)).map(|&(_, name)| name).collect();
        let mut settings = Settings::default();
        settings.set("AGGREGATE", b"no").map_err(io::Error::other)?;
        if self.trace.is_none() {
            settings
                .set("EVENTS", if wanted.is_empty() { "none".into() } else { wanted.join(",") }.as_bytes())
                .and(settings.set("STACK_DEPTH", b"0"))
                .map_err(io::Error::other)?;
        }
        match settings.fill_from(|name| Some(self.variables.get(OsStr::new(name))?.as_bytes())).pop() {
            Some(error) => Err(io::Error::new(io::ErrorKind::InvalidInput, error)),
            None => Ok(settings),
        }
    }

    fn spawn(&mut self, program: &Program, settings: &Settings, folder: &Folder) -> io::Result<process::Child> {
        let entry =
            |(name, value): (&OsString, &OsString)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
        let variables = self.variables.iter().map(entry).collect::<Result<_, _>>()?;
        let agent = library::unpack(settings).map_err(|error| io::Error::other(format!("{error:#}")))?;
        let exec = Exec::new(program, &self.words, variables, (&agent, settings, folder))?;
        let mut command = process::Command::new(&self.words[0]);
        let [input, output, errors] =
            std::mem::take(&mut self.streams).map(|stream| stream.unwrap_or_else(Stdio::inherit));
        command.stdin(input).stdout(output).stderr(errors);
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Err(exec.run())) }.spawn()
    }

    /// Runs the program to its end, and meanwhile calls `callback` for its events and its descendants'.
    ///
    /// They come in time order. A slow callback does not hold the program up.
    pub fn run(&mut self, mut callback: impl FnMut(Record)) -> io::Result<Outcome> {
        let (settings, search) = (self.settings()?, self.variables.get(OsStr::new("PATH")));
        let mut program = Program::find(&self.words[0], search.map(OsString::as_os_str))
            .map_err(|error| io::Error::new(error.cause.kind(), error))?;
        program.path =
            CString::new(std::path::absolute(OsStr::from_bytes(program.path.as_bytes()))?.as_os_str().as_bytes())?;
        let temporary = tempfile::tempdir_in(library::temporary_folder(&settings))?;
        let folder = Folder::new(&self.trace.clone().unwrap_or_else(|| temporary.path().join("trace")))?;
        let unusable = |error| io::Error::other(format!("cannot record into {:?}: {error}", folder.path()));
        claim(&folder, Job::of(|_| None), settings.overwrite).map_err(unusable)?;

        let mut translator = Translator::default();
        let mut child = self.spawn(&program, &settings, &folder).inspect_err(|_| folder.abandon())?;
        let mut watch = Watch::new(&folder, &settings, None);
        watch.set_viewer(|image, event| {
            let record = translator.record(image, event.tid, event.time_ns, &event.what);
            if let Some(record) = record.filter(|record| record.event.kind().intersects(self.events)) {
                callback(record);
            }
        });
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None => thread::sleep(watch.step()),
            }
        };
        watch.ended(child.id(), Ending::from_wait_status(status.into_raw()).unwrap_or_default());
        watch.finish(child.id())?;
        let warnings = match program.obstacle {
            Some(obstacle) => vec![format!("{:?} ran untraced: {obstacle}", program.path)],
            None => {
                let view = View::open(folder.path(), Default::default()).map_err(io::Error::other)?;
                report::live::epilogue(&view, &Default::default(), true, None).warnings
            }
        };
        Ok(Outcome { status, warnings })
    }
}
