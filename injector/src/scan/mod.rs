//! Scans a recorded process for leaks, from outside.
//!
//! 1. The `census` follows the events, and so knows each process's live `blocks` and mappings.
//! 2. When a process exits or is let go, its `threads` are stopped, and its `memory` can be read.
//! 3. The `layout` sorts that memory into nodes and roots. What is older than the recording is found by walking
//!    `glibc`'s chunks and `python`'s pools.
//! 4. The `graph` has every word that points into a node.
//! 5. The `verdict` says what is lost. The `holders` come from the graph's `dominators`, and are broken down into `parts`.

mod aliases;
mod blocks;
mod census;
mod dominators;
mod glibc;
mod graph;
mod holders;
mod layout;
mod memory;
mod nodes;
mod parts;
mod python;
mod threads;
mod verdict;

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use protocol::scan::{Request, Stage};
use report::Search;
use trace::drain;
use trace::folder::{ImageFiles, ImageName};
use trace::live::{MappedSlot, Status};
use trace::read::{Event, Image};
use trace::scan::Scan;

use self::census::{Census, Holdings};
use self::holders::Globals;
use self::memory::Memory;
use self::threads::{Pause, Thread};
use crate::attach::process::Process;

/// How long to try for a moment at which all threads are stopped, and none is moving memory.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// An image whose process is running.
pub struct Subject {
    pub name: ImageName,
    pub files: ImageFiles,
    /// As the launcher sees it, if it does.
    pub pid: Option<u32>,
}

/// What a launcher does for a scan.
pub trait Host {
    fn scanner(&mut self) -> &mut Scanner;

    /// Shows the scanner every event up to now. Returns why some of this image's may be missing, if they may.
    fn catch_up(&mut self, image: ImageName) -> Option<String>;

    /// Looks after the run's other processes.
    fn idle(&mut self);
}

/// What is kept from one scan to the next.
#[derive(Default)]
pub struct Scanner {
    census: Census,
    globals: Globals,
}

impl Scanner {
    pub fn new(search: Search) -> Self {
        Self { census: Census::default(), globals: Globals::new(search) }
    }

    /// Forgets the events that it has observed.
    pub fn start_again(&mut self) {
        self.census = Census::default();
    }

    #[inline]
    pub fn observe(&mut self, images: &[Image], event: &Event<'_>) {
        self.census.observe(images, event);
    }
}

/// Scans a process for the `request` at that address of its memory, or else in full. The result goes into its trace.
pub fn scan(host: &mut dyn Host, subject: &Subject, request: Option<u64>) {
    let Ok(first) = MappedSlot::open(&subject.files.rings, 0) else { return };
    let status = first.status();
    let start = Instant::now();
    status.turnstile().close(true);
    let outcome = try_scan(host, subject, status, request).and_then(|scan| {
        ensure!(request.is_none() || status.turnstile().request() == request, "it did not wait for the scan");
        Ok(scan)
    });
    let store = |scan: &Scan| drain::store_scan(&subject.files.events, scan, status.clock());
    if let Some(mut scan) = outcome.unwrap_or_else(|error| Some(Scan::failed(format!("{error:#}")))) {
        scan.pause_ns += start.elapsed().as_nanos() as u64;
        let _ = store(&scan).or_else(|error| store(&Scan::failed(format!("the result could not be stored: {error}"))));
    }
    status.turnstile().close(false);
    request.into_iter().for_each(|address| status.turnstile().withdraw(address));
}

/// Whether a thread is between the two halves of a `realloc`, or of a call that changes a mapping.
fn is_moving_memory(subject: &Subject, status: &Status) -> bool {
    let mut slots = (0..status.rings()).filter_map(|index| MappedSlot::open(&subject.files.rings, index).ok());
    slots.any(|slot| slot.ring().pending().is_some())
}

fn pause(host: &mut dyn Host, subject: &Subject, status: &Status, pid: u32, request: Request) -> anyhow::Result<Pause> {
    let start = Instant::now();
    loop {
        if !is_moving_memory(subject, status)
            && let Some(pause) = Pause::begin(pid, request.caller, start.elapsed())?
            && !is_moving_memory(subject, status)
        {
            return Ok(pause);
        }
        ensure!(start.elapsed() < PATIENCE, "its threads could not all be stopped outside the allocator");
        host.idle();
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Returns `None` if only the holders were asked for. They are kept until the verdict is.
fn try_scan(host: &mut dyn Host, subject: &Subject, status: &Status, at: Option<u64>) -> anyhow::Result<Option<Scan>> {
    let start = Instant::now();
    let pid = subject.pid.context("its process cannot be found in /proc")?;
    let request = match at {
        Some(address) => Request::from_words(memory::read_words(&threads::open(pid)?, address)?),
        None => Request { stage: Stage::Verdict as usize, ..Request::default() },
    };
    let pause = pause(host, subject, status, pid, request)?;
    let gap = host.catch_up(subject.name);
    ensure!(status.lost_events() == 0, "some of its events were lost");
    if let Some(gap) = gap {
        bail!("its record is incomplete: {gap}");
    }
    let scanner = host.scanner();
    let holdings = scanner.census.snapshot(subject.name).context("it has no events")?;
    let so_far = scanner.census.findings(subject.name).and_then(Option::take);
    let mut globals = std::mem::take(&mut scanner.globals);
    let wants_verdict = request.stage != Stage::Holders as usize;
    let work = || analyse(&pause.process, &pause.threads, &holdings, so_far, wants_verdict, &mut globals);
    let outcome = std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            host.idle();
            std::thread::sleep((start.elapsed() / 16).clamp(POLL_INTERVAL, 10 * POLL_INTERVAL));
        }
        worker.join().unwrap_or_else(|_| bail!("the scan has failed"))
    });
    host.scanner().globals = globals;
    // The memory of a process that is killed meanwhile reads as having no pointers.
    ensure!(!pause.process.has_left(), "it ended during the scan");
    let mut scan = outcome?;
    if wants_verdict {
        return Ok(Some(scan));
    }
    scan.pause_ns = start.elapsed().as_nanos() as u64;
    if let Some(findings) = host.scanner().census.findings(subject.name) {
        *findings = Some(scan);
    }
    Ok(None)
}

fn analyse(
    process: &Process,
    threads: &[Thread],
    holdings: &Holdings,
    so_far: Option<Scan>,
    wants_verdict: bool,
    globals: &mut Globals,
) -> anyhow::Result<Scan> {
    let mut memory = Memory::of(process)?;
    let mut scan = match so_far {
        Some(scan) => scan,
        None => Scan { holders: holders::find(&mut memory, threads, holdings, globals)?, ..Scan::default() },
    };
    if wants_verdict {
        (scan.reachable, scan.losses) = verdict::find(&mut memory, threads, holdings)?;
    }
    Ok(scan)
}
