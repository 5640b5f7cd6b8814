//! A subscriber that makes the Nth call of one kind fail, to test a program's error paths.
//!
//!     cargo build --release -p inject-examples --example fail_nth
//!     FAIL=mmap:3 inject-run --subscriber target/release/examples/libfail_nth.so ./app

use std::error::Error;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use inject_agent::{Events, Subscriber, Subscription};

fn start() -> Result<Subscription, Box<dyn Error>> {
    let wanted = std::env::var("FAIL").unwrap_or_default();
    let (name, nth) = wanted.split_once(':').ok_or("FAIL must be CALL:N, such as malloc:10")?;
    let (name, nth, seen) = (name.trim().to_lowercase(), nth.trim().parse::<u64>()?, AtomicU64::new(0));
    Ok(Subscriber::new(Events::HEAP | Events::MAPPINGS).priority(-1).intercept(move |call| {
        if call.name() == name && seen.fetch_add(1, Relaxed) + 1 == nth {
            call.fail(libc::ENOMEM);
        }
    })?)
}

inject_agent::subscriber!(start);
