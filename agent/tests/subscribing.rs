//! The Rust API, linked into a process that has threads by the time it first subscribes. The tests share
//! that process, so each knows its own events by a size that no other uses.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hint::black_box;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::{ptr, thread};

use inject_agent::{Call, Error, Event, Events, Function, Lock, Subscriber, Subscription, call_stack, subscribe};

const PAGE: usize = 4096;

fn map(size: usize) -> *mut c_void {
    // SAFETY: a new mapping.
    unsafe { libc::mmap(ptr::null_mut(), size, libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) }
}

fn unmap(range: *mut c_void, size: usize) -> i32 {
    // SAFETY: each test unmaps only what it has mapped, and keeps no reference into it.
    unsafe { libc::munmap(range, size) }
}

fn is_loss_of(event: &Event, wanted: usize) -> bool {
    matches!(*event, Event::Unmap { size, .. } if size == wanted)
}

fn on_loss_of(size: usize, callback: impl Fn() + Send + Sync + 'static) -> Subscription {
    subscribe(Events::UNMAP, move |event| _ = is_loss_of(event, size).then(&callback)).unwrap()
}

fn on_call(
    name: &'static str,
    size: usize,
    priority: i32,
    callback: impl Fn(&mut Call) + Send + Sync + 'static,
) -> Subscription {
    let subscriber = Subscriber::new(Events::MAPPINGS | Events::HEAP).priority(priority);
    subscriber
        .intercept(move |call| {
            _ = (call.name() == name && call.arguments()[..2].contains(&size)).then(|| callback(call))
        })
        .unwrap()
}

#[test]
fn lower_priorities_run_first_and_negative_ones_before_the_call() {
    static ORDER: Lock<Vec<(&str, bool)>> = Lock::new(Vec::new());
    let note = |(name, priority)| {
        on_call("mmap", 101 * PAGE, priority, move |call| ORDER.lock().push((name, call.result().is_some())))
    };
    let _subscriptions = [("d", 7), ("b", -1), ("e", 7), ("c", 0), ("a", i32::MIN)].map(note);
    map(101 * PAGE);
    let order = ORDER.lock().clone();
    assert_eq!(order, [("a", false), ("b", false), ("c", true), ("d", true), ("e", true)]);
}

#[test]
fn a_call_can_be_failed_changed_or_answered() {
    let _failing = on_call("mmap", 102 * PAGE, -1, |call| call.fail(libc::EPERM));
    assert_eq!(
        (map(102 * PAGE), std::io::Error::last_os_error().raw_os_error()),
        (libc::MAP_FAILED, Some(libc::EPERM))
    );

    static ANNOUNCED: AtomicBool = AtomicBool::new(false);
    let _listening = on_loss_of(104 * PAGE, || ANNOUNCED.store(true, SeqCst));
    // SAFETY: the test's range is that long.
    let _widening = on_call("munmap", 103 * PAGE, -1, |call| unsafe { call.arguments_mut()[1] = 104 * PAGE });
    assert!(unmap(map(105 * PAGE), 103 * PAGE) == 0 && ANNOUNCED.load(SeqCst));

    // SAFETY: the test only looks at the result.
    let _answering = on_call("malloc", 106_001, -1, |call| unsafe { call.set_result(0x1230) });
    // SAFETY: the answer is never used as a block.
    assert_eq!(black_box(unsafe { libc::malloc(106_001) }).addr(), 0x1230);
}

#[test]
fn a_callback_within_free_may_allocate_free_and_hand_its_memory_out() {
    static NAMES: Lock<(Vec<String>, BTreeMap<usize, String>)> = Lock::new((Vec::new(), BTreeMap::new()));
    static FREED: AtomicUsize = AtomicUsize::new(0);
    let mut from_program = vec![String::with_capacity(107_001)];
    let doomed = from_program[0].as_ptr().addr();
    std::mem::swap(&mut NAMES.lock().0, &mut from_program);
    let _counting = subscribe(Events::FREE, move |event| {
        FREED.fetch_add(matches!(*event, Event::Free { address, .. } if address == doomed).into(), SeqCst);
    });
    let within_free = |(old, new): &mut (Vec<String>, BTreeMap<_, _>), event: &Event| {
        if matches!(*event, Event::Unmap { size, .. } if size >> 20 == 107) {
            old.clear();
            old.resize(1000, "grown".into());
            new.extend((0..10_000).map(|key| (key, key.to_string())));
            new.insert(0, FREED.load(SeqCst).to_string());
        }
    };
    let _subscription = Subscriber::new(Events::UNMAP).subscribe_with(&NAMES, within_free).unwrap();
    drop(black_box(vec![0u8; 107 << 20]));
    let (mut old, new) = std::mem::take(&mut *NAMES.lock());
    old.resize(100_000, String::new());
    assert_eq!((&*old[999], &*new[&9999], &*new[&0]), ("grown", "9999", "0"));
    while FREED.load(SeqCst) == 0 {
        thread::yield_now();
    }
}

#[test]
fn a_holders_events_wait_for_it_to_let_go() {
    static LOSSES: Lock<usize> = Lock::new(0);
    let count = |losses: &mut usize, event: &Event| *losses += usize::from(is_loss_of(event, 108 * PAGE));
    let _subscription = Subscriber::new(Events::UNMAP).subscribe_with(&LOSSES, count).unwrap();
    let (start, started) = mpsc::channel();
    let rival = thread::spawn(move || started.recv().map(|()| *LOSSES.lock()));
    let held = LOSSES.lock();
    unmap(map(108 * PAGE), 108 * PAGE);
    start.send(()).unwrap();
    let while_held = *held;
    drop(held);
    assert_eq!((while_held, rival.join().unwrap()), (0, Ok(1)));
}

#[test]
fn a_panic_ends_only_its_subscription() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let _panicking = on_loss_of(109 * PAGE, || panic!("call {}", CALLS.fetch_add(100, SeqCst)));
    let _sound = on_loss_of(109 * PAGE, || _ = CALLS.fetch_add(1, SeqCst));
    assert_eq!([(); 2].map(|()| unmap(map(109 * PAGE), 109 * PAGE)), [0, 0]);
    assert_eq!(CALLS.load(SeqCst), 102);
}

#[test]
fn unsubscribing_waits_for_other_threads_and_drops_the_callback() {
    let stage = Arc::new(AtomicUsize::new(0));
    let inner = stage.clone();
    let subscription = on_loss_of(110 * PAGE, move || {
        inner.store(1, SeqCst);
        thread::sleep(std::time::Duration::from_millis(100));
        inner.store(2, SeqCst);
    });
    thread::spawn(|| unmap(map(110 * PAGE), 110 * PAGE));
    while stage.load(SeqCst) == 0 {
        thread::yield_now();
    }
    drop(subscription);
    assert_eq!((stage.load(SeqCst), Arc::strong_count(&stage)), (2, 1));
}

#[test]
fn a_callback_may_end_its_own_subscription() {
    static OWN: Lock<Option<Subscription>> = Lock::new(None);
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let subscription = on_loss_of(111 * PAGE, || {
        CALLS.fetch_add(1, SeqCst);
        OWN.lock().take();
    });
    *OWN.lock() = Some(subscription);
    (0..2).for_each(|_| _ = unmap(map(111 * PAGE), 111 * PAGE));
    assert_eq!(CALLS.load(SeqCst), 1);
}

#[test]
fn a_replay_has_the_ranges_that_came_before() {
    let (range, seen) = (map(112 * PAGE).addr(), Arc::new(Lock::new(0)));
    let count = move |seen: &mut u32, event: &Event| {
        *seen += u32::from(
            matches!(*event, Event::Map { call: "existing", address, size, .. } if (address..address + size).contains(&range)),
        );
    };
    let _subscription = Subscriber::new(Events::MAP).replay().subscribe_with(seen.clone(), count).unwrap();
    let seen = *seen.lock();
    assert_eq!(seen, 1);
}

#[test]
fn a_failed_realloc_takes_its_free_back() {
    let (subscription, records) = Subscriber::new(Events::HEAP).channel().unwrap();
    let mut block = black_box(vec![0u8; 10]);
    assert!(block.try_reserve_exact(113 << 50).is_err());
    drop(subscription);
    let own = |event: &Event| matches!(*event, Event::Free { address, .. } | Event::AllocFailed { kept: Some(address), .. } if address == block.as_ptr().addr());
    let events: Vec<_> = records.iter().map(|record| record.event).filter(own).collect();
    assert!(matches!(events[..], [.., Event::Free { call: "realloc", .. }, Event::AllocFailed { .. }]), "{events:?}");
}

#[test]
fn a_slow_asynchronous_subscriber_gets_every_event_in_order() {
    let ((resume, resumed), (sizes, received)) = (mpsc::channel::<()>(), mpsc::channel());
    let subscription = Subscriber::new(Events::ALLOC).spawn(move |record| {
        let _ = resumed.recv();
        if let Event::Alloc { size: size @ 114_000..114_100, .. } = record.event {
            sizes.send(size).unwrap();
        }
    });
    let made = (0..100_000).map(|index| 114_000 + index % 100);
    made.clone().for_each(|size| drop(black_box(Vec::<u8>::with_capacity(size))));
    drop(resume);
    drop(subscription.unwrap());
    assert!(received.iter().eq(made));
}

#[test]
fn a_holder_may_subscribe_with_a_replay_and_other_callbacks_can_tell_that_it_holds() {
    static RANGES: Lock<usize> = Lock::new(0);
    static REFUSED: AtomicBool = AtomicBool::new(false);
    let _plain = on_loss_of(115 * PAGE, || REFUSED.store(RANGES.try_lock().is_none(), SeqCst));
    let held = RANGES.lock();
    let subscription = Subscriber::new(Events::MAP).replay().subscribe_with(&RANGES, |ranges, _| *ranges += 1);
    unmap(map(115 * PAGE), 115 * PAGE);
    drop(held);
    let ranges = *RANGES.lock();
    assert!(subscription.is_ok() && ranges > 10 && REFUSED.load(SeqCst));
}

#[test]
fn asynchronous_subscribers_do_not_feed_each_other() {
    static HEARD: AtomicUsize = AtomicUsize::new(0);
    let echo = |record: inject_agent::Record| {
        if let Event::Alloc { size: 116_001, .. } = record.event {
            HEARD.fetch_add(1, SeqCst);
            black_box(vec![0u8; 116_001]);
        }
    };
    let subscriptions = [(); 2].map(|()| Subscriber::new(Events::ALLOC).spawn(echo).unwrap());
    black_box(vec![0u8; 116_001]);
    drop(subscriptions);
    assert_eq!(HEARD.load(SeqCst), 2);
}

#[test]
fn only_the_start_of_a_function_can_be_attached_to() {
    #[inline(never)]
    extern "C" fn triple(value: u64) -> u64 {
        black_box(value) * 3
    }
    for offset in 1..6 {
        let refusal = inject_agent::attach(Function::At(triple as *const () as usize + offset), |_| {}).unwrap_err();
        assert!(refusal.to_string().contains("says that a function starts there"), "{refusal}");
    }
    assert_eq!(triple(5), 15);
}

#[test]
fn try_lock_now_never_waits() {
    static VALUE: Lock<()> = Lock::new(());
    static STAGE: AtomicUsize = AtomicUsize::new(0);
    let wait_for = |stage| {
        while STAGE.load(SeqCst) != stage {
            thread::yield_now();
        }
    };
    // The hooks go in first, since installing them waits for the holder.
    let _subscription = subscribe(Events::UNMAP, |_| {}).unwrap();
    let holder = thread::spawn(move || {
        let _held = VALUE.lock();
        let is_refused = matches!(VALUE.try_lock_now(), Err(Error::Busy));
        STAGE.store(1, SeqCst);
        wait_for(2);
        is_refused
    });
    wait_for(1);
    let is_refused = matches!(VALUE.try_lock_now(), Err(Error::Busy));
    STAGE.store(2, SeqCst);
    assert!(holder.join().unwrap() && is_refused);
    // The other tests take the lock too, now and then.
    while VALUE.try_lock_now().is_err() {
        thread::yield_now();
    }
}

#[test]
fn try_fail_says_whether_the_call_will_fail() {
    static ANSWERS: Lock<Vec<bool>> = Lock::new(Vec::new());
    let try_fail = |call: &mut Call| ANSWERS.lock().push(call.try_fail(libc::ENOMEM));
    let block = black_box(Vec::<u8>::with_capacity(117_000));
    let address = block.as_ptr().addr();
    let _subscriptions = [
        on_call("malloc", 117_001, -1, try_fail),
        on_call("malloc", 117_002, 0, try_fail),
        on_call("free", address, -1, try_fail),
    ];
    let failed = [117_001, 117_002].map(|size| black_box(&mut Vec::<u8>::new()).try_reserve_exact(size).is_err());
    drop(block);
    let answers = ANSWERS.lock().clone();
    assert_eq!((failed, &answers[..3]), ([true, false], &[true, false, false][..]));
}

/// Calls `malloc` and `free`, and returns the addresses of the frames outside this function, by libc's unwinder.
#[inline(never)]
fn allocate_and_backtrace(size: usize) -> Vec<usize> {
    let mut frames = [ptr::null_mut(); 8];
    // SAFETY: the block is freed once, and the array has room for that many frames.
    unsafe {
        libc::free(black_box(libc::malloc(size)));
        libc::backtrace(frames.as_mut_ptr(), 8);
    }
    frames[1..].iter().map(|return_address| return_address.addr() - 1).collect()
}

/// The first address of the module that an address is in.
fn module_of(address: usize) -> usize {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` only fills it in.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address as *const c_void, &mut found);
        found.dli_fbase.addr()
    }
}

/// Whether the frames in this program are one in `allocate_and_backtrace`, and then those that it has returned.
fn is_stack_of(stack: &[inject_agent::Frame], outer: &[usize]) -> bool {
    let start = allocate_and_backtrace as *const () as usize;
    let is_in_program = |address: &usize| module_of(*address) == module_of(start);
    let own = Vec::from_iter(stack.iter().map(|frame| frame.address).filter(is_in_program));
    own.len() > outer.len() && (start..start + 200).contains(&own[0]) && own[1..].starts_with(outer)
}

#[test]
fn a_call_stack_has_the_programs_frames_and_none_of_the_linked_agents() {
    static STACKS: Lock<Vec<Vec<inject_agent::Frame>>> = Lock::new(Vec::new());
    let _subscription = Subscriber::new(Events::ALL)
        .subscribe_with(&STACKS, |stacks, event| {
            if matches!(*event, Event::Alloc { size, .. } | Event::Map { size, .. } if size >> 20 == 118) {
                stacks.push(call_stack(32).unwrap());
            }
        })
        .unwrap();
    let outer = allocate_and_backtrace(118 << 20);
    let stacks = STACKS.lock().clone();
    // The allocator's `mmap` comes first, with a hook's frames between the allocator's and the program's.
    assert!(stacks.len() == 2 && stacks.iter().all(|stack| is_stack_of(stack, &outer)), "{stacks:x?} {outer:x?}");
    assert_eq!(stacks[1][1].address, outer[0]);
    assert_eq!(call_stack(32).unwrap(), []);
}

#[test]
fn records_have_stacks_if_asked_even_when_the_event_was_queued() {
    static HELD: Lock<()> = Lock::new(());
    for depth in [0, 9] {
        let (subscription, records) = Subscriber::new(Events::UNMAP).stacks(depth).channel().unwrap();
        let direct = allocate_and_backtrace(119 << 20);
        let held = HELD.lock();
        unmap(map(119 << 20), 119 << 20);
        drop(held);
        drop(subscription);
        let own =
            records.iter().filter(|record| matches!(record.event, Event::Unmap { size, .. } if size >> 20 == 119));
        let stacks = Vec::from_iter(own.map(|record| record.stack));
        assert_eq!(Vec::from_iter(stacks.iter().map(Vec::len)), [depth; 2]);
        assert!(depth == 0 || is_stack_of(&stacks[0], &direct[..4]), "{stacks:x?}");
        assert!(depth == 0 || stacks[1].iter().any(|frame| frame.address == direct[1]), "{stacks:x?}");
    }
}
