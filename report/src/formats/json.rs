//! The summary as one JSON object.

use std::io::{self, Write};

use super::{Out, write_json};
use crate::model::document;
use crate::sums::Sums;

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    write_json(out, &document::of(sums))?;
    writeln!(out)
}
