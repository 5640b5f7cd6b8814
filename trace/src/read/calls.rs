//! Pairs each exit with its entry, by stack pointer, and turns them into events that nest.
//!
//! The agent records an exit even for a call that is unwound. So a call that is skipped without an exit must be on a
//! coroutine's stack. It counts as suspended, and as resumed when it or a call within it ends, on any thread.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::event::{Callee, Event, Leaving, Mark, What};
use crate::message::{Definition, Function};
use crate::values::{Signature, Values};

/// Calls whose frames are further apart are not known to be on one stack. Being wrong only moves time
/// between a call and its caller.
const SAME_STACK_BYTES: u64 = 16 << 10;
/// How many definitions in a row a damaged trace may lack. The bound keeps a bad number from costing memory.
const MAX_MISSING: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Frame {
    /// 0 for a region, which stays on its thread whatever the calls around it do.
    stack_pointer: u64,
    callee: usize,
}

impl Frame {
    fn is_within(self, outer: Self) -> bool {
        (1..SAME_STACK_BYTES).contains(&outer.stack_pointer.wrapping_sub(self.stack_pointer))
    }
}

/// One thread's open calls, outermost first.
struct Track {
    image: usize,
    tid: u32,
    frames: Vec<Frame>,
}

#[derive(Clone, Copy)]
struct Suspended {
    frame: Frame,
    caller: Option<Frame>,
    track: usize,
}

/// What a number stands for in an image.
#[derive(Clone)]
struct Defined {
    callee: usize,
    signature: Option<Arc<Signature>>,
}

#[derive(Default)]
pub struct Calls {
    callees: Vec<Callee>,
    by_function: HashMap<Function, usize>,
    /// For each image, by number.
    numbers: Vec<Vec<Option<Defined>>>,
    tracks: Vec<Track>,
    by_thread: BTreeMap<(usize, u32), usize>,
    /// By image and stack pointer.
    suspended: BTreeMap<(usize, u64), Suspended>,
    /// Whether the tracks of an image that has ended are given to later threads.
    pub reuses_tracks: bool,
    free_tracks: Vec<usize>,
}

/// A consumer of events.
pub trait Visit<E>: FnMut(&Event<'_>) -> Result<(), E> {}

impl<E, V: FnMut(&Event<'_>) -> Result<(), E>> Visit<E> for V {}

/// Where events go, and the time that they get.
struct Out<'a, V> {
    visit: &'a mut V,
    time_ns: u64,
    /// The values of the record that is being applied.
    values: Option<&'a Values<'a>>,
}

impl Calls {
    pub fn track(&mut self, image: usize, tid: u32) -> usize {
        self.numbers.resize(self.numbers.len().max(image + 1), Vec::new());
        *self.by_thread.entry((image, tid)).or_insert_with(|| {
            let track = Track { image, tid, frames: Vec::new() };
            let Some(free) = self.free_tracks.pop() else {
                self.tracks.push(track);
                return self.tracks.len() - 1;
            };
            self.tracks[free] = track;
            free
        })
    }

    pub fn define(&mut self, image: usize, Definition { number, function, signature }: Definition) {
        let index = *self.by_function.entry(function).or_insert_with_key(|function| {
            self.callees.push(Callee { index: self.callees.len(), function: function.clone() });
            self.callees.len() - 1
        });
        if let Some(numbers) = self.numbers.get_mut(image).filter(|known| (number as usize) < known.len() + MAX_MISSING)
        {
            numbers.resize(numbers.len().max(number as usize + 1), None);
            numbers[number as usize] = Some(Defined { callee: index, signature: signature.map(Arc::new) });
        }
    }

    /// Shows `visit` the events for one entry or exit record.
    #[inline(always)]
    pub fn apply<E>(&mut self, track: usize, mark: Mark<'_>, time_ns: u64, visit: &mut impl Visit<E>) -> Result<(), E> {
        let Track { image, frames, .. } = &self.tracks[track];
        let Some(&Some(Defined { callee, ref signature })) = self.numbers[*image].get(mark.number as usize) else {
            return Ok(());
        };
        let signature = signature.clone();
        let values = signature.as_ref().map(|signature| Values { signature, words: mark.values });
        let out = &mut Out { visit, time_ns, values: values.as_ref() };
        let frame = Frame { stack_pointer: mark.stack_pointer, callee };
        match (mark.exit, frames.last()) {
            (Some(how), Some(&innermost)) if innermost == frame => self.pop(track, how, out),
            (Some(how), _) => self.leave_out_of_turn(track, frame, how, out),
            (None, innermost) => {
                if !self.suspended.is_empty()
                    || innermost.is_some_and(|outer| outer.stack_pointer < frame.stack_pointer)
                {
                    self.enter_out_of_turn(track, frame, out)?;
                }
                self.push(track, frame, false, out)
            }
        }
    }

    /// Ends the calls that are open in an image.
    pub fn end<E>(&mut self, image: usize, time_ns: u64, visit: &mut impl Visit<E>) -> Result<(), E> {
        let out = &mut Out { visit, time_ns, values: None };
        let dropped = Vec::from_iter(self.suspended.extract_if((image, 0)..(image + 1, 0), |_, _| true));
        dropped.into_iter().try_for_each(|(_, call)| self.drop_suspended(call, out))?;
        for (_, track) in Vec::from_iter(self.by_thread.extract_if((image, 0)..(image + 1, 0), |_, _| true)) {
            while !self.tracks[track].frames.is_empty() {
                self.pop(track, Leaving::Ended, out)?;
            }
            self.tracks[track].frames = Vec::new();
            self.free_tracks.extend(self.reuses_tracks.then_some(track));
        }
        if let Some(numbers) = self.numbers.get_mut(image) {
            *numbers = Vec::new();
        }
        Ok(())
    }

    #[inline(always)]
    fn push<E>(
        &mut self,
        track: usize,
        frame: Frame,
        resumed: bool,
        out: &mut Out<'_, impl Visit<E>>,
    ) -> Result<(), E> {
        let Track { image, tid, ref mut frames } = self.tracks[track];
        frames.push(frame);
        let Frame { stack_pointer, callee } = frame;
        let arguments = out.values.filter(|_| !resumed);
        let what = What::Enter { callee: &self.callees[callee], resumed, stack_pointer, arguments };
        (out.visit)(&Event { image, tid, track, time_ns: out.time_ns, what })
    }

    #[inline(always)]
    fn pop<E>(&mut self, track: usize, how: Leaving, out: &mut Out<'_, impl Visit<E>>) -> Result<(), E> {
        let Track { image, tid, ref mut frames } = self.tracks[track];
        let Some(Frame { stack_pointer, callee }) = frames.pop() else { return Ok(()) };
        let result = out.values.filter(|values| how == Leaving::Returned && !values.words.is_empty());
        let what = What::Leave { callee: &self.callees[callee], how, stack_pointer, result };
        (out.visit)(&Event { image, tid, track, time_ns: out.time_ns, what })
    }

    fn drop_suspended<E>(&mut self, call: Suspended, out: &mut Out<'_, impl Visit<E>>) -> Result<(), E> {
        self.push(call.track, call.frame, true, out)?;
        self.pop(call.track, Leaving::Unwound, out)
    }

    /// Suspends all but the first `keep` calls of a track, and then ends the innermost if `ending` says how.
    /// Regions are resumed at once, because they stay on their thread. So are all the calls if a region is what ends.
    fn cut<E>(
        &mut self,
        track: usize,
        keep: usize,
        ending: Option<Leaving>,
        out: &mut Out<'_, impl Visit<E>>,
    ) -> Result<(), E> {
        let Track { image, ref frames, .. } = self.tracks[track];
        let cut = frames[keep..].to_vec();
        let all_stay = ending.is_some() && frames[keep - 1].stack_pointer == 0;
        cut.iter().try_for_each(|_| self.pop(track, Leaving::Suspended, out))?;
        ending.map_or(Ok(()), |how| self.pop(track, how, out))?;
        let mut outer = None;
        for frame in cut {
            if frame.stack_pointer == 0 || all_stay {
                self.push(track, frame, true, out)?;
                continue;
            }
            let call = Suspended { frame, caller: outer.replace(frame).filter(|&outer| frame.is_within(outer)), track };
            let replaced = self.suspended.insert((image, frame.stack_pointer), call);
            replaced.map_or(Ok(()), |dead| self.drop_suspended(dead, out))?;
        }
        Ok(())
    }

    /// Deals with an entry that is not simply within the innermost call.
    #[inline(never)]
    fn enter_out_of_turn<E>(&mut self, track: usize, frame: Frame, out: &mut Out<'_, impl Visit<E>>) -> Result<(), E> {
        let Track { image, ref frames, .. } = self.tracks[track];
        let innermost = frames.iter().rfind(|outer| outer.stack_pointer != 0);
        if innermost.is_some_and(|outer| outer.stack_pointer < frame.stack_pointer)
            && let Some(caller) = frames.iter().rposition(|&outer| frame.is_within(outer))
        {
            self.cut(track, caller + 1, None, out)?;
        }
        // A suspended call with the same stack pointer has been overwritten, and will never return.
        self.suspended.remove(&(image, frame.stack_pointer)).map_or(Ok(()), |dead| self.drop_suspended(dead, out))
    }

    /// Deals with the exit of a call that is not its thread's innermost. An exit with no entry is dropped.
    #[inline(never)]
    fn leave_out_of_turn<E>(
        &mut self,
        track: usize,
        frame: Frame,
        how: Leaving,
        out: &mut Out<'_, impl Visit<E>>,
    ) -> Result<(), E> {
        let image = self.tracks[track].image;
        let place = |track: usize| self.tracks[track].frames.iter().rposition(|&open| open == frame);
        if let Some(place) = place(track) {
            return self.cut(track, place + 1, Some(how), out);
        }
        // The call may still be open on the thread that its coroutine has left, if that thread has had no event since.
        let mut others = self.by_thread.range((image, 0)..(image + 1, 0)).map(|(_, &other)| other);
        if frame.stack_pointer != 0
            && !self.suspended.contains_key(&(image, frame.stack_pointer))
            && let Some((other, place)) = others.find_map(|other| Some((other, place(other)?)))
        {
            let callers =
                self.tracks[other].frames[..=place].windows(2).rev().take_while(|pair| pair[1].is_within(pair[0]));
            self.cut(other, place - callers.count(), None, out)?;
        }
        let mut chain = Vec::new();
        let mut next = Some(frame);
        while let Some(frame) = next
            && let Some(call) = self.suspended.get(&(image, frame.stack_pointer)).filter(|call| call.frame == frame)
        {
            next = call.caller;
            self.suspended.remove(&(image, frame.stack_pointer));
            chain.push(frame);
        }
        chain.iter().rev().try_for_each(|&frame| self.push(track, frame, true, out))?;
        if chain.is_empty() { Ok(()) } else { self.pop(track, how, out) }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_records_come_to_events_that_nest_and_to_one_exit_for_each_entry(
            records in prop::collection::vec((0..3u32, 1..4u32, 0..6u64, any::<bool>()), 0..200),
        ) {
            let mut calls = Calls::default();
            let mut stacks = vec![Vec::new(); 3];
            let mut open = [0; 3];
            let mut visit = |event: &Event<'_>| {
                match event.what {
                    What::Enter { callee, resumed, .. } => {
                        stacks[event.tid as usize].push(callee.index);
                        open[callee.index] += i32::from(!resumed);
                    }
                    What::Leave { callee, how, .. } => {
                        assert_eq!(stacks[event.tid as usize].pop(), Some(callee.index));
                        open[callee.index] -= i32::from(how != Leaving::Suspended);
                    }
                    _ => unreachable!(),
                }
                Ok::<_, Infallible>(())
            };
            calls.track(0, 0);
            for number in 1..4 {
                calls.define(0, Definition { number, function: Function { name: number.to_string(), ..Function::default() }, signature: None });
            }
            for (tid, number, place, enters) in records {
                let track = calls.track(0, tid);
                let exit = (!enters).then_some(Leaving::Returned);
                let Ok(()) = calls.apply(track, Mark { number, stack_pointer: place * 10_000, exit, values: &[] }, 0, &mut visit);
            }
            let Ok(()) = calls.end(0, 0, &mut visit);
            prop_assert_eq!((stacks.concat(), open), (vec![], [0; 3]));
        }
    }
}
