//! Calls as text: the table of functions, the slowest calls, and the tree.

use std::io::{self, Write};

use super::Page;
use crate::model::call_tree::{self, Row};
use crate::model::calls::{self, Measured, Outlier};
use crate::model::prose::MAX_WIDTH;
use crate::model::values::outcome;
use crate::summary::{KeptValues, Summary};
use crate::tree::Direction;
use crate::words::{count, duration, number, shortened, size};

/// Deeper rows of a tree are indented no further, and have their depth as a number.
const MAX_INDENT: usize = 40;

fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn duration_or_dash(nanoseconds: Option<u64>) -> String {
    nanoseconds.map_or("-".into(), duration)
}

impl Page<'_, '_> {
    fn measured(&self) -> Measured {
        Measured::of(&self.summary.processes)
    }

    fn cost_note(&mut self, more: &str) -> io::Result<()> {
        let Some(cost_ns) = self.measured().call_cost_ns else { return Ok(()) };
        writeln!(self.out, "\n  These times include about {cost_ns} ns that tracing adds to each call{more}.")
    }

    pub(super) fn functions(&mut self) -> io::Result<()> {
        let rows = Summary::functions(&self.summary.processes);
        let most = self.sums.options.top.saturating_mul(4);
        let Measured { call_cost_ns, has_off_cpu } = self.measured();
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(self.out, "\nFUNCTIONS by total time\n")?;
        let mut row = |[calls, total, off_cpu, own, tracer, median, p99, max, bytes, name]: [String; 10]| {
            let sums = format!("{calls:>11}  {total:>10}  {off_cpu:>7}  {own:>10}  {tracer:>6}");
            writeln!(self.out, "  {sums}  {median:>10}  {p99:>10}  {max:>10}  {bytes:>10}  {name}")
        };
        row(["calls", "total", "off CPU", "self", "tracer", "median", "p99", "max", "allocated", "function"]
            .map(Into::into))?;
        for (function, usage) in rows.iter().take(most) {
            row([
                number(usage.calls),
                duration(usage.total_ns),
                if has_off_cpu { percent(usage.off_cpu_ns, usage.total_ns) } else { "-".into() },
                duration(usage.self_ns),
                call_cost_ns.map_or("-".into(), |_| percent(usage.tracer_ns, usage.self_ns)),
                duration_or_dash(usage.durations.median_ns()),
                duration_or_dash(usage.durations.percentile_ns(99)),
                duration_or_dash(usage.durations.max_ns()),
                size(usage.bytes_allocated),
                shortened(&function.name, MAX_WIDTH),
            ])?;
        }
        if rows.len() > most {
            writeln!(self.out, "\n  and {}", count((rows.len() - most) as u64, "other function"))?;
        }
        self.cost_note("; \"tracer\" is its share of \"self\"")
    }

    fn slow_call(&mut self, Outlier { call, median_ns }: &Outlier<'_>, has_off_cpu: bool) -> io::Result<()> {
        let waited = match call.off_cpu_ns {
            _ if call.is_open => ", and open at the end".into(),
            _ if !has_off_cpu => String::new(),
            0 => ", all on the CPU".into(),
            off_cpu_ns => format!(", {} of it off the CPU", duration(off_cpu_ns)),
        };
        let process =
            if self.summary.processes.len() > 1 { format!(" of process {}", call.pid) } else { String::new() };
        let owner = self
            .summary
            .processes
            .iter()
            .find(|one| (one.image.info.pid, one.image.info.rank) == (call.pid, call.rank));
        let thread = owner.map_or_else(|| format!("thread {}", call.tid), |owner| owner.describe_thread(call.tid));
        let place = format!("{thread}{process}, after {:.3} s", call.start_ns as f64 / 1e9);
        writeln!(self.out, "\n  {}{waited} (median {}); {place}", duration(call.duration_ns), duration(*median_ns))?;
        let result = outcome(call.result.as_ref().map(KeptValues::get));
        writeln!(self.out, "      {}{result}", calls::describe(&call.own, MAX_WIDTH))?;
        let callers = Vec::from_iter(call.callers.iter().map(|caller| calls::describe(caller, MAX_WIDTH)));
        for run in callers.chunk_by(|inner, outer| inner == outer) {
            let times = if run.len() > 1 { format!(", {} deep", run.len()) } else { String::new() };
            writeln!(self.out, "      from {}{times}", run[0])?;
        }
        if call.has_more_callers {
            writeln!(self.out, "      ...")?;
        }
        calls::replay_command(self.sums, call).map_or(Ok(()), |command| writeln!(self.out, "      $ {command}"))
    }

    pub(super) fn slowest_calls(&mut self) -> io::Result<()> {
        let outliers = calls::slowest(self.summary, self.sums.options.top);
        let has_off_cpu = self.measured().has_off_cpu;
        if !outliers.is_empty() {
            writeln!(self.out, "\nSLOWEST CALLS, by how far they are over their function's median")?;
        }
        outliers.iter().try_for_each(|outlier| self.slow_call(outlier, has_off_cpu))
    }

    pub(super) fn call_tree(&mut self, direction: Direction) -> io::Result<()> {
        let tree = self.summary.call_tree();
        let whole_ns = call_tree::whole_ns(&tree);
        // With the default `--top` of five, rows down to a hundredth of the whole are shown.
        let least_ns = whole_ns / (self.sums.options.top as u64).saturating_mul(20).max(1);
        let has_off_cpu = self.measured().has_off_cpu;
        if tree.paths.nodes.is_empty() {
            return Ok(());
        }
        let (title, column) = match direction {
            Direction::TopDown => ("CALLS by total time", "function, and what it calls"),
            Direction::BottomUp => ("CALLS by own time", "function, and who calls it"),
        };
        writeln!(self.out, "\n{title}\n")?;
        let mut row = |[share, total, off_cpu, own, calls, name]: [String; 6]| {
            writeln!(self.out, "  {share:>5}  {total:>10}  {off_cpu:>7}  {own:>10}  {calls:>11}  {name}")
        };
        row(["share", "total", "off CPU", "self", "calls", column].map(Into::into))?;
        for Row { depth, name, figures, weight_ns } in call_tree::rows(&tree, direction, least_ns) {
            let level = if depth > MAX_INDENT { format!("[{depth}] ") } else { String::new() };
            row([
                percent(weight_ns, whole_ns),
                duration(figures.total_ns),
                if has_off_cpu { percent(figures.off_cpu_ns, figures.total_ns) } else { "-".into() },
                duration(figures.self_ns),
                number(figures.calls),
                format!("{}{level}{}", "  ".repeat(depth.min(MAX_INDENT)), shortened(name, MAX_WIDTH)),
            ])?;
        }
        self.cost_note("")
    }
}
