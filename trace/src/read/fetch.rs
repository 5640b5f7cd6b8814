//! Reads and decodes pieces on a second thread, while the merge works through the ones before.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::Scope;

use super::index::{Piece, Store};
use super::scan::{Found, Scanner};
use crate::codec::Decoder;

/// A piece's words, unless it is unsound.
type Words = Option<Vec<u64>>;

pub struct Fetcher<'a> {
    requests: Sender<(&'a CStr, &'a Piece, SyncSender<Words>)>,
    /// How many pieces a ring asks for before it needs them.
    pub pieces_ahead: usize,
}

pub struct Pending(Receiver<Words>);

impl Pending {
    pub fn wait(self) -> Words {
        self.0.recv().ok()?
    }
}

pub fn load(events: &CStr, piece: &Piece, decoder: &mut Decoder) -> Words {
    match piece.store {
        Store::Words(ref words) => Some(words.clone()),
        Store::Chunk(mut offset) => {
            let mut scanner = Scanner::open(events).ok()?;
            let Ok(Found::Chunk(_)) = scanner.next(&mut offset) else { return None };
            decoder.decode(&scanner.payload, piece.span.words as usize)
        }
    }
}

impl<'a> Fetcher<'a> {
    /// Starts the thread, which ends when this is dropped. It adds the words that it has read to `progress`.
    pub fn start<'scope>(scope: &'scope Scope<'scope, '_>, rings: usize, progress: &'a AtomicU64) -> Self
    where
        'a: 'scope,
    {
        let (requests, queue) = mpsc::channel::<(_, &Piece, SyncSender<_>)>();
        scope.spawn(move || {
            let mut decoder = Decoder::default();
            for (events, piece, reply) in queue {
                let _ = reply.send(load(events, piece, &mut decoder));
                progress.fetch_add(piece.span.words.into(), Relaxed);
            }
        });
        Self { requests, pieces_ahead: (512 / rings.max(1)).min(8) }
    }

    /// Asks for a piece of an events file.
    pub fn fetch(&self, events: &'a CStr, piece: &'a Piece) -> Pending {
        let (reply, pending) = mpsc::sync_channel(1);
        let _ = self.requests.send((events, piece, reply));
        Pending(pending)
    }
}
