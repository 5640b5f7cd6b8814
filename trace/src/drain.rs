//! The one writer of events files, used by producers and by the launcher alike.
//!
//! A file is opened for each write and closed again, so the program owns every descriptor number.
//! [`drain`] never allocates.

use std::ffi::CStr;

use rustix::fs::{self, OFlags};
use rustix::io::{self, Errno};

use crate::chunk::{self, Content, HEADER_BYTES, MAX_PAYLOAD_BYTES, MAX_WORDS, Span};
use crate::clock::Clock;
use crate::codec::{self, Columns, MAX_ENCODED_BYTES, Rounding};
use crate::file::{File, check_size_limit};
use crate::folder::{Folder, ImageFiles, ImageName, Place};
use crate::live::{MappedSlot, RING_WORDS, Ring, Status};
use crate::message::{Ending, Info, Seal};
use crate::record::Head;
use crate::residency::Residency;
use crate::scan::Scan;

/// A drainer's working memory. Any bytes will do as its first value.
#[repr(C)]
pub struct Scratch {
    words: [u64; MAX_WORDS],
    chunk: [u8; HEADER_BYTES + MAX_ENCODED_BYTES],
    pub(crate) columns: Columns,
}

impl Scratch {
    /// Allocates one on the heap.
    pub fn boxed() -> Box<Self> {
        // SAFETY: `Scratch` is only arrays of integers, for which zeros are valid.
        unsafe { Box::new_zeroed().assume_init() }
    }
}

fn open_to_append(events: &CStr) -> io::Result<File> {
    File::open(events, OFlags::WRONLY | OFlags::APPEND)
}

/// Appends a chunk with a single `write`, so that the chunks of different drainers never interleave.
fn append(file: &File, chunk: &[u8]) -> io::Result<()> {
    check_size_limit(|| Ok(fs::fstat(file)?.st_size as u64 + chunk.len() as u64))?;
    if io::retry_on_intr(|| io::write(file, chunk))? == chunk.len() { Ok(()) } else { Err(Errno::NOSPC) }
}

/// The image that a ring is drained for.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Destination<'a> {
    pub events: &'a CStr,
    pub status: &'a Status,
    pub clock: Clock,
}

/// Stores what ring number `index` holds now, and gives its room back to the producer.
pub fn drain(ring: Ring<'_>, index: u32, to: Destination<'_>, scratch: &mut Scratch) -> io::Result<()> {
    drain_until(ring, index, to, scratch, None)
}

/// The records in `words` that come before the first one that is later than `last_stamp`.
fn up_to(words: &[u64], last_stamp: u64) -> &[u64] {
    let mut start = 0;
    while let Some(&[head, stamp, ..]) = words.get(start..) {
        if stamp > last_stamp {
            return &words[..start];
        }
        start += Head(head).words();
    }
    words
}

fn drain_until(
    ring: Ring<'_>,
    index: u32,
    Destination { events, status, clock }: Destination<'_>,
    scratch: &mut Scratch,
    last_stamp: Option<u64>,
) -> io::Result<()> {
    let goal = ring.head();
    match goal.saturating_sub(ring.tail()) {
        0 => return Ok(()),
        // Something other than the producer has moved the head. Draining up to it could fill the disk.
        held if held > RING_WORDS as u64 => return Err(Errno::BADMSG),
        _ => {}
    }
    let file = open_to_append(events)?;
    loop {
        let (position, words) = ring.peek(&mut scratch.words);
        let words = last_stamp.map_or(words, |stamp| up_to(words, stamp));
        if position >= goal || last_stamp.is_some() && words.is_empty() {
            return Ok(());
        }
        // Asked after the copy, so that it covers whatever these records have come after.
        let rounding = Rounding { exact_until: status.exact_until(index), grain: clock.grain() };
        let (taken, bytes) = codec::encode(words, rounding, &mut scratch.columns, &mut scratch.chunk[HEADER_BYTES..]);
        if taken == 0 {
            // Something other than the producer has written to the ring.
            return Err(Errno::BADMSG);
        }
        let chunk = &mut scratch.chunk[..HEADER_BYTES + bytes];
        let span = Span { ring: index, position, words: taken as u32, first_stamp: words[1] };
        chunk::frame(chunk, Content::Records, span, clock.sample());
        append(&file, chunk)?;
        ring.release(position + taken as u64);
    }
}

/// Stores a reading that has just been taken.
pub fn store_residency(events: &CStr, reading: &Residency, clock: Clock) -> io::Result<()> {
    append(&open_to_append(events)?, &chunk::of_message(Content::Residency, reading, clock.sample()))
}

/// Stores the result of a scan, while its process still waits.
pub fn store_scan(events: &CStr, scan: &Scan, clock: Clock) -> io::Result<()> {
    let chunk = chunk::of_message(Content::Scan, scan, clock.sample());
    if chunk.len() > HEADER_BYTES + MAX_PAYLOAD_BYTES {
        return Err(Errno::MSGSIZE);
    }
    append(&open_to_append(events)?, &chunk)
}

/// Makes the events file of a new image. An earlier image of the same process ID has ended, by exec
/// or otherwise, and is sealed on the way.
pub fn begin(folder: &Folder, place: Place, info: &Info, scratch: &mut Scratch) -> io::Result<ImageFiles> {
    let mut name = ImageName { pid: info.pid, space: place.space, serial: 0 };
    loop {
        let files = folder.image(name);
        match File::open(&files.events, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL) {
            Ok(file) => {
                return append(&file, &chunk::of_message(Content::Info, info, info.clock().sample())).map(|()| files);
            }
            Err(Errno::EXIST) => {
                // If this fails, the rings stay, and the reader takes the records from there.
                let _ = seal(&files, scratch);
                name.serial += 1;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Stores what is left in an ended image's rings, closes its events file and removes the rings.
pub fn seal(files: &ImageFiles, scratch: &mut Scratch) -> io::Result<()> {
    let first = MappedSlot::open(&files.rings, 0)?;
    let status = first.status();
    if !status.is_published() {
        return Err(Errno::NODATA);
    }
    let mut finish = |slot: &MappedSlot, index: u32| {
        // The threads of a process that has been let go may still be writing. All their rings end at one moment, so that no
        // free is stored without its allocation.
        let last_stamp = status.last_stamp().filter(|_| index != 0);
        let to = Destination { events: &files.events, status, clock: status.clock() };
        drain_until(slot.ring(), index, to, scratch, last_stamp).map(|()| slot.ring().tail())
    };
    // The first ring goes last: it defines what the others refer to.
    let mut ends = vec![0];
    for index in 1..status.rings() {
        ends.push(finish(&MappedSlot::open(&files.rings, index)?, index)?);
    }
    ends[0] = finish(&first, 0)?;
    append_seal(files, &status.seal(ends), status.clock())?;
    fs::unlink(&files.rings)
}

/// Seals the image of a process that has died, with `ending` unless the image has recorded its own.
pub fn seal_dead(files: &ImageFiles, ending: Ending, scratch: &mut Scratch) -> io::Result<()> {
    let first = MappedSlot::open(&files.rings, 0)?;
    if first.status().ending() == Ending::Unknown {
        first.status().set_ending(ending);
    }
    seal(files, scratch)
}

/// [`seal_dead`] for the latest image of a process ID.
pub fn seal_process(folder: &Folder, space: u32, pid: u32, ending: Ending, scratch: &mut Scratch) -> io::Result<()> {
    let latest = (0..).map(|serial| ImageName { space, pid, serial }).take_while(|&name| folder.has(name)).last();
    seal_dead(&folder.image(latest.ok_or(Errno::NOENT)?), ending, scratch)
}

/// Closes an image that never had rings, and whose clock is the system's.
pub fn seal_empty(files: &ImageFiles, ending: Ending) -> io::Result<()> {
    append_seal(files, &Seal { ending: ending.to_bits(), ..Seal::default() }, Clock::System)
}

/// Closes an image whose rings could not be made, as well as that can be done.
pub fn seal_failed(files: &ImageFiles, clock: Clock, cause: Errno) {
    let _ = fs::unlink(&files.rings);
    let seal = Seal { lost_events: 1, loss_errno: cause.raw_os_error(), ..Seal::default() };
    let _ = append_seal(files, &seal, clock);
}

fn append_seal(files: &ImageFiles, seal: &Seal, clock: Clock) -> io::Result<()> {
    append(&open_to_append(&files.events)?, &chunk::of_message(Content::Seal, seal, clock.sample()))
}
