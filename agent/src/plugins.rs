//! Loads the `SUBSCRIBER` libraries: when libc is ready, and before the program's constructors and `main`.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hook::symbols::Exports;
use hook::{Call, Hook, Landings, Preserve, Threads};

use crate::modules::Known;
use crate::start::{self, say, settings};
use crate::state::State;
use crate::{abi, hub};

pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let wanted = settings().is_some_and(|settings| !settings.subscribers.is_empty());
    let Some(function) = Exports::of(&known.module).function("__libc_start_main").filter(|_| wanted) else { return };
    let (hook, landings) = (
        Hook { handler: start_main, context: 0, preserve: Preserve::Convention },
        Landings::survey(&known.module, [function]),
    );
    // SAFETY: the function is the module's, was surveyed, and takes seven pointers and integers.
    if let Err(refusal) = unsafe { state.patcher.attach(&known.module, function, &landings, hook, threads) } {
        say(format_args!("cannot load subscribers: __libc_start_main cannot be patched, because {refusal}"));
    }
}

fn load(path: &Path) -> Result<(), String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    start::for_subscriber(abi::LOAD).map_err(|error| error.to_string())?;
    // SAFETY: the user has asked for this library, and it defines the function as `agent.h` declares it.
    unsafe {
        // What the loader allocates for it is not the program's.
        let library = hub::sheltered(|| libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NODELETE));
        let entry = if library.is_null() { library } else { libc::dlsym(library, c"agent_subscriber_v1".as_ptr()) };
        let failure = libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned());
        match std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> c_int>>(entry).map(|entry| entry()) {
            Some(0) => Ok(()),
            Some(status) => Err(format!("agent_subscriber_v1 returned {status}")),
            None => Err(failure.unwrap_or_default()),
        }
    }
}

unsafe extern "C-unwind" fn start_main(call: &Call) -> usize {
    for path in settings().into_iter().flat_map(|settings| &settings.subscribers) {
        if let Err(cause) = load(path) {
            say(format_args!("the subscriber {path:?} did not start: {}", cause.escape_debug()));
        }
    }
    // SAFETY: the program made this call.
    unsafe { call.forward_seven() }
}
