//! An exec that is ready to be made. `std` would sort the variables, and drop the second `LD_PRELOAD`.

use std::ffi::{CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{io, ptr};

use protocol::handoff::{self, Sender};
use protocol::program::Obstacle;
use protocol::settings::Settings;
use trace::folder::Folder;

use super::program::Program;

/// Strings, and a null-terminated array of pointers to them.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

// SAFETY: the pointers are into `_owned`, and nothing changes.
unsafe impl Send for Strings {}
// SAFETY: as above.
unsafe impl Sync for Strings {}

impl Strings {
    fn new(owned: Vec<CString>) -> Self {
        Self { pointers: owned.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect(), _owned: owned }
    }
}

pub struct Exec {
    path: CString,
    arguments: Strings,
    variables: Strings,
    is_foreign: bool,
}

impl Exec {
    /// With the handoff after `variables`, if the program can take the agent.
    pub fn new(
        program: &Program,
        words: &[impl AsRef<OsStr>],
        mut variables: Vec<CString>,
        (agent, settings, folder): (&Path, &Settings, &Folder),
    ) -> io::Result<Self> {
        if program.obstacle.is_none() && !settings.is_off {
            let theirs = variables.iter().rev().find_map(|entry| entry.as_bytes().strip_prefix(handoff::PRELOAD));
            let preload = handoff::preload_entry(agent.as_os_str().as_bytes(), theirs);
            variables.extend([preload, handoff::settings_entry(Sender::Launcher, settings, folder)]);
        }
        let arguments = words.iter().map(|word| CString::new(word.as_ref().as_bytes())).collect::<Result<_, _>>()?;
        let (path, is_foreign) = (program.path.clone(), program.obstacle == Some(Obstacle::Foreign));
        Ok(Self { path, arguments: Strings::new(arguments), variables: Strings::new(variables), is_foreign })
    }

    /// Makes it, and returns why it failed. It does not allocate.
    pub fn run(&self) -> io::Error {
        // `execvpe` hands what the kernel refuses to the shell, which is right for scripts alone.
        let exec = if self.is_foreign { libc::execve } else { libc::execvpe };
        // SAFETY: both arrays are null-terminated, and their strings outlive the call.
        unsafe { exec(self.path.as_ptr(), self.arguments.pointers.as_ptr(), self.variables.pointers.as_ptr()) };
        io::Error::last_os_error()
    }
}
