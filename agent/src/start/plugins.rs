//! Loads the `SUBSCRIBER` and `VT_HOOKS` libraries: when libc is ready, and before the program's constructors and `main`.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use hook::symbols::Exports;
use hook::{Call, Hook, Threads};
use protocol::settings::Pinning;

use super::on_demand;
use crate::compat::vampir;
use crate::loader::{self, Source};
use crate::record::modules::LoadedModule;
use crate::subscribe::{abi, as_callback, slots};
use crate::sys::lock::{self, Guarded, Held};
use crate::sys::log;
use crate::sys::settings::settings;

/// The handles of the subscriptions that the `SUBSCRIBER` libraries have made as they started.
pub static SUBSCRIPTIONS: Guarded<Vec<i64>> = Guarded::new(Vec::new());

pub struct Plugins;

impl Source for Plugins {
    fn name(&self) -> &'static str {
        "plugins"
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        let are_wanted =
            settings().is_some_and(|settings| !settings.subscribers.is_empty() || settings.vt_hooks.is_some());
        let Some(function) = Exports::of(&loaded.module).function("__libc_start_main").filter(|_| are_wanted) else {
            return;
        };
        let hook = Hook::new(start_main, 0);
        // SAFETY: the function is the module's, and takes seven pointers and integers.
        if let Err(refusal) = unsafe { loader::attach(held, &loaded.module, function, hook, threads) } {
            log::print_raw(format_args!(
                "cannot load subscribers: __libc_start_main cannot be patched, because {refusal}"
            ));
        }
    }
}

fn loader_error() -> String {
    // SAFETY: it returns null or a string.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
        .unwrap_or_default()
}

fn open(path: &Path) -> Result<*mut c_void, String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    on_demand::prepare_for_subscriber(abi::LOAD).map_err(|error| error.to_string())?;
    // Every symbol is bound now, so that one that is missing is an error here and no crash later.
    let mode = libc::RTLD_NOW | if on_demand::settings().pinning == Pinning::None { 0 } else { libc::RTLD_NODELETE };
    // What the loader allocates for it is not the program's.
    // SAFETY: the user has asked for this library.
    let library = as_callback(|| unsafe { libc::dlopen(path.as_ptr(), mode) });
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

/// Loads and starts one of the `SUBSCRIBER` libraries.
pub fn start(path: &Path) -> Result<(), String> {
    let before = slots::live_handles();
    let started = open(path).and_then(start_subscriber);
    let new = slots::live_handles().into_iter().filter(|handle| !before.contains(handle));
    lock::with(|held| SUBSCRIPTIONS.borrow_mut(held).extend(new));
    started.map_err(|cause| format!("the subscriber {path:?} did not start: {}", cause.escape_debug()))
}

/// The loader's function that runs every module's destructors.
static RTLD_FINI: OnceLock<extern "C" fn()> = OnceLock::new();

/// Closes the VampirTrace hooks after the program's exit handlers, and while their own library is still whole.
extern "C" fn close_and_finish() {
    vampir::close(false);
    if let Some(finish) = RTLD_FINI.get() {
        finish();
    }
}

unsafe extern "C-unwind" fn start_main(call: &Call) -> usize {
    let settings = on_demand::settings();
    let mut arguments = call.arguments;
    for path in &settings.subscribers {
        if let Err(failure) = start(path) {
            log::print(format_args!("{failure}"));
        }
    }
    if let Some(path) = &settings.vt_hooks {
        // SAFETY: the user has named it as a library of such hooks.
        match open(path).and_then(|library| unsafe { vampir::open(library, &settings.vt_hooks_prefix) }) {
            Ok(()) if arguments[5] != 0 => {
                // SAFETY: the sixth argument of `__libc_start_main` is the loader's function, which takes nothing.
                RTLD_FINI.get_or_init(|| unsafe { std::mem::transmute::<usize, extern "C" fn()>(arguments[5]) });
                arguments[5] = close_and_finish as *const () as usize;
            }
            Ok(()) => {}
            Err(cause) => log::print(format_args!("cannot use the hooks in {path:?}: {}", cause.escape_debug())),
        }
    }
    // SAFETY: the program made this call.
    unsafe { call.forward_seven(arguments) }
}
