//! Makes a folder one run's own, so that two runs never mix their traces.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno};
use trace::FORMAT_VERSION;
use trace::file::{File, list};
use trace::folder::{Folder, Manifest};

use crate::job::Job;

/// Why a run cannot record into a folder.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ClaimError {
    /// Another run's trace is there.
    #[error("it holds the trace of another run")]
    Taken,
    /// Something else is there.
    #[error("it is not empty, and holds no trace")]
    Occupied,
    /// The system refused.
    #[error(transparent)]
    System(#[from] Errno),
}

/// `inject.PROGRAM.PID`. The ranks of a job have its number in place of their own.
pub fn default_name(program: &OsStr, job: Job) -> PathBuf {
    let name = Path::new(program).file_name().unwrap_or_default().as_bytes();
    let pid = job.rank.map_or(rustix::process::getpid().as_raw_pid() as u64, |_| job.id).to_string();
    OsStr::from_bytes(&[b"inject.", &name[..name.len().min(200)], b".", pid.as_bytes()].concat()).into()
}

/// Makes the folder this run's, creating it if need be. The other ranks of the run may be doing the same.
pub fn claim(folder: &Folder, job: Job, overwrite: bool) -> Result<(), ClaimError> {
    // Where locks do not reach across machines, a rank can meet another's manifest half written.
    for _ in 0..job.rank.map_or(0, |_| 5) {
        match claim_once(folder, job, overwrite) {
            Err(ClaimError::Occupied) => {
                _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 100_000_000 })
            }
            settled => return settled,
        }
    }
    claim_once(folder, job, overwrite)
}

fn claim_once(folder: &Folder, job: Job, overwrite: bool) -> Result<(), ClaimError> {
    make_folders(folder.path())?;
    let directory = File::open(folder.path(), OFlags::RDONLY | OFlags::DIRECTORY)?;
    let _ = fs::flock(&directory, FlockOperation::LockExclusive);
    // In a job with no name, a rank knows an earlier run by the mark that its namesake has left.
    let mark = job.rank.filter(|_| job.is_nameless).map(|rank| folder.path().join(format!("{rank}.rank")));
    let is_repeat = mark.as_ref().is_some_and(|mark| fs::stat(mark).is_ok());
    match folder.manifest() {
        Ok(Manifest::Sound { version: FORMAT_VERSION, run }) if run == job.id && !is_repeat => {}
        Ok(Manifest::Foreign) => return Err(ClaimError::Occupied),
        Ok(_) if overwrite => folder.remove_records().and_then(|()| folder.write_manifest(job.id))?,
        Ok(_) => return Err(ClaimError::Taken),
        Err(Errno::NOENT) if list(folder.path())?.is_empty() => folder.write_manifest(job.id)?,
        Err(Errno::NOENT) => return Err(ClaimError::Occupied),
        Err(error) => return Err(error.into()),
    }
    mark.map(|mark| File::open(mark, OFlags::WRONLY | OFlags::CREATE)).transpose()?;
    Ok(make_folders(&folder.live())?)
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
