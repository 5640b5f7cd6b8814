//! Unpacks the embedded `libagent.so` into a folder that only the user can change.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use protocol::handoff::{JUMP_CACHE_FOLDER, can_preload};
use protocol::settings::Settings;
use rustix::fs::StatVfsMountFlags;
use rustix::process::{getegid, geteuid};

use super::embedded::{AGENT, build_id};

#[derive(Debug, thiserror::Error)]
#[error("refusing the cache folder {0:?}: someone else owns it or can write to it; XDG_CACHE_HOME names another")]
struct NotPrivate(PathBuf);

/// Checks that no other user can replace the entries of `parent`. It may be root's, and shared if it has the sticky bit.
fn check_parent(parent: &Path) -> anyhow::Result<()> {
    let status = fs::metadata(parent)?;
    let other_writers = if status.gid() == getegid().as_raw() { libc::S_IWOTH } else { libc::S_IWOTH | libc::S_IWGRP };
    let is_guarded = status.mode() & other_writers == 0 || status.mode() & libc::S_ISVTX != 0;
    ensure!([0, geteuid().as_raw()].contains(&status.uid()) && is_guarded, NotPrivate(parent.into()));
    Ok(())
}

fn make_private(folder: &Path) -> anyhow::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let entry = fs::symlink_metadata(folder)?;
    let status = fs::metadata(folder)?;
    let is_ours = [entry.uid(), status.uid()] == [geteuid().as_raw(); 2];
    ensure!(is_ours && status.mode() & (libc::S_IWGRP | libc::S_IWOTH) == 0, NotPrivate(folder.into()));
    Ok(())
}

/// Whether the file is the embedded library. It is read in pieces, since allocating memory for all of it would take
/// longer than starting the agent does.
fn holds_agent(path: &Path) -> io::Result<bool> {
    const PIECE_BYTES: usize = 32 << 10;
    let mut file = File::open(path)?;
    let mut piece = [0; PIECE_BYTES];
    let is_next =
        |expected: &[u8]| file.read_exact(&mut piece[..expected.len()]).is_ok() && piece.starts_with(expected);
    Ok(AGENT.chunks(PIECE_BYTES).all(is_next) && file.read(&mut piece)? == 0)
}

fn unpack_in(parent: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let folder = parent.join(name).join(build_id()?);
    ensure!(folder.is_absolute() && can_preload(folder.as_os_str().as_bytes()), "LD_PRELOAD cannot name it");
    DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    check_parent(parent)?;
    make_private(&parent.join(name))?;
    make_private(&folder)?;
    ensure!(!rustix::fs::statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    let path = folder.join("libagent.so");
    if !holds_agent(&path).unwrap_or(false) {
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(AGENT)?;
        file.persist(&path)?;
        // Without it, processes only start more slowly.
        let _ = DirBuilder::new().mode(0o700).create(folder.join(JUMP_CACHE_FOLDER));
    }
    Ok(path)
}

/// Where temporary files go.
pub fn temporary_folder(settings: &Settings) -> PathBuf {
    let folder = settings.temporary_folder.clone().unwrap_or_else(std::env::temp_dir);
    std::path::absolute(folder).unwrap_or_else(|_| "/tmp".into())
}

/// The library's path: in the user's cache, or among temporary files if the loader could not use that.
pub fn unpack(settings: &Settings) -> anyhow::Result<PathBuf> {
    let cached = dirs::cache_dir().context("there is no home folder").and_then(|cache| unpack_in(&cache, "inject"));
    let fallback = temporary_folder(settings);
    match cached {
        Err(error) if !error.is::<NotPrivate>() => match unpack_in(&fallback, &format!("inject-{}", geteuid())) {
            Err(last) => bail!(
                "cannot unpack libagent.so in the cache ({error:#}) or in {} ({last:#}); INJECT_TMPDIR names another",
                fallback.display()
            ),
            unpacked => unpacked,
        },
        result => result,
    }
}
