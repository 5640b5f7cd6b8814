//! Prepares the program's exec before the fork. `std::process::Command` cannot make it: it would sort the environment,
//! and drop the second `LD_PRELOAD`.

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

// SAFETY: the pointers are into the heap blocks of `_owned`, which do not move with it.
unsafe impl Send for Strings {}
// SAFETY: neither the strings nor the pointers change after `new`.
unsafe impl Sync for Strings {}

impl Strings {
    fn new(owned: Vec<CString>) -> Self {
        Self { pointers: owned.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect(), _owned: owned }
    }
}

/// What the program needs to be recorded.
pub struct Injection<'a> {
    /// The path of `libagent.so`.
    pub agent: &'a Path,
    pub settings: &'a Settings,
    /// Where its images go.
    pub folder: &'a Folder,
}

/// Adds a library to the program's own `LD_PRELOAD`. A library of VampirTrace hooks needs that if it replaces functions,
/// as libadapt does OpenMP's. If the loader cannot be given its path, the agent still opens it.
fn also_preload(variables: &mut Vec<CString>, library: &[u8]) {
    if !handoff::can_preload(library) {
        return;
    }
    match variables.iter_mut().rfind(|entry| entry.as_bytes().starts_with(handoff::PRELOAD)) {
        Some(entry) => *entry = CString::new([entry.as_bytes(), b":", library].concat()).unwrap_or_default(),
        None => variables.push(handoff::preload_entry(library, None)),
    }
}

pub struct Exec {
    path: CString,
    arguments: Strings,
    variables: Strings,
    is_foreign: bool,
}

impl Exec {
    /// Appends the handoff to `variables`, if the agent can be preloaded into the program.
    pub fn new(
        program: &Program,
        words: &[impl AsRef<OsStr>],
        mut variables: Vec<CString>,
        Injection { agent, settings, folder }: Injection<'_>,
    ) -> io::Result<Self> {
        if program.obstacle.is_none() && !settings.is_off {
            if let Some(hooks) = &settings.vt_hooks {
                also_preload(&mut variables, hooks.as_os_str().as_bytes());
            }
            let theirs = variables.iter().rev().find_map(|entry| entry.as_bytes().strip_prefix(handoff::PRELOAD));
            let preload = handoff::preload_entry(agent.as_os_str().as_bytes(), theirs);
            variables.extend([preload, handoff::settings_entry(Sender::Launcher, settings, folder)]);
        }
        let arguments = words.iter().map(|word| CString::new(word.as_ref().as_bytes())).collect::<Result<_, _>>()?;
        Ok(Self {
            path: program.path.clone(),
            arguments: Strings::new(arguments),
            variables: Strings::new(variables),
            is_foreign: program.obstacle == Some(Obstacle::Foreign),
        })
    }

    /// Execs, and returns only the error. It does not allocate, so it is safe after a fork.
    pub fn run(&self) -> io::Error {
        // `execvpe` gives a file that the kernel refuses to the shell. That is right for a script without `#!`, and
        // wrong for another architecture's program.
        let exec = if self.is_foreign { libc::execve } else { libc::execvpe };
        // SAFETY: both arrays are null-terminated, and their strings outlive the call.
        unsafe { exec(self.path.as_ptr(), self.arguments.pointers.as_ptr(), self.variables.pointers.as_ptr()) };
        io::Error::last_os_error()
    }
}
