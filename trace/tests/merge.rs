//! Writes traces with the real rings and drain, and reads them both while they grow and when they are finished.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use inject_trace::clock::{Clock, monotonic_ns};
use inject_trace::drain::{self, Scratch};
use inject_trace::folder::{Folder, ImageFiles, Place};
use inject_trace::live::{MappedSlot, Producer};
use inject_trace::message::Info;
use inject_trace::read::{Event, Tail, Trace, What};
use inject_trace::record::{CallId, Head, Kind};
use rustix::io::Errno;
use tempfile::TempDir;

const RINGS: u32 = 3;

struct Writer {
    files: ImageFiles,
    slots: Vec<MappedSlot>,
    scratch: Box<Scratch>,
}

impl Writer {
    fn new(folder: &Folder, pid: u32) -> Self {
        let info = Info { pid, ..Info::of_this_process(Place::here(), Clock::System, []) };
        let mut scratch = Scratch::boxed();
        let files = drain::begin(folder, Place::here(), &info, &mut scratch).unwrap();
        let slots = Vec::from_iter((0..RINGS).map(|ring| MappedSlot::create(&files.rings, ring).unwrap()));
        slots[0].status().set_rings(RINGS);
        slots[0].status().publish(Clock::System);
        Self { files, slots, scratch }
    }

    /// Records the free of `address`, with a stamp that no other record has.
    fn record(&mut self, ring: u32, address: u64) {
        let stamp = monotonic_ns();
        while monotonic_ns() == stamp {}
        let record = [Head::new(Kind::Free, CallId(0), 0, 0).0, stamp, address];
        while !Producer::new(self.slots[ring as usize].ring()).push(record, &[]) {
            self.drain(ring).unwrap();
        }
    }

    fn drain(&mut self, ring: u32) -> Result<(), Errno> {
        let to =
            drain::Destination { events: &self.files.events, status: self.slots[0].status(), clock: Clock::System };
        drain::drain(self.slots[ring as usize].ring(), ring, to, &mut self.scratch)
    }

    fn seal(mut self) {
        drain::seal(&self.files, &mut self.scratch).unwrap();
    }
}

fn new_trace() -> (TempDir, Folder) {
    let scratch = TempDir::new().unwrap();
    let folder = Folder::new(scratch.path()).unwrap();
    folder.write_manifest(1).unwrap();
    fs::create_dir(folder.live()).unwrap();
    (scratch, folder)
}

fn open_to_write(path: &std::ffi::CStr) -> fs::File {
    fs::File::options().write(true).open(Path::new(OsStr::from_bytes(path.to_bytes()))).unwrap()
}

/// What a reader has been shown.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    addresses: Vec<u64>,
    ends: usize,
}

impl Seen {
    fn add(&mut self, event: &Event<'_>) {
        match event.what {
            What::Free { address, .. } => self.addresses.push(address),
            What::End => self.ends += 1,
            other => panic!("{other:?}"),
        }
    }

    fn poll(&mut self, tail: &mut Tail, all: bool) {
        tail.poll(all, |_, event| self.add(event));
    }

    fn of_finished(folder: &Folder) -> (Self, Vec<String>) {
        let mut seen = Self::default();
        let Ok(gaps) = Trace::open(folder.path()).unwrap().replay(|event| {
            seen.add(event);
            Ok::<_, Infallible>(())
        });
        (seen, gaps)
    }
}

#[test]
fn growing_and_finished_traces_give_every_record_once_and_in_order() {
    const RECORDS: u64 = 500_000;
    let (_scratch, folder) = new_trace();
    let mut writers = [1, 2].map(|pid| Writer::new(&folder, pid));
    let mut tail = Tail::new(folder.clone(), false);
    let mut growing = Seen::default();
    for address in 0..RECORDS {
        let choice = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        writers[choice as usize % 2].record(choice as u32 / 2 % RINGS, address);
        // The tail copies records that are then drained too. Later it falls behind by more than one poll reads.
        if address < 100_000 && address % 7001 == 0 {
            growing.poll(&mut tail, false);
        }
    }
    growing.poll(&mut tail, false);
    assert!((100_000..RECORDS as usize).contains(&growing.addresses.len()), "{}", growing.addresses.len());
    writers.into_iter().for_each(Writer::seal);
    growing.poll(&mut tail, true);

    let expected = Seen { addresses: (0..RECORDS).collect(), ends: 2 };
    assert!(growing == expected && tail.gaps().is_empty(), "{:?}", tail.gaps());
    assert!(Seen::of_finished(&folder) == (expected, Vec::new()));
}

#[test]
fn a_pending_record_holds_back_the_later_ones() {
    let (_scratch, folder) = new_trace();
    let mut writer = Writer::new(&folder, 1);
    let mut tail = Tail::new(folder.clone(), true);
    let mut seen = Seen::default();
    writer.record(0, 1);
    // Record 2 may get the same stamp as the announcement. Record 3 gets a later one.
    writer.slots[1].ring().set_pending(monotonic_ns());
    writer.record(2, 2);
    writer.record(0, 3);
    seen.poll(&mut tail, true);
    assert!(seen.addresses.contains(&1) && !seen.addresses.contains(&3), "{seen:?}");
    writer.slots[1].ring().set_pending(0);
    seen.poll(&mut tail, true);
    assert_eq!(seen, Seen { addresses: vec![1, 2, 3], ends: 0 });
}

#[test]
fn both_readers_notice_that_a_rings_last_chunk_is_lost() {
    let (_scratch, folder) = new_trace();
    let mut writer = Writer::new(&folder, 1);
    writer.record(1, 1);
    writer.drain(1).unwrap();
    let events = open_to_write(&writer.files.events);
    let second_chunk = events.metadata().unwrap().len();
    writer.record(1, 2);
    writer.seal();
    events.write_all_at(b"lost", second_chunk).unwrap();

    let mut tail = Tail::new(folder.clone(), false);
    let mut growing = Seen::default();
    growing.poll(&mut tail, true);
    for (seen, gaps) in [(growing, tail.gaps()), Seen::of_finished(&folder)] {
        assert_eq!(seen, Seen { addresses: vec![1], ends: 1 });
        assert!(gaps.iter().any(|gap| gap.contains("has a gap")), "{gaps:?}");
    }
}

#[test]
fn a_ring_whose_head_was_overwritten_is_not_drained() {
    const HEAD_OFFSET: u64 = 128;
    let (_scratch, folder) = new_trace();
    let mut writer = Writer::new(&folder, 1);
    open_to_write(&writer.files.rings).write_all_at(&(1u64 << 20).to_le_bytes(), HEAD_OFFSET).unwrap();
    assert_eq!(writer.drain(0), Err(Errno::BADMSG));
}
