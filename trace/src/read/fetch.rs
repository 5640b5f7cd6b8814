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

pub enum Fetcher {
    /// Decodes on the caller's thread.
    Inline(Decoder),
    Threaded {
        requests: Sender<Request>,
        read_ahead: usize,
    },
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
    /// Starts a thread, which ends when the fetcher is dropped. It adds the words that it has read to `progress`.
    pub fn threaded<'scope>(scope: &'scope Scope<'scope, '_>, rings: usize, progress: &'scope AtomicU64) -> Self {
        let (requests, queue) = mpsc::channel();
        scope.spawn(move || {
            let mut decoder = Decoder::default();
            for Request { events, piece, reply } in queue {
                progress.fetch_add(piece.span.words.into(), Relaxed);
                let _ = reply.send(load(&events, piece, &mut decoder));
            }
        });
        Self::Threaded { requests, read_ahead: (MAX_TOTAL_READ_AHEAD / rings.max(1)).min(MAX_READ_AHEAD) }
    }

    /// How many pieces a ring should request before it needs them.
    pub fn read_ahead(&self) -> usize {
        match *self {
            Self::Inline(_) => 0,
            Self::Threaded { read_ahead, .. } => read_ahead,
        }
    }

    /// Requests a piece of an events file.
    pub fn fetch(&mut self, events: &Arc<CStr>, piece: Piece) -> Pending {
        match self {
            Self::Inline(decoder) => Pending::Ready(load(events, piece, decoder)),
            Self::Threaded { requests, .. } => {
                let (reply, pending) = mpsc::sync_channel(1);
                let _ = requests.send(Request { events: Arc::clone(events), piece, reply });
                Pending::Waiting(pending)
            }
        }
    }
}
