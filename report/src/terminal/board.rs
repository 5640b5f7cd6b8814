//! The figures and names that the view shows, for one query of one snapshot.

use trace::folder::ImageName;

use crate::follow::Snapshot;
use crate::model::prose::{MAX_WIDTH, describe};
use crate::stacks::Stack;
use crate::summary::{Activity, Process, SERIES, Selection};
use crate::sums::Sums;
use crate::symbols::{ByFrame, Frame};
use crate::words::{self, printable, shortened};

/// How many stacks are listed. A filter finds the others.
const MAX_ROWS: usize = 300;
/// How many callers follow a row's function.
const MAX_CALLERS: usize = 8;

/// What the stacks are sorted by, largest first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Order {
    #[default]
    Held,
    Blocks,
    Growth,
    Rate,
}

impl Order {
    /// In the order of the table's columns.
    pub const ALL: [Self; 4] = [Self::Held, Self::Blocks, Self::Growth, Self::Rate];

    fn key(self, activity: &Activity) -> f64 {
        match self {
            Self::Held => activity.bytes as f64,
            Self::Blocks => activity.blocks as f64,
            Self::Growth => activity.growth_per_second,
            Self::Rate => activity.allocations_per_second,
        }
    }
}

/// Identifies a process from one snapshot to the next, also across an exec.
#[derive(Clone, Debug, PartialEq)]
pub enum ProcessId {
    One {
        space: u32,
        pid: u32,
    },
    /// The ended processes of a program that have been folded into one.
    Folded(Vec<Vec<u8>>),
}

impl ProcessId {
    fn of(process: &Process) -> Self {
        let ImageName { space, pid, .. } = process.image.name;
        if process.folded > 0 { Self::Folded(process.image.info.command.clone()) } else { Self::One { space, pid } }
    }
}

/// What the user wants to see.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    /// Counts round the spaces that are in use.
    pub space: usize,
    pub process: Option<ProcessId>,
    pub order: Order,
    /// Text that a function, file or module on the stack must contain.
    pub filter: String,
    /// How often a mark has been asked for, and whether the last one applies.
    pub marks: u32,
    pub since_mark: bool,
    pub is_paused: bool,
    /// The stack that is open.
    pub opened: Option<Stack>,
}

pub struct Row {
    pub stack: Stack,
    pub activity: Activity,
    /// The innermost function of the user's own, its file's name and line, and its callers.
    pub function: String,
    pub place: String,
    pub callers: String,
}

pub struct ProcessRow {
    pub id: Option<ProcessId>,
    pub pid: String,
    pub state: String,
    pub held_bytes: u64,
    pub resident_bytes: Option<u64>,
    pub command: String,
}

/// One stack in full.
pub struct Opened {
    pub activity: Activity,
    /// Innermost first, each with whether it is the runtime's.
    pub frames: Vec<(String, bool)>,
    /// As [`Board::course`], but of this stack alone, and with no RSS.
    pub course: Vec<[u64; 3]>,
}

#[derive(Default)]
pub struct Board {
    pub command: String,
    /// Which processes are shown, and whether they run.
    pub scope: String,
    pub state: String,
    pub time_ns: u64,
    pub space: &'static str,
    /// What has to be known to read the figures rightly.
    pub warnings: Vec<String>,
    pub is_incomplete: bool,
    /// The sum over all stacks that the query selects, and how many they are.
    pub total: Activity,
    pub stacks: usize,
    pub peak_bytes: u64,
    pub resident_bytes: Option<u64>,
    pub mark_ns: Option<u64>,
    /// Times, each with the bytes held and the RSS.
    pub course: Vec<[u64; 3]>,
    pub rows: Vec<Row>,
    /// Why there are no rows.
    pub excuse: String,
    pub processes: Vec<ProcessRow>,
    pub opened: Option<Opened>,
}

fn command(process: &Process) -> String {
    shortened(process.image.info.command.join(&b' '), 4 * MAX_WIDTH)
}

fn row(sums: &Sums<'_>, stack: Stack, activity: Activity) -> Row {
    let Some(blamed) = sums.blamed_frame(stack) else {
        return Row {
            stack,
            activity,
            function: "(no call stack)".into(),
            place: String::new(),
            callers: String::new(),
        };
    };
    let frames = sums.path(stack);
    let outer = frames.iter().skip_while(|frame| **frame != blamed).skip(1).filter(|frame| !frame.is_runtime);
    let name = |frame: &Frame| shortened(&frame.function, MAX_WIDTH / 2);
    let place = match (&blamed.file, blamed.line) {
        (Some(file), Some(line)) => format!(" {}:{line}", printable(file.rsplit('/').next().unwrap_or(file))),
        _ => String::new(),
    };
    let mut callers: String = outer.take(MAX_CALLERS).map(|frame| format!(" < {}", name(frame))).collect();
    if sums.purpose(stack).is_import() {
        callers.insert_str(0, " (import)");
    }
    Row { stack, activity, function: name(&blamed), place, callers }
}

fn frame_text(sums: &Sums<'_>, frame: &Frame) -> String {
    let source = Some(frame).filter(|frame| !frame.is_runtime).and_then(|frame| sums.any_source_line(frame));
    describe(frame) + &source.map(|line| format!(":  {}", shortened(line, MAX_WIDTH))).unwrap_or_default()
}

/// Keeps the stacks that have `text` in a frame, whatever its case.
fn apply_filter(rows: &mut Vec<(Stack, Activity)>, sums: &Sums<'_>, text: &str) {
    let text = text.trim().to_lowercase();
    if text.is_empty() {
        return;
    }
    let has_text = |frame: &Frame| {
        let place = frame.file.as_ref().map(|file| format!("{file}:{}", frame.line.unwrap_or(0)));
        let parts = [Some(&frame.function), place.as_ref(), frame.module.as_ref()];
        parts.into_iter().flatten().any(|part| part.to_lowercase().contains(&text))
    };
    let mut verdicts = ByFrame::default();
    rows.retain(|&(stack, _)| sums.frames(stack).iter().any(|frame| *verdicts.get(frame, has_text)));
}

fn process_rows(snapshot: &Snapshot, space: &str) -> Vec<ProcessRow> {
    let summary = &snapshot.summary;
    let ledger = summary.spaces().into_iter().find(|&(name, _)| name == space).map(|(_, ledger)| ledger);
    let mut all = Vec::from_iter(summary.processes.iter().enumerate().map(|(index, process)| {
        let rank = process.image.info.rank.map(|rank| format!("[rank {rank}] ")).unwrap_or_default();
        let row = ProcessRow {
            id: Some(ProcessId::of(process)),
            pid: process.pid_text(),
            state: process.state(),
            held_bytes: ledger.map_or(0, |ledger| ledger.process(index).leaked_bytes),
            resident_bytes: snapshot.resident_bytes(Some(index)),
            command: rank + &command(process),
        };
        (process.image.running, row)
    }));
    all.sort_by_key(|(is_running, row)| std::cmp::Reverse((*is_running, row.held_bytes)));
    let counted = all.iter().filter(|&&(is_running, _)| is_running || !summary.running);
    let together = ProcessRow {
        id: None,
        pid: String::new(),
        state: String::new(),
        held_bytes: counted.fold(0, |sum, (_, row)| row.held_bytes.saturating_add(sum)),
        resident_bytes: snapshot.resident_bytes(None),
        command: if summary.running { "all running processes" } else { "all processes" }.into(),
    };
    [together].into_iter().chain(all.into_iter().map(|(_, row)| row)).collect()
}

fn course(snapshot: &Snapshot, space: &str, process: Option<usize>) -> Vec<[u64; 3]> {
    let column = |name: &str| SERIES.iter().position(|&series| series == name);
    let mut points = match (process, column(space), column("rss")) {
        (None, Some(held), Some(rss)) => {
            snapshot.summary.curve.points().map(|(time_ns, figures)| [time_ns, figures[held], figures[rss]]).collect()
        }
        _ => Vec::from_iter(snapshot.summary.histories.iter().flat_map(|history| history.course(space, process))),
    };
    if let (Some([.., rss]), Some(now)) = (points.last_mut(), snapshot.resident_bytes(process)) {
        *rss = now;
    }
    points
}

/// The ranks of a job have a history each, whose periods differ. Each adds what it last held by then.
fn course_of_stack(snapshot: &Snapshot, selection: &Selection<'_>, stack: Stack) -> Vec<[u64; 3]> {
    let histories = &snapshot.summary.histories;
    let mut readings = Vec::new();
    for (index, history) in histories.iter().enumerate() {
        let held = history.held_by_stack(selection).remove(&stack).unwrap_or_default();
        readings.extend(history.times_ns().zip(held).map(|(time_ns, bytes)| (time_ns, index, bytes)));
    }
    readings.sort_by_key(|&(time_ns, ..)| time_ns);
    let mut latest = vec![0; histories.len()];
    let mut sum = 0u64;
    let point = |(time_ns, index, bytes): (u64, usize, u64)| {
        sum = sum.saturating_sub(std::mem::replace(&mut latest[index], bytes)).saturating_add(bytes);
        [time_ns, sum, 0]
    };
    readings.into_iter().map(point).collect()
}

fn excuse(snapshot: &Snapshot, query: &Query, process: Option<usize>) -> &'static str {
    let summary = &snapshot.summary;
    if summary.processes.is_empty() {
        "No process has been recorded yet."
    } else if snapshot.spaces().is_empty() {
        "No heap, map or gpu events are recorded."
    } else if summary.histories.is_empty() && process.is_some() {
        "These totals are from an earlier release, which did not keep stacks for each process."
    } else if query.since_mark && !summary.running {
        "The run has ended, so nothing is allocated after the mark. Esc clears the mark."
    } else if query.since_mark && snapshot.mark_ns().is_none() {
        "Waiting for the launcher to set the mark. Esc clears it."
    } else if !query.filter.trim().is_empty() {
        "No stack matches the filter. Esc clears it."
    } else if query.since_mark {
        "Nothing that was allocated since the mark is still held."
    } else {
        "Nothing is held."
    }
}

impl Board {
    pub fn of(snapshot: &Snapshot, sums: &Sums<'_>, query: &Query) -> Self {
        let summary = &snapshot.summary;
        let mut spaces = snapshot.spaces();
        spaces.retain(|(space, _)| sums.spaces().any(|(chosen, _)| chosen == *space));
        let (space, ledger) = spaces.get(query.space % spaces.len().max(1)).copied().unwrap_or(("heap", &summary.heap));
        let process = summary.processes.iter().rposition(|process| Some(ProcessId::of(process)) == query.process);
        let picked = process.map(|index| &summary.processes[index]);
        let is_running = picked.map_or(summary.running, |picked| picked.image.running);
        let selection = Selection { space, process, since_mark: query.since_mark, with_left: !is_running };
        let all = snapshot.activity(&selection);
        // A new run in the same folder has other stacks.
        let opened = query.opened.filter(|stack| stack.index() < summary.stacks_counted()).map(|stack| Opened {
            activity: all.get(&stack).copied().unwrap_or_default(),
            frames: sums.frames(stack).iter().map(|frame| (frame_text(sums, frame), frame.is_runtime)).collect(),
            course: course_of_stack(snapshot, &selection, stack),
        });

        let mut rows = Vec::from_iter(all);
        rows.retain(|(_, row)| row.bytes > 0 || row.allocations_per_second > 0.0 || row.growth_per_second != 0.0);
        apply_filter(&mut rows, sums, &query.filter);
        let mut total = Activity::default();
        rows.iter().for_each(|(_, activity)| total.add(activity));
        rows.retain(|(_, row)| row.bytes > 0 || !query.since_mark);
        let key = |activity: &Activity| query.order.key(activity);
        rows.sort_by(|(one, a), (other, b)| key(b).total_cmp(&key(a)).then(b.bytes.cmp(&a.bytes)).then(one.cmp(other)));
        let stacks = rows.len();
        let rows = rows.into_iter().take(MAX_ROWS).map(|(stack, activity)| row(sums, stack, activity)).collect();

        let running = summary.processes.iter().filter(|process| process.image.running).count() as u64;
        let scope = match (picked, &summary.processes[..]) {
            (Some(only), _) | (None, [only]) => format!("pid {}", only.pid_text()),
            _ if summary.running => format!("{running} of {} processes", words::number(summary.process_count())),
            _ => format!("{} processes", words::number(summary.process_count())),
        };
        let state = match picked {
            _ if summary.is_catching_up => "reading the trace".into(),
            Some(picked) => picked.state(),
            None => if summary.running { "running" } else { "ended" }.into(),
        };
        let mut warnings = sums.warnings();
        warnings.retain(|warning| Some(warning) != summary.running_remark().as_ref());
        warnings.extend(summary.sample_bytes().map(|bytes| {
            format!("the heap's figures are estimates, from one sample in about every {}", words::size(bytes))
        }));
        if query.process.is_some() && process.is_none() {
            warnings.insert(0, "the process that was picked has ended, and is now counted with its program".into());
        }
        Self {
            command: picked.or(summary.processes.first()).map(command).unwrap_or_default(),
            scope,
            state,
            time_ns: summary.duration_ns,
            space,
            warnings: warnings.iter().map(printable).collect(),
            is_incomplete: !summary.gaps.is_empty(),
            total,
            stacks,
            peak_bytes: process.map_or(ledger.whole(), |index| ledger.process(index)).peak_bytes,
            resident_bytes: snapshot.resident_bytes(process),
            mark_ns: snapshot.mark_ns().filter(|_| query.since_mark),
            course: course(snapshot, space, process),
            rows,
            excuse: excuse(snapshot, query, process).into(),
            processes: process_rows(snapshot, space),
            opened,
        }
    }
}
