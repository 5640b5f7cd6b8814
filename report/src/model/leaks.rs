//! What scans have found lost, by call stack and without what is suppressed.

use std::cmp::Reverse;

use indexmap::IndexMap;
use serde_json::{Value, json};
use trace::scan::{Leak, Loss, Medium, Site, Tally};

use super::holders;
use super::prose::stack_lines;
use crate::stacks::Stack;
use crate::summary::Process;
use crate::sums::Sums;
use crate::words::{count, size};

/// Some blocks, by the way in which they are lost.
#[derive(Clone, Copy, Default)]
pub struct Kinds {
    pub lost: Tally,
    pub indirect: Tally,
    pub possible: Tally,
}

impl Kinds {
    fn add(&mut self, loss: &Loss) {
        *match loss.leak() {
            Leak::Lost => &mut self.lost,
            Leak::IndirectlyLost => &mut self.indirect,
            Leak::PossiblyLost => &mut self.possible,
        } += loss.tally;
    }

    /// The lost and the indirectly lost.
    pub fn certain(&self) -> Tally {
        [self.lost, self.indirect].into_iter().sum()
    }

    fn as_json(&self) -> Value {
        json!({
            "lost_bytes": self.lost.bytes,
            "lost_blocks": self.lost.blocks,
            "indirectly_lost_bytes": self.indirect.bytes,
            "indirectly_lost_blocks": self.indirect.blocks,
            "possibly_lost_bytes": self.possible.bytes,
            "possibly_lost_blocks": self.possible.blocks,
        })
    }
}

/// What is lost of the blocks that one stack has allocated.
#[derive(Clone, Copy)]
pub struct Row {
    pub stack: Stack,
    medium: Medium,
    pub own: Kinds,
    /// The indirectly lost blocks, from any stack, that its lost ones lead to.
    through: Tally,
}

pub fn amount(tally: Tally, piece: &str) -> String {
    format!("{} in {}", size(tally.bytes), count(tally.blocks, piece))
}

impl Row {
    pub fn space(&self) -> &'static str {
        crate::SPACES[self.medium as usize]
    }

    pub fn piece(&self) -> &'static str {
        ["block", "mapping", "GPU block"][self.medium as usize]
    }

    /// What mending it would save.
    pub fn blamed_bytes(&self) -> u64 {
        self.own.lost.bytes.saturating_add(self.through.bytes)
    }

    /// Its lost blocks, over their stack.
    pub fn lines(&self, sums: &Sums<'_>) -> Vec<String> {
        let through = (self.through.blocks > 0).then(|| format!(", and with that {}", amount(self.through, "block")));
        let heading = format!("{} lost{}", amount(self.own.lost, self.piece()), through.unwrap_or_default());
        stack_lines(sums, &heading, self.stack)
    }
}

/// The sum of some processes' scans.
#[derive(Default)]
pub struct Leaks {
    /// Of the heap and GPUs, which is what Valgrind's figures compare with.
    pub blocks: Kinds,
    pub mappings: Kinds,
    pub reachable: Tally,
    pub suppressed: Tally,
    /// Those to blame for most come first.
    pub rows: Vec<Row>,
}

fn is_suppressed(sums: &Sums<'_>, Site { stack, call }: &Site) -> bool {
    let suppressions = &sums.options.suppressions;
    let has_frame = || sums.all_frames(Stack(*stack)).iter().any(|frame| suppressions.matches_frame(frame));
    !suppressions.is_empty() && (suppressions.matches_call(call) || has_frame())
}

impl Leaks {
    /// `None` if none of the processes has been scanned.
    pub fn of(sums: &Sums<'_>, processes: &[Process]) -> Option<Self> {
        let has_result = |process: &&Process| process.folded > 0 || process.why_unscanned().is_none();
        let scans = Vec::from_iter(processes.iter().filter(has_result).filter_map(|process| process.scan.as_ref()));
        let mut leaks = Self { reachable: scans.iter().map(|scan| scan.reachable).sum(), ..Self::default() };
        let mut rows = IndexMap::new();
        let mut led = Vec::new();
        for loss in scans.iter().flat_map(|scan| &scan.losses) {
            if loss.leader.iter().chain([&loss.site]).any(|site| is_suppressed(sums, site)) {
                leaks.suppressed += loss.tally;
                continue;
            }
            let medium = loss.medium();
            let stack = Stack(loss.site.stack);
            if medium == Medium::Mapped { &mut leaks.mappings } else { &mut leaks.blocks }.add(loss);
            let new = Row { stack, medium, own: Kinds::default(), through: Tally::default() };
            rows.entry((stack, medium)).or_insert(new).own.add(loss);
            led.extend(loss.leader.as_ref().map(|leader| (Stack(leader.stack), loss.tally)));
        }
        for (stack, tally) in led {
            let leader = [Medium::Heap, Medium::Mapped, Medium::Gpu]
                .iter()
                .find_map(|&medium| rows.get_index_of(&(stack, medium)));
            leader.into_iter().for_each(|index| rows[index].through += tally);
        }
        leaks.rows = rows.into_values().collect();
        leaks.rows.sort_by_key(|row| Reverse((row.blamed_bytes(), row.own.indirect.bytes, row.own.possible.bytes)));
        (!scans.is_empty()).then_some(leaks)
    }

    /// The rows that have blocks to which nothing points.
    pub fn culprits(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.own.lost.blocks > 0)
    }

    /// The totals, in a line.
    pub fn total(&self) -> String {
        let Self { blocks, mappings, .. } = self;
        let is_clean = blocks.certain().blocks == 0 && mappings.certain().blocks == 0;
        let parts = [
            (blocks.lost, "block", "lost"),
            (blocks.indirect, "block", "indirectly lost"),
            (mappings.certain(), "mapping", "lost"),
            (blocks.possible, "block", "possibly lost"),
            (self.suppressed, "block", "suppressed"),
            (self.reachable, "block", "reachable"),
        ];
        let parts = parts.into_iter().filter(|(tally, ..)| tally.blocks > 0);
        let parts = parts.map(|(tally, piece, how)| format!("{} {how}", amount(tally, piece)));
        format!(
            "leaks:  {}",
            Vec::from_iter(is_clean.then(|| "nothing is lost".into()).into_iter().chain(parts)).join(", ")
        )
    }

    /// The totals, as a JSON object.
    pub fn totals_as_json(&self) -> Value {
        let mut object = self.blocks.as_json();
        object["reachable_bytes"] = self.reachable.bytes.into();
        object["reachable_blocks"] = self.reachable.blocks.into();
        object["lost_mapped_bytes"] = self.mappings.certain().bytes.into();
        object["lost_mappings"] = self.mappings.certain().blocks.into();
        object["suppressed_bytes"] = self.suppressed.bytes.into();
        object["suppressed_blocks"] = self.suppressed.blocks.into();
        object
    }
}

/// The summary's `leaks`.
pub fn as_json(sums: &Sums<'_>) -> Option<Value> {
    let processes = &sums.summary.processes;
    let leaks = Leaks::of(sums, processes)?;
    let row = |row: &Row| {
        let mut object = row.own.as_json();
        object["space"] = row.space().into();
        object["lost_through_bytes"] = row.through.bytes.into();
        sums.with_stack(row.stack, object)
    };
    let unscanned =
        |process: &Process| Some(json!({"pid": process.image.info.pid, "reason": process.why_unscanned()?}));
    let mut object = leaks.totals_as_json();
    object["stacks"] = leaks.rows.iter().map(row).collect();
    for (key, is_shared) in [("holders", false), ("shared", true)] {
        let all = holders::largest(sums, holders::MAX_LISTED, |holder| holder.shared_with.is_some() == is_shared);
        object[key] = all.iter().map(|holder| holder.as_json(sums)).collect();
    }
    object["unscanned"] = processes.iter().filter_map(unscanned).collect();
    Some(object)
}
