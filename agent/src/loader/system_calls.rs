//! Patches the system-call sites that sources want, and routes each call to its source's handler.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hook::symbols::Exports;
use hook::{Refusal, SyscallHook, SyscallSet, SystemCall, Threads};
use trace::record::Owner;

use super::classify::holds_agent;
use super::modules::patcher;
use super::source::{SyscallHandler, sources};
use crate::record;
use crate::record::modules::LoadedModule;
use crate::sys::lock::{Guarded, Held};
use crate::sys::settings::settings;
use crate::sys::{arch, foreign};

/// System calls have numbers below this.
const NUMBERS: usize = 512;

/// The handler for each system call, by number.
pub struct Routes([Option<SyscallHandler>; NUMBERS]);

impl Routes {
    pub(super) fn for_code_of(owner: Owner) -> Self {
        Self(std::array::from_fn(|number| {
            sources().find_map(|source| source.system_call_handler(number as i64, owner))
        }))
    }

    /// The calls that have a handler.
    pub(super) fn numbers(&self) -> SyscallSet {
        let handled = (0..).zip(&self.0).filter(|(_, handler)| handler.is_some());
        handled.fold(SyscallSet::default(), |set, (number, _)| set.with(&[number]))
    }

    /// Runs a call's handler. Returns its result, or `None` if it is still to be made.
    ///
    /// # Safety
    ///
    /// The program must be about to make the call.
    #[inline(always)]
    pub(super) unsafe fn route(&self, call: &SystemCall) -> Option<isize> {
        if !foreign::is_native() {
            return pass_on(call.number());
        }
        // SAFETY: the program is about to make the call, and the handler is the one for its number.
        unsafe { self.0[call.number() as usize % NUMBERS]?(call) }
    }
}

/// Leaves a foreign thread's call to its site, and counts an event as lost unless the call is known to cause none.
#[cold]
fn pass_on(number: i64) -> Option<isize> {
    use libc::*;
    let silent = [SYS_exit_group, SYS_wait4, SYS_waitid, SYS_rt_sigaction, SYS_set_robust_list, SYS_prctl];
    if !silent.contains(&number) && !arch::SET_THREAD_POINTER.contains(&number) {
        record::count_foreign();
    }
    None
}

/// Defines the hook for the sites in the code of an `Owner`.
macro_rules! hook_for {
    ($owner:expr) => {{
        static ROUTES: LazyLock<Routes> = LazyLock::new(|| Routes::for_code_of($owner));
        unsafe extern "C-unwind" fn handler(call: &mut SystemCall) -> bool {
            // SAFETY: a patched site calls this in place of its system call.
            unsafe { ROUTES.route(call) }.is_some_and(|result| call.finish(result))
        }
        LazyLock::new(|| SyscallHook { numbers: ROUTES.numbers(), handler })
    }};
}

static IN_LIBC: LazyLock<SyscallHook> = hook_for!(Owner::Libc);
static ELSEWHERE: LazyLock<SyscallHook> = hook_for!(Owner::Program);

static MISSES_LIBC: AtomicBool = AtomicBool::new(false);
static MISSES_LOADER: AtomicBool = AtomicBool::new(false);
/// The number of each site that could not be patched, or `None` where that could be any.
static UNPATCHED: Guarded<Vec<Option<i64>>> = Guarded::new(Vec::new());

/// The number of each site that libc has.
static IN_LIBC_FOUND: Guarded<Vec<i64>> = Guarded::new(Vec::new());

/// Whether libc makes a call at a site of its own. Since glibc 2.41 the calls that can be cancelled share one, which must
/// stay as it is: the signal that cancels a thread looks at where the thread is.
pub fn libc_has_site(held: Held<'_>, number: i64) -> bool {
    IN_LIBC_FOUND.borrow(held).contains(&number)
}

/// Whether none of libc's sites could be patched.
pub fn misses_libc() -> bool {
    MISSES_LIBC.load(Relaxed)
}

/// Whether none of the dynamic loader's sites could be patched.
pub(super) fn misses_loader() -> bool {
    MISSES_LOADER.load(Relaxed)
}

/// Whether a site that could make one of the calls that `is_wanted` is not patched.
pub fn misses_any(held: Held<'_>, is_wanted: impl Fn(i64) -> bool) -> bool {
    UNPATCHED.borrow(held).iter().any(|number| number.is_none_or(&is_wanted))
}

/// Forgets which sites could not be patched.
pub(super) fn reset(held: Held<'_>) {
    UNPATCHED.borrow_mut(held).clear();
    MISSES_LIBC.store(false, Relaxed);
    MISSES_LOADER.store(false, Relaxed);
}

/// Patches the sites of libc, and of other modules if the settings ask for that.
pub(super) fn patch(held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
    let module = &loaded.module;
    let exports = Exports::of(module);
    if loaded.owner == Owner::Libc {
        let syscall =
            exports.function("syscall").map_or(0..0, |function| function.address..function.address + function.size);
        return patch_sites(held, loaded, &IN_LIBC, &syscall, threads);
    }
    // UCX overwrites libc's wrappers, and then makes some of their calls itself.
    let is_ucx = exports.soname().is_some_and(|name| name.starts_with(b"libucm.so"));
    let scans_all = settings().is_some_and(|settings| settings.scan_all_syscalls);
    // A linked agent would catch its own calls.
    if (scans_all || is_ucx)
        && !holds_agent(module)
        && (0..NUMBERS as i64).any(|number| ELSEWHERE.numbers.contains(number))
    {
        patch_sites(held, loaded, &ELSEWHERE, &module.range(), threads);
    }
}

/// Patches a module's sites for the calls of `hook`, and those within `any_number` whose call is known only at run time.
/// Call it once for a module.
pub(super) fn patch_sites(
    held: Held<'_>,
    loaded: &LoadedModule,
    hook: &'static SyscallHook,
    any_number: &Range<usize>,
    threads: Threads,
) {
    let module = &loaded.module;
    let sites = module.sites(&hook.numbers, any_number);
    let has_mmap =
        loaded.owner == Owner::Loader || loaded.owner == Owner::Libc && Exports::of(module).function("mmap").is_some();
    if has_mmap && hook.numbers.contains(libc::SYS_mmap) && sites.iter().all(|site| site.number != Some(libc::SYS_mmap))
    {
        return fall_back(held, loaded, "its mmap is not where it is looked for");
    }
    if loaded.owner == Owner::Libc {
        IN_LIBC_FOUND.borrow_mut(held).extend(sites.iter().filter_map(|site| site.number));
    }
    for (index, site) in sites.into_iter().enumerate() {
        let offset = site.address - module.bias();
        let number = site.number;
        // SAFETY: the site is the module's, and each module comes here once.
        match unsafe { patcher(held).hook_site(module, site, hook, threads) } {
            Ok(()) => {}
            Err(refusal @ Refusal::System(_)) if index == 0 && has_mmap => {
                return fall_back(held, loaded, &refusal.to_string());
            }
            Err(refusal) => {
                UNPATCHED.borrow_mut(held).push(number);
                let reason =
                    format!("cannot patch the system call at {offset:#x} in {}, because {refusal}", loaded.path());
                record::mark_incomplete(held, reason);
            }
        }
    }
}

/// Has the sources hook imports instead, since none of the sites in libc or the loader can be patched.
fn fall_back(held: Held<'_>, loaded: &LoadedModule, cause: &str) {
    UNPATCHED.borrow_mut(held).push(None);
    let consequence = if loaded.owner == Owner::Loader {
        MISSES_LOADER.store(true, Relaxed);
        "its mappings are missed, and libraries are hooked only as their constructors run"
    } else {
        MISSES_LIBC.store(true, Relaxed);
        "mapping calls are caught by relocation, which misses libc's own, and the programs that are run are not followed"
    };
    let reason = format!("cannot patch the system calls in {}, because {cause}: {consequence}", loaded.path());
    record::mark_incomplete(held, reason);
}
