//! Writes small inputs that have every kind of record, message and chunk, into the folder `$FUZZ_SEEDS`.

use std::convert::Infallible;
use std::fs;
use std::path::Path;

use tempfile::TempDir;
use trace::clock::{Clock, Sample};
use trace::drain::{self, Scratch};
use trace::folder::{Folder, Place};
use trace::gpu::{Memory, Space, Vendor};
use trace::message::{Code, Crash, Definition, Exec, Function, Hooked, Info, Message, Module, ThreadName, Unhooked};
use trace::python::{Frame, MixedStack};
use trace::read::Trace;
use trace::record::{CallId, Events, Head, Kind, Mapping, Owner, StackId};
use trace::residency::{Area, Residency};
use trace::scan::{Clue, Hint, Holder, Loss, Part, Scan, Site, Tally};
use trace::tensor::{Device, Storage};
use trace::values::{Parameter, Signature, Type, text_header};

use crate::layout::{self, EVENTS, SLOT, STATUS_BYTES};
use crate::{BUDGET, FOLLOW, FORMATS, SEAL, STACKS};

const CODE: u64 = 0x40_0000;
const HEAP: u64 = 0x10_0000;
const MAPPED: u64 = 0x20_0000;
const FIRST_STAMP: u64 = 1000;
/// As the status of a rings file has them.
const ENDED_BY_EXEC: u32 = 0x300;
const KILLED: u32 = 0x200 + 11;

/// One ring's words.
struct Records {
    words: Vec<u64>,
    stamp: u64,
}

impl Records {
    fn push(&mut self, kind: Kind, detail: u16, reference: u32, operands: &[u64]) {
        self.stamp += 10;
        let call = CallId(u8::from(matches!(kind, Kind::Discard)));
        self.words.extend([Head::new(kind, call, detail, reference).0, self.stamp]);
        self.words.extend(operands);
    }

    fn push_list(&mut self, kind: Kind, reference: u32, operands: &[u64]) {
        self.push(kind, operands.len() as u16, reference, operands);
    }

    /// The match has no default, so that a new kind does not compile without an example.
    fn push_examples(&mut self, kind: Kind, tid: u32) {
        let mapping = Mapping { prot: 3, owner: Owner::Program, remapped: false };
        let gpu = |serial| Memory {
            address: serial << 20,
            size: 4096,
            space: Space::Device,
            device: Some(0),
            stream: Some(7),
            is_handle: false,
            is_imported: false,
            vendor: Vendor::Nvidia,
            serial,
        };
        let device = Device::from_bits(1);
        let tensor = |address| Storage { address, size: 512, device, reserved_bytes: 4096 }.to_words();
        match kind {
            Kind::Thread => self.push(kind, 0, tid, &[]),
            Kind::Alloc => (1..3).for_each(|block| self.push(kind, 0, 1, &[HEAP + 1024 * block, 300 * block])),
            Kind::Free => self.push(kind, 0, 0, &[HEAP + 1024]),
            Kind::AllocFailed => self.push(kind, 0, 1, &[0, 1 << 40]),
            Kind::Map => self.push(kind, mapping.to_detail(), 1, &[MAPPED, 0x4000]),
            Kind::Unmap | Kind::Discard => self.push(kind, 0, 0, &[MAPPED + 0x1000, 0x1000]),
            Kind::Protect => self.push(kind, 0, 0, &[MAPPED, 0x1000]),
            Kind::Stack => self.push_list(kind, 1, &[CODE + 16, CODE + 32, 5, trace::record::TRUNCATED]),
            Kind::FrameAddress => self.push_list(kind, 0, &[CODE + 16]),
            Kind::Enter => (1..4).for_each(|depth| self.push(kind, 0, 1, &[0x9000 - 64 * depth])),
            Kind::Exit => self.push(kind, 0, 1, &[0x9000 - 128]),
            Kind::EnterWithWord => self.push(kind, 0, 1, &[0x8000, 7]),
            Kind::ExitWithWord => self.push(kind, 0, 1, &[0x8000, 8]),
            Kind::EnterWithWords => self.push_list(kind, 1, &[0x7000, 7, text_header(2, true), 0x6968]),
            Kind::ExitWithWords => self.push_list(kind, 1, &[0x7000, text_header(2, false), 0x6b6f]),
            Kind::OffCpu => self.push(kind, 0, 0, &[5]),
            Kind::GpuAlloc => (1..3).for_each(|serial| self.push_list(kind, 1, &gpu(serial).to_words(0))),
            Kind::GpuFree => self.push_list(kind, 1, &gpu(1).to_words(0)),
            Kind::GpuFailed => self.push_list(kind, 1, &gpu(0).to_words(2)),
            Kind::PythonAlloc => (1..3).for_each(|block| self.push(kind, 0, 2, &[MAPPED + 64 * block, 48])),
            Kind::PythonFree => self.push(kind, 0, 0, &[MAPPED + 64]),
            Kind::PythonStack => self.push_list(kind, 1, &[3, 9].map(|line| Frame { code: 1, line }.to_word())),
            Kind::StackEdit => {
                let edit = trace::edit::Edit::new(1, 1, 1, 1);
                self.push_list(kind, 2, &[edit.to_word(), Frame { code: 1, line: 4 }.to_word()]);
            }
            Kind::MixedStack => self.push_list(kind, 2, &[MixedStack::first_word(StackId(1), 1), 0b10, 0b10]),
            Kind::TensorAlloc => (2..4).for_each(|serial| self.push_list(kind, 2, &tensor(serial << 20))),
            Kind::TensorFree => self.push_list(kind, 2, &tensor(3 << 20)),
            Kind::TensorFailed => self.push_list(kind, 2, &tensor(0)),
            Kind::Message => messages().for_each(|message| self.push_list(kind, tid, &message.into_words().unwrap())),
        }
    }
}

/// One of each. Each arm names the next, so that a new message does not compile without an example.
fn messages() -> impl Iterator<Item = Message> {
    let module = |start| Module { path: b"/app".into(), start, end: start + 0x1000, ..Module::default() };
    let function = || Function { name: "MPI_Wait".into(), module: "app".into(), address: 16 };
    let parameter = |kind: Type| Parameter { name: "value".into(), kind: kind as i32, bytes: 4 };
    let signature = move || Signature {
        parameters: [Type::Signed, Type::Text].map(parameter).into(),
        result: Some(parameter(Type::Text)),
    };
    std::iter::successors(Some(Message::Load(module(CODE))), move |previous| {
        Some(match previous {
            Message::Load(_) => Message::Unload(module(2 * CODE)),
            Message::Unload(_) => Message::Exec(Exec { pid: 1, path: b"/next".into(), obstacle: None }),
            Message::Exec(_) => Message::ExecFailed(1),
            Message::ExecFailed(_) => Message::Blind("seeded".into()),
            Message::Blind(_) => {
                Message::Definition(Definition { number: 1, function: function(), signature: Some(signature()) })
            }
            Message::Definition(_) => Message::Hooked(Hooked { module: "app".into(), functions: 1, globs: vec![0] }),
            Message::Hooked(_) => Message::Unhooked(Unhooked { function: function(), reason: "short".into() }),
            Message::Unhooked(_) => Message::Crash(Crash { signal: 11, stack: 1 }),
            Message::Crash(_) => Message::Code(Code { number: 1, name: "load".into(), file: b"/app.py".into() }),
            Message::Code(_) => Message::Remark("remarked".into()),
            Message::Remark(_) => Message::CallCost(3),
            Message::CallCost(_) => Message::PerfMap(Module { path: b"/tmp/perf-1.map".into(), ..Module::default() }),
            Message::PerfMap(_) => Message::ThreadName(ThreadName { tid: 2, name: "worker-1".into() }),
            Message::ThreadName(_) => Message::Hint(Hint { clue: Some(Clue::Ignore(HEAP)) }),
            Message::Hint(_) => return None,
        })
    })
}

/// The chunks that describe an image, and give a reading of its RSS and a scan, as the real writer makes them.
fn opening_chunks(info: &Info) -> Vec<u8> {
    let scratch = TempDir::new().unwrap();
    let folder = Folder::new(scratch.path()).unwrap();
    let files = drain::begin(&folder, Place::here(), info, &mut Scratch::boxed()).unwrap();
    let area = |start, backing, runs| Area { start, end: start + 0x4000, resident_bytes: 0x2000, backing, runs };
    let areas = vec![area(HEAP, 3, vec![]), area(MAPPED, 0, vec![1, 2]), area(CODE, 0, vec![])];
    let reading = Residency { resident_bytes: 0x6000, areas, highest_bytes: 0x7000 };
    drain::store_residency(&files.events, &reading, Clock::System).unwrap();
    let tally = Tally { bytes: 600, blocks: 1 };
    let loss = Loss { site: Site { stack: 1, call: "malloc".into() }, tally, ..Loss::default() };
    let part = Part { stack: 1, count: 1, retained: tally, ..Part::default() };
    let holder = Holder { name: "cache".into(), retained: tally, parts: vec![part], ..Holder::default() };
    let scan = Scan { losses: vec![loss], holders: vec![holder], ..Scan::default() };
    drain::store_scan(&files.events, &scan, Clock::System).unwrap();
    fs::read(files.events.to_str().unwrap()).unwrap()
}

/// An image whose records are all still in its two rings: definitions in the first, and events in the second.
fn image(rank: u32, ending: u32, sample_bytes: u64) -> Vec<u8> {
    let info = Info {
        pid: 1,
        rank: Some(rank),
        job_size: Some(4),
        rank_nesting: rank + 1,
        command: vec![b"app".into()],
        page_size: 4096,
        start: Sample { stamp: FIRST_STAMP, monotonic_ns: FIRST_STAMP },
        wall_ns: 1,
        calls: ["calloc", "mremap", "brk"].map(Into::into).into(),
        events: Events::ALL.0 | Events::PYTHON.0 | Events::TENSOR.0,
        function_globs: vec!["MPI_*".into()],
        sample_bytes,
        ..Info::default()
    };
    let definitions = [Kind::Message, Kind::Stack, Kind::PythonStack, Kind::StackEdit, Kind::MixedStack];
    let events = Vec::from_iter(Kind::ALL.into_iter().filter(|kind| !definitions.contains(kind)));
    let mut bytes = [EVENTS, &opening_chunks(&info)].concat();
    let mut records = Records { words: Vec::new(), stamp: FIRST_STAMP };
    for kinds in [&definitions[..], &events] {
        kinds.iter().for_each(|&kind| records.push_examples(kind, 2));
        let mut status = [SLOT, &[0; 12], &2u32.to_le_bytes(), &ending.to_le_bytes()].concat();
        // The tail and the skew of the head are zeros.
        status.resize(STATUS_BYTES + 16, 0);
        bytes.extend(status.into_iter().chain(records.words.drain(..).flat_map(u64::to_le_bytes)));
    }
    bytes
}

/// The same image, sealed into chunks and added up. Panics unless the reader accepts all its records.
fn sealed_and_totals(image: &[u8]) -> [Vec<u8>; 2] {
    let scratch = TempDir::new().unwrap();
    let folder = layout::write(scratch.path(), image).unwrap();
    crate::seal_all(&folder);
    let Ok(gaps) = Trace::open(folder.path()).unwrap().replay(|_| Ok::<_, Infallible>(()));
    assert_eq!(gaps, ["process 1 (app): seeded"]);
    let chunks = fs::read(folder.image(folder.images().unwrap()[0]).events.to_str().unwrap()).unwrap();
    crate::follow(&folder, || ());
    [[EVENTS, &chunks].concat(), fs::read(folder.for_totals().1).unwrap()]
}

pub fn write() {
    let Some(corpus) = std::env::var_os("FUZZ_SEEDS") else { return };
    let live = image(0, KILLED, 0);
    let [sealed, totals] = sealed_and_totals(&live);
    let two_images = [image(0, ENDED_BY_EXEC, 0), image(1, 0, 512)].concat();
    let mixed = [&live[..], &totals].concat();
    for (index, files) in [live, sealed, totals, two_images, mixed].iter().enumerate() {
        for format in 0..FORMATS.len() as u8 + 2 {
            for flags in [0, SEAL | BUDGET | STACKS, FOLLOW | SEAL] {
                let path = Path::new(&corpus).join(format!("seed-{index}-{format}-{flags}"));
                fs::write(path, [&[format, flags, 0], &files[..]].concat()).unwrap();
            }
        }
    }
}
