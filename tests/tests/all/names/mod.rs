//! Stacks are whole, and have names, whatever the program and wherever its files have gone.

mod debug_files;
mod gone_files;
mod symbols;
mod threads;
mod unwinding;

use inject_tests::*;
use serde_json::Value;

/// `table.c`'s stack with debug information, and from its second frame on, without.
const TABLE: [&str; 4] = ["take_from_pool", "make_entry", "fill_table", "main"];

/// The first allocation of a size, read from the folder `trace` with these options.
#[track_caller]
fn allocation(sandbox: &Sandbox, size: u64, options: &[&str]) -> Value {
    let lines = sandbox.report(&[&["--format", "jsonl", "--stacks"], options].concat());
    let mut events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.find(|event| event["kind"] == "alloc" && event["size"] == size).unwrap()
}

/// The functions on an event's stack, up to `main`.
fn functions(event: &Value) -> Vec<String> {
    let all = Vec::from_iter(items(&event["stack"]).iter().map(|frame| frame["function"].as_str().unwrap().to_owned()));
    all.split_inclusive(|name| name == "main").next().unwrap().into()
}

/// The names and counts of the functions that were called.
#[track_caller]
fn calls(sandbox: &Sandbox) -> Vec<(String, u64)> {
    let row = |row: &Value| (row["name"].as_str().unwrap().to_owned(), integer(&row["calls"]));
    let mut rows = Vec::from_iter(items(&sandbox.summary()["functions"]).iter().map(row));
    rows.sort();
    rows
}
