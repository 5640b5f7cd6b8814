//! Spare rings files, for the children and threads of a process that has changed its user or root.
//!
//! Such a process cannot create files in the trace. So just before the change, it creates a set of empty spare files
//! and maps one page of each, and of a table that says which are in use. Its descendants inherit those mappings.
//!
//! 1. The launcher gives a few spares their disk space, and marks them ready.
//! 2. A forked child takes a ready spare, writes its [`Info`] into it, and records into it at once.
//! 3. The launcher adopts it: it creates the image's events file, and links the spare as the image's rings file. From
//!    then on, it is an image like any other.
//! 4. When the image is sealed, the launcher clears the spare for the next child.
//!
//! A new thread needs one more slot in its process's rings file, and asks the launcher for that too.
//!
//! [`Client`] is the agent's side, and [`Server`] the launcher's.

mod client;
mod server;

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use prost::Message as _;
use rustix::fs::OFlags;
use trace::file::File;
use trace::folder::Folder;
use trace::live::{MappedSlot, Slot};
use trace::message::Info;

pub use self::client::Client;
pub use self::server::Server;

/// How many children of such processes can be recorded at one time.
pub const SPARES: usize = 128;
/// The table's file in the `live` folder. It has the shape of a rings file with one slot, and uses only the padding.
pub(crate) const TABLE_FILE: &str = "spare-table.rings";

fn path_in(folder: &Folder, name: &str) -> CString {
    CString::new(folder.live().join(name).into_os_string().into_vec()).unwrap_or_default()
}

fn spare_path(folder: &Folder, index: usize) -> CString {
    path_in(folder, &format!("spare-{index}.rings"))
}

/// Opens the table and then each spare, for a process that cannot. A [`Client`] must have created them.
pub fn files(folder: &Folder) -> impl Iterator<Item = rustix::io::Result<File>> {
    let paths = [path_in(folder, TABLE_FILE)].into_iter().chain((0..SPARES).map(|index| spare_path(folder, index)));
    paths.map(|path| File::open(path, OFlags::RDWR))
}

/// Deletes the spares and their table, if there are any. An image keeps its own link to its spare.
pub fn remove(folder: &Folder) {
    if rustix::fs::unlink(path_in(folder, TABLE_FILE)).is_ok() {
        (0..SPARES).for_each(|index| _ = rustix::fs::unlink(spare_path(folder, index)));
    }
}

/// The life of a spare, in order. After the last state comes the first.
#[derive(Clone, Copy)]
enum State {
    Unused = 0,
    Ready,
    Taken,
    Described,
    Adopted,
}

/// What all users of the spares share. All zeros is its first state.
struct Table {
    slot: MappedSlot,
}

impl Table {
    /// How many forks have been announced whose children have not begun their images yet.
    fn pending_forks(&self) -> &AtomicU32 {
        &self.slot.padding()[0]
    }

    /// Nonzero once a process has waited for the launcher in vain. No other waits until the launcher has helped one.
    fn has_timed_out(&self) -> &AtomicU32 {
        &self.slot.padding()[1]
    }

    /// The ID of a child that has found no spare, or 0.
    fn unrecorded_pid(&self) -> &AtomicU32 {
        &self.slot.padding()[2]
    }

    fn state(&self, index: usize) -> &AtomicU32 {
        &self.slot.padding()[3..][..SPARES][index]
    }

    fn set(&self, index: usize, state: State) {
        self.state(index).store(state as u32, SeqCst);
    }

    /// The spares that are in `state`.
    fn all_in(&self, state: State) -> impl Iterator<Item = usize> {
        (0..SPARES).filter(move |&index| self.state(index).load(SeqCst) == state as u32)
    }
}

/// What a process and the launcher tell each other about one rings file, in the padding of its first slot.
struct Mailbox<'a> {
    /// How many slots the process needs.
    wanted_slots: &'a AtomicU32,
    /// How many slots the launcher has made sure of.
    granted_slots: &'a AtomicU32,
    /// The [`Place::space`](trace::folder::Place::space) of the child that has taken a spare.
    space: &'a AtomicU32,
    info_bytes: &'a AtomicU32,
    /// That child's encoded [`Info`].
    info: &'a [AtomicU32],
}

impl<'a> Mailbox<'a> {
    fn of(first_slot: &'a Slot) -> Self {
        let words = first_slot.padding();
        Self {
            wanted_slots: &words[0],
            granted_slots: &words[1],
            space: &words[2],
            info_bytes: &words[3],
            info: &words[4..],
        }
    }

    /// A command line that does not fit loses its last arguments.
    fn write_info(&self, info: &Info) {
        let mut info = info.clone();
        while info.encoded_len() > size_of_val(self.info) && !info.command.is_empty() {
            info.command.truncate(info.command.len() / 2);
        }
        let bytes = info.encode_to_vec();
        for (word, chunk) in self.info.iter().zip(bytes.chunks(4)) {
            let mut padded = [0; 4];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u32::from_le_bytes(padded), Relaxed);
        }
        self.info_bytes.store(bytes.len() as u32, Relaxed);
    }

    fn read_info(&self) -> Option<Info> {
        let bytes = self.info.iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
        Info::decode(&Vec::from_iter(bytes.take(self.info_bytes.load(Relaxed) as usize))[..]).ok()
    }
}
