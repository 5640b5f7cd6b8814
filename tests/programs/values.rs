//! Calls functions with Rust's own kinds of value.

use std::hint::black_box;

#[inline(never)]
fn take_text(text: &str, after: i16) -> &str {
    &text[black_box(after) as usize..]
}

#[inline(never)]
fn take_others(owned: String, ratio: f32, maybe: Option<u32>, last: u64) -> u64 {
    black_box(owned).len() as u64 + u64::from(black_box(maybe).unwrap_or(0)) + black_box(ratio) as u64 + black_box(last)
}

fn main() {
    let text = take_text(black_box(&"hello world, and more"[..11]), black_box(6));
    println!("{}", take_others(text.into(), black_box(1.5), black_box(Some(10)), black_box(700)));
}
