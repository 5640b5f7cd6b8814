//! One page that needs no network. It holds the JSON summary, the stacks, and the script that draws them.

use std::cmp::Reverse;
use std::io::{self, Write};

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::Out;
use crate::model::document;
use crate::model::prose::{MAX_WIDTH, describe};
use crate::summary::Ledger;
use crate::sums::{Measure, Sums};
use crate::words::shortened;

/// The most stacks in a flame graph, for each measure. The rest become one row.
const MAX_STACKS: usize = 5000;
const PAGE: &str = include_str!("page.html");
const STYLES: [&str; 2] = [include_str!("vendor/uPlot.min.css"), include_str!("page.css")];
const SCRIPTS: [&str; 4] = [
    include_str!("vendor/uPlot.iife.min.js"),
    include_str!("vendor/d3-selection.min.js"),
    include_str!("vendor/d3-flamegraph.min.js"),
    include_str!("page.js"),
];

/// A row for each stack: its amounts, and its frames from the outermost.
fn flames(sums: &Sums<'_>, ledger: &Ledger, frames: &mut IndexSet<(String, String, bool)>) -> Value {
    let tops =
        Measure::ALL.into_iter().flat_map(|(_, measure)| sums.rows(ledger, measure).into_iter().take(MAX_STACKS));
    let mut rest = Measure::ALL.map(|(_, measure)| measure.of(&ledger.whole()));
    let mut rows = Vec::new();
    for (stack, totals) in IndexMap::<_, _>::from_iter(tops) {
        let amounts = Measure::ALL.map(|(_, measure)| measure.of(&totals));
        let all = sums.path(stack);
        let path = all.iter().rev().map(|frame| {
            let source = (!frame.is_runtime).then(|| sums.source_line(frame)).flatten();
            let place =
                describe(frame) + &source.map(|line| format!("  {}", shortened(line, MAX_WIDTH))).unwrap_or_default();
            frames.insert_full((frame.label().into_owned(), place, frame.is_runtime)).0
        });
        rows.push(json!([amounts, Vec::from_iter(path)]));
        rest = std::array::from_fn(|index| rest[index].saturating_sub(amounts[index]));
    }
    rows.push(json!([rest, [frames.insert_full(("(others)".into(), "smaller or suppressed stacks".into(), true)).0]]));
    rows.into()
}

/// The same for the paths of calls, whose one amount is their own time.
fn time_flames(sums: &Sums<'_>, frames: &mut IndexSet<(String, String, bool)>) -> Value {
    let tree = sums.summary.call_tree();
    let mut stacks = Vec::from_iter(tree.stacks());
    stacks.sort_by_key(|(node, _)| Reverse(node.self_ns));
    let rest = stacks.drain(MAX_STACKS.min(stacks.len())..).fold(0, |sum, (node, _)| node.self_ns.saturating_add(sum));
    let mut rows = Vec::new();
    for (node, names) in stacks {
        let mut path = Vec::from_iter(names.map(|name| frames.insert_full((name.into(), name.into(), false)).0));
        path.reverse();
        rows.push(json!([[node.self_ns], path]));
    }
    rows.push(json!([[rest], [frames.insert_full(("(others)".into(), "shorter paths".into(), true)).0]]));
    rows.into()
}

pub fn write(sums: &Sums<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let mut frames = IndexSet::new();
    let mut flames =
        Value::from_iter(sums.summary.spaces().map(|(space, ledger)| (space, flames(sums, ledger, &mut frames))));
    flames["calls"] = time_flames(sums, &mut frames);
    let parts = crate::summary::Resident::default().parts().map(|(heading, key, _)| [heading, key]);
    let data = json!({"flames": flames, "frames": frames, "rssParts": parts, "rankFigures": crate::ranks::FIGURES, "showsTime": sums.shows_time(), "summary": document::of(sums)});
    // With `<` escaped, no name can end the script element or begin a comment in it.
    let data = data.to_string().replace('<', "\\u003c");
    let scripts = SCRIPTS.map(|script| format!("<script>{script}</script>\n")).concat();
    write!(
        out,
        "{PAGE}<style>{}</style>\n<script id=\"data\" type=\"application/json\">{data}</script>\n{scripts}",
        STYLES.concat()
    )
}
