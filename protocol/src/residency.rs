//! Asks the kernel which of a process's pages are in memory.

use std::ops::Range;

use rustix::fs::OFlags;
use rustix::io;
use trace::file::{File, each_line, read_small};
use trace::residency::{Area, Backing, Residency};

/// Larger areas, such as a sanitizer's shadow, take too long to look at page by page.
const MAX_DETAILED_BYTES: u64 = 64 << 30;
/// With at most this many areas and runs, a reading fits in one chunk of the trace.
const MAX_AREAS: usize = 1 << 14;
const MAX_RUNS: usize = 1 << 16;

fn words(line: &[u8]) -> impl Iterator<Item = &str> {
    line.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).map(|word| str::from_utf8(word).unwrap_or("?"))
}

/// The bytes that a text such as `12 kB` stands for.
fn kibibytes(text: &[u8]) -> u64 {
    words(text).next().and_then(|count| count.parse::<u64>().ok()).unwrap_or(0) * 1024
}

/// Parses the line of `smaps` that begins an area.
fn parse_heading(line: &[u8]) -> Option<Area> {
    let mut words = words(line);
    let (start, end) = words.next()?.split_once('-')?;
    let backing = match words.nth(4) {
        _ if line.ends_with(b".rings") || line.ends_with(b".rings (deleted)") || line.ends_with(b"/libagent.so") => {
            Backing::Agent
        }
        Some("[stack]") => Backing::Stack,
        Some("[heap]") => Backing::Break,
        Some(name) if !name.starts_with("[anon") => Backing::File,
        _ => Backing::Anonymous,
    };
    let [start, end] = [start, end].map(|digits| u64::from_str_radix(digits, 16).ok());
    Some(Area { start: start?, end: end?, backing: backing.into(), ..Area::default() })
}

/// The lengths of the runs of absent and present pages, in turn. Returns `None` if there are more than `most`.
fn runs(pagemap: &File, pages: Range<u64>, most: usize) -> Option<Vec<u64>> {
    let mut runs = vec![0];
    let mut entries = [[0u8; 8]; 2048];
    for first in pages.clone().step_by(entries.len()) {
        let entries = &mut entries[..(pages.end - first).min(2048) as usize];
        (io::pread(pagemap, entries.as_flattened_mut(), first * 8).ok()? == entries.len() * 8).then_some(())?;
        for &entry in &*entries {
            let is_present = u64::from_ne_bytes(entry) >> 63 == 1;
            if is_present != runs.len().is_multiple_of(2) {
                runs.push(0);
            }
            *runs.last_mut()? += 1;
        }
        (runs.len() <= most).then_some(())?;
    }
    Some(runs)
}

/// Reads only the RSS, which is quick. `process` is a name in `/proc`.
pub fn total(process: &str, page_size: u64) -> Option<Residency> {
    let mut buffer = [0; 128];
    let pages: u64 = words(read_small(format!("/proc/{process}/statm"), &mut buffer).ok()?).nth(1)?.parse().ok()?;
    (pages > 0).then(|| Residency { resident_bytes: pages * page_size, ..Residency::default() })
}

/// The areas that have resident pages, by address and without their runs. `process` is a name in `/proc`.
pub fn areas(process: &str) -> Option<Vec<Area>> {
    let mut areas = Vec::new();
    let mut current = Area::default();
    let read = |line: &[u8]| {
        if let Some(rest) = line.strip_prefix(b"Rss:") {
            current.resident_bytes = kibibytes(rest);
        } else if line.starts_with(b"VmFlags:") && current.resident_bytes > 0 {
            // The agent marks its own memory with both MADV_RANDOM and MADV_DONTDUMP, which programs rarely combine.
            if current.backing() == Backing::Anonymous
                && words(line).filter(|flag| ["rr", "dd"].contains(flag)).count() == 2
            {
                current.set_backing(Backing::Agent);
            }
            areas.push(std::mem::take(&mut current));
        } else if line.first().is_some_and(|first| !first.is_ascii_uppercase()) {
            current = parse_heading(line).unwrap_or_default();
        }
    };
    each_line(format!("/proc/{process}/smaps"), read).ok()?;
    Some(areas)
}

/// Reads the RSS and each area's share of it. `process` is a name in `/proc`.
pub fn detailed(process: &str, page_size: u64) -> Option<Residency> {
    let mut areas = areas(process)?;
    let resident_bytes = areas.iter().map(|area| area.resident_bytes).sum();
    areas.sort_by_key(|area| std::cmp::Reverse(area.resident_bytes));
    areas.truncate(MAX_AREAS);
    if let Ok(pagemap) = File::open(format!("/proc/{process}/pagemap"), OFlags::RDONLY) {
        let mut room = MAX_RUNS;
        for area in areas.iter_mut().filter(|area| matches!(area.backing(), Backing::Anonymous | Backing::Break)) {
            if (area.resident_bytes + 1..=MAX_DETAILED_BYTES).contains(&(area.end - area.start)) {
                area.runs = runs(&pagemap, area.start / page_size..area.end / page_size, room).unwrap_or_default();
                room -= area.runs.len();
            }
        }
    }
    areas.sort_by_key(|area| area.start);
    let mut highest_bytes = 0;
    let _ = each_line(format!("/proc/{process}/status"), |line| {
        if let Some(rest) = line.strip_prefix(b"VmHWM:") {
            highest_bytes = kibibytes(rest.trim_ascii());
        }
    });
    (resident_bytes > 0).then_some(Residency { resident_bytes, areas, highest_bytes })
}

/// Decides when to take which reading, so that their cost stays small and their number grows only with the
/// logarithm of a run's length.
pub struct Schedule {
    start_ns: u64,
    next_ns: u64,
    /// The areas are not read before this time.
    earliest_detail_ns: u64,
    /// After this time, the areas are read even if the RSS has not grown.
    latest_detail_ns: u64,
    highest_bytes: u64,
}

impl Schedule {
    const SHORTEST_INTERVAL_NS: u64 = 20_000_000;

    /// For a process that is seen now for the first time.
    pub fn starting_now() -> Self {
        let start_ns = trace::clock::monotonic_ns();
        Self {
            start_ns,
            next_ns: start_ns,
            earliest_detail_ns: start_ns + Self::SHORTEST_INTERVAL_NS,
            latest_detail_ns: 0,
            highest_bytes: 0,
        }
    }

    /// The reading that is due, if one is.
    pub fn read(&mut self, process: impl FnOnce() -> String, page_size: u64) -> Option<Residency> {
        let now = Some(trace::clock::monotonic_ns()).filter(|&now| now >= self.next_ns)?;
        let process = process();
        let age = now - self.start_ns;
        self.next_ns = now + Self::SHORTEST_INTERVAL_NS.max(age / 256);
        let total = total(&process, page_size)?;
        let has_grown = total.resident_bytes > self.highest_bytes + self.highest_bytes / 10;
        if now < self.earliest_detail_ns || !has_grown && now < self.latest_detail_ns {
            return Some(total);
        }
        let detailed = detailed(&process, page_size);
        // This keeps detailed readings to a hundredth of the time.
        self.earliest_detail_ns = now + 100 * (trace::clock::monotonic_ns() - now);
        self.latest_detail_ns = now + age / 4;
        self.highest_bytes = self.highest_bytes.max(total.resident_bytes);
        detailed.or(Some(total))
    }
}
