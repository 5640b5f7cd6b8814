//! A line for each stack: its functions from the outermost, with semicolons between them, and its amount.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::Out;
use crate::sums::{Measure, Sums};
use crate::symbols::ByFrame;
use crate::words::printable;

/// Each path of calls, with its own nanoseconds.
fn write_time(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    for (node, names) in sums.summary.call_tree().stacks().filter(|(node, _)| node.self_ns > 0 || node.calls > 0) {
        let mut names = Vec::from_iter(names.map(|name| printable(name).replace(';', ",")));
        names.reverse();
        writeln!(out, "{} {}", names.join(";"), node.self_ns)?;
    }
    Ok(())
}

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    if sums.shows_time() {
        return write_time(sums, out);
    }
    let measure = sums.options.by.unwrap_or(Measure::Allocated);
    let mut names = ByFrame::default();
    let mut lines = BTreeMap::<String, u64>::new();
    for (space, ledger) in sums.summed_spaces() {
        for (stack, totals) in sums.rows(ledger, measure) {
            let mut line = String::new();
            for frame in sums.frames_to_root(stack).iter().rev() {
                line += names.get(frame, |frame| printable(&*frame.label()).replace(';', ",") + ";").as_str();
            }
            if space != "heap" || line.is_empty() {
                line += &format!("[{space}];");
            }
            line.pop();
            let sum = lines.entry(line).or_default();
            *sum = sum.saturating_add(measure.of(&totals));
        }
    }
    lines.iter().try_for_each(|(names, amount)| writeln!(out, "{names} {amount}"))
}
