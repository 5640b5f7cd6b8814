//! What the page opens on: why a process died, what grows, what is lost, and what holds the rest.

use serde::Serialize;

use crate::model::leaks::{Leaks, amount};
use crate::model::prose::{blame, gpu_failure};
use crate::model::python::tensor_failure;
use crate::model::{growth, holders};
use crate::stacks::Stack;
use crate::summary::Process;
use crate::sums::Sums;
use crate::words::{count, duration, printable, size};

#[derive(Default, Serialize)]
pub struct Finding {
    kind: &'static str,
    title: String,
    details: Vec<String>,
    space: Option<String>,
    #[serde(skip)]
    pub stack: Option<Stack>,
    /// The page's number for that stack.
    #[serde(rename = "stack")]
    pub number: Option<u32>,
}

fn finding(kind: &'static str, title: String, stack: Option<Stack>) -> Finding {
    Finding { kind, title, stack, ..Finding::default() }
}

fn failures(sums: &Sums<'_>, process: &Process) -> Vec<Finding> {
    let name = printable(process.to_string());
    let held =
        |&(stack, bytes): &(Stack, u64), what: &str| Some(format!("{} {what}: {}", size(bytes), blame(sums, stack)?));
    let mut all = Vec::new();
    if process.image.ending.is_sudden() && !process.image.running && process.image.info.untraced.is_none() {
        let thread = process.crash.map(|(tid, _)| format!(" in {}", process.describe_thread(tid))).unwrap_or_default();
        let open = process.open_calls.iter().flat_map(|(&tid, calls)| {
            let (function, elapsed_ns) = calls.first()?;
            Some(format!(
                "{} had been in {} for {}",
                process.describe_thread(tid),
                printable(&function.name),
                duration(*elapsed_ns)
            ))
        });
        let blocks = process.largest_blocks.iter().filter_map(|block| held(&(block.stack, block.size), "in one block"));
        let title = format!("{name} was {}{thread}", process.state());
        all.push(Finding {
            details: open.chain(blocks).collect(),
            ..finding("died", title, process.crash.map(|(_, stack)| stack))
        });
    }
    let on_gpu = process.gpu_failures.back().map(|last| (gpu_failure(last), last.stack, &last.holders));
    let of_tensor = process.tensors.failures.back().map(|last| (tensor_failure(last), last.stack, &last.holders));
    for (title, stack, holders) in on_gpu.into_iter().chain(of_tensor) {
        let details = holders.iter().filter_map(|holder| held(holder, "held then")).collect();
        all.push(Finding { details, ..finding("failed", format!("{name}: {title}"), Some(stack)) });
    }
    all
}

/// The first `--top` of some findings, and one that counts the others.
fn top(sums: &Sums<'_>, kind: &'static str, mut all: impl Iterator<Item = Finding>) -> Vec<Finding> {
    let mut shown = Vec::from_iter(all.by_ref().take(sums.options.top));
    let rest = all.count() as u64;
    shown.extend((rest > 0).then(|| finding(kind, format!("and {}; --top shows more", count(rest, "other")), None)));
    shown
}

pub fn of(sums: &Sums<'_>) -> Vec<Finding> {
    let processes = &sums.summary.processes;
    let mut all = top(sums, "died", processes.iter().flat_map(|process| failures(sums, process)));
    let growing = growth::groups(sums, 1).into_iter().map(|one| {
        let title = format!("{}, {}", growth::rate(&one), growth::extent(&one));
        Finding { space: Some(one.space), ..finding("grows", title, Some(one.stack)) }
    });
    all.extend(top(sums, "grows", growing));
    let Some(leaks) = Leaks::of(sums, processes) else { return all };
    let lost = leaks.culprits().map(|row| {
        let title = format!("{}, which keep {} in all", amount(row.own.lost, row.piece()), size(row.blamed_bytes()));
        let title = if row.blamed_bytes() > row.own.lost.bytes { title } else { amount(row.own.lost, row.piece()) };
        Finding { space: Some(row.space().into()), ..finding("lost", title, Some(row.stack)) }
    });
    all.extend(top(sums, "lost", lost));
    let largest = holders::largest(sums, sums.options.top, |_| true);
    for holder in largest.iter().filter(|one| one.holder.retained.bytes >= largest[0].holder.retained.bytes / 50) {
        // The innermost of the parts that have most of it.
        let parts = holder.holder.parts.iter().filter(|part| part.stack != 0);
        let main =
            parts.clone().rfind(|part| part.retained.bytes > holder.holder.retained.bytes / 2).or(parts.clone().next());
        let stack = main.map(|part| Stack(part.stack));
        all.push(Finding { details: holder.part_lines(sums), ..finding("holds", holder.sentence(sums), stack) });
    }
    all
}
