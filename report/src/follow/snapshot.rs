//! A growing trace at one moment.

use foldhash::HashMap;
use trace::folder::Place;
use trace::record::Events;

use crate::stacks::Stack;
use crate::summary::{Activity, Ledger, Selection, Summary};
use crate::words::elapsed;

#[derive(Default)]
pub struct Snapshot {
    pub summary: Summary,
    /// By index: the RSS of each running process, if it is known.
    resident: HashMap<usize, u64>,
}

impl Snapshot {
    pub(super) fn of(summary: Summary) -> Self {
        let mut resident = HashMap::from_iter(summary.histories.iter().flat_map(|history| history.last_resident()));
        resident
            .retain(|&index, bytes| *bytes > 0 && summary.processes.get(index).is_some_and(|one| one.image.running));
        // The trace's own readings are rare in a long run.
        let space = Place::here().space;
        for (index, process) in summary.processes.iter().enumerate().filter(|_| !summary.is_catching_up) {
            let image = &process.image;
            if image.running
                && image.name.space == space
                && let Some(reading) = protocol::residency::total(&image.name.pid.to_string(), image.info.page_size)
            {
                resident.insert(index, reading.resident_bytes);
            }
        }
        Self { summary, resident }
    }

    /// The RSS of a running process, or of all.
    pub fn resident_bytes(&self, process: Option<usize>) -> Option<u64> {
        match process {
            Some(index) => self.resident.get(&index).copied(),
            None => self.resident.values().copied().reduce(u64::saturating_add),
        }
    }

    /// The kinds of memory that are in use. The heap and the mappings are among them as soon as they are recorded.
    pub fn spaces(&self) -> Vec<(&'static str, &Ledger)> {
        let is_in_use = |&(space, ledger): &(&str, &Ledger)| match space {
            "heap" => self.summary.has_recorded(Events::HEAP),
            "mapped" => self.summary.has_recorded(Events::MAP),
            _ => ledger.whole().allocations > 0,
        };
        self.summary.spaces().into_iter().filter(is_in_use).collect()
    }

    /// The figures of each stack that has selected blocks.
    pub fn activity(&self, selection: &Selection<'_>) -> HashMap<Stack, Activity> {
        let mut rows = HashMap::default();
        self.summary.histories.iter().for_each(|history| history.add_activity(selection, &mut rows));
        // The totals of an earlier release have no history.
        if self.summary.histories.is_empty() && selection.process.is_none() && !selection.since_mark {
            let ledgers = self.summary.spaces().into_iter().filter(|&(space, _)| space == selection.space);
            for (stack, totals) in ledgers.flat_map(|(_, ledger)| ledger.stacks()) {
                rows.insert(
                    stack,
                    Activity { bytes: totals.leaked_bytes, blocks: totals.leaked_blocks, ..Activity::default() },
                );
            }
        }
        rows
    }

    /// When the mark was set.
    pub fn mark_ns(&self) -> Option<u64> {
        self.summary.histories.iter().find_map(|history| history.mark_ns())
    }

    /// How far the events have been added up, in a sentence.
    pub fn progress(&self) -> String {
        format!("the trace is still being read, and is known up to {}", elapsed(self.summary.duration_ns))
    }
}
