//! A subscriber that is linked with one release's crate, and run with another's `libagent.so` preloaded. With
//! `--cfg today` it also tries what the first release lacks.

use std::hint::black_box;

use inject_agent::{Event, Events, Lock, Subscriber};

static HEARD: Lock<usize> = Lock::new(0);

fn main() -> Result<(), inject_agent::Error> {
    let _counting = Subscriber::new(Events::HEAP).subscribe_with(&HEARD, |heard, event| {
        *heard += usize::from(matches!(event, Event::Alloc { call: "malloc", size: 7402, .. }));
    })?;
    let _failing = Subscriber::new(Events::HEAP).priority(-1).intercept(|call| {
        #[cfg(today)]
        assert!(call.name() != "free" || !call.try_fail(12));
        if call.arguments()[0] == 7403 {
            call.fail(12);
        }
    })?;
    drop(black_box(Vec::<u8>::with_capacity(7402)));
    let has_failed = black_box(&mut Vec::<u8>::new()).try_reserve_exact(7403).is_err();
    let heard = *HEARD.lock();
    println!("{heard} event, failed: {has_failed}");

    #[cfg(today)]
    {
        println!("{}", inject_agent::call_stack(8).unwrap_err());
        println!("{}", Subscriber::new(Events::ALL).stacks(8).channel().unwrap_err());
        println!("{}", HEARD.try_lock_now().map(drop).unwrap_err());
    }
    // The first release would accept this, so a refusal shows whose hooks are in use.
    #[cfg(not(today))]
    println!(
        "refused: {}",
        inject_agent::attach(inject_agent::Function::At(main as *const () as usize + 1), |_| {}).is_err()
    );
    Ok(())
}
