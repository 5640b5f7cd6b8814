//! Loads the `SUBSCRIBER` and `VT_HOOKS` libraries: when libc is ready, and before the program's constructors and `main`.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use hook::symbols::Exports;
use hook::{Call, Hook, JumpTargets, Threads};

use protocol::settings::Pinning;

use crate::functions::vampir;
use crate::log::say;
use crate::modules::Known;
use crate::start::{self, settings};
use crate::state::State;
use crate::{abi, hub};

pub fn are_wanted() -> bool {
    settings().is_some_and(|settings| !settings.subscribers.is_empty() || settings.vt_hooks.is_some())
}

pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let Some(function) = Exports::of(&known.module).function("__libc_start_main").filter(|_| are_wanted()) else {
        return;
    };
    let (hook, landings) = (Hook::new(start_main, 0), JumpTargets::scan(&known.module, [function]));
    // SAFETY: the function is the module's, was surveyed, and takes seven pointers and integers.
    if let Err(refusal) = unsafe { state.patcher.attach(&known.module, function, &landings, hook, threads) } {
        say(format_args!("cannot load subscribers: __libc_start_main cannot be patched, because {refusal}"));
    }
}

fn loader_error() -> String {
    // SAFETY: it returns null or a string.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
        .unwrap_or_default()
}

fn open(path: &Path) -> Result<*mut c_void, String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    start::for_subscriber(abi::LOAD).map_err(|error| error.to_string())?;
    // Every symbol is bound now, so that one that is missing is an error here and no crash later.
    let mode = libc::RTLD_NOW | if start::settle().pinning == Pinning::None { 0 } else { libc::RTLD_NODELETE };
    // What the loader allocates for it is not the program's.
    // SAFETY: the user has asked for this library.
    let library = hub::sheltered(|| unsafe { libc::dlopen(path.as_ptr(), mode) });
    if library.is_null() { Err(loader_error()) } else { Ok(library) }
}

fn start_subscriber(library: *mut c_void) -> Result<(), String> {
    // SAFETY: the library defines the function as `agent.h` declares it, or not at all.
    let entry: Option<extern "C" fn() -> c_int> =
        unsafe { std::mem::transmute(libc::dlsym(library, c"agent_subscriber_v1".as_ptr())) };
    match entry.ok_or_else(loader_error)?() {
        0 => Ok(()),
        status => Err(format!("agent_subscriber_v1 returned {status}")),
    }
}

/// The loader's function that runs every module's destructors.
static FINISH: OnceLock<extern "C" fn()> = OnceLock::new();

/// Closes the hooks after the program's exit handlers, and while their own library is still whole.
extern "C" fn finish() {
    vampir::close(false);
    if let Some(finish) = FINISH.get() {
        finish();
    }
}

unsafe extern "C-unwind" fn start_main(call: &Call) -> usize {
    let (Some(settings), mut arguments) = (settings(), call.arguments) else { unreachable!("the hook needs settings") };
    for path in &settings.subscribers {
        if let Err(cause) = open(path).and_then(start_subscriber) {
            say(format_args!("the subscriber {path:?} did not start: {}", cause.escape_debug()));
        }
    }
    if let Some(path) = &settings.vt_hooks {
        // SAFETY: the user has named it as a library of such hooks.
        match open(path).and_then(|library| unsafe { vampir::open(library, &settings.vt_hooks_prefix) }) {
            Ok(()) if arguments[5] != 0 => {
                // SAFETY: the sixth argument is such a function.
                FINISH.get_or_init(|| unsafe { std::mem::transmute::<usize, extern "C" fn()>(arguments[5]) });
                arguments[5] = finish as *const () as usize;
            }
            Ok(()) => {}
            Err(cause) => say(format_args!("cannot use the hooks in {path:?}: {}", cause.escape_debug())),
        }
    }
    // SAFETY: the program made this call.
    unsafe { call.forward_seven(arguments) }
}
