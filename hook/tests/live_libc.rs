//! Patches the heap functions and system calls of the real C and C++ libraries, while other threads use them.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use inject_hook::symbols::Exports;
use inject_hook::{Call, Hook, JumpTargets, Module, Patcher, SyscallHook, SyscallSet, SystemCall, Threads};

const HEAP_FUNCTIONS: [&str; 10] = [
    "malloc",
    "free",
    "calloc",
    "realloc",
    "reallocarray",
    "posix_memalign",
    "aligned_alloc",
    "memalign",
    "valloc",
    "pvalloc",
];
/// A size that only `use_heap` asks for.
const SIZE: usize = 7001;

static CALLS_WITH_SIZE: AtomicUsize = AtomicUsize::new(0);
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Its context is the place of the argument that holds a size.
unsafe extern "C-unwind" fn count_call(call: &Call) -> usize {
    CALLS_WITH_SIZE.fetch_add(usize::from(call.arguments[call.context()] == SIZE), Relaxed);
    // SAFETY: each of the functions takes at most three integers.
    unsafe { call.forward() }
}

unsafe extern "C-unwind" fn count_mapping(call: &mut SystemCall) -> bool {
    MAPPINGS.fetch_add(usize::from(call.number() == libc::SYS_munmap && call.arguments[1] == SIZE), Relaxed);
    false
}

fn library(name: &str) -> Module {
    // SAFETY: nothing is loaded or unloaded meanwhile.
    let mut modules = unsafe { inject_hook::modules(|_| true) };
    modules.find(|module| Exports::of(module).soname() == Some(name.as_bytes())).unwrap()
}

fn use_heap(new: extern "C" fn(usize) -> usize, delete: extern "C" fn(usize)) {
    delete(new(SIZE));
    // SAFETY: each block and mapping is used within its size, and freed once.
    unsafe {
        libc::free(black_box(std::ptr::null_mut()));
        let block = black_box(libc::calloc(1, SIZE)).cast::<u8>();
        assert_eq!(block.add(SIZE - 1).replace(7), 0);
        let block = black_box(libc::realloc(block.cast(), 2 * SIZE)).cast::<u8>();
        assert_eq!(block.add(SIZE - 1).read(), 7);
        libc::free(block.cast());
        let mut aligned = std::ptr::null_mut();
        assert_eq!(libc::posix_memalign(&mut aligned, 256, 64), 0);
        assert!((black_box(aligned) as usize).is_multiple_of(256));
        libc::free(aligned);
        let mapping = libc::mmap(std::ptr::null_mut(), SIZE, 0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        assert_eq!(libc::munmap(mapping, SIZE), 0);
    }
}

/// Returns a line for each function that is refused.
fn patch_functions(patcher: &mut Patcher, module: &Module, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let exports = Exports::of(module);
    let symbols = Vec::from_iter(exports.functions().filter(|symbol| is_wanted(str::from_utf8(symbol.name).unwrap())));
    assert!(symbols.len() >= HEAP_FUNCTIONS.len());
    let targets = JumpTargets::scan(module, symbols.iter().map(|symbol| symbol.function));
    let refused = symbols.iter().filter_map(|symbol| {
        let hook = Hook::new(count_call, usize::from(symbol.name == b"calloc"));
        // SAFETY: the function is the module's and was scanned for, and the handler suits any of them.
        let refusal = unsafe { patcher.attach(module, symbol.function, &targets, hook, Threads::Running) }.err()?;
        Some(format!("{}: {refusal}", symbol.name.escape_ascii()))
    });
    refused.collect()
}

/// Returns a line for each system-call site that is refused.
fn patch_sites(patcher: &mut Patcher, libc: &Module) -> Vec<String> {
    use libc::*;
    let numbers = SyscallSet::default()
        .with(&[SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_shmat, SYS_shmdt])
        .with(&[SYS_clone, SYS_clone3, SYS_execve, SYS_execveat, SYS_exit_group, SYS_wait4, SYS_waitid])
        .with(&[SYS_rt_sigaction, SYS_set_robust_list]);
    let hook = Box::leak(Box::new(SyscallHook { numbers, handler: count_mapping }));
    let any_call = Exports::of(libc).function("syscall").unwrap();
    let refused = libc.sites(&numbers, &(any_call.address..any_call.address + any_call.size)).into_iter();
    let refused = refused.filter_map(|site| {
        let name = format!("system call {:?} at {:#x}", site.number, site.address - libc.bias());
        // SAFETY: the site is libc's, and comes here once.
        let refusal = unsafe { patcher.hook_site(libc, site, hook, Threads::Running) }.err()?;
        Some(format!("{name}: {refusal}"))
    });
    refused.collect()
}

#[test]
fn every_heap_function_and_system_call_is_patched_under_running_threads() {
    // SAFETY: the library's constructors are harmless.
    assert!(!unsafe { libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_NOW) }.is_null());
    let libc = library("libc.so.6");
    let cxx = library("libstdc++.so.6");
    let [new, delete] = ["_Znwm", "_ZdlPv"].map(|name| Exports::of(&cxx).function(name).unwrap().address);
    // SAFETY: these are the signatures of `operator new` and `operator delete`.
    let use_heap = || unsafe {
        use_heap(
            std::mem::transmute::<usize, extern "C" fn(usize) -> usize>(new),
            std::mem::transmute::<usize, extern "C" fn(usize)>(delete),
        )
    };
    let done = AtomicBool::new(false);
    let refusals = std::thread::scope(|scope| {
        let started = std::sync::Arc::new(std::sync::Barrier::new(4));
        for _ in 0..3 {
            let started = started.clone();
            let done = &done;
            scope.spawn(move || {
                started.wait();
                while !done.load(Relaxed) {
                    use_heap();
                }
            });
        }
        started.wait();
        let patcher = &mut Patcher::new();
        let is_operator = |name: &str| ["_Znwm", "_Znam", "_ZdlPv", "_ZdaPv"].iter().any(|stem| name.starts_with(stem));
        let refusals = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let sites = patch_sites(patcher, &libc);
            let in_libc = patch_functions(patcher, &libc, |name| HEAP_FUNCTIONS.contains(&name));
            [sites, in_libc, patch_functions(patcher, &cxx, is_operator)].concat()
        }));
        done.store(true, Relaxed);
        refusals.unwrap()
    });
    assert_eq!(refusals, [""; 0]);
    CALLS_WITH_SIZE.store(0, Relaxed);
    MAPPINGS.store(0, Relaxed);
    use_heap();
    // `new`, the `malloc` that it calls, and `calloc`.
    assert_eq!(CALLS_WITH_SIZE.load(Relaxed), 3);
    assert_eq!(MAPPINGS.load(Relaxed), 1);
}
