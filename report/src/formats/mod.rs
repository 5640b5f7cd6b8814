//! The output formats. Each `write` returns the warnings for the caller to show.

pub mod brief;
pub mod json;
pub mod jsonl;
pub mod live;
pub mod replay;
pub mod text;

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use crate::words::is_active;

/// What the caller has asked for. A format takes what applies to it.
pub struct Options {
    /// How many call stacks to list for each measure. There are four times as many functions.
    pub top: usize,
    /// Whether events carry their stacks.
    pub stacks: bool,
    /// The one thread to replay.
    pub thread: Option<u32>,
}

/// Also escapes what JSON allows and a terminal would act on.
struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        fragment.split_inclusive(is_active).try_for_each(|part| match part.char_indices().next_back() {
            Some((at, last)) if is_active(last) => write!(out, "{}\\u{:04x}", &part[..at], u32::from(last)),
            _ => out.write_all(part.as_bytes()),
        })
    }
}

fn write_json(out: &mut impl Write, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, Inert))?)
}
