//! The arguments and environment that the process started with. A preloaded agent runs before libc has set
//! `environ`, so it reads them from the initial stack.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use protocol::handoff::{self, Sender};
use protocol::settings::Settings;

unsafe extern "C" {
    static __libc_stack_end: *mut usize;
    static environ: *mut *const c_char;
}

/// The address that the first thread's stack grows down from.
pub fn initial_stack_top() -> usize {
    // SAFETY: the loader sets it before any other code runs.
    unsafe { __libc_stack_end as usize }
}

/// The file name that the process's exec was given.
pub fn program_name() -> &'static [u8] {
    // SAFETY: the entry is null, or points to a string on the first stack, which ends with a NUL and stays where it is.
    let path = unsafe { (libc::getauxval(libc::AT_EXECFN) as *const c_char).as_ref().map(|path| CStr::from_ptr(path)) };
    let name = path.and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next()).unwrap_or_default();
    &name[..name.len().min(libc::NAME_MAX as usize)]
}

/// The strings of a null-terminated array such as `argv`.
///
/// # Safety
///
/// `array` must be such an array, and it and its strings must last for `'a`.
unsafe fn strings<'a>(array: *const *const c_char) -> impl Iterator<Item = &'a [u8]> {
    // SAFETY: the walk stops at the array's null, and each entry before that is a string that lasts for `'a`.
    (0..).map_while(move |index| unsafe { (*array.add(index)).as_ref().map(|first| CStr::from_ptr(first).to_bytes()) })
}

pub struct Environment {
    arguments: *const *const c_char,
    variables: *mut *const c_char,
}

impl Environment {
    pub fn initial() -> Self {
        // SAFETY: the loader points this at `argc`, which `argv` and `envp` follow.
        unsafe {
            let arguments = __libc_stack_end.add(1).cast::<*const c_char>();
            Self { arguments, variables: arguments.add(*__libc_stack_end + 1) }
        }
    }

    /// libc's environment, if libc has started: the program may have changed it before it opened the agent with `dlopen`.
    /// It must be read at once.
    pub fn of_libc() -> Option<Self> {
        // SAFETY: it is null, or an array as `envp` is.
        let variables = unsafe { environ };
        (!variables.is_null()).then(|| Self { variables, ..Self::initial() })
    }

    pub fn arguments(&self) -> impl Iterator<Item = &'static [u8]> + use<> {
        // SAFETY: the initial stack lasts as long as the process.
        unsafe { strings(self.arguments) }
    }

    pub fn entries(&self) -> impl Iterator<Item = &'static [u8]> + use<> {
        // SAFETY: the initial stack lasts as long as the process.
        unsafe { strings(self.variables) }
    }

    pub fn variable(&self, name: &str) -> Option<&'static [u8]> {
        self.entries().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    /// Takes out the two variables of a handoff, if they are there, and returns what they say.
    pub fn take_handoff(&mut self) -> Option<(Sender, Settings)> {
        (self.variables == Self::initial().variables).then_some(())?;
        let entries: Vec<&[u8]> = self.entries().collect();
        let own = entries.iter().position(|entry| entry.starts_with(handoff::SETTINGS))?;
        // qemu-user reverses the order of the variables, so the other entry may be on either side.
        let is_preload = |index: &usize| entries.get(*index).is_some_and(|entry| entry.starts_with(handoff::PRELOAD));
        let at = own.min([own.wrapping_sub(1), own + 1].into_iter().find(is_preload)?);
        // SAFETY: the array has this many entries and a null, and nothing else runs yet.
        let array = unsafe { slice::from_raw_parts_mut(self.variables, entries.len() + 1) };
        array[at..].rotate_left(2);
        // The auxiliary vector comes right after the null. Let the two spare words be an entry of it
        // that says "ignore me", for programs that find it by walking.
        array[entries.len() - 1..].copy_from_slice(&[ptr::without_provenance(libc::AT_IGNORE as usize), ptr::null()]);
        handoff::parse_settings(entries[own])
    }
}
