//! The report for people: totals and `findings`, then `tables`, the `processes`, the `calls`, and the call `stacks` behind the memory.

mod calls;
mod findings;
mod processes;
mod stacks;
mod tables;

use std::io::{self, Write};

use super::Out;
use crate::model::leaks::Leaks;
use crate::model::prose::{
    MAX_WIDTH, attachment_note, function_totals, gpu_failure, gpu_places, sampling_note, space_total,
};
use crate::model::python::{import_lines, suggestions, tensor_devices, tensor_failure};
use crate::stacks::Stack;
use crate::summary::{Process, Summary};
use crate::sums::{Measure, Sums};
use crate::words::{count, number, printable, shortened, size};

fn command(process: &Process) -> String {
    shortened(process.image.info.command.join(&b' '), MAX_WIDTH)
}

struct Page<'a, 'o> {
    out: &'a mut Out<'o>,
    sums: &'a Sums<'a>,
    summary: &'a Summary,
}

impl Page<'_, '_> {
    fn overview(&mut self, leaks: Option<&Leaks>) -> io::Result<()> {
        let summary = self.summary;
        let calls = self.summary.calls();
        if let Some(first) = summary.processes.first() {
            let so_far = if summary.running { " so far, and still running" } else { "" };
            writeln!(self.out, "{}, {:.3} s{so_far}\n", command(first), summary.duration_ns as f64 / 1e9)?;
        }
        if !summary.gaps.is_empty() {
            writeln!(self.out, "This trace is incomplete:")?;
            summary.gaps.iter().try_for_each(|gap| writeln!(self.out, "  {}", printable(gap)))?;
            writeln!(self.out)?;
        }
        let mut lines = Vec::new();
        for (space, ledger) in summary.spaces() {
            lines.extend(space_total(summary, space, ledger));
            match space {
                "gpu" => lines.extend(gpu_places(summary)),
                "tensor" => lines.extend(tensor_devices(summary)),
                _ => {}
            }
        }
        lines.extend(leaks.map(Leaks::total));
        lines.extend(attachment_note(summary));
        lines.extend(sampling_note(summary).into_iter().chain(import_lines(self.sums)).chain(suggestions(summary)));
        writeln!(self.out, "{}", lines.join("\n"))?;
        function_totals(summary).map_or(Ok(()), |line| writeln!(self.out, "{line}"))?;
        if calls.failures > 0 {
            writeln!(self.out, "{} failed", count(calls.failures, "allocation"))?;
        }
        if calls.unmatched_frees > 0 {
            writeln!(self.out, "{} matched no live block", count(calls.unmatched_frees, "free"))?;
        }
        let suppressed = self.sums.suppressed_bytes();
        if suppressed > 0 {
            writeln!(self.out, "{} of what is still held is suppressed", size(suppressed))?;
        }
        Ok(())
    }

    /// What a process that was killed was doing and holding.
    fn death(&mut self, process: &Process) -> io::Result<()> {
        let whose = format!("process {}, {}", process.image.info.pid, process.state());
        if let Some((tid, stack)) = process.crash {
            writeln!(self.out, "\nCRASH of {whose}")?;
            self.stack(&process.describe_thread(tid), stack)?;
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
            let pid = image.info.pid;
            let all = number(gpu_calls.failures);
            writeln!(
                self.out,
                "\nGPU allocations that failed in process {pid}: the last {} of {all}",
                gpu_failures.len()
            )?;
        }
        for failure in gpu_failures {
            self.failure(&gpu_failure(failure), failure.stack, &failure.holders)?;
        }
        Ok(())
    }

    fn tensor_failures(&mut self, Process { image, tensors, .. }: &Process) -> io::Result<()> {
        if !tensors.failures.is_empty() {
            let last = format!("the last {} of {}", tensors.failures.len(), number(tensors.calls.failures));
            writeln!(self.out, "\nTENSORS that did not fit in process {}: {last}", image.info.pid)?;
        }
        tensors.failures.iter().try_for_each(|one| self.failure(&tensor_failure(one), one.stack, &one.holders))
    }

    fn failure(&mut self, heading: &str, stack: Stack, holders: &[(Stack, u64)]) -> io::Result<()> {
        self.stack(heading, stack)?;
        holders.iter().try_for_each(|&(stack, bytes)| self.stack(&format!("{} held then", size(bytes)), stack))
    }

    fn rankings(&mut self) -> io::Result<()> {
        use Measure::*;
        let Summary { gpu, tensors, .. } = self.summary;
        let parts = |(space, ledger)| match space {
            "gpu" => gpu.places.iter().map(|(place, ledger)| (space, format!("GPU, {place},"), ledger)).collect(),
            "tensor" => {
                tensors.devices.iter().map(|(device, ledger)| (space, format!("TENSORS on {device}"), ledger)).collect()
            }
            "mapped" => vec![(space, "MAPPINGS".into(), ledger)],
            "python" => vec![(space, "PYTHON OBJECTS".into(), ledger)],
            _ => vec![(space, space.to_uppercase(), ledger)],
        };
        for (kind, space, ledger) in self.sums.spaces().flat_map(parts) {
            let piece = if kind == "mapped" { "range" } else { "block" };
            let usual: &[_] =
                if ["heap", "python"].contains(&kind) { &[Leaked, Peak, Allocations] } else { &[Leaked, Peak] };
            for &measure in self.sums.options.by.as_ref().map_or(usual, std::slice::from_ref) {
                let title = match measure {
                    Leaked if self.summary.running => format!("{space} still held now"),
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
    let mut page = Page { out, sums, summary: sums.summary };
    let processes = &sums.summary.processes;
    let leaks = Leaks::of(sums, processes);
    page.overview(leaks.as_ref())?;
    match (sums.options.by_time, sums.options.by, sums.options.tree) {
        (true, _, Some(direction)) => return page.call_tree(direction),
        (true, _, None) => return page.functions().and_then(|()| page.slowest_calls()),
        (_, None, Some(direction)) if sums.options.spaces.is_empty() => {
            return page.rankings().and_then(|()| page.call_tree(direction));
        }
        (_, Some(_), _) | (_, _, Some(_)) => return page.rankings(),
        (false, None, None) => {}
    }
    page.findings(leaks.as_ref())?;
    page.resident()?;
    page.ranks()?;
    page.processes()?;
    page.threads()?;
    for process in processes {
        page.death(process)?;
        page.gpu_failures(process)?;
        page.tensor_failures(process)?;
    }
    page.functions()?;
    page.slowest_calls()?;
    page.rankings()?;
    page.unhooked()
}
