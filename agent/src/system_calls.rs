//! Decides which system-call sites to patch, and routes their calls.

use std::sync::LazyLock;

use hook::symbols::Exports;
use hook::{Refusal, SyscallHook, SyscallSet, SystemCall, Threads, system_call};
use protocol::settings::MmapHookMode;
use trace::record::Owner;

use crate::modules::{self, Known};
use crate::stack::Start;
use crate::start::settings;
use crate::state::State;
use crate::{calls, hub, mapping, process};

/// The sites are patched even if the trace does not want their events, since a subscriber may come.
fn catches_mappings() -> bool {
    settings().is_some_and(|settings| settings.mmap_hook_mode == MmapHookMode::Patch)
}

fn caught() -> SyscallSet {
    let mapping_calls = mapping::CALLS.iter().filter(|_| catches_mappings());
    mapping_calls.fold(SyscallSet::default(), |numbers, &(number, _)| numbers.with(&[number]))
}

static IN_LIBC: LazyLock<SyscallHook> =
    LazyLock::new(|| SyscallHook { numbers: process::with_calls(caught()), handler: anywhere });
static ELSEWHERE: LazyLock<SyscallHook> = LazyLock::new(|| SyscallHook { numbers: caught(), handler: inline });
static IN_LOADER: LazyLock<SyscallHook> = LazyLock::new(|| SyscallHook {
    numbers: caught().with(&[libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mprotect]),
    handler: in_loader,
});

/// Patches the sites of a module, if it is one whose sites are wanted.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let (module, exports) = (&known.module, Exports::of(&known.module));
    // UCX overwrites libc's wrappers, and then makes some of their calls itself.
    let is_ucx = exports.soname().is_some_and(|name| name.starts_with(b"libucm.so"));
    let scan_all = settings().is_some_and(|settings| settings.scan_all_syscalls);
    let (watch, any_number): (&'static SyscallHook, _) = match known.owner {
        Owner::Libc => (&IN_LIBC, exports.function("syscall").map_or(0..0, |any| any.address..any.address + any.size)),
        Owner::Loader => (&IN_LOADER, 0..0),
        // A linked agent would catch its own calls.
        _ if catches_mappings() && (scan_all || is_ucx) && !modules::holds_agent(module) => {
            (&ELSEWHERE, module.range())
        }
        _ => return,
    };
    let sites = module.sites(&watch.numbers, &any_number);
    let maps_memory = known.owner == Owner::Loader || exports.function("mmap").is_some() && known.owner == Owner::Libc;
    if maps_memory
        && watch.numbers.contains(libc::SYS_mmap)
        && sites.iter().all(|site| site.number != Some(libc::SYS_mmap))
    {
        return fall_back(state, known, "its mmap is not where it is looked for".into());
    }
    for (index, site) in sites.into_iter().enumerate() {
        let (offset, maps) = (site.address - module.bias(), site.number.is_none_or(|number| caught().contains(number)));
        // SAFETY: the site is the module's, and each module comes here once.
        match unsafe { state.patcher.hook_site(module, site, watch, threads) } {
            Ok(()) => {}
            Err(refusal @ Refusal::System(_)) if index == 0 && maps_memory => {
                return fall_back(state, known, refusal.to_string());
            }
            Err(refusal) => {
                state.modules.misses_mappings |= maps;
                state.recorder.blind(format!(
                    "cannot patch the system call at {offset:#x} in {}, because {refusal}",
                    known.name()
                ));
            }
        }
    }
}

/// Goes over to imports, since none of the sites in libc or the loader can be patched.
fn fall_back(state: &mut State, known: &Known, cause: String) {
    state.modules.misses_mappings |= catches_mappings();
    let missed = if known.owner == Owner::Loader {
        modules::MISSES_LOADER.store(true, std::sync::atomic::Ordering::Relaxed);
        "its mappings are missed, and libraries are hooked only as their constructors run"
    } else {
        state.modules.misses_libc = true;
        "mapping calls are caught by relocation, which misses libc's own, and the programs that are run are not followed"
    };
    state.recorder.blind(format!("cannot patch the system calls in {}, because {cause}: {missed}", known.name()));
}

/// A thread that ends drops the pages of its stack from a little below its own frame. The agent's frames
/// may reach further down than that, so the call is cut short of them.
#[inline(always)]
fn sparing_own_frames(number: i64, mut arguments: [usize; 6]) -> [usize; 6] {
    const MARGIN_BYTES: usize = 8192;
    let lowest = (&raw const arguments as usize).wrapping_sub(MARGIN_BYTES).wrapping_sub(arguments[0]);
    if number == libc::SYS_madvise && arguments[2] as i32 == libc::MADV_DONTNEED && lowest < arguments[1] {
        arguments[1] = lowest & !(hook::page_size() - 1);
    }
    arguments
}

/// Makes a mapping call, for the trace and subscribers to hear of.
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn make(number: i64, call: &SystemCall) -> isize {
    // SAFETY: the program was about to make this call, and a subscriber that changes it answers for that.
    mapping::handle(
        number,
        &call.arguments,
        move || call.site(),
        Start::Site,
        move |arguments| unsafe { system_call(number, sparing_own_frames(number, *arguments)) },
    )
}

#[inline(never)]
unsafe fn make_any(call: &SystemCall) -> isize {
    // SAFETY: the program was about to make this call.
    unsafe { make(call.number(), call) }
}

unsafe extern "C-unwind" fn anywhere(call: &mut SystemCall) -> bool {
    // SAFETY: the program was about to make this call.
    let result = unsafe {
        match call.number() {
            // The two that programs make most get code of their own.
            libc::SYS_mmap => Some(make(libc::SYS_mmap, call)),
            libc::SYS_munmap => Some(make(libc::SYS_munmap, call)),
            number if calls::of_system_call(number).is_some() => Some(make_any(call)),
            _ => process::intercept(call),
        }
    };
    result.is_some_and(|result| call.finish(result))
}

/// Unlike libc's wrappers, the code around an inline system call may keep values in wide registers,
/// which subscribers use freely.
unsafe extern "C-unwind" fn inline(call: &mut SystemCall) -> bool {
    let mut result = 0;
    // SAFETY: the program was about to make this call.
    let mut work = || result = unsafe { make_any(call) };
    if hub::wants(mapping::KINDS) {
        crate::arch::keeping_vectors(&mut work)
    } else {
        work()
    }
    call.finish(result)
}

unsafe extern "C-unwind" fn in_loader(call: &mut SystemCall) -> bool {
    let (number, [address, size, prot, ..]) = (call.number(), call.arguments);
    match number {
        libc::SYS_mmap => modules::loader_maps(),
        libc::SYS_munmap => modules::loader_unmaps(address..address.saturating_add(size)),
        _ => {}
    }
    // SAFETY: the loader was about to make this call.
    let result = unsafe { if catches_mappings() { make_any(call) } else { system_call(number, call.arguments) } };
    if number == libc::SYS_mprotect && prot as i32 == libc::PROT_READ && result == 0 {
        modules::loader_has_relocated(address..address + size);
    }
    call.finish(result)
}
