//! Puts each kind of gate on a function of this very program, and sees which calls reach the listener.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use inject_hook::gate::{self, Allowance, Cost, Gate};
use inject_hook::symbols::Function;
use inject_hook::{Call, Hook, JumpTargets, Patcher, Preserve, Threads};

const FUNCTION_BYTES: usize = 16;
const PASSED: usize = 1;
const CAUGHT: usize = 2;

// Five functions that return `PASSED`.
std::arch::global_asm!(
    ".pushsection .text",
    ".balign 16",
    "gated_functions:",
    ".rept 5",
    #[cfg(target_arch = "x86_64")]
    "mov eax, {passed}",
    #[cfg(target_arch = "aarch64")]
    "mov x0, {passed}",
    "ret",
    ".balign 16",
    ".endr",
    ".popsection",
    passed = const PASSED,
);

unsafe extern "C" {
    fn gated_functions();
}

thread_local!(static ALLOWANCE: Cell<usize> = const { Cell::new(0) });

unsafe extern "C-unwind" fn catch(_: &Call) -> usize {
    CAUGHT
}

fn attach(patcher: &mut Patcher, index: usize, gate: Gate, preserve: Preserve) -> extern "C" fn(usize, usize) -> usize {
    let address = gated_functions as *const () as usize + index * FUNCTION_BYTES;
    let function = Function { address, size: FUNCTION_BYTES };
    let hook = Hook { gate: Some(gate), preserve, ..Hook::new(catch, 0) };
    // SAFETY: nothing is loaded meanwhile, and only this thread runs the function, which ignores its arguments.
    unsafe {
        let program = inject_hook::modules(|_| true).next().unwrap();
        patcher.attach(&program, function, &JumpTargets::scan(&program, [function]), hook, Threads::Absent).unwrap();
        std::mem::transmute(address)
    }
}

/// One test, because all gates open and close together.
#[test]
fn gates_pass_unwanted_calls_while_they_are_open() {
    const MARKED: usize = 0x7f12_3456_7890;
    const UNMARKED: usize = MARKED + 16;
    let patcher = &mut Patcher::new();
    // SAFETY: a program's own thread-local storage is static.
    let allowance = ALLOWANCE.with(|own| unsafe { Allowance::of(own) });
    let free = attach(patcher, 0, Gate::Unmarked, Preserve::Convention);
    let delete = attach(patcher, 1, Gate::Unmarked, Preserve::Everything);
    let malloc = attach(patcher, 2, Gate::Affordable(allowance, Cost::First), Preserve::Convention);
    let calloc = attach(patcher, 3, Gate::Affordable(allowance, Cost::Product), Preserve::Convention);
    let realloc = attach(patcher, 4, Gate::Both(allowance), Preserve::Convention);
    gate::mark(MARKED).store(1, Relaxed);

    let check = |expected: usize, allowance_left: usize| {
        ALLOWANCE.set(100);
        let unwanted = [free(UNMARKED, 0), delete(UNMARKED, 0), malloc(10, 0), calloc(4, 5), realloc(UNMARKED, 30)];
        assert_eq!(unwanted, [expected; 5]);
        let by_address = [free(MARKED, 0), delete(MARKED, 0), realloc(MARKED, 1), realloc(0, 1)];
        assert_eq!(by_address, [CAUGHT; 4]);
        let by_cost = [malloc(40, 0), calloc(8, 5), calloc(1 << 32, 1 << 32), realloc(UNMARKED, 40)];
        assert_eq!(by_cost, [CAUGHT; 4]);
        assert_eq!(ALLOWANCE.get(), allowance_left);
    };
    check(PASSED, 40);
    gate::close();
    check(CAUGHT, 100);
    gate::open();
    check(PASSED, 40);

    // A second listener on a gated function must see every call.
    attach(patcher, 0, Gate::Unmarked, Preserve::Convention);
    gate::close();
    gate::open();
    check(CAUGHT, 100);
}
