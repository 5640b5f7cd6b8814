//! What has grown since another trace. Stacks are matched by their functions' names, which a rebuild leaves alone.
//! `time` compares the calls.

mod time;

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::io::{self, Write};

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::{Out, write_json};
use crate::Filter;
use crate::model::comparison::{self, Old};
use crate::model::prose::stack_lines;
use crate::stacks::Stack;
use crate::summary::{Ledger, OUTER_SPACES, SPACES};
use crate::sums::{Measure, Sums};
use crate::symbols::{ByFrame, Frame};

/// The name by which a frame is matched, if it is of the user's code: without the suffixes of a compiler's copies.
fn plain_name(frame: &Frame) -> Option<String> {
    let name = &frame.function;
    if let Some(file) = frame.file.as_ref().filter(|_| frame.is_python()) {
        return Some(format!("{name} in {}", file.rsplit('/').next().unwrap_or(file)));
    }
    let name = name.split(" [clone").next().and_then(|name| name.split(['.', '+']).next()).unwrap_or(name);
    (!frame.is_runtime).then(|| name.to_owned())
}

/// Gives the stacks of two traces keys to match them by.
struct Keys {
    /// If it is false, the native frames count, the interpreter's too.
    by_python: bool,
    names: IndexSet<String>,
    indices: ByFrame<Option<u32>>,
}

impl Keys {
    /// A 64-bit hash of the names of the user's functions on a stack, without those that are inlined.
    fn of(&mut self, sums: &Sums<'_>, stack: Stack) -> u64 {
        let stacks = &sums.summary.stacks;
        let by_python = self.by_python && stacks.has_python(stack);
        let sites = if by_python { sums.outline(stack).sites } else { stacks.sites(stack).into() };
        let mut symbols = sums.symbols.borrow_mut();
        let mut key = Vec::with_capacity(sites.len());
        for &site in sites.iter().filter(|&&site| by_python || stacks.code(site).is_none()) {
            let index = |frame: &Frame| Some(self.names.insert_full(plain_name(frame)?).0 as u32);
            key.extend(symbols.frames(stacks, site).last().and_then(|frame| *self.indices.get(frame, index)));
        }
        foldhash::quality::FixedState::default().hash_one(key)
    }
}

/// An amount in the two traces.
#[derive(Clone, Copy, Default)]
struct Change {
    old: u64,
    new: u64,
}

impl Change {
    fn show(self, measure: Measure) -> String {
        let Self { old, new } = self;
        let sign = if new < old { '-' } else { '+' };
        format!("{sign}{}, from {} to {}", measure.show(new.abs_diff(old)), measure.show(old), measure.show(new))
    }
}

/// The stacks of the new trace that have more than they had, with the most growth first.
fn growth(old: &Sums<'_>, before: &Ledger, new: &Sums<'_>, after: &Ledger, measure: Measure) -> Vec<(Stack, Change)> {
    let by_python = [old, new].iter().all(|sums| sums.summary.stacks.has_any_python());
    let mut keys = Keys { by_python, names: IndexSet::new(), indices: ByFrame::default() };
    let mut rows = IndexMap::<_, _, RandomState>::default();
    for (stack, totals) in new.rows(after, measure) {
        let (_, change) = rows.entry(keys.of(new, stack)).or_insert((stack, Change::default()));
        change.new = change.new.saturating_add(measure.of(&totals));
    }
    for (stack, totals) in old.rows(before, measure) {
        if let Some((_, change)) = rows.get_mut(&keys.of(old, stack)) {
            change.old = change.old.saturating_add(measure.of(&totals));
        }
    }
    let mut rows = Vec::from_iter(rows.into_values().filter(|(_, change)| change.new > change.old));
    rows.sort_by_key(|(_, change)| Reverse(change.new - change.old));
    rows
}

pub fn write(
    new: &Sums<'_>,
    other: &Old<'_>,
    filter: &Filter,
    as_json: bool,
    out: &mut Out<'_>,
) -> io::Result<Vec<String>> {
    let old = other.sums;
    let is_shown = |measure: Measure| {
        !new.options.by_time
            && new.options.by.map_or([Measure::Leaked, Measure::Peak].contains(&measure), |by| by == measure)
    };
    let mut changes = Vec::new();
    for ((space, before), (_, after)) in old.spaces().zip(new.spaces()) {
        if SPACES[OUTER_SPACES..].contains(&space) && before.whole().allocations == 0 && after.whole().allocations == 0
        {
            continue;
        }
        for (name, measure) in Measure::ALL.into_iter().filter(|&(_, measure)| is_shown(measure)) {
            let whole = Change { old: measure.of(&before.whole()), new: measure.of(&after.whole()) };
            let rows = growth(old, before, new, after, measure).into_iter().take(new.options.top);
            if as_json {
                let grown = Value::from_iter(
                    rows.map(|(stack, change)| new.with_stack(stack, json!({"old": change.old, "new": change.new}))),
                );
                changes.push(json!({"space": space, "by": name, "old": whole.old, "new": whole.new, "grown": grown}));
            } else if whole.old > 0 || whole.new > 0 {
                writeln!(out, "{} by {name}: {}\n", space.to_uppercase(), whole.show(measure))?;
                for (stack, change) in rows {
                    writeln!(out, "{}\n", stack_lines(new, &change.show(measure), stack).join("\n"))?;
                }
            }
        }
    }
    let functions = time::Changes::between([old.summary, new.summary]);
    if !as_json && new.options.by.is_none() {
        functions.write(new.options.top.saturating_mul(4), out)?;
    }
    let warnings = [new.warnings(), comparison::warnings(new, other, filter)].concat();
    if as_json {
        let complete = old.summary.is_complete() && new.summary.is_complete();
        write_json(
            out,
            &json!({"complete": complete, "changes": changes, "functions": functions.as_json(), "warnings": warnings}),
        )?;
        writeln!(out)?;
    }
    Ok(warnings)
}
