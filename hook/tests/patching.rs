//! Patches functions of this very program, and calls them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use inject_hook::symbols::Function;
use inject_hook::{Call, Hook, JumpTargets, Listener, Patcher, Refusal, Threads};

const FUNCTIONS: usize = 2000;
/// Odd on x86-64, so that the functions start at many alignments.
const STRIDE: usize = if cfg!(target_arch = "x86_64") { 33 } else { 8 };

// Each function returns its argument plus its index. On x86-64 the even ones start with one long instruction,
// and the odd ones with several short ones that cannot be undone, and have no unwind entries to find padding by.
std::arch::global_asm!(
    ".pushsection .text",
    ".balign 4096",
    "many_functions:",
    ".set index, 0",
    ".rept {count}",
    #[cfg(target_arch = "x86_64")]
    ".if index % 2; push rbx; push rbp; pop rbp; pop rbx; .endif; .byte 0xb8; .long index; add rax, rdi",
    #[cfg(target_arch = "aarch64")]
    "add x0, x0, index",
    "ret",
    ".set index, index + 1",
    ".org many_functions + index * {stride}, 0xcc",
    ".endr",
    ".balign 4096",
    ".popsection",
    count = const FUNCTIONS,
    stride = const STRIDE,
);

unsafe extern "C" {
    fn many_functions();
}

fn function(index: usize) -> Function {
    Function { address: many_functions as *const () as usize + index * STRIDE, size: STRIDE }
}

fn call(index: usize, argument: usize) -> usize {
    // SAFETY: each of the functions has this signature.
    let function: extern "C" fn(usize) -> usize = unsafe { std::mem::transmute(function(index).address) };
    function(argument)
}

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

/// Multiplies the result by its context.
unsafe extern "C-unwind" fn multiply(call: &Call) -> usize {
    CAUGHT.fetch_add(1, Relaxed);
    // SAFETY: the function takes one integer.
    unsafe { call.forward() * call.context() }
}

fn attach(
    patcher: &mut Patcher,
    targets: &JumpTargets,
    index: usize,
    factor: usize,
    threads: Threads,
) -> Result<&'static Listener, Refusal> {
    let hook = Hook::new(multiply, factor);
    // SAFETY: nothing is loaded meanwhile, and the function is the program's and was scanned for.
    unsafe { patcher.attach(&inject_hook::modules(|_| true).next().unwrap(), function(index), targets, hook, threads) }
}

/// One test, because two patchers would change the protection of the same pages.
#[test]
fn functions_are_patched_under_running_threads_and_share_their_patches() {
    // SAFETY: nothing is loaded meanwhile.
    let program = unsafe { inject_hook::modules(|_| true) }.next().unwrap();
    let mut patcher = Patcher::new();
    let targets = JumpTargets::scan(&program, (0..FUNCTIONS).map(function));
    let next = AtomicUsize::new(0);
    let done = AtomicBool::new(false);
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let index = next.load(Relaxed);
                    (0..100).for_each(|argument| assert_eq!(call(index, argument), index + argument));
                }
            });
        }
        let patch = |index: usize| {
            next.store(index, Relaxed);
            attach(&mut patcher, &targets, index, 1, Threads::Running).map(drop)
        };
        let outcomes = (0..FUNCTIONS).map(patch).collect();
        done.store(true, Relaxed);
        outcomes
    });
    assert!(CAUGHT.swap(0, Relaxed) > 0);
    let can_patch = |index: &usize| index.is_multiple_of(2) || cfg!(target_arch = "aarch64");
    for (index, outcome) in outcomes.into_iter().enumerate() {
        assert_eq!((outcome, call(index, 5)), (if can_patch(&index) { Ok(()) } else { Err(Refusal::Live) }, index + 5));
    }
    assert_eq!(CAUGHT.load(Relaxed), (0..FUNCTIONS).filter(can_patch).count());

    let [double, triple] = [2, 3].map(|factor| attach(&mut patcher, &targets, 1, factor, Threads::Absent).unwrap());
    assert_eq!(call(1, 9), 60);
    double.detach();
    assert_eq!(call(1, 9), 30);
    triple.detach();
    assert_eq!(call(1, 9), 10);
}
