//! Decides which system-call sites to patch, and routes their calls.

use std::sync::LazyLock;

use hook::symbols::Exports;
use hook::{Numbers, SystemCall, Threads, Watch, system_call};
use trace::record::Owner;
use trace::settings::{Events, MmapHookMode};

use crate::modules::{self, Known};
use crate::stack::Start;
use crate::start::settings;
use crate::state::State;
use crate::{calls, mapping, process};

fn records_mappings() -> bool {
    settings()
        .is_some_and(|settings| settings.events.contains(Events::MAP) && settings.mmap_hook_mode == MmapHookMode::Patch)
}

fn recorded() -> Numbers {
    let mapping_calls = mapping::CALLS.iter().filter(|_| records_mappings());
    mapping_calls.fold(Numbers::default(), |numbers, &(number, _)| numbers.with(&[number]))
}

static IN_LIBC: LazyLock<Watch> =
    LazyLock::new(|| Watch { numbers: process::with_calls(recorded()), handler: anywhere });
static ELSEWHERE: LazyLock<Watch> = LazyLock::new(|| Watch { numbers: recorded(), handler: anywhere });
static IN_LOADER: LazyLock<Watch> = LazyLock::new(|| Watch {
    numbers: recorded().with(&[libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mprotect]),
    handler: in_loader,
});

/// Patches the sites of a module, if it is one whose sites are wanted.
pub fn patch(state: &mut State, known: &Known, threads: Threads) {
    let (module, exports) = (&known.module, Exports::of(&known.module));
    // UCX overwrites libc's wrappers, and then makes some of their calls itself.
    let is_ucx = exports.soname().is_some_and(|name| name.starts_with(b"libucm.so"));
    let scan_all = settings().is_some_and(|settings| settings.scan_all_syscalls);
    let (watch, any_number): (&'static Watch, _) = match known.owner {
        Owner::Libc => (&IN_LIBC, exports.function("syscall").map_or(0..0, |any| any.address..any.address + any.size)),
        Owner::Loader => (&IN_LOADER, 0..0),
        _ if records_mappings() && (scan_all || is_ucx) => (&ELSEWHERE, module.range()),
        _ => return,
    };
    let sites = module.sites(&watch.numbers, &any_number);
    let maps_memory = known.owner == Owner::Loader || exports.function("mmap").is_some() && known.owner == Owner::Libc;
    if maps_memory
        && watch.numbers.contains(libc::SYS_mmap)
        && sites.iter().all(|site| site.number != Some(libc::SYS_mmap))
    {
        state.recorder.blind(format!("cannot find the mmap system call in {}", known.name()));
    }
    for site in sites {
        let offset = site.address - module.bias();
        // SAFETY: the site is the module's, and each module comes here once.
        if let Err(refusal) = unsafe { state.patcher.watch(module, site, watch, threads) } {
            state
                .recorder
                .blind(format!("cannot patch the system call at {offset:#x} in {}, because {refusal}", known.name()));
        }
    }
}

/// Makes a mapping call, and records it if that is wanted.
unsafe fn make(call: &SystemCall) -> isize {
    let (number, arguments) = (call.number(), call.arguments);
    // SAFETY: the program was about to make this call.
    let make = || unsafe { system_call(number, arguments) };
    if records_mappings() { mapping::record(number, arguments, call.site(), Start::Site, make) } else { make() }
}

unsafe extern "C-unwind" fn anywhere(call: &mut SystemCall) -> bool {
    // SAFETY: the program was about to make this call.
    let result = unsafe {
        if calls::of_system_call(call.number()).is_some() { Some(make(call)) } else { process::intercept(call) }
    };
    result.is_some_and(|result| call.finish(result))
}

unsafe extern "C-unwind" fn in_loader(call: &mut SystemCall) -> bool {
    let (number, [address, size, prot, ..]) = (call.number(), call.arguments);
    match number {
        libc::SYS_mmap => modules::loader_maps(),
        libc::SYS_munmap => modules::loader_unmaps(address..address.saturating_add(size)),
        _ => {}
    }
    // SAFETY: the loader was about to make this call.
    let result = unsafe { make(call) };
    if number == libc::SYS_mprotect && prot as i32 == libc::PROT_READ && result == 0 {
        modules::loader_has_relocated(address..address + size);
    }
    call.finish(result)
}
