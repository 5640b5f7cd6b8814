//! Scans for leaks, holders, growth, and the budgets for those.

mod gates;
mod holders;
mod peers;
mod verdicts;

use inject_tests::*;
use serde_json::{Value, json};

fn with_programs(names: &[&str]) -> Sandbox {
    let sandbox = Sandbox::default();
    names.iter().for_each(|name| sandbox.build(&format!("programs/leaks/{name}"), &[]));
    sandbox
}

/// The summary's `leaks` for a command, all of whose processes must have been scanned.
#[track_caller]
fn scan(sandbox: &Sandbox, words: &[&str]) -> Value {
    sandbox.launch(&[&["--leaks"], words].concat()).run().quiet();
    leaks_of(sandbox)
}

#[track_caller]
fn leaks_of(sandbox: &Sandbox) -> Value {
    let leaks = sandbox.exact_summary()["leaks"].take();
    assert_eq!(leaks["unscanned"], json!([]));
    leaks
}

/// The bytes that are lost, indirectly lost and possibly lost.
#[track_caller]
fn kinds(leaks: &Value) -> [u64; 3] {
    ["lost_bytes", "indirectly_lost_bytes", "possibly_lost_bytes"].map(|key| integer(&leaks[key]))
}

fn caller(entry: &Value) -> &str {
    entry["stack"][0]["function"].as_str().unwrap()
}
