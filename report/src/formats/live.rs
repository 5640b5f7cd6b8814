//! An event as one line for people, as `inject-run --print` shows it.

use std::io::{self, Write};

use trace::read::{Image, What};

use crate::model::fields::Fields;

/// Writes the line, if this is an event to show.
pub fn write(image: &Image, tid: u32, what: &What<'_>, out: &mut impl Write) -> io::Result<()> {
    Fields::of(image, what).map_or(Ok(()), |fields| writeln!(out, "[{}:{tid}] {fields}", image.info.pid))
}
