//! Keeps a summary small while processes come and go: most ended ones are folded into one entry for each program.
//!
//! Those that are kept apart are the first, the last, the largest, those that held or lost most, and those that were killed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use trace::folder::ImageName;
use trace::message::{Ending, Info};
use trace::read::Image;

use super::{Account, Calls, Process, Summary, Totals, pooled};

/// At most this many ended processes are kept apart, with about this many rows of stacks between them.
const MAX_KEPT: usize = 256;
const MAX_KEPT_ROWS: usize = 30_000;
/// These are kept whatever their rows: the foremost by each of the rules.
const MIN_KEPT: usize = 6;
/// The processes of further programs are folded all together.
const MAX_PROGRAMS: usize = 100;
const OTHER_PROGRAMS: &[u8] = b"(others)";

/// Decides when to fold, and whom.
#[derive(Default)]
pub struct Folding {
    /// Since the last time: how many images have ended, and their rows.
    ended: usize,
    ended_rows: usize,
    /// The images that had ended in an exec by then, and had no successor yet.
    within_exec: BTreeSet<ImageName>,
}

fn program(process: &Process) -> &[u8] {
    let first_word = process.image.info.command.first().map_or(&[][..], Vec::as_slice);
    first_word.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

impl Process {
    /// An entry for processes of a program that were recorded as this one was. It counts none yet.
    fn for_program(&self, program: &[u8]) -> Self {
        let Image { name, info, .. } = &self.image;
        let info = Info { pid: 0, parent_pid: 0, command: vec![program.into()], program: Vec::new(), ..info.clone() };
        let image = Image { name: ImageName { pid: 0, ..*name }, info, ending: Ending::Exit(0), ..self.image };
        Self::new(image, self.account.as_ref().map(|_| Account::default()))
    }

    fn take_in(&mut self, other: Self) {
        self.take_in_scan_of(&other);
        self.folded += other.folded.max(1);
        self.calls = Calls::sum([self.calls, other.calls]);
        self.gpu_calls = Calls::sum([self.gpu_calls, other.gpu_calls]);
        self.python_calls = Calls::sum([self.python_calls, other.python_calls]);
        self.tensors.calls = Calls::sum([self.tensors.calls, other.tensors.calls]);
        for (device, reserved) in other.tensors.reserved {
            let own = self.tensors.reserved.entry(device).or_insert(reserved);
            own.peak_bytes = own.peak_bytes.max(reserved.peak_bytes);
        }
        other.usage.into_iter().for_each(|(function, usage)| self.usage.entry(function).or_default().add(&usage));
        self.timing.add(&other.timing, &self.usage);
        self.threads = pooled(self.threads.drain(..).chain(other.threads));
        self.peak_resident_bytes = self.peak_resident_bytes.max(other.peak_resident_bytes);
        if let (Some(own), Some(other)) = (&mut self.account, &other.account) {
            own.take_worst_of(other);
        }
    }
}

/// Those of the `ended` processes that stay apart.
fn choose(summary: &Summary, ended: &[usize]) -> BTreeSet<usize> {
    let whole = |index: usize| summary.processes[index].account.as_ref().map_or(Totals::default(), Account::whole);
    let ranked = |measure: &dyn Fn(usize) -> u64| {
        let mut ranking = Vec::from_iter(ended.iter().copied().filter(|&index| measure(index) > 0));
        ranking.sort_by_cached_key(|&index| Reverse((measure(index), index)));
        ranking
    };
    let rankings = [
        ranked(&|index| (index == 0).into()),
        ranked(&|index| whole(index).peak_bytes),
        ranked(&|index| whole(index).leaked_bytes),
        ranked(&|index| summary.processes[index].lost_bytes()),
        ranked(&|index| summary.processes[index].image.ending.is_sudden().into()),
        ranked(&|_| 1),
    ];
    let mut kept = BTreeSet::new();
    let mut rows = 0;
    for &index in (0..ended.len()).flat_map(|place| rankings.iter().filter_map(move |ranking| ranking.get(place))) {
        if kept.len() >= MAX_KEPT || rows > MAX_KEPT_ROWS && kept.len() >= MIN_KEPT {
            break;
        }
        if kept.insert(index) {
            rows += summary.journal.rows_of(index);
        }
    }
    kept
}

/// Folds these processes, and returns the new index of every process.
fn fold(summary: &mut Summary, chosen: &BTreeSet<usize>) -> Vec<usize> {
    let all = std::mem::take(&mut summary.processes);
    let mut programs =
        BTreeSet::from_iter(all.iter().filter(|process| process.folded > 0).map(|one| program(one).to_vec()));
    let mut entries = BTreeMap::new();
    let mut numbers = Vec::new();
    for (index, process) in all.into_iter().enumerate() {
        if process.folded == 0 && !chosen.contains(&index) {
            numbers.push(summary.processes.len());
            summary.processes.push(process);
            continue;
        }
        if programs.len() < MAX_PROGRAMS {
            programs.insert(program(&process).to_vec());
        }
        let name = if programs.contains(program(&process)) { program(&process) } else { OTHER_PROGRAMS };
        let number = *entries.entry(name.to_vec()).or_insert_with(|| {
            summary.processes.push(process.for_program(name));
            summary.processes.len() - 1
        });
        numbers.push(number);
        summary.processes[number].take_in(process);
    }
    summary.ledgers_mut().for_each(|ledger| ledger.renumber_processes(&numbers));
    summary.journal.renumber(&numbers);
    numbers
}

impl Folding {
    /// Notes that an image of `process` has ended, and folds if that is due. It then returns the new index of every
    /// process. `running` gives the indices of those that have an image now.
    pub fn after_end(
        &mut self,
        summary: &mut Summary,
        process: usize,
        running: impl Iterator<Item = usize>,
    ) -> Option<Vec<usize>> {
        self.ended += 1;
        self.ended_rows += summary.journal.rows_of(process);
        if self.ended < MAX_KEPT && self.ended_rows < MAX_KEPT_ROWS {
            return None;
        }
        let earlier = std::mem::take(self).within_exec;
        let running = BTreeSet::from_iter(running);
        let mut ended = Vec::new();
        for (index, Process { image, folded, .. }) in summary.processes.iter().enumerate() {
            if *folded > 0 || running.contains(&index) {
                continue;
            }
            if image.ending == Ending::Exec {
                self.within_exec.insert(image.name);
            }
            if image.ending != Ending::Exec || earlier.contains(&image.name) {
                ended.push(index);
            }
        }
        let kept = choose(summary, &ended);
        let others = BTreeSet::from_iter(ended.into_iter().filter(|index| !kept.contains(index)));
        (!others.is_empty()).then(|| fold(summary, &others))
    }
}
