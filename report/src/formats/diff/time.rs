//! How the time of each function has changed since another trace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::model::calls::{Measured, usage_as_json};
use crate::model::prose::MAX_WIDTH;
use crate::summary::{Summary, Usage};
use crate::words::{count, duration, number, shortened};

/// A function's figures in the old trace and in the new one.
struct Row<'a> {
    name: &'a str,
    usage: [Usage; 2],
}

/// The functions of two traces, with the greatest change in own time first.
pub struct Changes<'a> {
    rows: Vec<Row<'a>>,
    measured: [Measured; 2],
}

/// A name without the suffix of a compiler's copy, which a rebuild may change.
fn stem(name: &str) -> &str {
    let name = name.split(" [clone").next().unwrap_or(name);
    [".constprop.", ".isra.", ".lto_priv.", ".llvm."]
        .iter()
        .fold(name, |name, suffix| name.split(suffix).next().unwrap_or(name))
}

fn signed(old: u64, new: u64, show: fn(u64) -> String) -> String {
    match new.cmp(&old) {
        std::cmp::Ordering::Less => format!("-{}", show(old - new)),
        std::cmp::Ordering::Equal => "0".into(),
        std::cmp::Ordering::Greater => format!("+{}", show(new - old)),
    }
}

impl<'a> Changes<'a> {
    pub fn between(summaries: [&'a Summary; 2]) -> Self {
        let mut by_name = BTreeMap::<_, [Usage; 2]>::new();
        for (side, summary) in summaries.into_iter().enumerate() {
            for (function, usage) in Summary::functions(&summary.processes) {
                by_name.entry(stem(&function.name)).or_default()[side].add(&usage);
            }
        }
        let mut rows = Vec::from_iter(by_name.into_iter().map(|(name, usage)| Row { name, usage }));
        rows.sort_by_key(|Row { usage: [old, new], .. }| Reverse(old.self_ns.abs_diff(new.self_ns)));
        Self { rows, measured: summaries.map(|summary| Measured::of(&summary.processes)) }
    }

    pub fn as_json(&self) -> Value {
        let describe = |Row { name, usage }: &Row<'_>| {
            let [old, new] = [0, 1].map(|side| usage_as_json(&usage[side], self.measured[side]));
            json!({"name": name, "old": old, "new": new})
        };
        self.rows.iter().map(describe).collect()
    }

    /// Writes the table, with at most `most` functions.
    pub fn write(&self, most: usize, out: &mut impl Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let [old_ns, new_ns] =
            [0, 1].map(|side| self.rows.iter().fold(0, |sum, row| row.usage[side].self_ns.saturating_add(sum)));
        writeln!(
            out,
            "CALLS by time: {}, from {} to {}\n",
            signed(old_ns, new_ns, duration),
            duration(old_ns),
            duration(new_ns)
        )?;
        let mut line = |[own, total, calls, median, p99, name]: [String; 6]| {
            writeln!(out, "  {own:>11}  {total:>11}  {calls:>12}  {median:>24}  {p99:>24}  {name}")
        };
        line(["self", "total", "calls", "median", "p99", "function"].map(Into::into))?;
        for Row { name, usage: both @ [old, new] } in self.rows.iter().take(most) {
            let percentiles = |percent| {
                both.each_ref()
                    .map(|usage| usage.durations.percentile_ns(percent).map_or("-".into(), duration))
                    .join(" to ")
            };
            line([
                signed(old.self_ns, new.self_ns, duration),
                signed(old.total_ns, new.total_ns, duration),
                signed(old.calls, new.calls, number),
                percentiles(50),
                percentiles(99),
                shortened(name, MAX_WIDTH),
            ])?;
        }
        if self.rows.len() > most {
            writeln!(out, "\n  and {}", count((self.rows.len() - most) as u64, "other function"))?;
        }
        writeln!(out)
    }
}
