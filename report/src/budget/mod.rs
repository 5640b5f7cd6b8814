//! Checks each process against limits: on its heap, accessible mappings and GPU memory taken together, and on its RSS.

mod excess;

use protocol::settings::Settings;
use trace::record::Events;

use self::excess::Excess;
use crate::caveats::{self, MEMORY_FAMILIES};
use crate::summary::{Process, Summary};
use crate::sums::{Measure, Sums};
use crate::words::{count, number, printable, size};

/// If many processes are over a limit, only this many get their stacks shown.
const MAX_BLAMED: usize = 3;

/// The limits, in bytes.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Budget {
    pub peak: Option<u64>,
    pub leaked: Option<u64>,
    pub lost: Option<u64>,
    pub resident: Option<u64>,
    pub growth: Option<u64>,
    /// The time in a process's life from which growth counts. The default is its middle.
    pub warm_up_ns: Option<u64>,
}

/// The result of checking a trace against a budget.
#[derive(Default)]
pub struct Verdict {
    /// Whether the trace is over the budget, or cannot be shown to be within it.
    pub fails: bool,
    /// What to tell the user.
    pub lines: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Held(Measure),
    Lost,
    Resident,
    Growth,
}

/// One limit of a budget.
#[derive(Clone, Copy)]
struct Limit {
    flag: &'static str,
    gate: Gate,
    bytes: u64,
}

fn has_memory(events: Events) -> bool {
    MEMORY_FAMILIES.iter().any(|&(family, ..)| events.contains(family))
}

impl Budget {
    fn limits(self) -> impl Iterator<Item = Limit> {
        let all = [
            ("--max-peak", Gate::Held(Measure::Peak), self.peak),
            ("--max-leaked", Gate::Held(Measure::Leaked), self.leaked),
            ("--max-lost", Gate::Lost, self.lost),
            ("--max-rss", Gate::Resident, self.resident),
            ("--max-growth", Gate::Growth, self.growth),
        ];
        all.into_iter().filter_map(|(flag, gate, bytes)| Some(Limit { flag, gate, bytes: bytes? }))
    }

    /// Those that are held against events.
    fn limits_on_events(self) -> impl Iterator<Item = Limit> {
        self.limits().filter(|limit| limit.gate != Gate::Resident)
    }

    fn excess(self, sums: &Sums<'_>, process: &Process, Limit { gate, bytes, .. }: Limit) -> Option<Excess> {
        match gate {
            Gate::Held(measure) => excess::of_held(sums, process, measure, bytes),
            Gate::Lost => excess::of_lost(sums, process, bytes),
            Gate::Resident => excess::of_resident(sums, process, bytes),
            Gate::Growth => excess::of_growth(sums, process, self.warm_up_ns, bytes),
        }
    }

    /// Whether it has a limit.
    pub fn is_set(self) -> bool {
        self.limits().next().is_some()
    }

    /// Fails, with the reason, if a run with these settings would record nothing to check the budget against.
    pub fn check_settings(self, settings: &Settings) -> Result<(), String> {
        if self.resident.is_some() && !settings.residency {
            return Err("--max-rss needs readings of RSS, and RESIDENCY is no".into());
        }
        let Some(Limit { flag, .. }) = self.limits_on_events().next().filter(|_| !has_memory(settings.caught_events()))
        else {
            return Ok(());
        };
        let cause = if has_memory(settings.events) {
            "the hooks for those that --events names are turned off"
        } else {
            "--events names none of them"
        };
        Err(format!("{flag} needs heap, map or gpu events, and {cause}"))
    }

    pub(crate) fn judge(self, sums: &Sums<'_>) -> Verdict {
        let mut verdict = Verdict::default();
        if !self.is_set() {
            return verdict;
        }
        for limit in self.limits() {
            let over =
                sums.summary.processes.iter().filter_map(|process| Some((process, self.excess(sums, process, limit)?)));
            for (index, (process, Excess { verb, bytes, details })) in over.enumerate() {
                verdict.fails = true;
                verdict.lines.push(format!(
                    "over budget: {} {verb} {} ({} bytes), and {} is {}",
                    printable(process.to_string()),
                    size(bytes),
                    number(bytes),
                    limit.flag,
                    size(limit.bytes)
                ));
                verdict.lines.extend(details.into_iter().filter(|_| index < MAX_BLAMED));
            }
        }
        verdict.lines.extend(self.sampling_warning(sums.summary));
        match self.why_unproven(sums.summary) {
            Some(reason) => {
                verdict.fails = true;
                verdict.lines.push(format!("the budget is not shown to hold, because {reason}"));
            }
            None => verdict.lines.extend(self.limits_on_events().next().and(unrecorded_warning(sums.summary))),
        }
        verdict
    }

    fn sampling_warning(self, summary: &Summary) -> Option<String> {
        let interval_bytes = summary.sample_bytes().filter(|_| summary.has_recorded(Events::HEAP))?;
        self.limits_on_events().next()?;
        let mut warning = String::from("warning: the budget is held against estimates, because the heap was sampled");
        for Limit { flag, bytes, .. } in
            self.limits_on_events().filter(|limit| caveats::is_too_fine(limit.bytes, interval_bytes))
        {
            warning += &format!("; they are too rough for {flag} {}", size(bytes));
        }
        Some(warning)
    }

    /// Why a process's figure for one of the limits is not known.
    fn why_unknown(self, process: &Process) -> Option<String> {
        let unscanned = self.lost.and_then(|_| process.why_unscanned());
        let is_unread = self.resident.is_some() && process.peak_resident_bytes == 0;
        let why = unscanned.map(|why| format!("was not scanned for leaks: {why}"));
        let why = why.or(is_unread.then(|| "has no reading of its RSS".into()))?;
        Some(printable(format!("{process} {why}")))
    }

    /// Why staying under the limits would prove nothing.
    fn why_unproven(self, summary: &Summary) -> Option<String> {
        let processes = || summary.processes.iter();
        let is_warm =
            |process: &Process| process.account.as_ref().is_some_and(|own| own.course.rise(self.warm_up_ns).is_some());
        let reason = if summary.processes.is_empty() {
            "there is no process to judge"
        } else if !summary.gaps.is_empty() {
            "the trace is incomplete"
        } else if summary.running {
            "the run has not ended"
        } else if self.limits_on_events().next().is_some()
            && processes().any(|process| !has_memory(Events(process.image.info.events)))
        {
            "no heap, map or gpu events were recorded"
        } else if self.growth.is_some() && !processes().any(is_warm) {
            if self.warm_up_ns.is_some() {
                "no process has outlived the --warm-up"
            } else {
                "totals of an earlier release show no growth"
            }
        } else {
            let mut unknown = processes().filter_map(|process| self.why_unknown(process));
            return Some(match (unknown.next()?, unknown.count() as u64) {
                (only, 0) => only,
                (first, others) => format!("{first}; and so for {}", count(others, "other")),
            });
        };
        Some(reason.into())
    }
}

fn unrecorded_warning(summary: &Summary) -> Option<String> {
    let is_lacking = |family| summary.processes.iter().any(|process| !process.image.info.has_recorded(family));
    let names =
        Vec::from_iter(MEMORY_FAMILIES.iter().filter(|&&(family, ..)| is_lacking(family)).map(|&(_, name, _)| name));
    (!names.is_empty()).then(|| format!("warning: the budget leaves out what was not recorded: {}", names.join(", ")))
}
