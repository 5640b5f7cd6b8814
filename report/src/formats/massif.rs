//! Valgrind's Massif format: the heap over time, with its stacks at the peak and at the end.

use std::io::{self, Write};

use super::Out;
use crate::summary::Totals;
use crate::sums::{Measure, Sums};
use crate::symbols::Frame;
use crate::tree::Tree;
use crate::words::printable;

fn write_tree(sums: &Sums<'_>, measure: Measure, out: &mut Out<'_>) -> io::Result<()> {
    let name = |frame: &Frame| match (&frame.file, frame.line) {
        (Some(file), Some(line)) => printable(format!("0x0: {} ({file}:{line})", frame.function)),
        _ => printable(format!("0x0: {} (in {})", frame.function, frame.module.as_deref().unwrap_or("???"))),
    };
    let path = |(stack, totals): (_, Totals)| (sums.frames_to_root(stack), measure.of(&totals));
    let tree = Tree::of(sums.summary.heap.stacks().filter(|(_, totals)| measure.of(totals) > 0).map(path), name);
    tree.walk(10_000).try_for_each(|node| {
        let name =
            if node.depth == 0 { "(heap allocation functions) malloc/new/new[], --alloc-fns, etc." } else { node.name };
        writeln!(out, "{}n{}: {} {name}", " ".repeat(node.depth), node.children, node.amount)
    })
}

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let summary = sums.summary;
    let heap = &sums.summary.heap;
    let command = summary.processes.first().map(|first| printable(first.image.info.command.join(&b' ')));
    writeln!(out, "desc: inject\ncmd: {}\ntime_unit: ms", command.unwrap_or_default())?;
    let plain = summary
        .curve
        .points()
        .filter(|(_, [bytes, ..])| *bytes < heap.whole().peak_bytes)
        .map(|(time_ns, [bytes, ..])| (time_ns, bytes, None));
    let peak = (heap.peak_time_ns, heap.whole().peak_bytes, Some(("peak", Measure::Peak)));
    let mut snapshots = Vec::from_iter(
        plain.chain([peak, (summary.duration_ns, heap.whole().leaked_bytes, Some(("detailed", Measure::Leaked)))]),
    );
    snapshots.sort_by_key(|&(time_ns, ..)| time_ns);
    for (number, (time_ns, bytes, detail)) in snapshots.into_iter().enumerate() {
        // ms_print divides by the last time.
        writeln!(out, "#-----------\nsnapshot={number}\n#-----------\ntime={}", time_ns.div_ceil(1_000_000))?;
        writeln!(
            out,
            "mem_heap_B={bytes}\nmem_heap_extra_B=0\nmem_stacks_B=0\nheap_tree={}",
            detail.map_or("empty", |(kind, _)| kind)
        )?;
        detail.map_or(Ok(()), |(_, measure)| write_tree(sums, measure, out))?;
    }
    Ok(())
}
