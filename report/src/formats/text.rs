//! The report for people: totals, processes, and the call stacks behind them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use trace::read::Trace;
use trace::settings::Events;

use super::Options;
use crate::sites::{self, Measure};
use crate::stacks::Stack;
use crate::summary::{Failure, Ledger, Process, Summary, Totals};
use crate::symbols::{Frame, Symbols};
use crate::words::{self, count, duration, number, printable, shortened, size};

/// Lines shown of one stack.
const MAX_LINES: usize = 12;
/// Characters shown of a function's name or a command.
pub(super) const MAX_WIDTH: usize = 120;

/// A frame's function, and where it is.
pub(super) fn describe(frame: &Frame) -> String {
    let function = shortened(&frame.function, MAX_WIDTH);
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{function} at {}:{line}", printable(file)),
        (Some(file), None, _) => format!("{function} at {}", printable(file)),
        (None, _, Some(module)) if !frame.function.starts_with(&format!("{module}+")) => {
            format!("{function} in {}", printable(module))
        }
        _ => function,
    }
}

/// One line each for the heap, the mappings and GPUs that were used. What was not recorded is never shown as zero.
pub(super) fn totals(summary: &Summary<'_>) -> Vec<String> {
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
        summary.gpu.is_used().then(|| line("gpu:   ", Events::GPU, summary.gpu.all.whole(), ["block", "allocation"])),
    );
    lines
}

/// A line for each device and space.
pub(super) fn gpu_places(summary: &Summary<'_>) -> Vec<String> {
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
pub(super) fn function_totals(summary: &Summary<'_>) -> Option<String> {
    let (rows, coverage) = (summary.functions(&summary.processes), &summary.coverage);
    let calls = count(rows.iter().map(|(_, usage)| usage.calls).sum(), "call");
    let (hooked, unhooked) = (number(coverage.hooked()), coverage.unhooked.len() as u64);
    let line = format!("calls:  {calls} of {}", count(rows.len() as u64, "function"));
    match (coverage.hooked(), unhooked) {
        (0, 0) => (!rows.is_empty()).then_some(line),
        (_, 0) => Some(format!("{line}; {hooked} hooked")),
        _ => Some(format!("{line}; {hooked} hooked, and {} that could not be", number(unhooked))),
    }
}

fn command(process: &Process<'_>) -> String {
    shortened(process.image.info.command.join(&b' '), MAX_WIDTH)
}

struct Page<'a, W> {
    out: &'a mut W,
    summary: &'a Summary<'a>,
    symbols: Symbols,
    top: usize,
}

impl<W: Write> Page<'_, W> {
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
        Ok(())
    }

    fn processes(&mut self) -> io::Result<()> {
        let mut row = |[pid, ended, peak, held, allocations, command]: [&str; 6]| {
            writeln!(self.out, "  {pid:>7}  {ended:<17}  {peak:>10}  {held:>10}  {allocations:>13}  {command}")
        };
        row(["pid", "ended", "heap peak", "still held", "allocations", "command"])?;
        for (index, process) in self.summary.processes.iter().enumerate() {
            let (image, heap) = (process.image, self.summary.heap.process(index));
            let figures = [size(heap.peak_bytes), size(heap.leaked_bytes), number(heap.allocations)];
            let recorded = Events(image.info.events).contains(Events::HEAP);
            let [peak, held, allocations] = figures.each_ref().map(|figure| if recorded { figure } else { "-" });
            let rank = image.info.rank.map(|rank| format!("[rank {rank}] ")).unwrap_or_default();
            let ended = words::ending(image.ending, image.sealed);
            row([&image.info.pid.to_string(), &ended, peak, held, allocations, &(rank + &command(process))])?;
        }
        Ok(())
    }

    /// Shows a stack from the user's innermost frame to their outermost, under its heading.
    fn stack(&mut self, heading: &str, stack: Stack) -> io::Result<()> {
        let frames = self.symbols.of_stack(&self.summary.stacks, stack);
        let is_own = |frame: &std::rc::Rc<Frame>| !frame.is_runtime;
        let (first, last) = (frames.iter().position(is_own), frames.iter().rposition(is_own));
        let through = first.and_then(|first| frames[..first].last());
        let through = through.map(|frame| format!(", through {}", shortened(&frame.function, MAX_WIDTH / 2)));
        writeln!(self.out, "\n  {heading}{}", through.unwrap_or_default())?;
        let shown = first.zip(last).map_or(&frames[..], |(first, last)| &frames[first..=last]);
        let runs = shown.chunk_by(|inner, outer| first.is_some() && inner.is_runtime && outer.is_runtime);
        let mut lines: Vec<String> = runs
            .map(|run| match run {
                [frame] => describe(frame),
                _ => format!("({} frames of the runtime)", run.len()),
            })
            .collect();
        if lines.len() > MAX_LINES {
            let rest = lines.drain(MAX_LINES - 1..).count();
            lines.push(format!("({rest} more)"));
        } else if lines.is_empty() {
            lines.push("(no call stack)".into());
        }
        lines.iter().try_for_each(|line| writeln!(self.out, "      {line}"))
    }

    fn ranking(&mut self, title: &str, ledger: &Ledger, measure: Measure, piece: &str) -> io::Result<()> {
        let sites = sites::rank(ledger, measure, usize::MAX, &self.summary.stacks, &mut self.symbols);
        if sites.is_empty() {
            return Ok(());
        }
        let amount = |totals: &Totals| {
            let share = 100.0 * measure.of(totals) as f64 / measure.of(&ledger.whole()) as f64;
            match measure {
                Measure::Leaked => {
                    format!("{} ({share:.0}%) in {}", size(totals.leaked_bytes), count(totals.leaked_blocks, piece))
                }
                Measure::Peak => format!("{} ({share:.0}%)", size(totals.peak_bytes)),
                Measure::Allocations => format!(
                    "{} ({share:.0}%), {} in all",
                    count(totals.allocations, "allocation"),
                    size(totals.bytes_allocated)
                ),
            }
        };
        writeln!(self.out, "\n{title}")?;
        let (shown, rest) = sites.split_at(self.top.min(sites.len()));
        shown.iter().try_for_each(|site| self.stack(&amount(&site.totals), site.example))?;
        if !rest.is_empty() {
            let mut sum = Totals::default();
            rest.iter().for_each(|site| sum.add(&site.totals));
            writeln!(self.out, "\n  {}, from {}", amount(&sum), count(rest.len() as u64, "other call stack"))?;
        }
        Ok(())
    }

    fn open_calls(&mut self, Process { image, open_calls, .. }: &Process<'_>) -> io::Result<()> {
        writeln!(
            self.out,
            "\nOPEN CALLS of process {}, {}",
            image.info.pid,
            words::ending(image.ending, image.sealed)
        )?;
        for (tid, calls) in open_calls {
            writeln!(self.out, "\n  thread {tid}")?;
            for run in calls.chunk_by(|inner, outer| inner.0 == outer.0) {
                let (function, elapsed_ns) = &run[run.len() - 1];
                let times = if run.len() > 1 { format!(", {} deep", number(run.len() as u64)) } else { String::new() };
                writeln!(
                    self.out,
                    "      {:>10}  {}{times}",
                    duration(*elapsed_ns),
                    shortened(&function.name, MAX_WIDTH)
                )?;
            }
        }
        Ok(())
    }

    fn gpu_failures(&mut self) -> io::Result<()> {
        let Summary { gpu, processes, .. } = self.summary;
        for (index, failures) in gpu.failures.iter().enumerate().filter(|(_, failures)| !failures.is_empty()) {
            let (pid, all) = (processes[index].image.info.pid, number(gpu.calls[index].failures));
            writeln!(self.out, "\nGPU allocations that failed in process {pid}: the last {} of {all}", failures.len())?;
            for failure in failures {
                self.stack(&gpu_failure(failure), failure.stack)?;
                failure
                    .holders
                    .iter()
                    .try_for_each(|&(stack, bytes)| self.stack(&format!("{} held then", size(bytes)), stack))?;
            }
        }
        Ok(())
    }

    fn functions(&mut self) -> io::Result<()> {
        let (rows, most) = (self.summary.functions(&self.summary.processes), self.top.saturating_mul(4));
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(self.out, "\nFUNCTIONS by total time\n")?;
        let mut row = |[calls, total, own, bytes, name]: [String; 5]| {
            writeln!(self.out, "  {calls:>13}  {total:>10}  {own:>10}  {bytes:>10}  {name}")
        };
        row(["calls", "total", "self", "allocated", "function"].map(Into::into))?;
        for (function, usage) in rows.iter().take(most) {
            let (total, own, name) =
                (duration(usage.total_ns), duration(usage.self_ns), shortened(&function.name, MAX_WIDTH));
            row([number(usage.calls), total, own, size(usage.bytes_allocated), name])?;
        }
        if rows.len() > most {
            writeln!(self.out, "\n  and {}", count((rows.len() - most) as u64, "other function"))?;
        }
        Ok(())
    }

    fn unhooked(&mut self) -> io::Result<()> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for unhooked in &self.summary.coverage.unhooked {
            by_reason.entry(&unhooked.reason).or_default().push(&unhooked.function);
        }
        if !by_reason.is_empty() {
            writeln!(self.out, "\nFUNCTIONS that could not be hooked")?;
        }
        for (reason, functions) in by_reason {
            writeln!(self.out, "\n  {}:", printable(reason))?;
            for function in functions {
                writeln!(
                    self.out,
                    "      {} in {}",
                    shortened(&function.name, MAX_WIDTH),
                    printable(&function.module)
                )?;
            }
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        let Summary { heap, mapped, processes, .. } = self.summary;
        self.overview()?;
        writeln!(self.out, "\nPROCESSES\n")?;
        self.processes()?;
        for Process { image, largest_blocks, .. } in
            processes.iter().filter(|process| !process.largest_blocks.is_empty())
        {
            writeln!(
                self.out,
                "\nLARGEST BLOCKS of process {}, {}",
                image.info.pid,
                words::ending(image.ending, image.sealed)
            )?;
            largest_blocks.iter().try_for_each(|block| self.stack(&size(block.size), block.stack))?;
        }
        processes
            .iter()
            .filter(|process| !process.open_calls.is_empty())
            .try_for_each(|process| self.open_calls(process))?;
        self.gpu_failures()?;
        self.functions()?;
        let at = |ledger: &Ledger| format!("at the peak, after {:.3} s", ledger.peak_time_ns as f64 / 1e9);
        self.ranking("HEAP still held at the end", heap, Measure::Leaked, "block")?;
        self.ranking(&format!("HEAP {}", at(heap)), heap, Measure::Peak, "block")?;
        self.ranking("HEAP by number of allocations", heap, Measure::Allocations, "block")?;
        self.ranking("MAPPINGS still held at the end", mapped, Measure::Leaked, "range")?;
        self.ranking(&format!("MAPPINGS {}", at(mapped)), mapped, Measure::Peak, "range")?;
        for (place, ledger) in &self.summary.gpu.places {
            self.ranking(&format!("GPU, {place}, still held at the end"), ledger, Measure::Leaked, "block")?;
            self.ranking(&format!("GPU, {place}, {}", at(ledger)), ledger, Measure::Peak, "block")?;
        }
        self.unhooked()
    }
}

/// Writes the report.
pub fn write(trace: &Trace, options: &Options, out: &mut impl Write) -> io::Result<Vec<String>> {
    let summary = Summary::of(trace);
    let mut page = Page { out, summary: &summary, symbols: Symbols::default(), top: options.top };
    page.write()?;
    Ok([&summary.warnings[..], &page.symbols.warnings].concat())
}
