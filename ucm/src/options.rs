//! libucm's configuration: its global options, and the `UCX_MEM_` variables.

use std::ffi::{CString, OsString, c_char, c_int};
use std::os::unix::ffi::OsStringExt;

const HOOK_MODE_NONE: c_int = 0;
const HOOK_MODE_BISTRO: c_int = 2;

/// The start of `ucm_global_config_t`, which every version has.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Common {
    log_level: c_int,
    enable_events: c_int,
    mmap_hook_mode: c_int,
}

/// `ucm_global_config_t`, as large as in UCX 1.22. Most of the rest has moved in 1.18, and none of it is read.
#[repr(C, align(8))]
struct Options {
    common: Common,
    rest: [c_int; 15],
}

/// In either layout, the rest says that CUDA is patched, that the threshold is dynamic and that the alignment is 16.
#[unsafe(export_name = "ucm_global_opts")]
static mut OPTIONS: Options = Options {
    common: Common { log_level: 2, enable_events: 1, mmap_hook_mode: HOOK_MODE_BISTRO },
    rest: [0, 0, 1 << HOOK_MODE_BISTRO, 1 << HOOK_MODE_BISTRO, 0, 16, 0, 16, 0, 0, 0, 0, 0, 0, 0],
};

/// A list of names that ends with a null pointer.
#[repr(transparent)]
struct Names<const N: usize>([*const c_char; N]);

// SAFETY: the pointers are to string literals.
unsafe impl<const N: usize> Sync for Names<N> {}

/// libucs reads and prints the options with these names.
#[unsafe(export_name = "ucm_mmap_hook_modes")]
static HOOK_MODES: Names<4> = Names([c"none".as_ptr(), c"reloc".as_ptr(), c"bistro".as_ptr(), std::ptr::null()]);

#[unsafe(export_name = "ucm_log_level_names")]
static LOG_LEVELS: Names<8> = Names([
    c"FATAL".as_ptr(),
    c"ERROR".as_ptr(),
    c"WARN".as_ptr(),
    c"DIAG".as_ptr(),
    c"INFO".as_ptr(),
    c"DEBUG".as_ptr(),
    c"TRACE".as_ptr(),
    std::ptr::null(),
]);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucm_set_global_opts(options: &Common) {
    // SAFETY: libucm has the options set before any other call.
    unsafe { OPTIONS.common = *options };
}

/// Nothing needs to be started. Before UCX 1.13 this took the options, and since then it takes nothing, so it cannot
/// read an argument. What libucs would pass comes from the variables, which are read anyway.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_library_init() {}

fn is_one_of(value: Option<OsString>, words: &[&str]) -> bool {
    value.is_some_and(|value| words.contains(&value.to_string_lossy().trim().to_lowercase().as_str()))
}

/// Passes on the options and the variables, which count if the agent has not started yet.
pub fn configure() {
    let set = |name: &str, value: Vec<u8>| {
        let [name, value] = [name.into(), value].map(|text| CString::new(text).unwrap_or_default());
        // SAFETY: both are strings.
        if unsafe { (agent::internal::dispatcher().configure)(name.as_ptr(), value.as_ptr()) } != 0 {
            eprintln!("inject: UCX_MEM_{} cannot be {value:?}; using the default", name.to_string_lossy());
        }
    };
    // SAFETY: libucm has the options set before any other call.
    let options = unsafe { OPTIONS.common };
    let variable = |name: &str| std::env::var_os(format!("UCX_MEM_{name}")).filter(|value| !value.is_empty());
    // In its reloc mode libucm replaces the allocator, and so still reports what `free` unmaps. The agent's reloc mode
    // would miss that, and a registration cache would go stale.
    let is_passed_on = |name: &&str| match *name {
        "EVENTS" => false,
        "MMAP_HOOK_MODE" => !is_one_of(variable(name), &["reloc"]),
        _ => true,
    };
    for name in agent::internal::setting_names().filter(is_passed_on) {
        variable(name).into_iter().for_each(|value| set(name, value.into_vec()));
    }
    let is_off = options.enable_events == 0 || is_one_of(variable("EVENTS"), &["n", "no", "off", "0"]);
    if is_off || options.mmap_hook_mode == HOOK_MODE_NONE {
        set("MMAP_HOOK_MODE", "none".into());
    }
}
