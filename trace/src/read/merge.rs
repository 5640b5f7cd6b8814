//! Interleaves the rings of all images by time, for finished and growing traces alike.
//!
//! A finished trace adds all its [`Input`]s and runs the merge once, with no [`Limit`]. A growing trace adds to its
//! inputs between runs, and limits each run to the time up to which they are known to be whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::ffi::CStr;
use std::sync::Arc;

use super::calls::Visit;
use super::dispatch::{Dispatch, Origin};
use super::event::split_record;
use super::fetch::{Fetcher, Pending};
use super::index::{Image, Piece, Store};
use super::reading::Reading;
use super::timeline::{Scale, nanoseconds};
use crate::chunk::Span;

/// Sorts after every record.
const END_OF_TIME: u64 = u64::MAX;

/// One ring's records that have not been shown. Only a ring that is being read has any of them in memory.
pub struct RingReader {
    origin: Origin,
    /// Pieces that have not been requested from the fetcher, by position.
    queued: VecDeque<Piece>,
    /// The ring position after the last piece that was added.
    queued_end: u64,
    /// The pieces before `queued`, which have been requested.
    requested: VecDeque<(Span, Pending)>,
    /// The piece that is being read, and the index in it of the next record.
    words: Vec<u64>,
    next_word: usize,
    /// The ring position after `words`.
    position: u64,
    /// The position at which the ring ends, if a seal has said so.
    pub end: Option<u64>,
}

impl RingReader {
    fn new(mut origin: Origin, number: u32) -> Self {
        origin.ring = number;
        Self {
            origin,
            queued: VecDeque::new(),
            queued_end: 0,
            requested: VecDeque::new(),
            words: Vec::new(),
            next_word: 0,
            position: 0,
            end: None,
        }
    }

    /// Adds a piece, unless it only repeats earlier ones. Returns the position up to which the ring has been added.
    pub fn add(&mut self, piece: Piece) -> u64 {
        if piece.span.words > 0 && piece.span.end() > self.queued_end {
            self.queued_end = piece.span.end();
            self.queued.push_back(piece);
        }
        self.queued_end
    }

    /// A stamp that is not after the next record's. Finding it loads nothing.
    fn next_stamp(&self) -> Option<u64> {
        let loaded = self.words.get(self.next_word + 1).copied();
        let requested = self.requested.front().map(|(span, _)| span.first_stamp);
        loaded.or(requested).or(self.queued.front().map(|piece| piece.span.first_stamp))
    }

    /// Replaces `words` with the next records, and says whether there were any.
    fn load_next(&mut self, events: &Arc<CStr>, fetcher: &mut Fetcher) -> bool {
        self.words = Vec::new();
        self.next_word = 0;
        loop {
            while self.requested.len() <= fetcher.read_ahead()
                && let Some(piece) = self.queued.pop_front()
            {
                self.requested.push_back((piece.span, fetcher.fetch(events, piece)));
            }
            let Some((span, pending)) = self.requested.pop_front() else { return false };
            let start = span.position;
            let end = span.end().min(self.end.unwrap_or(u64::MAX));
            // Pieces overlap where two drainers have stored the same words.
            let Some(words) = pending.wait().filter(|_| end > self.position.max(start)) else { continue };
            self.origin.has_gap |= start > self.position;
            self.words = words;
            self.words.truncate((end - start) as usize);
            self.next_word = self.position.saturating_sub(start) as usize;
            self.position = end;
            return true;
        }
    }

    /// Shows the loaded records up to the time `until`. Returns the time of the first one that is left.
    #[inline(always)]
    fn show_loaded<E>(
        &mut self,
        until: u64,
        scale: Scale,
        images: &[Image],
        dispatch: &mut Dispatch,
        visit: &mut impl Visit<E>,
    ) -> Result<Option<u64>, E> {
        let mut rest = &self.words[self.next_word..];
        while let Some((head, stamp, operands)) = split_record(&mut rest) {
            let time = scale.fine(stamp);
            if time > until {
                self.next_word = self.words.len() - rest.len() - head.words();
                return Ok(Some(time));
            }
            dispatch.record(images, &mut self.origin, head, nanoseconds(time), operands, visit)?;
        }
        self.origin.has_gap |= !rest.is_empty();
        Ok(None)
    }

    /// Whether records were missing or damaged. It holds only once all pieces have been read.
    fn has_gap(&self) -> bool {
        self.origin.has_gap || self.end.is_some_and(|end| self.position < end)
    }
}

/// When an image ends.
#[derive(Clone, Copy)]
pub enum End {
    /// It may still get records.
    NotYet,
    /// At this stamp, or after its last record if that is later.
    At(u64),
    /// It was never sealed, so it lasts as long as the trace.
    WithTheTrace,
}

/// What one image has still to show.
pub struct Input {
    origin: Origin,
    events: Arc<CStr>,
    rings: BTreeMap<u32, RingReader>,
    /// With their stamps.
    pub readings: VecDeque<(u64, Reading)>,
    pub scale: Scale,
    pub end: End,
}

impl Input {
    /// The ring with this number.
    pub fn ring(&mut self, number: u32) -> &mut RingReader {
        self.rings.entry(number).or_insert_with(|| RingReader::new(self.origin, number))
    }

    /// The offset in the events file of the first chunk that has still to be fetched.
    pub fn first_queued_chunk(&self) -> Option<u64> {
        let offset = |piece: &Piece| if let Store::Chunk(offset) = piece.store { Some(offset) } else { None };
        self.rings.values().filter_map(|ring| ring.queued.iter().find_map(offset)).min()
    }
}

/// One of an image's sequences, each of which is in time order already.
enum Sequence<'a> {
    Ring(&'a mut RingReader, &'a Arc<CStr>),
    Readings(&'a mut VecDeque<(u64, Reading)>),
    /// It has no events, and keeps its image open until its time.
    End,
}

/// A sequence, during one run.
struct Cursor<'a> {
    sequence: Sequence<'a>,
    scale: Scale,
    /// Its image's index among the run's [`Progress`].
    input: usize,
}

/// How far an image has come in one run.
struct Progress {
    origin: Origin,
    /// The image ends when none of its sequences is left.
    sequences_left: usize,
    has_gap: bool,
}

/// Whose turn comes when. In a tie the earlier cursor goes first, because an image's first ring defines what the others refer to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    time: u64,
    cursor: usize,
}

/// Where a run stops.
#[derive(Clone, Copy)]
pub struct Limit {
    /// Nothing later than this [`Scale::fine`] time is shown.
    pub watermark: u64,
    /// The run stops early once it has loaded this many words of records.
    pub words: usize,
}

impl Limit {
    pub const NONE: Self = Self { watermark: END_OF_TIME, words: usize::MAX };
}

/// The images that have not ended, and the state that turns their records into events.
#[derive(Default)]
pub struct Merge {
    inputs: BTreeMap<usize, Input>,
    pub dispatch: Dispatch,
}

impl Merge {
    /// Adds the image at this index of `images`, whose chunks are in the file `events`.
    pub fn add(&mut self, images: &[Image], image: usize, events: &CStr) -> &mut Input {
        self.inputs.entry(image).or_insert(Input {
            origin: self.dispatch.origin(images, image),
            events: events.into(),
            rings: BTreeMap::new(),
            readings: VecDeque::new(),
            scale: Scale::default(),
            end: End::NotYet,
        })
    }

    /// An image's input, until its end has been shown.
    pub fn input(&mut self, image: usize) -> Option<&mut Input> {
        self.inputs.get_mut(&image)
    }

    /// Shows `visit` the events in time order. Returns whether it reached the watermark.
    pub fn run<E>(
        &mut self,
        images: &[Image],
        fetcher: &mut Fetcher,
        limit: Limit,
        mut visit: impl Visit<E>,
    ) -> Result<bool, E> {
        let dispatch = &mut self.dispatch;
        let Schedule { mut cursors, mut turns, mut progress } = Schedule::of(self.inputs.values_mut());
        let mut words_loaded = 0;
        let mut next_turn = turns.pop();
        while let Some(Reverse(turn)) = next_turn.filter(|Reverse(turn)| turn.time <= limit.watermark) {
            let until = turns.peek().map_or(limit.watermark, |Reverse(rival)| {
                limit.watermark.min(rival.time - u64::from(rival.cursor < turn.cursor))
            });
            let Cursor { ref mut sequence, scale, input } = cursors[turn.cursor];
            let resumes_at = match sequence {
                Sequence::Ring(ring, events) => match ring.show_loaded(until, scale, images, dispatch, &mut visit)? {
                    Some(time) => Some(time),
                    None if words_loaded >= limit.words => {
                        ring.next_word = ring.words.len();
                        break;
                    }
                    None if ring.load_next(events, fetcher) => {
                        words_loaded += ring.words.len();
                        Some(turn.time)
                    }
                    None => {
                        progress[input].has_gap |= ring.has_gap();
                        None
                    }
                },
                Sequence::Readings(readings) => {
                    while let Some((stamp, reading)) = readings.pop_front_if(|(stamp, _)| scale.fine(*stamp) <= until) {
                        let time_ns = nanoseconds(scale.fine(stamp));
                        dispatch.emit(progress[input].origin, time_ns, reading.what(), &mut visit)?;
                    }
                    readings.front().map(|&(stamp, _)| scale.fine(stamp))
                }
                Sequence::End => None,
            };
            next_turn = match resumes_at {
                Some(time) => Some(push_and_pop(&mut turns, Reverse(Turn { time, ..turn }))),
                None => {
                    let image = &mut progress[input];
                    image.sequences_left -= 1;
                    if image.sequences_left == 0 {
                        let time_ns = if turn.time == END_OF_TIME { 0 } else { nanoseconds(turn.time) };
                        dispatch.end_image(images, image.origin, image.has_gap, time_ns, &mut visit)?;
                    }
                    turns.pop()
                }
            };
        }
        for ended in progress.iter().filter(|image| image.sequences_left == 0) {
            self.inputs.remove(&ended.origin.image);
        }
        Ok(next_turn.is_none_or(|Reverse(turn)| turn.time > limit.watermark))
    }
}

/// The sequences of all inputs, each with its first turn.
struct Schedule<'a> {
    cursors: Vec<Cursor<'a>>,
    turns: BinaryHeap<Reverse<Turn>>,
    progress: Vec<Progress>,
}

impl<'a> Schedule<'a> {
    fn of(inputs: impl Iterator<Item = &'a mut Input>) -> Self {
        let mut schedule = Self { cursors: Vec::new(), turns: BinaryHeap::new(), progress: Vec::new() };
        for (input, Input { origin, events, rings, readings, scale, end }) in inputs.enumerate() {
            // The end counts even if it is not known yet, so that the image stays open.
            schedule.progress.push(Progress { origin: *origin, sequences_left: rings.len() + 2, has_gap: false });
            let mut add = |time: u64, sequence| {
                schedule.turns.push(Reverse(Turn { time, cursor: schedule.cursors.len() }));
                schedule.cursors.push(Cursor { sequence, scale: *scale, input });
            };
            for ring in rings.values_mut() {
                add(ring.next_stamp().map_or(0, |stamp| scale.fine(stamp)), Sequence::Ring(ring, events));
            }
            add(0, Sequence::Readings(readings));
            match *end {
                End::NotYet => {}
                End::At(stamp) => add(scale.fine(stamp), Sequence::End),
                End::WithTheTrace => add(END_OF_TIME, Sequence::End),
            }
        }
        schedule
    }
}

/// A push followed by a pop, at the cost of one of them.
#[inline(always)]
fn push_and_pop<T: Ord>(heap: &mut BinaryHeap<T>, item: T) -> T {
    match heap.peek_mut() {
        Some(mut top) if *top > item => std::mem::replace(&mut *top, item),
        _ => item,
    }
}
