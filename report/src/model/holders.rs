//! The roots that keep memory alive, with the names that debug information adds.

use std::cmp::Reverse;

use serde_json::{Value, json};
use trace::scan::{Holder, Part, Tally};

use super::leaks::amount;
use super::prose::{MAX_WIDTH, blame};
use crate::stacks::Stack;
use crate::summary::Process;
use crate::sums::Sums;
use crate::symbols::{Declaration, declarations};
use crate::words::{count, number, printable, shortened, size};

/// The most holders in the JSON.
pub const MAX_LISTED: usize = 100;

pub struct Named<'a> {
    process: &'a Process,
    pub holder: &'a Holder,
    declaration: Declaration,
}

/// The `most` largest of all processes' holders that are `wanted`.
pub fn largest<'a>(sums: &Sums<'a>, most: usize, wanted: impl Fn(&Holder) -> bool) -> Vec<Named<'a>> {
    let of_process =
        |process: &'a Process| process.scan.iter().flat_map(|scan| &scan.holders).map(move |one| (process, one));
    let mut all =
        Vec::from_iter(sums.summary.processes.iter().flat_map(of_process).filter(|(_, holder)| wanted(holder)));
    all.sort_by_key(|(_, holder)| Reverse((holder.retained.bytes, holder.unrecorded_bytes)));
    all.truncate(most);
    let found = declarations(&sums.options.search, &Vec::from_iter(all.iter().map(|&(_, holder)| holder)));
    all.into_iter().zip(found).map(|((process, holder), declaration)| Named { process, holder, declaration }).collect()
}

fn kept(retained: Tally, unrecorded_bytes: u64) -> String {
    match (retained.blocks, unrecorded_bytes) {
        (_, 0) => amount(retained, "block"),
        (0, _) => format!("{} that was not recorded", size(unrecorded_bytes)),
        _ => format!("{}, and {} that was not recorded", amount(retained, "block"), size(unrecorded_bytes)),
    }
}

impl Named<'_> {
    /// Its name, with its line and its process where those help.
    pub fn title(&self, sums: &Sums<'_>) -> String {
        let Declaration { file, line, .. } = &self.declaration;
        let mut title = shortened(&self.holder.name, MAX_WIDTH);
        if let Some((file, line)) = file.as_ref().zip(*line) {
            title += &format!(" ({}:{line})", printable(file.rsplit('/').next().unwrap_or(file)));
        }
        if let Some(other) = &self.holder.shared_with {
            title += &format!(", together with {},", shortened(other, MAX_WIDTH));
        }
        if sums.summary.processes.len() > 1 {
            title += &format!(" of {}", printable(self.process.to_string()));
        }
        title
    }

    pub fn sentence(&self, sums: &Sums<'_>) -> String {
        format!("{} keeps {}", self.title(sums), kept(self.holder.retained, self.holder.unrecorded_bytes))
    }

    /// Each part, with the field or attribute that leads to it.
    fn parts(&self) -> impl Iterator<Item = (&Part, Option<String>)> {
        self.holder.parts.iter().enumerate().map(|(index, part)| {
            let attribute = part.attribute.as_ref().map(|name| format!(".{name}"));
            (part, attribute.or_else(|| self.declaration.fields.get(index)?.clone()))
        })
    }

    /// Its parts, as a tree.
    pub fn part_lines(&self, sums: &Sums<'_>) -> Vec<String> {
        let line = |(part, field): (&Part, Option<String>)| {
            let bytes = size(part.retained.bytes.saturating_add(part.unrecorded_bytes));
            let field = field.map(|field| format!("{}: ", shortened(field, MAX_WIDTH))).unwrap_or_default();
            let what = match &part.python_type {
                Some(name) => format!("{} {}", number(part.count), shortened(name, MAX_WIDTH)),
                None => count(part.count, "block"),
            };
            let site =
                Some(Stack(part.stack)).filter(|&stack| stack != Stack::default()).and_then(|stack| blame(sums, stack));
            let site = site.map(|site| format!(", from {site}")).unwrap_or_default();
            format!("  {bytes:>12}  {}{field}{what}{site}", "  ".repeat(part.depth.min(16) as usize))
        };
        self.parts().map(line).collect()
    }

    pub fn as_json(&self, sums: &Sums<'_>) -> Value {
        let Self { process, holder, declaration } = self;
        let part = |(part, field): (&Part, Option<String>)| {
            let object = json!({
                "depth": part.depth,
                "field": field,
                "python_type": part.python_type,
                "count": part.count,
                "retained_bytes": part.retained.bytes,
                "retained_blocks": part.retained.blocks,
                "unrecorded_bytes": part.unrecorded_bytes,
            });
            sums.with_stack(Stack(part.stack), object)
        };
        json!({
            "name": holder.name,
            "shared_with": holder.shared_with,
            "pid": process.image.info.pid,
            "file": declaration.file,
            "line": declaration.line,
            "retained_bytes": holder.retained.bytes,
            "retained_blocks": holder.retained.blocks,
            "unrecorded_bytes": holder.unrecorded_bytes,
            "parts": Value::from_iter(self.parts().map(part)),
        })
    }
}
