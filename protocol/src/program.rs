//! Looks at a program before it is run, to tell whether the agent can be preloaded into it.

use std::ffi::{CStr, CString};

use object::NativeEndian;
use object::elf::{ELFMAG, EM_AARCH64, EM_X86_64, FileHeader64, Machine, PT_INTERP, ProgramHeader64};
use object::pod;
use object::read::elf::FileHeader as _;
use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::process::{getegid, geteuid, getgid, getuid};

use trace::file::File;

/// The kernel follows a chain of this many scripts, each the interpreter of the one before.
const MAX_SCRIPTS: usize = 5;
const MAX_PROGRAM_HEADERS: usize = 256;
const MACHINE: Machine = if cfg!(target_arch = "x86_64") { EM_X86_64 } else { EM_AARCH64 };

/// Why a program must run without the agent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Obstacle {
    #[error("it is statically linked, so nothing can be preloaded into it")]
    Static,
    #[error("it runs with other privileges (setuid, setgid or capabilities), so the loader preloads nothing into it")]
    Privileged,
    #[error("it is for another architecture than the agent")]
    Foreign,
    #[error("it uses another C library than glibc")]
    OtherLibc,
    #[error("its interpreter {0:?} does not exist")]
    NoInterpreter(CString),
}

/// What keeps the agent out of the program at `path`, relative to `folder`. With an empty path, `folder` is the program
/// itself, as for `execveat`.
///
/// Fails if there is no such file. A file that cannot be read is assumed to have no obstacle.
pub fn obstacle(folder: BorrowedFd<'_>, path: &CStr) -> io::Result<Option<Obstacle>> {
    inspect(folder, path, MAX_SCRIPTS)
}

fn inspect(folder: BorrowedFd<'_>, path: &CStr, scripts_left: usize) -> io::Result<Option<Obstacle>> {
    let status = fs::statat(folder, path, AtFlags::EMPTY_PATH)?;
    if !FileType::from_raw_mode(status.st_mode).is_file() {
        return Err(Errno::ACCESS);
    }
    let opened = File::open_at(folder, path, OFlags::RDONLY);
    let file = opened.as_ref().ok().map(AsFd::as_fd).or(path.is_empty().then_some(folder));
    let start = file.map_or_else(Vec::new, |file| read_at(file, 0, 256));
    if let Some(line) = start.strip_prefix(b"#!") {
        let line = line.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let word = line.split(|byte| b" \t\0".contains(byte)).find(|word| !word.is_empty());
        let Some(interpreter) = word.and_then(|word| CString::new(word).ok()) else { return Ok(None) };
        return match inspect(CWD, &interpreter, scripts_left.checked_sub(1).ok_or(Errno::LOOP)?) {
            Err(Errno::NOENT) => Ok(Some(Obstacle::NoInterpreter(interpreter))),
            other => other,
        };
    }
    let mode = Mode::from_raw_mode(status.st_mode);
    let user = if mode.contains(Mode::SUID) { status.st_uid } else { geteuid().as_raw() };
    let group = if mode.contains(Mode::SGID | Mode::XGRP) { status.st_gid } else { getegid().as_raw() };
    let has_capabilities = |file| fs::fgetxattr(file, c"security.capability", &mut [0u8; 64]).is_ok();
    if (user, group) != (getuid().as_raw(), getgid().as_raw()) || user != 0 && file.is_some_and(has_capabilities) {
        return Ok(Some(Obstacle::Privileged));
    }
    Ok(file.filter(|_| start.starts_with(&ELFMAG)).and_then(|file| in_elf(file, &start, path)))
}

fn read_at(file: BorrowedFd<'_>, offset: u64, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; most];
    let length = io::pread(file, &mut bytes[..], offset).unwrap_or(0);
    bytes.truncate(length);
    bytes
}

fn is_glibc_loader(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    [&b"ld-linux"[..], b"ld-2.", b"ld.so", b"ld-lsb"].iter().any(|start| name.starts_with(start))
}

fn in_elf(file: BorrowedFd<'_>, start: &[u8], path: &CStr) -> Option<Obstacle> {
    let endian = NativeEndian;
    let header = FileHeader64::<NativeEndian>::parse(start).ok();
    let Some(header) = header.filter(|header| header.e_machine(endian) == MACHINE) else {
        return Some(Obstacle::Foreign);
    };
    let count = usize::from(header.e_phnum(endian)).min(MAX_PROGRAM_HEADERS);
    let table = read_at(file, header.e_phoff(endian), count * size_of::<ProgramHeader64<NativeEndian>>());
    let segments = pod::slice_from_all_bytes::<ProgramHeader64<NativeEndian>>(&table).ok()?;
    let Some(segment) = segments.iter().find(|segment| segment.p_type.get(endian) == PT_INTERP) else {
        return (!is_glibc_loader(path)).then_some(Obstacle::Static);
    };
    let name = read_at(file, segment.p_offset.get(endian), 4096);
    let loader = CStr::from_bytes_until_nul(&name).ok()?;
    match fs::stat(loader) {
        Err(Errno::NOENT) => Some(Obstacle::NoInterpreter(loader.into())),
        _ => (!is_glibc_loader(loader)).then_some(Obstacle::OtherLibc),
    }
}
