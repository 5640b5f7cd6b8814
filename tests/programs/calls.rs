//! Makes a known number of calls, and panics through some.

use std::hint::black_box;

#[inline(never)]
fn leaf(x: u64) -> u64 {
    black_box(x) ^ 5
}

#[inline(never)]
fn step(x: u64) -> u64 {
    assert!(black_box(x) % 100 != 99);
    leaf(x) + leaf(x + 1)
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    println!("{}", (0..1000).filter(|&x| std::panic::catch_unwind(|| black_box(step(x))).is_err()).count());
}
