//! What has grown since another trace. Stacks are matched by their functions' names, which a rebuild leaves alone.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::text::stack_lines;
use super::{Out, write_json};
use crate::View;
use crate::stacks::Stack;
use crate::summary::Ledger;
use crate::sums::{Measure, Sums};
use crate::symbols::kept::Names;
use crate::words::printable;

/// The user's functions on a stack, without those that are inlined, and without the suffixes of a compiler's copies.
fn key(sums: &Sums<'_>, stack: Stack) -> Vec<String> {
    let (stacks, mut symbols) = (&sums.summary.stacks, sums.symbols.borrow_mut());
    let frames = stacks.spots(stack).iter().filter_map(|&spot| symbols.frames(stacks, spot).last().cloned());
    let plain = |name: &str| {
        name.split(" [clone").next().and_then(|name| name.split(['.', '+']).next()).unwrap_or(name).to_owned()
    };
    frames.filter(|frame| !frame.is_runtime).map(|frame| plain(&frame.function)).collect()
}

/// The stacks that have more than they had, with their old and new amounts.
fn growth(sides: [(&Sums<'_>, &Ledger); 2], measure: Measure) -> Vec<(Stack, [u64; 2])> {
    let mut rows = BTreeMap::<_, (Option<Stack>, [u64; 2])>::new();
    for (side, (sums, ledger)) in sides.into_iter().enumerate() {
        for (stack, totals) in sums.rows(ledger, measure) {
            let (example, amounts) = rows.entry(key(sums, stack)).or_default();
            (*example, amounts[side]) =
                (example.or((side == 1).then_some(stack)), amounts[side].saturating_add(measure.of(&totals)));
        }
    }
    let mut rows = Vec::from_iter(
        rows.into_values().filter_map(|(stack, [old, new])| Some((stack.filter(|_| new > old)?, [old, new]))),
    );
    rows.sort_by_key(|&(_, [old, new])| Reverse(new - old));
    rows
}

fn change(measure: Measure, [old, new]: [u64; 2]) -> String {
    format!(
        "{}{}, from {} to {}",
        if new < old { '-' } else { '+' },
        measure.show(new.abs_diff(old)),
        measure.show(old),
        measure.show(new)
    )
}

pub fn write(
    (view, new): (&View, &Sums<'_>),
    old_view: &View,
    as_json: bool,
    out: &mut Out<'_>,
) -> io::Result<Vec<String>> {
    let (summary, mut sections) = (old_view.summary(new.options), Vec::new());
    let old = Sums::new(&summary, new.options);
    [(&old, old_view), (new, view)]
        .into_iter()
        .for_each(|(sums, view)| sums.symbols.borrow_mut().kept = Names::read(&view.path));
    let is_shown = |measure: Measure| {
        new.options.by.map_or([Measure::Leaked, Measure::Peak].contains(&measure), |by| by == measure)
    };
    for ((space, before), (_, after)) in summary.spaces().into_iter().zip(new.summary.spaces()) {
        for (name, measure) in Measure::ALL.into_iter().filter(|&(_, measure)| is_shown(measure)) {
            let whole = [before, after].map(|ledger| measure.of(&ledger.whole()));
            let rows = growth([(&old, before), (new, after)], measure).into_iter().take(new.options.top);
            if as_json {
                let stacks = Value::from_iter(
                    rows.map(|(stack, [old, now])| json!({"old": old, "new": now, "stack": new.frames(stack)})),
                );
                sections.push(json!({"space": space, "by": name, "old": whole[0], "new": whole[1], "grown": stacks}));
            } else if whole != [0, 0] {
                writeln!(out, "{} by {name}: {}\n", space.to_uppercase(), change(measure, whole))?;
                rows.into_iter().try_for_each(|(stack, amounts)| {
                    writeln!(out, "{}\n", stack_lines(new, &change(measure, amounts), stack).join("\n"))
                })?;
            }
        }
    }
    let in_old = old
        .warnings()
        .into_iter()
        .map(|warning| format!("in {}: {warning}", printable(old_view.path.as_os_str().as_encoded_bytes())));
    let warnings = Vec::from_iter(in_old.chain(new.warnings()));
    if as_json {
        write_json(
            out,
            &json!({"complete": summary.gaps.is_empty() && new.summary.gaps.is_empty(), "changes": sections, "warnings": warnings}),
        )?;
        writeln!(out)?;
    }
    Ok(warnings)
}
