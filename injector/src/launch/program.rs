//! Finds the program, and checks it before anything is created or replaced.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use protocol::program::{Obstacle, obstacle};
use rustix::fs::{self, Access, CWD};
use rustix::io::Errno;

/// Where `execvp` looks when there is no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

#[derive(Debug, thiserror::Error)]
#[error("cannot run {name:?}: {cause}")]
pub struct CannotRun {
    pub name: PathBuf,
    pub cause: io::Error,
}

impl CannotRun {
    /// The launcher's exit status, which is what `env` uses for the same failure.
    pub fn status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

pub struct Program {
    pub path: CString,
    /// Why the agent cannot be preloaded into it, if it cannot.
    pub obstacle: Option<Obstacle>,
}

impl Program {
    /// Finds a program as `execvp` does, with `search` as the value of `PATH`.
    pub fn find(name: &OsStr, search: Option<&OsStr>) -> Result<Self, CannotRun> {
        let found = if name.as_bytes().contains(&b'/') { Self::at(name.as_ref()) } else { Self::in_path(name, search) };
        found.map_err(|cause| CannotRun { name: name.into(), cause })
    }

    fn in_path(name: &OsStr, search: Option<&OsStr>) -> io::Result<Self> {
        let hint =
            if Path::new(name).is_file() { format!("; the one here is ./{}", name.display()) } else { String::new() };
        let mut failure = io::Error::new(io::ErrorKind::NotFound, format!("not found in PATH{hint}"));
        for folder in env::split_paths(search.unwrap_or(DEFAULT_PATH.as_ref())) {
            let path = Path::new(".").join(folder).join(name);
            match Self::at(&path) {
                Err(error) if path.is_file() => failure = error,
                Err(_) => {}
                found => return found,
            }
        }
        Err(failure)
    }

    fn at(path: &Path) -> io::Result<Self> {
        if path.is_dir() {
            return Err(Errno::ISDIR.into());
        }
        fs::access(path, Access::EXEC_OK)?;
        let path = CString::new(path.as_os_str().as_bytes())?;
        match obstacle(CWD, &path)? {
            Some(missing @ Obstacle::NoInterpreter(_)) => Err(io::Error::new(io::ErrorKind::NotFound, missing)),
            obstacle => Ok(Self { path, obstacle }),
        }
    }
}
