//! Interleaves the rings of all images by time. Only rings that are under way have chunks in memory.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::dispatch::{Author, Dispatch};
use super::event::{Event, What, split_record};
use super::fetch::{Fetcher, Pending};
use super::index::{Image, Piece, Source};
use super::timeline::nanoseconds;
use crate::residency::Residency;

const NEVER: u64 = u64::MAX;

/// A place in one ring's records.
struct Cursor<'a> {
    author: Author,
    source: &'a Source,
    pieces: &'a [Piece],
    /// The pieces before those, which have been asked for.
    ahead: VecDeque<(&'a Piece, Pending)>,
    /// The ring position that the next piece should start at, and the one at which the ring ends.
    position: u64,
    end: u64,
    words: Vec<u64>,
    read: usize,
    readings: &'a [(u64, Residency)],
}

impl<'a> Cursor<'a> {
    /// Loads the next records, and says whether there were any.
    fn refill(&mut self, fetcher: &Fetcher<'a>) -> bool {
        loop {
            while self.ahead.len() <= fetcher.pieces_ahead
                && let Some(piece) = self.pieces.split_off_first()
            {
                self.ahead.push_back((piece, fetcher.fetch(&self.source.events, piece)));
            }
            let Some((piece, pending)) = self.ahead.pop_front() else { break };
            let start = piece.span.position;
            let end = start.saturating_add(piece.span.words.into()).min(self.end);
            // A repeated drain stores some words twice.
            let Some(words) = pending.wait().filter(|_| end > self.position.max(start)) else { continue };
            self.words = words;
            self.author.has_gap |= start > self.position;
            self.words.truncate((end - start) as usize);
            self.read = self.position.saturating_sub(start) as usize;
            self.position = end;
            return true;
        }
        self.author.has_gap |= self.position < self.end && self.end != u64::MAX;
        self.words = Vec::new();
        false
    }
}

/// Replays the first `rings_wanted` rings  of each image.
pub fn replay<'a, E>(
    images: &[Image],
    sources: &'a [Source],
    fetcher: &Fetcher<'a>,
    rings_wanted: usize,
    dispatch: &mut Dispatch,
    mut visit: impl FnMut(&Event<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let (mut cursors, mut queue, mut unfinished) = (Vec::new(), BinaryHeap::new(), vec![0; images.len()]);
    for (image, source) in sources.iter().enumerate() {
        let rings = source.rings.iter().take(rings_wanted).map(|(pieces, end)| {
            (source.scale.fine(pieces.first().map_or(0, |piece| piece.span.first_stamp)), &pieces[..], *end, &[][..])
        });
        // An empty ring keeps the image alive until it was sealed, or else to the end. Another has its readings.
        let last = if images[image].sealed { source.scale.fine(source.latest.stamp) } else { NEVER };
        for (time, pieces, end, readings) in
            rings.chain([(0, &[][..], 0, &source.readings[..]), (last, &[][..], 0, &[][..])])
        {
            queue.push(Reverse((time, cursors.len())));
            let (author, ahead, words) = (dispatch.author(images, image), VecDeque::new(), Vec::new());
            cursors.push(Cursor { author, source, pieces, ahead, position: 0, end, words, read: 0, readings });
            unfinished[image] += 1;
        }
    }
    'turns: while let Some(Reverse((turn, index))) = queue.pop() {
        // In a tie the earlier ring goes first, since an image's first ring defines its stacks.
        let turn_ends = queue.peek().map_or(NEVER, |&Reverse((time, rival))| time - u64::from(rival < index));
        let cursor = &mut cursors[index];
        let scale = cursor.source.scale;
        while cursor.read < cursor.words.len() || cursor.refill(fetcher) {
            let mut rest = &cursor.words[cursor.read..];
            while let Some((head, stamp, operands)) = split_record(&mut rest) {
                let time = scale.fine(stamp);
                if time > turn_ends {
                    cursor.read = cursor.words.len() - rest.len() - head.words();
                    queue.push(Reverse((time, index)));
                    continue 'turns;
                }
                dispatch.record(images, &mut cursor.author, (head, nanoseconds(time), operands), &mut visit)?;
            }
            cursor.author.has_gap |= !rest.is_empty();
            cursor.read = cursor.words.len();
        }
        while let Some(((stamp, reading), rest)) = cursor.readings.split_first() {
            if scale.fine(*stamp) > turn_ends {
                queue.push(Reverse((scale.fine(*stamp), index)));
                continue 'turns;
            }
            cursor.readings = rest;
            dispatch.tell(cursor.author, nanoseconds(scale.fine(*stamp)), What::Residency(reading), &mut visit)?;
        }
        dispatch.end_ring(images, cursor.author);
        unfinished[cursor.author.image] -= 1;
        if unfinished[cursor.author.image] == 0 {
            dispatch.tell(cursor.author, if turn == NEVER { 0 } else { nanoseconds(turn) }, What::End, &mut visit)?;
        }
    }
    Ok(())
}
