//! The text report's tables: RSS, ranks, open calls, and the functions that were not hooked.

use std::collections::BTreeMap;
use std::io::{self, Write};

use trace::record::Events;

use super::Page;
use crate::model::prose::{MAX_WIDTH, blame};
use crate::ranks::{self, FIGURES};
use crate::stacks::Stack;
use crate::summary::{Process, Resident, Totals};
use crate::sums::{Group, Measure};
use crate::symbols::Outline;
use crate::words::{count, duration, number, printable, shortened, size};

impl Page<'_, '_> {
    /// The rows that a table may have. With the default of five, a job of 100 ranks is shown whole.
    pub(super) fn most_rows(&self) -> usize {
        self.sums.options.top.saturating_mul(20).max(20)
    }

    fn by_stack(&mut self, rows: &[(Stack, u64)], what: &str) -> io::Result<()> {
        let rows =
            rows.iter().map(|&(stack, peak_bytes)| (stack, Totals { peak_bytes, ..Totals::default() })).collect();
        for Group { example: stack, totals } in
            self.sums.groups(rows, Measure::Peak, 2).into_iter().take(self.sums.options.top)
        {
            let frame = blame(self.sums, stack).unwrap_or_else(|| "(no call stack)".into());
            // Name the caller too, because the innermost function is often only a wrapper.
            let Outline { sites, lead, .. } = self.sums.outline(stack);
            let caller = self.sums.frames_at(&sites[lead..]).into_iter().filter(|frame| !frame.is_runtime).nth(1);
            let from = caller
                .filter(|_| self.sums.purpose(stack).name().is_none())
                .map(|caller| format!(", from {}", shortened(&caller.function, MAX_WIDTH / 2)))
                .unwrap_or_default();
            writeln!(self.out, "  {:>10}         {what}{frame}{from}", size(totals.peak_bytes))?;
        }
        Ok(())
    }

    fn reading(&mut self, process: &Process, resident: &Resident, when: &str) -> io::Result<()> {
        let name = printable(process.to_string());
        let seconds = resident.time_ns as f64 / 1e9;
        writeln!(self.out, "\nRSS of {name}: {} {when}, after {seconds:.3} s\n", size(resident.total))?;
        for (heading, key, bytes) in
            resident.parts().into_iter().filter(|&(_, key, bytes)| bytes > 0 || key == "unexplained_bytes")
        {
            let is_unknown = key == "free_heap_bytes" && !process.image.info.has_recorded(Events::HEAP);
            let share = 100.0 * bytes as f64 / resident.total as f64;
            writeln!(
                self.out,
                "  {:>10} {share:5.1}%  {}",
                size(bytes),
                if is_unknown { "heap, live or free" } else { heading }
            )?;
            if key == "mapped_bytes" {
                self.by_stack(&resident.mappings, "  ")?;
            }
        }
        let has_heap = resident.untouched_heap > resident.total / 100;
        if has_heap || !resident.untouched.is_empty() {
            writeln!(self.out, "\n  Reserved and not resident:")?;
            self.by_stack(&resident.untouched, "mapped by ")?;
        }
        if has_heap {
            writeln!(self.out, "  {:>10}         live heap", size(resident.untouched_heap))?;
        }
        Ok(())
    }

    /// Breaks down the RSS of the process that had the most.
    pub(super) fn resident(&mut self) -> io::Result<()> {
        let all = self.summary.processes.iter().filter_map(|process| Some((process, process.resident.as_ref()?)));
        let Some((process, last)) = all.max_by_key(|(process, _)| process.peak_resident_bytes) else { return Ok(()) };
        let most = process.most_resident.as_ref().filter(|most| most.total / 5 * 4 > last.total);
        most.map_or(Ok(()), |most| self.reading(process, most, "at its highest reading"))?;
        self.reading(process, last, "at its last reading")
    }

    pub(super) fn ranks(&mut self) -> io::Result<()> {
        let all = ranks::of(self.summary);
        let most = self.most_rows();
        let spreads = (0..FIGURES.len()).filter_map(|figure| Some((figure, ranks::spread(&all, figure)?)));
        let spreads = Vec::from_iter(spreads.filter(|(figure, spread)| *figure == 0 || spread.most > 0));
        if all.is_empty() {
            return Ok(());
        }
        writeln!(self.out, "\nRANKS\n")?;
        let show = |figure: usize, value: u64| if figure == FIGURES.len() - 1 { duration(value) } else { size(value) };
        let mut row = |first: &str, cell: &dyn Fn(usize, &ranks::Spread) -> String, last: &str| {
            let cells =
                String::from_iter(spreads.iter().map(|(figure, spread)| format!("{:>13}", cell(*figure, spread))));
            writeln!(self.out, "{}", format!("  {first:>7}{cells}  {last}").trim_end())
        };
        row("rank", &|figure, _| FIGURES[figure].0.into(), "host")?;
        for rank in all.iter().take(most) {
            row(&rank.number.to_string(), &|figure, _| show(figure, rank.figures[figure]), &printable(&rank.host))?;
        }
        row(
            "",
            &|_, _| String::new(),
            &if all.len() > most {
                format!("and {}", count((all.len() - most) as u64, "other rank"))
            } else {
                String::new()
            },
        )?;
        row("minimum", &|figure, spread| show(figure, spread.least), "")?;
        row("median", &|figure, spread| show(figure, spread.median), "")?;
        row("maximum", &|figure, spread| show(figure, spread.most), "")?;
        row("outlier", &|_, spread| spread.outlier.map_or("-".into(), |rank| format!("rank {rank}")), "")
    }

    pub(super) fn open_calls(&mut self, process: &Process) -> io::Result<()> {
        for (tid, calls) in &process.open_calls {
            writeln!(self.out, "\n  {}", process.describe_thread(*tid))?;
            for run in calls.chunk_by(|(inner, _), (outer, _)| inner == outer) {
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

    pub(super) fn unhooked(&mut self) -> io::Result<()> {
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
}
