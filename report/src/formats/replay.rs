//! Calls as an indented list, with their values and times, and the memory events between them.

use std::io::{self, Write};

use trace::read::{Event, Image, Leaving, What};

use super::{Options, Out};
use crate::View;
use crate::model::events::each_event;
use crate::model::fields::Fields;
use crate::model::values::{invocation, outcome};
use crate::stopwatch::{Lap, Stopwatches};
use crate::words::{duration, printable};

/// Deeper calls are indented no further.
const MAX_INDENT: usize = 100;

/// An entry that has not been written. If its exit comes next, the two are one line.
struct Unwritten {
    track: usize,
    tid: u32,
    depth: usize,
    text: String,
}

struct Listing<'a, W> {
    out: &'a mut W,
    watches: Stopwatches,
    unwritten: Option<Unwritten>,
}

impl<W: Write> Listing<'_, W> {
    fn line(&mut self, tid: u32, depth: usize, lap: Option<Lap>, text: impl std::fmt::Display) -> io::Result<()> {
        let elapsed = lap.map(|lap| duration(lap.elapsed_ns)).unwrap_or_default();
        let off_cpu = lap.filter(|lap| lap.off_cpu_ns > 0).map(|lap| duration(lap.off_cpu_ns)).unwrap_or_default();
        let indent = 2 * depth.min(MAX_INDENT);
        writeln!(self.out, "{elapsed:>10} {off_cpu:>10} {tid:>7} | {:indent$}{text}", "")
    }

    fn write_entry(&mut self) -> io::Result<()> {
        let Some(Unwritten { tid, depth, text, .. }) = self.unwritten.take() else { return Ok(()) };
        self.line(tid, depth, None, format_args!("{text} {{"))
    }

    fn add(&mut self, event: &Event<'_>, fields: Option<Fields<'_>>) -> io::Result<()> {
        let Event { tid, track, what, .. } = *event;
        let lap = self.watches.observe(event);
        let depth = self.watches.depth(track);
        match (what, fields) {
            (What::Enter { callee, resumed, arguments, .. }, _) => {
                self.write_entry()?;
                let text = invocation(&callee.function.name, arguments.copied(), usize::MAX)
                    + if resumed { ", resumed" } else { "" };
                self.unwritten = Some(Unwritten { track, tid, depth: depth - 1, text });
                Ok(())
            }
            (What::Leave { callee, how, result, .. }, _) => {
                let leaf = self.unwritten.take_if(|entry| entry.track == track).map(|entry| entry.text);
                self.write_entry()?;
                let text = leaf.unwrap_or_else(|| format!("}} {}", printable(&callee.function.name)));
                let note = match how {
                    Leaving::Returned => &outcome(result.copied()),
                    Leaving::Unwound => ", unwound",
                    Leaving::Suspended => ", suspended",
                    Leaving::Ended => ", open at the end",
                };
                self.line(tid, depth, Some(lap), format_args!("{text}{note}"))
            }
            (_, Some(fields)) => {
                self.write_entry()?;
                self.line(tid, depth, None, format_args!("- {fields}"))
            }
            _ => Ok(()),
        }
    }
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    writeln!(out, "  duration    off CPU  thread |")?;
    let mut listing = Listing { out, watches: Stopwatches::default(), unwritten: None };
    let add = |image: &Image, event: &Event<'_>, _: &mut _| {
        listing.add(event, Fields::of(image, &event.what).filter(|_| view.filter.covers(event)))
    };
    each_event(view, options, add)
}
