//! Python's frames and objects, and PyTorch's tensors, on real interpreters.

mod frames;
mod objects;
mod peers;
mod reports;
mod tensors;

use inject_tests::*;
use serde_json::{Value, json};

/// Debian's, which is stripped and has libpython linked in.
const SYSTEM: &str = "/usr/bin/python3";

/// The path of conda-forge's build of a version.
fn conda(version: &str) -> String {
    format!("{}/bin/python", toolchain(&format!("python-{version}")))
}

pub fn every_python() -> Vec<String> {
    let versions = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t"];
    versions.map(conda).into_iter().chain([SYSTEM.into()]).collect()
}

/// A sandbox with a copy of the Python programs, and the library that they call.
fn with_programs() -> Sandbox {
    let sandbox = Sandbox::with(&["programs/python/libbridge.c"]);
    sandbox.shell("cp \"$0\"/*.py .").arg(source("programs/python")).run().quiet();
    sandbox
}

fn is_python(frame: &Value) -> bool {
    frame["language"] == "python"
}

/// A stack's Python frames, each as its function, file and line.
fn python_frames(stack: &Value) -> Vec<Value> {
    let frames = stack.as_array().into_iter().flatten().filter(|frame| is_python(frame));
    frames.map(|frame| json!([frame["function"], frame["file"], frame["line"]])).collect()
}

/// The one allocation of a size in a space.
#[track_caller]
fn allocation(sandbox: &Sandbox, space: &str, size: u64) -> Value {
    let mut events = sandbox.events(&format!("\"size\":{size},"));
    events.retain(|event| event["kind"] == "alloc" && event["space"] == space && event["size"] == size);
    assert_eq!(events.len(), 1, "{size} bytes in {space}");
    events.remove(0)
}

/// The line of a program that has `text` in it.
fn line_of(file: &str, text: &str) -> usize {
    let program = std::fs::read_to_string(source("programs/python").join(file)).unwrap();
    program.lines().position(|line| line.contains(text)).unwrap() + 1
}
