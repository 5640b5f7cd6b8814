//! Reads and decodes pieces for the merge: when it needs them, or ahead of it on a second thread.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::Scope;

use super::index::{Piece, Store};
use super::scan::{Found, Scanner};
use crate::codec::Decoder;

/// The most pieces that one ring reads ahead, and that all rings do together.
const MAX_READ_AHEAD: usize = 8;
const MAX_TOTAL_READ_AHEAD: usize = 512;

/// A piece's words, or `None` if it is damaged.
type Words = Option<Vec<u64>>;

pub struct Request {
    events: Arc<CStr>,
    piece: Piece,
    reply: SyncSender<Words>,
}

enum Place {
    Inline(Decoder),
    Thread { requests: Sender<Request>, read_ahead: usize },
}

pub struct Fetcher {
    place: Place,
    /// Counts the words that have been requested.
    progress: Arc<AtomicU64>,
}

/// A piece that has been requested.
pub enum Pending {
    Ready(Words),
    Waiting(Receiver<Words>),
}

impl Pending {
    pub fn wait(self) -> Words {
        match self {
            Self::Ready(words) => words,
            Self::Waiting(reply) => reply.recv().ok()?,
        }
    }
}

/// How many pieces each of some rings may read ahead.
pub fn read_ahead_in(rings: usize) -> usize {
    (MAX_TOTAL_READ_AHEAD / rings.max(1)).min(MAX_READ_AHEAD)
}

fn load(events: &CStr, piece: Piece, decoder: &mut Decoder) -> Words {
    match piece.store {
        Store::Words(words) => Some(Arc::unwrap_or_clone(words)),
        Store::Chunk(mut offset) => {
            let mut scanner = Scanner::open(events).ok()?;
            let Ok(Found::Chunk(_)) = scanner.next(&mut offset) else { return None };
            decoder.decode(&scanner.payload, piece.span.words as usize)
        }
    }
}

impl Fetcher {
    /// One that decodes on the caller's thread.
    pub fn inline(progress: Arc<AtomicU64>) -> Self {
        Self { place: Place::Inline(Decoder::default()), progress }
    }

    /// Starts a thread, which ends when the fetcher is dropped. With too many `rings` to read ahead in, it needs none.
    pub fn threaded<'scope>(scope: &'scope Scope<'scope, '_>, rings: usize, progress: Arc<AtomicU64>) -> Self {
        let read_ahead @ 1.. = read_ahead_in(rings) else { return Self::inline(progress) };
        let (requests, queue) = mpsc::channel();
        scope.spawn(move || {
            let mut decoder = Decoder::default();
            for Request { events, piece, reply } in queue {
                let _ = reply.send(load(&events, piece, &mut decoder));
            }
        });
        Self { place: Place::Thread { requests, read_ahead }, progress }
    }

    /// How many pieces a ring should request before it needs them.
    pub fn read_ahead(&self) -> usize {
        match self.place {
            Place::Inline(_) => 0,
            Place::Thread { read_ahead, .. } => read_ahead,
        }
    }

    /// Requests a piece of an events file.
    pub fn fetch(&mut self, events: &Arc<CStr>, piece: Piece) -> Pending {
        self.progress.fetch_add(piece.span.words.into(), Relaxed);
        match &mut self.place {
            Place::Inline(decoder) => Pending::Ready(load(events, piece, decoder)),
            Place::Thread { requests, .. } => {
                let (reply, pending) = mpsc::sync_channel(1);
                let _ = requests.send(Request { events: Arc::clone(events), piece, reply });
                Pending::Waiting(pending)
            }
        }
    }
}
