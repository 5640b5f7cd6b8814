//! The tables of processes and of threads. In each, a pool of like workers is one row.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use trace::record::Events;

use super::{Page, command};
use crate::summary::{Summary, Thread, Totals, pooled};
use crate::words::{number, printable, size};

/// Fewer like processes than this each have a row.
const MIN_POOL: usize = 4;

/// The indices of the processes for each row. Like ones have one parent, command and ending, and peaks within a factor of two.
fn rows_of(summary: &Summary) -> Vec<Vec<usize>> {
    let peak = |index: usize| summary.heap.process(index).peak_bytes;
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (index, process) in summary.processes.iter().enumerate() {
        let info = &process.image.info;
        alike.entry((info.rank, info.parent_pid, &info.command, process.state())).or_default().push(index);
    }
    let mut rows = Vec::new();
    for mut rest in alike.into_values() {
        rest.sort_by_key(|&index| peak(index));
        while let Some(&highest) = rest.last() {
            let mut pool = rest.split_off(rest.partition_point(|&index| peak(index) < peak(highest) / 2));
            pool.sort_unstable();
            if pool.len() >= MIN_POOL {
                rows.push(pool);
            } else {
                rows.extend(pool.into_iter().map(|index| vec![index]));
            }
        }
    }
    rows
}

/// The highest peak of some processes' heaps, and the sums of their other figures.
fn heap_of(summary: &Summary, indices: &[usize]) -> Totals {
    indices.iter().map(|&index| summary.heap.process(index)).fold(Totals::default(), |mut sum, own| {
        let peak_bytes = sum.peak_bytes.max(own.peak_bytes);
        sum.add(&own);
        Totals { peak_bytes, ..sum }
    })
}

impl Page<'_, '_> {
    pub(super) fn processes(&mut self) -> io::Result<()> {
        writeln!(self.out, "\nPROCESSES\n")?;
        let summary = self.summary;
        let mut shown = rows_of(summary);
        shown.sort_by_cached_key(|indices| {
            let first = &summary.processes[indices[0]];
            let is_ordinary = !first.image.ending.is_sudden() && first.folded == 0;
            (is_ordinary, Reverse(heap_of(summary, indices).peak_bytes), indices[0])
        });
        let left_out = shown.split_off(self.most_rows().min(shown.len())).into_iter().flatten();
        let rest = left_out.fold(0, |sum, index| summary.processes[index].folded.max(1).saturating_add(sum));
        shown.sort_unstable();
        let mut row = |[pid, ended, peak, held, allocations, command]: [&str; 6]| {
            writeln!(self.out, "  {pid:>7}  {ended:<17}  {peak:>10}  {held:>10}  {allocations:>13}  {command}")
        };
        row(["pid", "ended", "heap peak", "still held", "allocations", "command"])?;
        for indices in &shown {
            let process = &summary.processes[indices[0]];
            let info = &process.image.info;
            let heap = heap_of(summary, indices);
            let figures = [size(heap.peak_bytes), size(heap.leaked_bytes), number(heap.allocations)];
            let recorded = info.has_recorded(Events::HEAP);
            let [peak, held, allocations] = figures.each_ref().map(|figure| if recorded { figure } else { "-" });
            let rank = info.rank.map(|rank| format!("[rank {rank}] ")).unwrap_or_default();
            let pid = if indices.len() > 1 { format!("{} of", indices.len()) } else { process.pid_text() };
            row([&pid, &process.state(), peak, held, allocations, &(rank + &command(process))])?;
        }
        if rest > 0 {
            writeln!(self.out, "\n  and {} with less", number(rest))?;
        }
        if shown.iter().any(|indices| indices.len() > 1) {
            writeln!(
                self.out,
                "\n  A row of several has their highest peak, and their sums. --format json lists each."
            )?;
        }
        Ok(())
    }

    /// Lists the threads, if any has a name.
    pub(super) fn threads(&mut self) -> io::Result<()> {
        let all = self.summary.processes.iter().flat_map(|process| {
            let main = |thread: &Thread| (thread.tid == process.image.info.pid).then(|| "(main)".into());
            process.threads.iter().map(move |one| Thread { name: one.name.clone().or(main(one)), ..one.clone() })
        });
        if self.summary.processes.iter().flat_map(|process| &process.threads).all(|thread| thread.name.is_none()) {
            return Ok(());
        }
        let mut pools = pooled(all);
        pools.sort_by_key(|pool| Reverse(pool.bytes_allocated));
        let left_out = pools.split_off(self.sums.options.top.saturating_mul(4).min(pools.len()));
        let recorded = self.summary.has_recorded(Events::HEAP);
        writeln!(self.out, "\nTHREADS\n")?;
        let mut row = |[tid, bytes, allocations, name]: [&str; 4]| {
            writeln!(self.out, "  {tid:>7}  {bytes:>10}  {allocations:>13}  {name}")
        };
        row(["tid", "allocated", "allocations", "name"])?;
        for pool in pools {
            let tid = if pool.tid == 0 { format!("{} of", pool.count) } else { pool.tid.to_string() };
            let figures = [size(pool.bytes_allocated), number(pool.allocations)];
            let [bytes, allocations] = figures.each_ref().map(|figure| if recorded { figure } else { "-" });
            row([&tid, bytes, allocations, &printable(pool.name.as_deref().unwrap_or("(unnamed)"))])?;
        }
        match left_out.iter().fold(0, |sum, pool| pool.count.saturating_add(sum)) {
            0 => Ok(()),
            rest => writeln!(self.out, "\n  and {} with less", number(rest)),
        }
    }
}
