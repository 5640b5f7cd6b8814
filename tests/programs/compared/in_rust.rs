//! Recursion, a method and a generic function, for a comparison with another tracer.

mod app {
    use std::hint::black_box;

    pub struct Counter(pub i64);

    impl Counter {
        #[inline(never)]
        pub fn add(&mut self, amount: i32) -> i64 {
            self.0 += i64::from(twice(amount));
            self.0
        }
    }

    #[inline(never)]
    fn twice<T: Copy + std::ops::Add<Output = T>>(value: T) -> T {
        black_box(value) + value
    }

    #[inline(never)]
    fn fibonacci(n: u32) -> u64 {
        if n < 2 { twice(u64::from(n)) } else { black_box(fibonacci(n - 1)) + black_box(fibonacci(n - 2)) }
    }

    #[inline(never)]
    fn scale(ratio: f64, times: i32) -> f64 {
        twice(ratio) * f64::from(times)
    }

    #[inline(never)]
    pub fn run(counter: &mut Counter, round: i32) -> i64 {
        counter.add(-round) + fibonacci(round.unsigned_abs()) as i64 + scale(f64::from(round) / 4.0, round) as i64
    }
}

fn main() {
    let mut counter = app::Counter(0);
    for round in 0..9 {
        std::hint::black_box(app::run(&mut counter, std::hint::black_box(round)));
    }
}
