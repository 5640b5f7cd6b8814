//! One page that needs no network. It holds the figures of each moment, and the `script` that selects and draws them.
//!
//! `figures` gathers them, with those of the `calls`. `forest` has their stacks, and `columns` packs both. `findings` and
//! `overview` are what is not selected from.

mod calls;
mod columns;
mod figures;
mod findings;
mod forest;
mod overview;

use std::io::{self, Write};
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use self::columns::{Columns, packed};
use self::figures::Figures;
use super::Out;
use crate::model::comparison::Old;
use crate::sums::Sums;
use crate::{Filter, View};

const PAGE: &str = include_str!("page.html");
const STYLES: [&str; 2] = [include_str!("vendor/uPlot.min.css"), include_str!("page.css")];
const LIBRARIES: [&str; 3] = [
    include_str!("vendor/uPlot.iife.min.js"),
    include_str!("vendor/d3-selection.min.js"),
    include_str!("vendor/d3-hierarchy.min.js"),
];

macro_rules! modules {
    ($($name:literal),*) => { [$((concat!("#page/", $name, ".js"), include_str!(concat!("script/", $name, ".js")))),*] };
}

const MODULES: &[(&str, &str)] = &modules![
    "branches",
    "buffers",
    "calls",
    "controls",
    "data",
    "dom",
    "findings",
    "flames",
    "lanes",
    "main",
    "merge",
    "places",
    "processes",
    "resident",
    "selection",
    "stack",
    "state",
    "table",
    "timeline",
    "totals",
    "tree",
    "words"
];

/// What a page is made from, besides its sums.
pub struct Origin<'a> {
    pub trace: &'a Path,
    pub filter: &'a Filter,
    /// Present if the events can be read again.
    pub view: Option<&'a View>,
    /// The trace to compare with.
    pub old: Option<&'a Old<'a>>,
}

/// The data is compressed and in Base64, so no name in it can end its element.
pub fn write(sums: &Sums<'_>, origin: &Origin<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let mut columns = Columns::default();
    let mut findings = findings::of(sums);
    let mut figures = Figures::of(sums, origin);
    let named = findings.iter().filter_map(|finding| finding.stack).chain(overview::stacks(sums));
    let forest = figures.plant(sums, origin.old.map(|old| old.sums), named.collect(), &mut columns);
    findings.iter_mut().for_each(|finding| finding.number = finding.stack.map(|stack| figures.number_of(stack)));
    let data = json!({
        "overview": overview::of(sums, origin, |stack| figures.number_of(stack)),
        "findings": findings,
        "figures": figures.finish(sums, &mut columns),
        "forest": forest,
        "columns": columns.lengths(),
    });
    let as_url = |text: &str| format!("data:text/javascript;base64,{}", BASE64.encode(text));
    let imports = Value::from_iter(MODULES.iter().map(|&(name, text)| (name, as_url(text))));
    writeln!(out, "{PAGE}<style>{}</style>", STYLES.concat())?;
    for (id, bytes) in [("data", data.to_string().as_bytes()), ("columns", columns.bytes())] {
        writeln!(out, "<script id=\"{id}\" type=\"text/plain\">{}</script>", BASE64.encode(packed(bytes)?))?;
    }
    LIBRARIES.iter().try_for_each(|script| writeln!(out, "<script>{script}</script>"))?;
    writeln!(out, "<script type=\"importmap\">{}</script>", json!({"imports": imports}))?;
    writeln!(out, "<script type=\"module\">import \"#page/main.js\";</script>")
}
