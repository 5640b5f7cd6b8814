//! A cache of registered memory, as an RDMA library keeps: an entry must go before its pages do.
//!
//! Eight threads map, register and lose buffers while two others subscribe and unsubscribe. Each buffer
//! holds a serial number, and so does its entry. If the two ever differ, the entry was stale.
//!
//!     cargo run --release -p inject-examples --example registration_cache

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{ptr, thread};

use inject_agent::{Error, Event, Events, Lock, Subscriber};

const BUFFER_BYTES: usize = 256 << 10;
const ROUNDS: u64 = 5000;

/// By a buffer's address, the serial number that it held when it was registered.
static CACHE: Lock<BTreeMap<usize, u64>> = Lock::new(BTreeMap::new());
static SERIAL: AtomicU64 = AtomicU64::new(1);

fn invalidate(cache: &mut BTreeMap<usize, u64>, event: &Event) {
    if let Event::Unmap { address, size, .. } = *event {
        cache.extract_if(address.saturating_sub(BUFFER_BYTES - 1)..address + size, |_, _| true).for_each(drop);
    }
}

/// Fills a fresh buffer, and looks it up twice: the first must miss, and the second hit.
fn send(buffer: &mut u64) {
    *buffer = SERIAL.fetch_add(1, Relaxed);
    for _ in 0..2 {
        let registered = *CACHE.lock().entry(ptr::from_mut(buffer).addr()).or_insert(*buffer);
        assert_eq!(registered, *buffer, "a stale entry");
    }
}

fn use_buffers() {
    for round in 0..ROUNDS {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the range is this thread's from the `mmap` to the `munmap`.
        unsafe {
            let range = libc::mmap(ptr::null_mut(), BUFFER_BYTES, access, flags, -1, 0);
            assert_ne!(range, libc::MAP_FAILED);
            send(&mut *range.cast());
            libc::madvise(range, BUFFER_BYTES, libc::MADV_DONTNEED);
            send(&mut *range.cast());
            // The event of a thread that holds the lock waits for it to let go, and still comes before any lookup.
            let _held = (round % 4 == 0).then(|| CACHE.lock());
            libc::munmap(range, BUFFER_BYTES);
        }
        // A block of this size has a mapping of its own, which `free` gives back.
        send(&mut vec![0; BUFFER_BYTES / 8][0]);
    }
}

fn main() -> Result<(), Error> {
    // SAFETY: it only sets a threshold.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, BUFFER_BYTES as i32 / 2) };
    let _subscription = Subscriber::new(Events::UNMAP).subscribe_with(&CACHE, invalidate)?;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let visitor =
                        inject_agent::subscribe(Events::MAPPINGS | Events::HEAP, |event| drop(format!("{event:?}")));
                    thread::yield_now();
                    drop(visitor.unwrap());
                }
            });
        }
        let finished = [(); 8].map(|()| scope.spawn(use_buffers)).map(|worker| worker.join());
        done.store(true, Relaxed);
        assert!(finished.iter().all(Result::is_ok));
    });
    let left = CACHE.lock().len();
    println!("{} buffers, no stale entry, {left} left", SERIAL.load(Relaxed) - 1);
    Ok(())
}
