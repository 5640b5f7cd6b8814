//! Follows a trace's events files as they grow, whoever writes them.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;

use prost::Message as _;

use super::calls::Calls;
use super::event::{Event, Parsed, What, parse, split_record};
use super::index::Image;
use super::scan::{Found, Scanner};
use super::timeline::{Scale, nanoseconds};
use crate::chunk::Content;
use crate::clock::Sample;
use crate::codec::Decoder;
use crate::folder::{Folder, ImageName};
use crate::message::{Info, Message};

struct Followed {
    image: Image,
    offset: u64,
    /// For each ring, the position that has been shown, and its thread there.
    rings: HashMap<u32, (u64, u32)>,
    calls: Calls,
}

/// A place in a trace that is being written.
pub struct Tail {
    folder: Folder,
    images: BTreeMap<ImageName, Followed>,
    decoder: Decoder,
}

impl Tail {
    /// Starts at the beginning.
    pub fn new(folder: Folder) -> Self {
        Self { folder, images: BTreeMap::new(), decoder: Decoder::default() }
    }

    /// Shows `visit` the image, thread, monotonic time and substance of events written since the last call, and says
    /// whether more are waiting. One call's events are in time order for each image; a thread's always are.
    pub fn poll(&mut self, mut visit: impl FnMut(&Image, u32, u64, &What<'_>)) -> bool {
        let mut more = false;
        for name in self.folder.images().unwrap_or_default() {
            let new = || Followed {
                image: Image::new(name, None),
                offset: 0,
                rings: HashMap::new(),
                calls: Calls::default(),
            };
            let followed = self.images.entry(name).or_insert_with(new);
            if !followed.image.sealed
                && let Ok(scanner) = Scanner::open(&self.folder.image(name).events)
            {
                more |= followed.poll(scanner, &mut self.decoder, &mut visit);
            }
        }
        more
    }
}

impl Followed {
    const CHUNKS_AT_ONCE: usize = 64;

    fn poll(
        &mut self,
        mut scanner: Scanner,
        decoder: &mut Decoder,
        visit: &mut impl FnMut(&Image, u32, u64, &What<'_>),
    ) -> bool {
        let mut batch: Vec<(u32, Vec<u64>)> = Vec::new();
        let mut latest = Sample::default();
        while batch.len() < Self::CHUNKS_AT_ONCE {
            let header = match scanner.next(&mut self.offset) {
                Ok(Found::Chunk(header)) => header,
                Ok(Found::Damage) => continue,
                _ => break,
            };
            let span = header.span;
            latest = latest.max(header.written);
            match header.content {
                Content::Info => self.image = Image::new(self.image.name, Info::decode(&scanner.payload[..]).ok()),
                Content::Seal => self.image.sealed = true,
                Content::Records => {
                    let Some(mut words) = decoder.decode(&scanner.payload, span.words as usize) else { continue };
                    let (shown, _) = self.rings.entry(span.ring).or_default();
                    words.drain(..shown.saturating_sub(span.position).min(span.words.into()) as usize);
                    *shown = (*shown).max(span.position + u64::from(span.words));
                    batch.push((span.ring, words));
                }
            }
        }
        let mut records = Vec::new();
        for (ring, words) in &batch {
            let mut rest = &words[..];
            records.extend(std::iter::from_fn(|| split_record(&mut rest)).map(|record| (*ring, record)));
        }
        records.sort_by_key(|&(_, (_, stamp, _))| stamp);
        let start = self.image.info.start;
        let scale = Scale::between(start, latest, 0);
        for (ring, (head, stamp, operands)) in records {
            let time_ns = start.monotonic_ns.wrapping_add(nanoseconds(scale.fine(stamp)));
            let (_, thread) = self.rings.entry(ring).or_default();
            match parse(head, operands) {
                Some(Parsed::Thread(tid)) => *thread = tid,
                Some(Parsed::Event(what)) => visit(&self.image, *thread, time_ns, &what),
                Some(Parsed::Call(mark)) => {
                    let track = self.calls.track(0, *thread);
                    let Ok(()) = self.calls.apply(track, mark, time_ns, &mut |event: &Event<'_>| {
                        visit(&self.image, event.tid, time_ns, &event.what);
                        Ok::<_, Infallible>(())
                    });
                }
                Some(Parsed::Message { tid, message }) => match *message {
                    Message::Definition(definition) => self.calls.define(0, definition),
                    other => _ = other.what().inspect(|what| visit(&self.image, tid, time_ns, what)),
                },
                None => {}
            }
        }
        batch.len() == Self::CHUNKS_AT_ONCE
    }
}
