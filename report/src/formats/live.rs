//! An event as one line for people, as `inject-run --print` shows it.

use std::io::{self, Write};

use trace::read::{Image, What};

use super::jsonl::Fields;
use crate::words::printable;

/// Writes the line, if this is an event to show.
pub fn write(image: &Image, tid: u32, what: &What<'_>, out: &mut impl Write) -> io::Result<()> {
    let Some(Fields { kind, call, address, size, prot, path, .. }) = Fields::of(image, what) else { return Ok(()) };
    write!(out, "[{}:{tid}] {kind}", image.info.pid)?;
    call.map(str::as_bytes).or(path).map_or(Ok(()), |name| write!(out, " {}", printable(name)))?;
    address.map_or(Ok(()), |address| write!(out, " {address:#x}"))?;
    size.map_or(Ok(()), |size| write!(out, " size {size}"))?;
    prot.map_or(Ok(()), |prot| write!(out, " prot {prot}"))?;
    writeln!(out)
}
