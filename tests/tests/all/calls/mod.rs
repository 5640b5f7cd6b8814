//! Why a call was slow: time as a measure, the slowest calls, and arguments.

mod time;
mod uftrace;
mod values;

use inject_tests::*;
use serde_json::Value;

/// A function's row of a summary.
#[track_caller]
fn function<'a>(summary: &'a Value, name: &str) -> &'a Value {
    items(&summary["functions"]).iter().find(|row| row["name"] == name).unwrap()
}

/// Each line of the replay, without its times and its indentation.
#[track_caller]
fn replay(sandbox: &Sandbox, options: &[&str]) -> Vec<String> {
    let text = sandbox.report(&[&["--format", "replay"], options].concat());
    text.lines().skip(1).map(|line| line.split_once('|').unwrap().1.trim().to_owned()).collect()
}
