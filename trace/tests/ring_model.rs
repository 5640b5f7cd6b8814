//! Checks the ring under the interleavings and weak-memory outcomes that loom can produce.

use loom::sync::atomic;
use loom::thread;

#[expect(dead_code, reason = "the model leaves out what carries no records")]
#[path = "../src/ring.rs"]
mod ring;

use ring::{Control, Producer, Ring};

const WORDS: usize = 2;

/// What a drainer has stored: positions, and the words that it found there.
type Stored = Vec<(u64, u64)>;

fn with_ring(preemptions: usize, check: fn(Ring<'static, WORDS>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let parts = Box::into_raw(Box::new((Control::default(), std::array::from_fn(|_| atomic::AtomicU64::new(0)))));
        // SAFETY: `check` joins its threads, so nothing uses the parts when they are dropped.
        unsafe {
            check(Ring::new(&(*parts).0, &(*parts).1));
            drop(Box::from_raw(parts));
        }
    });
}

fn word_at(position: u64) -> u64 {
    position + 100
}

/// A drainer that `dies` has stored its words, and never says so.
fn drain(ring: Ring<'_, WORDS>, dies: bool) -> Stored {
    let mut copy = [0; WORDS];
    let (position, words) = ring.peek(&mut copy);
    if !dies {
        ring.release(position + words.len() as u64);
    }
    (position..).zip(words.iter().copied()).collect()
}

/// Pushes one more word than the ring holds, and drains it when it is full, as the agent does.
fn produce(ring: Ring<'_, WORDS>) -> Stored {
    let mut producer = Producer::new(ring);
    let mut stored = Stored::new();
    for position in 0..=WORDS as u64 {
        while !producer.push_quickly(|| [word_at(position)]) && !producer.push([word_at(position)], &[]) {
            stored.extend(drain(producer.ring(), false));
        }
    }
    stored
}

fn check_whole(ring: Ring<'_, WORDS>, stored: &[Stored]) {
    let mut stored = [stored.concat(), drain(ring, false)].concat();
    stored.sort_unstable();
    stored.dedup();
    assert_eq!(stored, Vec::from_iter((0..=WORDS as u64).map(|position| (position, word_at(position)))));
}

#[test]
fn every_word_is_stored_as_it_was_pushed_whoever_drains() {
    with_ring(3, |ring| {
        let launcher = thread::spawn(move || [drain(ring, false), drain(ring, false)].concat());
        check_whole(ring, &[produce(ring), launcher.join().unwrap()]);
    });
}

#[test]
fn a_drainer_may_die_before_it_releases() {
    with_ring(2, |ring| {
        let drainers = [true, false].map(|dies| thread::spawn(move || drain(ring, dies)));
        let own = produce(ring);
        let [first, second] = drainers.map(|drainer| drainer.join().unwrap());
        check_whole(ring, &[own, first, second]);
    });
}

#[test]
fn a_record_is_seen_whole_or_not_at_all() {
    with_ring(3, |ring| {
        let launcher = thread::spawn(move || drain(ring, false));
        assert!(Producer::new(ring).push([7], &[8]));
        assert!(matches!(launcher.join().unwrap()[..], [] | [(0, 7), (1, 8)]));
    });
}

#[test]
fn a_staged_record_is_seen_only_with_a_later_one_and_never_once_taken_back() {
    with_ring(3, |ring| {
        let launcher = thread::spawn(move || drain(ring, false));
        let mut producer = Producer::new(ring);
        assert!(producer.stage([7], &[]) && producer.stage([8], &[]) && producer.retract(1, |[word]| word == 8));
        assert!(producer.push([9], &[]) && !producer.retract(1, |[_]| true));
        assert!(matches!(launcher.join().unwrap()[..], [] | [(0, 7), (1, 9)]));
    });
}

#[test]
fn one_of_two_recovers_the_token_and_its_old_holder_cannot_free_it() {
    with_ring(3, |ring| {
        let stalled = ring.take_token(1, None).unwrap();
        let rival = thread::spawn(move || ring.take_token(2, Some(1)).map(std::mem::forget).is_ok());
        let won = ring.take_token(3, Some(1)).map(std::mem::forget).is_ok();
        assert_ne!(won, rival.join().unwrap());
        drop(stalled);
        assert_eq!(ring.take_token(4, None).err(), Some(if won { 3 } else { 2 }));
    });
}

#[test]
fn a_ring_that_has_become_zeros_under_a_drainer_has_no_words_to_store() {
    with_ring(3, |ring| {
        // The drainer gives back the room of what it had copied before.
        ring.release(2);
        assert_eq!(ring.peek(&mut [0; 4]), (2, &[][..]));
    });
}
