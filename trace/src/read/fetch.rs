//! Reads and decodes pieces on a second thread, while the merge works through the ones before.

use std::ffi::CStr;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::Scope;

use super::index::{Piece, Store};
use super::scan::{Found, Scanner};
use crate::codec::Decoder;

/// A piece's words, unless it is unsound.
type Words = Option<Vec<u64>>;

pub struct Fetcher<'a>(Sender<(&'a CStr, &'a Piece, SyncSender<Words>)>);

pub struct Pending(Receiver<Words>);

impl Pending {
    pub fn wait(self) -> Words {
        self.0.recv().ok()?
    }
}

fn load(events: &CStr, piece: &Piece, decoder: &mut Decoder) -> Words {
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
    /// Starts the thread, which ends when this is dropped.
    pub fn start<'scope>(scope: &'scope Scope<'scope, '_>) -> Self
    where
        'a: 'scope,
    {
        let (requests, queue) = mpsc::channel::<(_, _, SyncSender<_>)>();
        scope.spawn(move || {
            let mut decoder = Decoder::default();
            queue.into_iter().for_each(|(events, piece, reply)| _ = reply.send(load(events, piece, &mut decoder)));
        });
        Self(requests)
    }

    /// Asks for a piece of an events file.
    pub fn fetch(&self, events: &'a CStr, piece: &'a Piece) -> Pending {
        let (reply, pending) = mpsc::sync_channel(1);
        let _ = self.0.send((events, piece, reply));
        Pending(pending)
    }
}
