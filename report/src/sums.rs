//! A summary together with its symbols and the report's options: what the formats rank and group.

use std::borrow::Cow;
use std::cell::RefCell;
use std::cmp::Reverse;
use std::path::Path;
use std::rc::Rc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::caveats;
use crate::options::Options;
use crate::stacks::{CallSite, Stack};
use crate::summary::{Ledger, OUTER_SPACES, StackRow, Summary, Totals};
use crate::symbols::{Frame, Frames, Outline, Purpose, SourceFiles, Symbols};

/// What to rank by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// Bytes still held at the end.
    Leaked,
    /// Bytes held at the peak.
    Peak,
    /// The number of allocations.
    Allocations,
    /// The number of blocks that were freed before their thread allocated another.
    ShortLived,
    /// Bytes allocated in all.
    Allocated,
}

impl Measure {
    /// Every measure, with its name for `--by`.
    pub const ALL: [(&str, Self); 5] = [
        ("peak", Self::Peak),
        ("leaked", Self::Leaked),
        ("count", Self::Allocations),
        ("short-lived", Self::ShortLived),
        ("allocated", Self::Allocated),
    ];

    pub(crate) fn of(self, totals: &Totals) -> u64 {
        match self {
            Self::Leaked => totals.leaked_bytes,
            Self::Peak => totals.peak_bytes,
            Self::Allocations => totals.allocations,
            Self::ShortLived => totals.short_lived,
            Self::Allocated => totals.bytes_allocated,
        }
    }

    /// Formats an amount of this measure for people.
    pub(crate) fn show(self, amount: u64) -> String {
        if matches!(self, Self::Allocations | Self::ShortLived) {
            crate::words::number(amount)
        } else {
            crate::words::size(amount)
        }
    }
}

/// Stacks that a report shows as one.
pub struct Group {
    /// The stack that contributes most.
    pub example: Stack,
    pub totals: Totals,
}

pub struct Sums<'a> {
    pub summary: &'a Summary,
    pub options: &'a Options,
    pub symbols: RefCell<Symbols>,
    sources: RefCell<SourceFiles>,
    /// Warnings about figures that the recorded events cannot support.
    pub caveats: Vec<String>,
    /// The trace's folder, if its calls can be replayed from there.
    pub replayable: Option<&'a Path>,
}

impl<'a> Sums<'a> {
    pub fn new(summary: &'a Summary, options: &'a Options) -> Self {
        let mut caveats = Vec::from_iter(caveats::rough_peak(summary));
        if options.by == Some(Measure::ShortLived) && summary.sample_bytes().is_some() {
            caveats.push("short-lived blocks cannot be counted in a heap that was sampled".into());
        }
        if options.frames == Frames::Python && !summary.stacks.is_empty() && !summary.stacks.has_any_python() {
            caveats.push("the trace has no Python frames to show".into());
        }
        if options.by_time && summary.processes.iter().all(|process| process.timing.tree.paths.nodes.is_empty()) {
            caveats
                .push("the trace has no paths of calls to show the time of; inject-run -F GLOB records calls".into());
        }
        caveats.extend(caveats::unseen_tensors(summary));
        let symbols = Symbols::new(&options.search, options.frames).into();
        Self { summary, options, symbols, sources: RefCell::default(), caveats, replayable: None }
    }

    /// Whether time is the measure: the user has chosen it, or has chosen nothing and there is no memory to show.
    pub fn shows_time(&self) -> bool {
        let Options { by, by_time, spaces, .. } = self.options;
        *by_time || by.is_none() && spaces.is_empty() && self.summary.has_only_calls()
    }

    /// The kinds of memory that the user has chosen, or else all.
    pub fn spaces(&self) -> impl Iterator<Item = (&'static str, &'a Ledger)> {
        let chosen = &self.options.spaces;
        self.summary.spaces().into_iter().filter(|(space, _)| chosen.is_empty() || chosen.contains(space))
    }

    /// [`Sums::spaces`] for a format that adds them up. Unless they are chosen, those that lie within others are left out.
    pub fn summed_spaces(&self) -> impl Iterator<Item = (&'static str, &'a Ledger)> {
        self.spaces().take(if self.options.spaces.is_empty() { OUTER_SPACES } else { usize::MAX })
    }

    /// The frames that a stack shows, innermost first.
    pub fn frames(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().of_stack(&self.summary.stacks, stack)
    }

    /// [`Sums::frames`], and then `[truncated]` if the stack lacks outer frames.
    pub fn frames_to_root(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().of_stack_to_root(&self.summary.stacks, stack)
    }

    /// Adds `stack` to a JSON object, and `stack_truncated` if that lacks outer frames.
    pub fn with_stack(&self, stack: Stack, mut object: Value) -> Value {
        object["stack"] = json!(self.frames(stack));
        if self.symbols.borrow().cut(&self.summary.stacks, stack).is_some() {
            object["stack_truncated"] = true.into();
        }
        object
    }

    /// All of a stack's frames, shown or not.
    pub fn all_frames(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.frames_at(self.summary.stacks.sites(stack))
    }

    pub fn frames_at(&self, sites: &[CallSite]) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().of_sites(&self.summary.stacks, sites)
    }

    pub fn outline(&self, stack: Stack) -> Outline<'a> {
        self.symbols.borrow_mut().outline(&self.summary.stacks, stack)
    }

    /// A stack's frames for a tree or a flame graph, innermost first.
    pub fn path(&self, stack: Stack) -> Vec<Rc<Frame>> {
        self.symbols.borrow_mut().path(&self.summary.stacks, stack)
    }

    /// The same, with other frames than the options ask for.
    pub fn path_with(&self, stack: Stack, shown: Frames) -> Vec<Rc<Frame>> {
        let mut symbols = self.symbols.borrow_mut();
        let usual = std::mem::replace(&mut symbols.shown, shown);
        let path = symbols.path(&self.summary.stacks, stack);
        symbols.shown = usual;
        path
    }

    pub fn purpose(&self, stack: Stack) -> Purpose {
        self.symbols.borrow().purpose(&self.summary.stacks, stack)
    }

    /// The innermost frame of the user's own code, or else the innermost frame. A Python frame goes before a native one.
    pub fn blamed_frame(&self, stack: Stack) -> Option<Rc<Frame>> {
        self.symbols.borrow_mut().blamed_frame(&self.summary.stacks, stack)
    }

    /// The [source](Self::any_source_line) of a Python frame. A native one's file may have changed since it was compiled.
    pub fn source_line(&self, frame: &Frame) -> Option<String> {
        self.any_source_line(Some(frame).filter(|frame| frame.is_python())?)
    }

    /// The text of a frame's line, if its file is here and has not changed since the trace began.
    pub fn any_source_line(&self, frame: &Frame) -> Option<String> {
        let file = frame.file.as_ref()?;
        self.sources.borrow_mut().line(file, frame.line?, self.summary.wall_ns).map(String::from)
    }

    /// What the stacks of one group have in common.
    fn group_key(&self, stack: Stack, depth: usize) -> (Purpose, Cow<'a, [CallSite]>) {
        let purpose = self.purpose(stack);
        if purpose.name().is_some() {
            return (purpose, Cow::default());
        }
        let Outline { sites, lead, has_python, .. } = self.outline(stack);
        let shared = lead..sites.len().min(lead.saturating_add(depth));
        let sites = match sites {
            Cow::Borrowed(sites) => sites[shared].into(),
            // One Python line may lead to several places in the user's own extension.
            Cow::Owned(sites) => {
                let native = sites[..lead].iter().find(|&&site| self.summary.stacks.code(site).is_none());
                native.filter(|_| has_python && depth > 1).into_iter().chain(&sites[shared]).copied().collect()
            }
        };
        (purpose, sites)
    }

    /// A row's totals as they count for a measure. Suppressed leaks are taken out if that is [`Measure::Leaked`].
    pub fn counted(&self, StackRow { stack, mut totals, leaks }: StackRow<'_>, measure: Measure) -> (Stack, Totals) {
        let suppressions = &self.options.suppressions;
        if measure != Measure::Leaked || totals.leaked_bytes == 0 || suppressions.is_empty() {
            return (stack, totals);
        }
        if self.all_frames(stack).iter().any(|frame| suppressions.matches_frame(frame)) {
            return (stack, Totals { leaked_bytes: 0, leaked_blocks: 0, ..totals });
        }
        for leak in leaks.iter().filter(|leak| suppressions.matches_call(&leak.call)) {
            totals.leaked_bytes = totals.leaked_bytes.saturating_sub(leak.bytes);
            totals.leaked_blocks = totals.leaked_blocks.saturating_sub(leak.blocks);
        }
        (stack, totals)
    }

    /// The stacks that have any of `measure`, largest first.
    pub fn rows(&self, ledger: &Ledger, measure: Measure) -> Vec<(Stack, Totals)> {
        let counted = ledger.rows().map(|row| self.counted(row, measure));
        let mut rows = Vec::from_iter(counted.filter(|(_, totals)| measure.of(totals) > 0));
        rows.sort_by_key(|(_, totals)| Reverse(measure.of(totals)));
        rows
    }

    /// Gathers rows into groups, largest first. Stacks are in one group if they share `depth` call sites, counted from
    /// the user's innermost one.
    pub fn groups(&self, rows: Vec<(Stack, Totals)>, measure: Measure, depth: usize) -> Vec<Group> {
        let mut groups: IndexMap<_, Group, RandomState> = IndexMap::default();
        for (stack, totals) in rows {
            let new = Group { example: stack, totals: Totals::default() };
            groups.entry(self.group_key(stack, depth)).or_insert(new).totals.add(&totals);
        }
        groups.sort_by_key(|_, group| Reverse(measure.of(&group.totals)));
        groups.into_values().collect()
    }

    /// The leaked bytes that are suppressed, in the heap, mappings and GPUs.
    pub fn suppressed_bytes(&self) -> u64 {
        let rows = self.summary.spaces().into_iter().take(OUTER_SPACES).flat_map(|(_, ledger)| ledger.rows());
        rows.fold(0, |sum, row| {
            let (_, counted) = self.counted(row, Measure::Leaked);
            sum.saturating_add(row.totals.leaked_bytes - counted.leaked_bytes)
        })
    }

    /// All warnings so far. Those about symbols come only once frames have been looked up.
    pub fn warnings(&self) -> Vec<String> {
        [&self.summary.warnings()[..], &self.caveats, &self.symbols.borrow().warnings].concat()
    }
}
