//! What the agent asks of glibc's allocator at start, while there is one thread.

use hook::symbols::Exports;
use trace::record::Owner;

use crate::record;
use crate::record::modules::modules;
use crate::sys::environment::Environment;
use crate::sys::lock::Held;
use crate::sys::settings::settings;

fn function_of_libc(held: Held<'_>, name: &str) -> Option<usize> {
    let modules = modules(held);
    let mut of_libc = modules.iter().filter(|loaded| loaded.owner == Owner::Libc);
    of_libc.find_map(|loaded| Some(Exports::of(&loaded.module).function(name)?.address))
}

/// Has the trace say so if blocks were allocated before the agent started. It starts first unless it is opened with
/// `dlopen`, or another library asks to, as libpthread does before glibc 2.34.
pub fn check_for_earlier_blocks(held: Held<'_>) {
    let modules = modules(held);
    let first = modules.iter().find(|loaded| !loaded.is_agent && loaded.module.asks_to_start_first());
    let is_opened = first.is_none() && Environment::of_libc().is_some();
    let cause = match first {
        Some(first) => format!("{} starts first", first.path()),
        None if is_opened => "it was opened with dlopen".into(),
        None => return,
    };
    let Some(mallinfo) = function_of_libc(held, "mallinfo") else { return };
    // SAFETY: that is its type. It allocates nothing, and no hook is in yet that could wait for the agent's lock.
    let used = unsafe { std::mem::transmute::<usize, extern "C" fn() -> libc::mallinfo>(mallinfo)() };
    // Another allocator cannot be asked, and is taken to have been used.
    if modules.iter().any(|loaded| loaded.owner == Owner::Allocator) && is_opened
        || used.uordblks != 0
        || used.hblkhd != 0
    {
        let reason = format!("blocks were allocated before the agent started, since {cause}");
        record::mark_incomplete(held, reason);
    }
}

/// Applies `DYNAMIC_MMAP_THRESH=no`, unless the user sets the threshold. glibc stops moving it once it has been set.
pub fn pin_mmap_threshold(held: Held<'_>) {
    const DEFAULT_THRESHOLD: i32 = 128 << 10;
    let sets_threshold = |entry: &[u8]| {
        entry.starts_with(b"MALLOC_MMAP_THRESHOLD_=")
            || entry.starts_with(b"GLIBC_TUNABLES=") && String::from_utf8_lossy(entry).contains("mmap_threshold")
    };
    if settings().is_some_and(|settings| !settings.dynamic_mmap_threshold)
        && !Environment::initial().entries().any(sets_threshold)
        && let Some(mallopt) = function_of_libc(held, "mallopt")
    {
        // SAFETY: that is its signature, and no other thread is in the allocator yet.
        let mallopt = unsafe { std::mem::transmute::<usize, extern "C" fn(i32, i32) -> i32>(mallopt) };
        mallopt(libc::M_MMAP_THRESHOLD, DEFAULT_THRESHOLD);
    }
}
