//! An event as one line for people, as `inject-run --print` shows it.

use std::fmt;
use std::io::{self, Write};

use trace::read::{Image, What};

use super::jsonl::Fields;
use crate::words::printable;

impl fmt::Display for Fields<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, call, function, address, size, device, error, prot, path, .. } = *self;
        out.write_str(kind)?;
        call.or(function).map(str::as_bytes).or(path).map_or(Ok(()), |name| write!(out, " {}", printable(name)))?;
        address.map_or(Ok(()), |address| write!(out, " {address:#x}"))?;
        size.map_or(Ok(()), |size| write!(out, " size {size}"))?;
        device.map_or(Ok(()), |device| write!(out, " device {device}"))?;
        error.map_or(Ok(()), |error| write!(out, " error {error}"))?;
        prot.map_or(Ok(()), |prot| write!(out, " prot {prot}"))
    }
}

/// Writes the line, if this is an event to show.
pub fn write(image: &Image, tid: u32, what: &What<'_>, out: &mut impl Write) -> io::Result<()> {
    Fields::of(image, what).map_or(Ok(()), |fields| writeln!(out, "[{}:{tid}] {fields}", image.info.pid))
}
