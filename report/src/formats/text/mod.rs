//! The report for people: totals, then `tables` of processes and functions, and the call `stacks` behind them.

mod stacks;
mod tables;

use std::io::{self, Write};

use trace::record::Events;

pub use self::stacks::{describe, stack_lines};
use super::Out;
use crate::summary::{Failure, Ledger, Process, Summary, Totals};
use crate::sums::{Measure, Sums};
use crate::words::{self, count, number, printable, shortened, size};

/// Characters shown of a function's name or a command.
pub const MAX_WIDTH: usize = 120;

/// One line each for the heap, the mappings and GPUs that were used. What was not recorded is never shown as zero.
pub(super) fn totals(summary: &Summary) -> Vec<String> {
    let line = |name: &str, family: Events, totals: Totals, [piece, call]: [&str; 2]| {
        if !summary.processes.iter().any(|process| Events(process.image.info.events).contains(family)) {
            return format!("{name} not recorded");
        }
        let (peak, held) = (size(totals.peak_bytes), size(totals.leaked_bytes));
        let (pieces, calls) = (count(totals.leaked_blocks, piece), count(totals.allocations, call));
        format!("{name} peak {peak}, still held {held} in {pieces}, {calls}")
    };
    let mut lines = vec![
        line("heap:  ", Events::HEAP, summary.heap.whole(), ["block", "allocation"]),
        line("mapped:", Events::MAP, summary.mapped.whole(), ["range", "mapping"]),
    ];
    lines.extend(
        summary.uses_gpu().then(|| line("gpu:   ", Events::GPU, summary.gpu.all.whole(), ["block", "allocation"])),
    );
    lines.extend(
        summary
            .sample_bytes()
            .map(|bytes| format!("The heap's figures are estimates, from one sample in about every {}.", size(bytes))),
    );
    lines
}

/// A line for each device and space.
pub(super) fn gpu_places(summary: &Summary) -> Vec<String> {
    let line = |(place, ledger): (&_, &Ledger)| {
        format!("  {place}: peak {}, still held {}", size(ledger.whole().peak_bytes), size(ledger.whole().leaked_bytes))
    };
    summary.gpu.places.iter().map(line).collect()
}

pub(super) fn gpu_failure(Failure { call, error, size: wanted, place, held_bytes, .. }: &Failure) -> String {
    format!(
        "{} of {} failed with error {error}, while {} was held in {place}",
        printable(call),
        size(*wanted),
        size(*held_bytes)
    )
}

/// A line on the functions, if any was asked for or called.
pub(super) fn function_totals(summary: &Summary) -> Option<String> {
    let (rows, coverage) = (Summary::functions(&summary.processes), &summary.coverage);
    let calls = count(rows.iter().fold(0, |sum, (_, usage)| usage.calls.saturating_add(sum)), "call");
    let (hooked, unhooked) = (number(coverage.hooked()), coverage.unhooked.len() as u64);
    let line = format!("calls:  {calls} of {}", count(rows.len() as u64, "function"));
    match (coverage.hooked(), unhooked) {
        (0, 0) => (!rows.is_empty()).then_some(line),
        (_, 0) => Some(format!("{line}; {hooked} hooked")),
        _ => Some(format!("{line}; {hooked} hooked, and {} that could not be", number(unhooked))),
    }
}

fn command(process: &Process) -> String {
    shortened(process.image.info.command.join(&b' '), MAX_WIDTH)
}

struct Page<'a, 'o> {
    out: &'a mut Out<'o>,
    sums: &'a Sums<'a>,
    summary: &'a Summary,
}

impl Page<'_, '_> {
    fn overview(&mut self) -> io::Result<()> {
        let (summary, calls) = (self.summary, self.summary.calls());
        if let Some(first) = summary.processes.first() {
            writeln!(self.out, "{}, {:.3} s\n", command(first), summary.duration_ns as f64 / 1e9)?;
        }
        if !summary.gaps.is_empty() {
            writeln!(self.out, "This trace is incomplete:")?;
            summary.gaps.iter().try_for_each(|gap| writeln!(self.out, "  {}", printable(gap)))?;
            writeln!(self.out)?;
        }
        writeln!(self.out, "{}", [totals(summary), gpu_places(summary)].concat().join("\n"))?;
        function_totals(summary).map_or(Ok(()), |line| writeln!(self.out, "{line}"))?;
        if calls.failures > 0 {
            writeln!(self.out, "{} failed", count(calls.failures, "allocation"))?;
        }
        if calls.unmatched_frees > 0 {
            writeln!(self.out, "{} matched no live block", count(calls.unmatched_frees, "free"))?;
        }
        let suppressed =
            summary.spaces().iter().fold(0, |sum, (_, ledger)| self.sums.suppressed_bytes(ledger).saturating_add(sum));
        if suppressed > 0 {
            writeln!(self.out, "{} of what is still held is suppressed", size(suppressed))?;
        }
        Ok(())
    }

    /// What a process that was killed was doing and holding.
    fn death(&mut self, process: &Process) -> io::Result<()> {
        let whose = format!(
            "process {}, {}",
            process.image.info.pid,
            words::ending(process.image.ending, process.image.sealed)
        );
        if let Some((tid, stack)) = process.crash {
            writeln!(self.out, "\nCRASH of {whose}")?;
            self.stack(&format!("thread {tid}"), stack)?;
        }
        if !process.largest_blocks.is_empty() {
            writeln!(self.out, "\nLARGEST BLOCKS of {whose}")?;
            process.largest_blocks.iter().try_for_each(|block| self.stack(&size(block.size), block.stack))?;
        }
        if !process.open_calls.is_empty() {
            writeln!(self.out, "\nOPEN CALLS of {whose}")?;
            self.open_calls(process)?;
        }
        Ok(())
    }

    fn gpu_failures(&mut self, Process { image, gpu_calls, gpu_failures, .. }: &Process) -> io::Result<()> {
        if !gpu_failures.is_empty() {
            let (pid, all) = (image.info.pid, number(gpu_calls.failures));
            writeln!(
                self.out,
                "\nGPU allocations that failed in process {pid}: the last {} of {all}",
                gpu_failures.len()
            )?;
        }
        for failure in gpu_failures {
            self.stack(&gpu_failure(failure), failure.stack)?;
            failure
                .holders
                .iter()
                .try_for_each(|&(stack, bytes)| self.stack(&format!("{} held then", size(bytes)), stack))?;
        }
        Ok(())
    }

    fn rankings(&mut self) -> io::Result<()> {
        use Measure::*;
        let Summary { heap, mapped, gpu, .. } = self.summary;
        let host = [
            ("HEAP".into(), heap, &[Leaked, Peak, Allocations][..], "block"),
            ("MAPPINGS".into(), mapped, &[Leaked, Peak], "range"),
        ];
        let devices =
            gpu.places.iter().map(|(place, ledger)| (format!("GPU, {place},"), ledger, &[Leaked, Peak][..], "block"));
        for (space, ledger, usual, piece) in host.into_iter().chain(devices) {
            for &measure in self.sums.options.by.as_ref().map_or(usual, std::slice::from_ref) {
                let title = match measure {
                    Leaked => format!("{space} still held at the end"),
                    Peak => format!("{space} at the peak, after {:.3} s", ledger.peak_time_ns as f64 / 1e9),
                    Allocations => format!("{space} by number of allocations"),
                    ShortLived => format!("{space} freed before the thread's next allocation"),
                    Allocated => format!("{space} by bytes allocated"),
                };
                self.ranking(&title, ledger, measure, piece)?;
            }
        }
        Ok(())
    }
}

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let (mut page, processes) = (Page { out, sums, summary: sums.summary }, &sums.summary.processes);
    page.overview()?;
    if sums.options.by.is_some() || sums.options.tree.is_some() {
        return page.rankings();
    }
    page.resident()?;
    page.ranks()?;
    page.processes()?;
    processes.iter().try_for_each(|process| page.death(process).and_then(|()| page.gpu_failures(process)))?;
    page.functions()?;
    page.rankings()?;
    page.unhooked()
}
