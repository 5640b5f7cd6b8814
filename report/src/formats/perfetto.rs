//! Perfetto's `trace.proto`: a track of slices for each thread, and counters of memory for each process.

use std::io::{self, Write};

use foldhash::{HashMap, HashSet};
use prost::Message;
use trace::read::{Event, Image, What};
use trace::values::Value;

use super::{Options, Out};
use crate::View;
use crate::model::events::each_event;
use crate::stopwatch::Stopwatches;
use crate::summary::{Adder, SERIES, SPACES};

/// Above every process ID, so that those of two hosts can be kept apart.
const PID_LIMIT: u64 = 1 << 22;
const SLICE_BEGIN: u64 = 1;
const SLICE_END: u64 = 2;
const COUNTER: u64 = 4;
const UNIT_BYTES: u64 = 3;
/// The index of the RSS in [`SERIES`].
const RSS_SERIES: usize = 3;

/// A trace is any number of these, one after another.
#[derive(Message)]
struct Envelope(#[prost(message, required, tag = "1")] Packet);

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    time_ns: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    track: Option<Track>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    annotations: Vec<Annotation>,
    #[prost(uint64, tag = "9")]
    kind: u64,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, tag = "23")]
    name: String,
    #[prost(uint64, optional, tag = "30")]
    value: Option<u64>,
}

/// A `DebugAnnotation`. It has one of its values.
#[derive(Message)]
struct Annotation {
    #[prost(uint64, optional, tag = "3")]
    unsigned: Option<u64>,
    #[prost(int64, optional, tag = "4")]
    signed: Option<i64>,
    #[prost(double, optional, tag = "5")]
    float: Option<f64>,
    #[prost(string, optional, tag = "6")]
    text: Option<String>,
    #[prost(uint64, optional, tag = "7")]
    pointer: Option<u64>,
    #[prost(string, tag = "10")]
    name: String,
}

impl Annotation {
    fn of((name, value): (&str, Value)) -> Option<Self> {
        let named = Self { name: name.into(), ..Self::default() };
        Some(match value {
            Value::Unknown => return None,
            Value::Signed(number) | Value::Register(number) => Self { signed: Some(number), ..named },
            Value::Unsigned(number) => Self { unsigned: Some(number), ..named },
            Value::Single(number) => Self { float: Some(number.into()), ..named },
            Value::Double(number) => Self { float: Some(number), ..named },
            Value::Address(address) => Self { pointer: Some(address), ..named },
            Value::Text { bytes, is_cut } => Self {
                text: Some(String::from_utf8_lossy(&bytes).into_owned() + if is_cut { "..." } else { "" }),
                ..named
            },
        })
    }
}

#[derive(Message)]
struct Track {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, optional, tag = "3")]
    process: Option<Task>,
    #[prost(message, optional, tag = "4")]
    thread: Option<Task>,
    #[prost(uint64, tag = "5")]
    parent: u64,
    #[prost(message, optional, tag = "8")]
    counter: Option<Counter>,
}

/// A process or a thread.
#[derive(Message)]
struct Task {
    #[prost(uint64, tag = "1")]
    pid: u64,
    #[prost(uint64, tag = "2")]
    tid: u64,
    #[prost(string, tag = "5")]
    thread_name: String,
    #[prost(string, tag = "6")]
    process_name: String,
}

#[derive(Message)]
struct Counter(#[prost(uint64, tag = "3")] u64);

#[derive(Clone, Copy, Default)]
struct Point {
    value: u64,
    time_ns: u64,
}

/// One of a process's counters. A value is written when it has moved by a hundredth, and at each new peak that ends.
#[derive(Clone, Copy, Default)]
struct Level {
    track: u64,
    written: u64,
    highest_written: u64,
    latest: Point,
}

struct Process {
    track: u64,
    pid: u64,
    levels: [Level; SERIES.len()],
}

struct Writer<'a, 'o> {
    out: &'a mut Out<'o>,
    tracks: u64,
    pids: HashSet<u64>,
    /// By space and process ID.
    processes: HashMap<(u32, u32), Process>,
    threads: HashMap<(u64, u32), u64>,
    watches: Stopwatches,
}

impl Writer<'_, '_> {
    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.out.write_all(&Envelope(Packet { sequence: 1, ..packet }).encode_to_vec())
    }

    fn track(&mut self, track: Track) -> io::Result<u64> {
        self.tracks += 1;
        self.packet(Packet { track: Some(Track { id: self.tracks, ..track }), ..Packet::default() })
            .map(|()| self.tracks)
    }

    fn event(&mut self, time_ns: u64, event: TrackEvent) -> io::Result<()> {
        self.packet(Packet { time_ns: Some(time_ns), event: Some(event), ..Packet::default() })
    }

    fn begin(&mut self, Image { info, .. }: &Image) -> io::Result<Process> {
        let pid = (u64::from(info.pid)..).step_by(PID_LIMIT as usize).find(|&pid| self.pids.insert(pid)).unwrap_or(0);
        let rank = info.rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        let name = rank + &String::from_utf8_lossy(&info.command.join(&b' '));
        let track = self
            .track(Track { process: Some(Task { pid, process_name: name, ..Task::default() }), ..Track::default() })?;
        Ok(Process { track, pid, levels: Default::default() })
    }

    /// Describes a thread's track, which it may have done before: the last name counts.
    fn name_thread(&mut self, process: &Process, tid: u32, name: &str) -> io::Result<u64> {
        let id = *self.threads.entry((process.track, tid)).or_insert(self.tracks + 1);
        self.tracks = self.tracks.max(id);
        let pid = process.pid;
        let tid = pid / PID_LIMIT * PID_LIMIT + u64::from(tid);
        let thread = Some(Task { pid, tid, thread_name: name.into(), ..Task::default() });
        self.packet(Packet { track: Some(Track { id, thread, ..Track::default() }), ..Packet::default() }).map(|()| id)
    }

    fn thread(&mut self, process: &Process, tid: u32) -> io::Result<u64> {
        let known = self.threads.get(&(process.track, tid)).copied();
        known.map_or_else(|| self.name_thread(process, tid, ""), Ok)
    }

    fn level(&mut self, process: &mut Process, series: usize, point: Point, is_last: bool) -> io::Result<()> {
        let level = &mut process.levels[series];
        let before = std::mem::replace(&mut level.latest, point);
        let ended_peak = (point.value < before.value && before.value > level.highest_written).then_some(before);
        let has_moved = point.value.abs_diff(level.written) > if is_last { 0 } else { level.written / 100 };
        for Point { value, time_ns } in ended_peak.into_iter().chain(has_moved.then_some(level.latest)) {
            if level.track == 0 {
                let name = SERIES[series].into();
                let counter = Some(Counter(UNIT_BYTES));
                level.track = self.track(Track { name, parent: process.track, counter, ..Track::default() })?;
            }
            level.written = value;
            level.highest_written = level.highest_written.max(value);
            self.event(
                time_ns,
                TrackEvent { kind: COUNTER, track: level.track, value: Some(value), ..TrackEvent::default() },
            )?;
        }
        Ok(())
    }

    fn write(&mut self, process: &mut Process, event: &Event<'_>, held: Option<[u64; SPACES.len()]>) -> io::Result<()> {
        let lap = self.watches.observe(event);
        let (kind, name, values) = match event.what {
            What::Enter { callee, arguments, .. } => {
                let arguments = arguments.into_iter().flat_map(|values| values.arguments());
                (SLICE_BEGIN, callee.function.name.clone(), Vec::from_iter(arguments))
            }
            What::Leave { result, .. } => {
                // No parameter can have these names.
                let result = result.and_then(|values| Some(("return", values.result()?)));
                let waited = (lap.off_cpu_ns > 0).then_some(("off CPU (ns)", Value::Unsigned(lap.off_cpu_ns)));
                (SLICE_END, String::new(), result.into_iter().chain(waited).collect())
            }
            What::ThreadName(named) => return self.name_thread(process, named.tid, &named.name).map(drop),
            What::Residency(reading) => {
                return self.level(
                    process,
                    RSS_SERIES,
                    Point { value: reading.resident_bytes, time_ns: event.time_ns },
                    true,
                );
            }
            _ => {
                self.thread(process, event.tid)?;
                let series = (0..SERIES.len()).filter(|&series| series != RSS_SERIES);
                let mut levels = series.zip(held.into_iter().flatten());
                return levels.try_for_each(|(series, bytes)| {
                    self.level(
                        process,
                        series,
                        Point { value: bytes, time_ns: event.time_ns },
                        matches!(event.what, What::End),
                    )
                });
            }
        };
        let track = self.thread(process, event.tid)?;
        let annotations = values.into_iter().filter_map(Annotation::of).collect();
        self.event(event.time_ns, TrackEvent { annotations, kind, track, name, value: None })
    }
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    let pids = HashSet::default();
    let processes = HashMap::default();
    let threads = HashMap::default();
    let mut adder = Adder::new(false);
    let mut writer = Writer { out, tracks: 0, pids, processes, threads, watches: Stopwatches::default() };
    each_event(view, options, |image, event, _| {
        let held = |adder: &Adder| {
            adder
                .process_of(event.image)
                .map(|process| adder.summary.spaces().map(|(_, ledger)| ledger.held_by(process)))
        };
        // The end of an image releases everything, so read its counters before that.
        let key = (image.name.space, image.name.pid);
        let at_end = matches!(event.what, What::End).then(|| held(&adder));
        adder.add(view.images(), event);
        let mut process = writer.processes.remove(&key).map_or_else(|| writer.begin(image), Ok)?;
        writer.write(&mut process, event, at_end.unwrap_or_else(|| held(&adder)))?;
        writer.processes.insert(key, process);
        Ok(())
    })
}
