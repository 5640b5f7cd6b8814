//! Makes a folder one run's own, so that two runs never mix their traces.
//!
//! The ranks of a job claim the same folder, from many machines, and a shared file system may have no locks that reach
//! across those. So nothing that a rank does there can harm another rank, in any order: each records into a
//! [part](Folder::part) of its own, under a name that has the run's ID, and deletes only what has another name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::thread::{Timespec, nanosleep};
use trace::FORMAT_VERSION;
use trace::file::{File, list};
use trace::folder::{Folder, Manifest, random};

use crate::job::Job;
use crate::processes::ProcessTable;
use crate::settings::Settings;
use crate::spares;

/// How long to sleep before trying a claim again.
const RETRY_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How often a rank tries again when it finds no readable manifest, which another rank may be writing.
const RETRIES_FOR_MANIFEST: u32 = 40;
/// How often to try again when the earlier run's processes have ended, and only its launcher is still finishing.
const RETRIES_FOR_LAUNCHER: u32 = 60;
/// A rank looks for running processes in at most this many parts of an earlier job, since all ranks look at once.
const MAX_PARTS_CHECKED: usize = 32;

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

/// A launcher's hold on a folder.
pub struct Claim {
    /// Where the run's processes record: the folder itself, or a rank's part of it.
    pub folder: Folder,
    /// No other run overwrites the trace until these are closed, even while no recorded process is running.
    pub locks: Vec<File>,
}

/// `inject.PROGRAM.PID`. The ranks of a job use the job's ID in place of their PIDs, and so share the folder. If a rank
/// has recorded there already, it goes on to `inject.PROGRAM.ID.2` and so forth, as the other ranks do.
pub fn default_name(program: &OsStr, job: Job) -> PathBuf {
    let name = Path::new(program).file_name().unwrap_or_default().as_bytes();
    let numbered = |number: String| -> PathBuf {
        OsStr::from_bytes(&[b"inject.", &name[..name.len().min(200)], b".", number.as_bytes()].concat()).into()
    };
    let Some(rank) = job.rank else { return numbered(rustix::process::getpid().as_raw_pid().to_string()) };
    let is_used =
        |path: &Path| Folder::new(path).is_ok_and(|folder| folder.part(job.id, rank, job.restarts).manifest().is_ok());
    let mut path = numbered(job.id.to_string());
    let mut runs = 1;
    while is_used(&path) {
        runs += 1;
        path = numbered(format!("{}.{runs}", job.id));
    }
    path
}

/// Makes the folder this run's, creating it if need be, and returns where to record. The other ranks of the run may be
/// doing the same.
///
/// With `overwrite`, it deletes the trace of an earlier run, provided that the run has ended.
pub fn claim(folder: &Folder, job: Job, overwrite: bool) -> Result<Folder, ClaimError> {
    claim_and_lock(folder, job, overwrite).map(|claim| claim.folder)
}

/// [`claim`] for a launcher.
pub fn claim_and_lock(folder: &Folder, job: Job, overwrite: bool) -> Result<Claim, ClaimError> {
    let mut claim = Claim { folder: folder.clone(), locks: vec![claim_patiently(folder, job, overwrite)?] };
    if let Some(rank) = job.rank {
        // If the part is there already, an earlier run had the same ID. Each rank then replaces only its own part.
        claim.folder = folder.part(job.id, rank, job.restarts);
        claim.locks.push(claim_patiently(&claim.folder, Job::alone(), overwrite)?);
    }
    make_folders(&claim.folder.live())?;
    Ok(claim)
}

/// Has the rings of a folder that was just claimed go where `RING_DIR` says. If they cannot, they stay in the folder,
/// and this returns a warning.
pub fn place_rings(folder: &Folder, settings: &Settings) -> Option<String> {
    let storage = settings.ring_folder.as_ref()?;
    let error = folder.link_live_to(storage).err()?;
    Some(format!("the rings stay in the trace's folder, because RING_DIR {storage:?} cannot be used: {error}"))
}

fn claim_patiently(folder: &Folder, job: Job, overwrite: bool) -> Result<File, ClaimError> {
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
    let ours = Manifest::Sound { version: FORMAT_VERSION, run: job.id };
    if job.rank.is_some() && folder.manifest().is_ok_and(|manifest| manifest == ours) {
        return Ok(lock_shared(folder)?);
    }
    make_folders(folder.path())?;
    // Where it works, this lock puts the simultaneous claims of different runs in order.
    let directory = File::open(folder.path(), OFlags::RDONLY | OFlags::DIRECTORY)?;
    let _ = fs::flock(&directory, FlockOperation::LockExclusive);
    match folder.manifest() {
        Ok(manifest) if manifest == ours => {}
        Ok(Manifest::Foreign) => return Err(ClaimError::Occupied),
        Ok(_) => {
            check_run_has_ended(folder, job)?;
            if !overwrite {
                return Err(ClaimError::Taken);
            }
            remove_trace(folder)?;
            remove_other_jobs(folder, job)?;
            folder.write_manifest(job.id)?;
        }
        Err(Errno::NOENT) if list(folder.path())?.is_empty() => match folder.create_manifest(job.id) {
            Err(Errno::EXIST) => return Err(ClaimError::Occupied),
            created => created?,
        },
        Err(Errno::NOENT) => return Err(ClaimError::Occupied),
        Err(error) => return Err(error.into()),
    }
    Ok(lock_shared(folder)?)
}

fn open_manifest(folder: &Folder, access: OFlags) -> io::Result<File> {
    File::open(folder.path().join("manifest"), access)
}

fn lock_shared(folder: &Folder) -> io::Result<File> {
    let manifest = open_manifest(folder, OFlags::RDONLY)?;
    // Another rank may hold the lock for a moment, to test it. On a file system without locks, only the run's processes
    // show that it is going on.
    if fs::flock(&manifest, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK) {
        let _ = nanosleep(&RETRY_DELAY);
        let _ = fs::flock(&manifest, FlockOperation::NonBlockingLockShared);
    }
    Ok(manifest)
}

/// The subfolders of `live` that events pass through under `--aggregate`. Each is laid out as a trace.
fn spools(folder: &Folder) -> Vec<Folder> {
    let names = list(folder.live()).unwrap_or_default();
    let paths = names.iter().map(|name| folder.live().join(OsStr::from_bytes(name.to_bytes())));
    paths.filter_map(|path| Folder::new(&path).ok()).filter(|spool| spool.manifest().is_ok()).collect()
}

/// Fails if a process or a launcher is still writing the trace. Files that a killed run has left do not count.
fn check_run_has_ended(folder: &Folder, job: Job) -> Result<(), ClaimError> {
    let mut parts = Vec::from_iter(folder.ranks_folders_except(job.id).iter().flat_map(|path| Folder::parts_in(path)));
    if let Some(rank) = job.rank.filter(|_| parts.len() > MAX_PARTS_CHECKED) {
        let first = rank as usize % parts.len();
        parts.rotate_left(first);
        parts.truncate(MAX_PARTS_CHECKED);
    }
    let writers = parts.into_iter().chain([folder.clone()]).flat_map(|part| spools(&part).into_iter().chain([part]));
    let mut unsealed = writers.flat_map(|folder| folder.live_images().unwrap_or_default());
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

/// Deletes a trace's own files, except the manifest.
fn remove_trace(folder: &Folder) -> io::Result<()> {
    for spool in spools(folder) {
        spares::remove(&spool);
        spool.remove_records()?;
        spool.abandon();
    }
    spares::remove(folder);
    folder.remove_records()?;
    folder.unlink_live();
    Ok(())
}

/// Deletes the parts of earlier jobs. Of all the ranks that try, the one that manages to rename them does the work.
fn remove_other_jobs(folder: &Folder, job: Job) -> io::Result<()> {
    for ranks in folder.ranks_folders_except(job.id) {
        let renamed = folder.path().join(format!("replaced-{:016x}", random()));
        match fs::rename(&ranks, &renamed) {
            Err(Errno::NOENT | Errno::STALE) => continue,
            result => result?,
        }
        for part in Folder::parts_in(&renamed) {
            remove_trace(&part)?;
            part.abandon();
        }
        let _ = fs::rmdir(&renamed);
    }
    Ok(())
}

fn make_folders(path: &Path) -> io::Result<()> {
    match (fs::mkdir(path, Mode::RWXU), path.parent()) {
        (Err(Errno::EXIST), _) => Ok(()),
        (Err(Errno::NOENT), Some(parent)) => {
            make_folders(parent)?;
            fs::mkdir(path, Mode::RWXU).or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })
        }
        (made, _) => made,
    }
}
