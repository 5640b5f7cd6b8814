//! Prometheus's text format. The series have few labels, so that processes which come and go add none.

use std::io::{self, Write};

use crate::follow::Snapshot;
use crate::summary::{Activity, Selection};

fn family(out: &mut impl Write, name: &str, help: &str, value: u64) -> io::Result<()> {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    writeln!(out, "# HELP inject_{name} {help}\n# TYPE inject_{name} {kind}\ninject_{name} {value}")
}

pub fn write(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    let summary = &snapshot.summary;
    let running = summary.processes.iter().filter(|process| process.image.running).count() as u64;
    family(out, "running", "Whether a process of the trace is still recorded.", summary.running.into())?;
    family(out, "processes", "Recorded processes that are running.", running)?;
    family(out, "processes_started_total", "Processes that have been recorded.", summary.process_count())?;
    family(
        out,
        "events_missing",
        "Whether events may be missing from the figures.",
        (!summary.gaps.is_empty()).into(),
    )?;
    family(
        out,
        "lost_events_total",
        "Events that could not be written, in processes that have ended.",
        summary.lost_events,
    )?;
    let sample_bytes = summary.sample_bytes().unwrap_or(0);
    family(out, "sample_bytes", "The interval of sampling, or 0 if the heap's figures are exact.", sample_bytes)?;
    if let Some(bytes) = snapshot.resident_bytes(None) {
        family(out, "resident_bytes", "The RSS of the running processes.", bytes)?;
    }
    // A space that is not recorded has no series, since its zeros would not be real.
    for (space, ledger) in snapshot.spaces() {
        let mut held = Activity::default();
        let selection = Selection { space, process: None, since_mark: false, with_left: false };
        snapshot.activity(&selection).values().filter(|_| summary.running).for_each(|row| held.add(row));
        let whole = ledger.whole();
        let prefix = if space == "heap" { String::new() } else { format!("{space}_") };
        let all = [
            (format!("{space}_bytes"), "Bytes that the running processes hold", held.bytes),
            (format!("{space}_blocks"), "Blocks that the running processes hold", held.blocks),
            (format!("{space}_peak_bytes"), "The most bytes that were held at one time", whole.peak_bytes),
            (format!("{prefix}allocations_total"), "Allocations", whole.allocations),
            (format!("{prefix}allocated_bytes_total"), "Bytes allocated", whole.bytes_allocated),
        ];
        for (name, help, value) in all {
            family(out, &name, &format!("{help}, in the space {space}."), value)?;
        }
        if space == "heap" {
            family(out, "frees_total", "Frees, in the space heap.", summary.calls().frees)?;
            family(
                out,
                "failed_allocations_total",
                "Failed allocations, in the space heap.",
                summary.calls().failures,
            )?;
        }
    }
    Ok(())
}
