//! Watches a function of this program, by its name and by its address, and then replaces it.
//!
//!     cargo run --release -p inject-examples --example attach

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use inject_agent::{Error, Event, Function, Original};

#[inline(never)]
extern "C" fn area(width: usize, height: usize) -> usize {
    black_box(width) * black_box(height)
}

static AREA: Original<extern "C" fn(usize, usize) -> usize> = Original::new();
static WIDTHS: AtomicUsize = AtomicUsize::new(0);
static AREAS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn with_margin(width: usize, height: usize) -> usize {
    AREA.get()(width + 2, height + 2)
}

fn add_up(event: &Event) {
    match *event {
        Event::Enter { arguments: Some([width, ..]), .. } => _ = WIDTHS.fetch_add(width, Relaxed),
        Event::Exit { result: Some(area), .. } => _ = AREAS.fetch_add(area, Relaxed),
        _ => {}
    }
}

fn main() -> Result<(), Error> {
    let _region = inject_agent::region("the example");
    let area = black_box(area as extern "C" fn(usize, usize) -> usize);
    for function in ["attach::area".into(), Function::At(area as usize)] {
        let attached = inject_agent::attach(function, add_up)?;
        area(3, 4);
        drop(attached);
        area(100, 100);
        println!("widths {WIDTHS:?}, areas {AREAS:?}");
    }
    // SAFETY: the two have one signature, and this program can do with any result.
    let replaced = unsafe { inject_agent::replace("attach::area", with_margin as _, &AREA)? };
    println!("replaced: {}", area(3, 4));
    drop(replaced);
    println!("restored: {}", area(3, 4));
    if let Err(error) = inject_agent::attach("no_such_function", add_up) {
        println!("{error}");
    }
    Ok(())
}
