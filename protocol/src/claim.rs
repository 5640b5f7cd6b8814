//! Makes a folder one run's own, so that two runs never mix their traces.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::thread::{Timespec, nanosleep};
use trace::FORMAT_VERSION;
use trace::file::{File, list};
use trace::folder::{Folder, Manifest};

use crate::job::Job;
use crate::processes::ProcessTable;
use crate::spares;

/// How long to sleep before trying a claim again.
const RETRY_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How often a rank tries again when it finds no readable manifest. Where locks do not reach across machines, another
/// rank may be writing it.
const RETRIES_FOR_MANIFEST: u32 = 10;
/// How often to try again when the earlier run's processes have ended, and only its launcher is still finishing.
const RETRIES_FOR_LAUNCHER: u32 = 60;

/// Why a run cannot record into a folder.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ClaimError {
    /// Another run's trace is there, and that run has ended.
    #[error("it holds the trace of another run")]
    Taken,
    /// Another run has not ended.
    #[error("another run is still recording into it{}", pid.map(|pid| format!(" (process {pid})")).unwrap_or_default())]
    InUse {
        /// One of its recorded processes, or `None` if only its launcher was found.
        pid: Option<u32>,
    },
    /// Something other than a trace is there.
    #[error("it is not empty, and holds no trace")]
    Occupied,
    /// A system call failed.
    #[error(transparent)]
    System(#[from] Errno),
}

/// `inject.PROGRAM.PID`. The ranks of a job use the job's ID in place of their PIDs, and so share the folder.
pub fn default_name(program: &OsStr, job: Job) -> PathBuf {
    let name = Path::new(program).file_name().unwrap_or_default().as_bytes();
    let pid = job.rank.map_or(rustix::process::getpid().as_raw_pid() as u64, |_| job.id).to_string();
    OsStr::from_bytes(&[b"inject.", &name[..name.len().min(200)], b".", pid.as_bytes()].concat()).into()
}

/// Makes the folder this run's, creating it if need be. The other ranks of the run may be doing the same.
///
/// With `overwrite`, it deletes the trace of an earlier run, provided that the run has ended.
pub fn claim(folder: &Folder, job: Job, overwrite: bool) -> Result<(), ClaimError> {
    claim_and_lock(folder, job, overwrite).map(drop)
}

/// [`claim`] for a launcher. No other run overwrites the folder until the returned file is closed, even while no
/// recorded process is running.
pub fn claim_and_lock(folder: &Folder, job: Job, overwrite: bool) -> Result<File, ClaimError> {
    let mut retries = 0;
    loop {
        match try_claim(folder, job, overwrite) {
            Err(ClaimError::Occupied) if job.rank.is_some() && retries < RETRIES_FOR_MANIFEST => {}
            Err(ClaimError::InUse { pid: None }) if overwrite && retries < RETRIES_FOR_LAUNCHER => {}
            settled => return settled,
        }
        retries += 1;
        let _ = nanosleep(&RETRY_DELAY);
    }
}

fn try_claim(folder: &Folder, job: Job, overwrite: bool) -> Result<File, ClaimError> {
    make_folders(folder.path())?;
    // This lock puts simultaneous claims in order.
    let directory = File::open(folder.path(), OFlags::RDONLY | OFlags::DIRECTORY)?;
    let _ = fs::flock(&directory, FlockOperation::LockExclusive);
    // Runs of a job without a name all have the same ID. A rank detects an earlier run by the marker file that the
    // same rank left then.
    let marker = job.rank.filter(|_| job.is_nameless).map(|rank| folder.path().join(format!("{rank}.rank")));
    let is_repeat = marker.as_ref().is_some_and(|marker| fs::stat(marker).is_ok());
    match folder.manifest() {
        Ok(Manifest::Sound { version: FORMAT_VERSION, run }) if run == job.id && !is_repeat => {}
        Ok(Manifest::Foreign) => return Err(ClaimError::Occupied),
        Ok(_) => {
            check_run_has_ended(folder)?;
            if !overwrite {
                return Err(ClaimError::Taken);
            }
            remove_trace(folder)?;
            folder.write_manifest(job.id)?;
        }
        Err(Errno::NOENT) if list(folder.path())?.is_empty() => folder.write_manifest(job.id)?,
        Err(Errno::NOENT) => return Err(ClaimError::Occupied),
        Err(error) => return Err(error.into()),
    }
    marker.map(|marker| File::open(marker, OFlags::WRONLY | OFlags::CREATE)).transpose()?;
    make_folders(&folder.live())?;
    let manifest = open_manifest(folder, OFlags::RDONLY)?;
    // On a file system without locks, only the run's processes show that it is going on.
    let _ = fs::flock(&manifest, FlockOperation::NonBlockingLockShared);
    Ok(manifest)
}

fn open_manifest(folder: &Folder, access: OFlags) -> io::Result<File> {
    File::open(folder.path().join("manifest"), access)
}

/// The subfolders of `live` that events pass through under `--aggregate`. Each is laid out as a trace.
fn spools(folder: &Folder) -> Vec<Folder> {
    let names = list(folder.live()).unwrap_or_default();
    let paths = names.iter().map(|name| folder.live().join(OsStr::from_bytes(name.to_bytes())));
    paths.filter_map(|path| Folder::new(&path).ok()).filter(|spool| spool.manifest().is_ok()).collect()
}

/// Fails if a process or a launcher is still writing the trace. Files that a killed run has left do not count.
fn check_run_has_ended(folder: &Folder) -> Result<(), ClaimError> {
    let spools = spools(folder);
    let mut unsealed = spools.iter().chain([folder]).flat_map(|folder| folder.live_images().unwrap_or_default());
    let mut processes = ProcessTable::default();
    if let Some(pid) = unsealed.find_map(|image| processes.writer_of(image)) {
        return Err(ClaimError::InUse { pid: Some(pid) });
    }
    // NFS grants an exclusive lock only on a file that is open for writing.
    let manifest = open_manifest(folder, OFlags::RDWR);
    match manifest.and_then(|manifest| fs::flock(&manifest, FlockOperation::NonBlockingLockExclusive)) {
        Err(Errno::WOULDBLOCK) => Err(ClaimError::InUse { pid: None }),
        _ => Ok(()),
    }
}

/// Deletes a trace's files, except the manifest.
fn remove_trace(folder: &Folder) -> io::Result<()> {
    for spool in spools(folder) {
        spares::remove(&spool);
        spool.remove_records()?;
        spool.abandon();
    }
    spares::remove(folder);
    folder.remove_records()
}

fn make_folders(path: &Path) -> io::Result<()> {
    match (fs::mkdir(path, Mode::RWXU), path.parent()) {
        (Err(Errno::EXIST), _) => Ok(()),
        (Err(Errno::NOENT), Some(parent)) if fs::stat(parent).is_err() => {
            make_folders(parent)?;
            make_folders(path)
        }
        (made, _) => made,
    }
}
