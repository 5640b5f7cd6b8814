//! Calls as an indented list, with their durations and the memory events between them.

use std::io::{self, Write};

use trace::read::{Event, Image, Leaving, What};

use super::{Options, Out};
use crate::View;
use crate::model::events::each_event;
use crate::model::fields::Fields;
use crate::words::{duration, printable};

/// Deeper calls are indented no further.
const MAX_INDENT: usize = 100;

struct Listing<'a, W> {
    out: &'a mut W,
    /// For each track, when its open calls began.
    starts: Vec<Vec<u64>>,
    /// The last entry's track, thread and name. If its exit comes next, the two are one line.
    unwritten: Option<(usize, u32, String)>,
}

impl<W: Write> Listing<'_, W> {
    fn line(&mut self, tid: u32, depth: usize, elapsed: &str, text: impl std::fmt::Display) -> io::Result<()> {
        writeln!(self.out, "{elapsed:>10} {tid:>7} | {:indent$}{text}", "", indent = 2 * depth.min(MAX_INDENT))
    }

    fn write_entry(&mut self) -> io::Result<()> {
        let Some((track, tid, name)) = self.unwritten.take() else { return Ok(()) };
        self.line(tid, self.starts[track].len() - 1, "", format_args!("{name} {{"))
    }

    fn add(
        &mut self,
        &Event { tid, track, time_ns, ref what, .. }: &Event<'_>,
        fields: Option<Fields<'_>>,
    ) -> io::Result<()> {
        self.starts.resize_with(self.starts.len().max(track + 1), Vec::new);
        match (what, fields) {
            (What::Enter { callee, resumed }, _) => {
                self.write_entry()?;
                self.starts[track].push(time_ns);
                let name = printable(&callee.function.name) + if *resumed { ", resumed" } else { "" };
                self.unwritten = Some((track, tid, name));
                Ok(())
            }
            (What::Leave { callee, how }, _) => {
                let leaf = self.unwritten.take_if(|&mut (own, ..)| own == track).map(|(.., name)| name);
                self.write_entry()?;
                let name = leaf.unwrap_or_else(|| format!("}} {}", printable(&callee.function.name)));
                let note = match how {
                    Leaving::Returned => "",
                    Leaving::Unwound => ", unwound",
                    Leaving::Suspended => ", suspended",
                    Leaving::Ended => ", open at the end",
                };
                let elapsed = duration(time_ns - self.starts[track].pop().unwrap_or(time_ns));
                self.line(tid, self.starts[track].len(), &elapsed, format_args!("{name}{note}"))
            }
            (_, Some(fields)) => {
                self.write_entry()?;
                self.line(tid, self.starts[track].len(), "", format_args!("- {fields}"))
            }
            _ => Ok(()),
        }
    }
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    writeln!(out, "  duration  thread |")?;
    let mut listing = Listing { out, starts: Vec::new(), unwritten: None };
    let add = |image: &Image, event: &Event<'_>, _: &mut _| {
        listing.add(event, Fields::of(image, &event.what).filter(|_| view.filter.covers(event)))
    };
    each_event(view, options, add)
}
