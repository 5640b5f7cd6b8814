//! Interleaves the rings of all images by time. Only rings that are under way have chunks in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::calls::Calls;
use super::event::{Event, Parsed, What, parse, split_record};
use super::fetch::{Fetcher, Pending};
use super::index::{Image, Piece, Source};
use super::timeline::nanoseconds;
use crate::message::{Exec, Message};

const NEVER: u64 = u64::MAX;
const PIECES_AHEAD: usize = 2;

/// A place in one ring's records.
struct Cursor<'a> {
    image: usize,
    source: &'a Source,
    pieces: &'a [Piece],
    /// The pieces before those, which have been asked for.
    ahead: VecDeque<(&'a Piece, Pending)>,
    /// The ring position that the next piece should start at, and the one at which the ring ends.
    position: u64,
    end: u64,
    words: Vec<u64>,
    read: usize,
    tid: u32,
    track: usize,
    /// Whether it has stepped over missing or unsound records.
    gap: bool,
}

impl<'a> Cursor<'a> {
    /// Loads the next records, and says whether there were any.
    fn refill(&mut self, fetcher: &Fetcher<'a>) -> bool {
        loop {
            while self.ahead.len() <= PIECES_AHEAD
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
            self.gap |= start > self.position;
            self.words.truncate((end - start) as usize);
            self.read = self.position.saturating_sub(start) as usize;
            self.position = end;
            return true;
        }
        self.gap |= self.position < self.end && self.end != u64::MAX;
        self.words = Vec::new();
        false
    }
}

/// The programs that processes went on to run. Each must have left an image.
#[derive(Default)]
struct Execs {
    /// By boot and process ID: each exec that did not fail, in order.
    made: BTreeMap<(u32, u32), Vec<Exec>>,
}

impl Execs {
    fn unfollowed(mut self, images: &[Image]) -> impl Iterator<Item = String> {
        for Image { info, .. } in images.iter().filter(|image| image.info.followed) {
            if let Some(made) = self.made.get_mut(&(info.boot, info.pid))
                && let Some(index) = made.iter().position(|exec| exec.obstacle.is_none())
            {
                made.remove(index);
            }
        }
        self.made.into_values().flatten().map(|Exec { pid, path, obstacle }| {
            let reason =
                obstacle.as_deref().unwrap_or("it ended before the agent started, or could not reach the trace");
            format!("process {pid} ran {} untraced: {reason}", String::from_utf8_lossy(&path))
        })
    }
}

/// Replays the first `rings_wanted` rings of each image.
pub fn replay<'a, E>(
    images: &[Image],
    sources: &'a [Source],
    fetcher: &Fetcher<'a>,
    rings_wanted: usize,
    warnings: &mut Vec<String>,
    mut visit: impl FnMut(&Event<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let (mut cursors, mut queue, mut unfinished) = (Vec::new(), BinaryHeap::new(), vec![0; images.len()]);
    let mut calls = Calls::default();
    for (image, source) in sources.iter().enumerate() {
        let rings = source.rings.iter().take(rings_wanted).map(|(pieces, end)| {
            (source.scale.fine(pieces.first().map_or(0, |piece| piece.span.first_stamp)), &pieces[..], *end)
        });
        // An empty ring keeps the image alive until it was sealed, or else to the end.
        let last = if images[image].sealed { source.scale.fine(source.latest.stamp) } else { NEVER };
        for (time, pieces, end) in rings.chain([(last, &[][..], 0)]) {
            queue.push(Reverse((time, cursors.len())));
            let (tid, ahead, words) = (images[image].info.pid, VecDeque::new(), Vec::new());
            let (track, position, read) = (calls.track(image, tid), 0, 0);
            cursors.push(Cursor { image, source, pieces, ahead, position, end, words, read, tid, track, gap: false });
            unfinished[image] += 1;
        }
    }
    let (mut execs, mut time_ns) = (Execs::default(), 0);
    'turns: while let Some(Reverse((turn, index))) = queue.pop() {
        // In a tie the earlier ring goes first, since an image's first ring defines its stacks.
        let turn_ends = queue.peek().map_or(NEVER, |&Reverse((time, rival))| time - u64::from(rival < index));
        let cursor = &mut cursors[index];
        let (image, scale) = (cursor.image, cursor.source.scale);
        while cursor.read < cursor.words.len() || cursor.refill(fetcher) {
            let mut rest = &cursor.words[cursor.read..];
            while let Some((head, stamp, operands)) = split_record(&mut rest) {
                let time = scale.fine(stamp);
                if time > turn_ends {
                    cursor.read = cursor.words.len() - rest.len() - head.words();
                    queue.push(Reverse((time, index)));
                    continue 'turns;
                }
                time_ns = nanoseconds(time).max(time_ns);
                let (tid, track) = (cursor.tid, cursor.track);
                match parse(head, operands) {
                    Some(Parsed::Event(what)) => visit(&Event { image, tid, track, time_ns, what })?,
                    Some(Parsed::Call(mark)) => calls.apply(track, mark, time_ns, &mut visit)?,
                    Some(Parsed::Thread(tid)) => (cursor.tid, cursor.track) = (tid, calls.track(image, tid)),
                    Some(Parsed::Message { tid, message }) => {
                        let (boot, track) = (images[image].info.boot, calls.track(image, tid));
                        message.what().map_or(Ok(()), |what| visit(&Event { image, tid, track, time_ns, what }))?;
                        match *message {
                            Message::Exec(exec) => execs.made.entry((boot, exec.pid)).or_default().push(exec),
                            Message::ExecFailed(pid) => _ = execs.made.get_mut(&(boot, pid)).and_then(Vec::pop),
                            Message::Blind(reason) => warnings.push(format!("{}: {reason}", images[image])),
                            Message::Definition(definition) => calls.define(image, definition),
                            _ => {}
                        }
                    }
                    None => cursor.gap = true,
                }
            }
            cursor.gap |= !rest.is_empty();
            cursor.read = cursor.words.len();
        }
        if cursor.gap {
            warnings.push(format!("{} has a gap in its record", images[image]));
        }
        unfinished[image] -= 1;
        if unfinished[image] == 0 {
            time_ns = if turn == NEVER { time_ns } else { nanoseconds(turn).max(time_ns) };
            calls.end(image, time_ns, &mut visit)?;
            visit(&Event { image, tid: cursor.tid, track: cursor.track, time_ns, what: What::End })?;
        }
    }
    warnings.extend(execs.unfollowed(images));
    Ok(())
}
