//! Leaks a vector that grows deep inside the standard library.

mod shop {
    #[inline(never)]
    pub fn fill(count: u64) -> Vec<u64> {
        (0..count).filter(|item| item % 2 == 0).collect() // the leak
    }
}

fn main() {
    std::mem::forget(std::hint::black_box(shop::fill(std::hint::black_box(1 << 20))));
}
