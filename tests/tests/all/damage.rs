//! Saved traces of every released format: whole, damaged, and from the future.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs;
use std::path::Path;

use inject_tests::*;
use serde_json::Value;
use trace::read::{Trace, What};

/// Unpacks an archive of saved traces and expected outputs, and makes the trace `name` the sandbox's own.
fn with_saved(archive: &str, name: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.shell(&format!("tar -xzf \"$0\"; mv {name} trace")).arg(source("traces").join(archive)).run().quiet();
    sandbox
}

#[test]
fn format_1_opens_whole() {
    for (name, complete) in [("sealed", true), ("killed", false)] {
        let sandbox = with_saved("format-1.tar.gz", name);
        let expected = fs::read_to_string(sandbox.path(name).with_extension("jsonl")).unwrap();
        assert_eq!(sandbox.report(&["--format", "jsonl"]), expected);
        assert_eq!(sandbox.summary()["complete"], complete);
    }
}

/// Asserts that `now` has all that `saved` has. It may have gained fields.
fn assert_keeps(now: &Value, saved: &Value, place: &str) {
    match saved {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| assert_keeps(&now[key], value, &format!("{place}.{key}")))
        }
        Value::Array(saved) => {
            assert_eq!(items(now).len(), saved.len(), "{place}");
            items(now).iter().zip(saved).for_each(|(now, saved)| assert_keeps(now, saved, place));
        }
        _ => assert_eq!(now, saved, "{place}"),
    }
}

/// `varied` is a sampled rank with calls, GPU memory and a crash. The saved summaries have no frames,
/// because naming those needs the programs' files.
#[test]
fn format_1_keeps_its_summaries() {
    for name in ["varied", "aggregated", "aarch64"] {
        let sandbox = with_saved("format-1.tar.gz", name);
        let saved = serde_json::from_slice(&fs::read(sandbox.path(name).with_extension("json")).unwrap()).unwrap();
        assert_keeps(&sandbox.summary(), &saved, name);
    }
}

/// The summaries have Python's frames, which need no other file.
#[test]
fn format_2_keeps_its_summaries() {
    for name in ["python", "values", "job"] {
        let sandbox = with_saved("format-2.tar.gz", name);
        let saved = serde_json::from_slice(&fs::read(sandbox.path(name).with_extension("json")).unwrap()).unwrap();
        assert_keeps(&sandbox.exact_summary_with(&["--frames", "python"]), &saved, name);
    }
}

/// A trace's heap events, and whether the reader finds it complete.
fn read(folder: &Path) -> (Vec<(usize, u64, u64)>, bool) {
    let mut events = Vec::new();
    let Ok(warnings) = Trace::open(folder).unwrap().replay(|event| {
        match event.what {
            What::Alloc { address, size, .. } => events.push((event.image, address, size)),
            What::Free { address, .. } => events.push((event.image, address, u64::MAX)),
            _ => {}
        }
        Ok::<_, Infallible>(())
    });
    (events, warnings.is_empty())
}

#[test]
fn any_cut_or_changed_byte_is_noticed_and_the_rest_is_read() {
    let sandbox = with_saved("format-1.tar.gz", "sealed");
    // One image is enough: the one with threads.
    sandbox.shell("rm -f $(grep -L handover trace/*.events) $(grep -l /bin/sh trace/*.events)").run().quiet();
    let (whole, complete) = read(&sandbox.path("trace"));
    assert!(complete && whole.len() > 80);
    let files = fs::read_dir(sandbox.path("trace")).unwrap().map(|entry| entry.unwrap().path());
    let real = HashSet::<_>::from_iter(&whole);
    let mut salvaged = 0;
    for file in files.filter(|path| path.is_file()) {
        let bytes = fs::read(&file).unwrap();
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (at % 8);
            for damaged in [&bytes[..at], &changed] {
                fs::write(&file, damaged).unwrap();
                let (events, complete) = read(&sandbox.path("trace"));
                assert!(
                    !complete && events.iter().all(|event| real.contains(event)),
                    "byte {at} of {}",
                    file.display()
                );
                // The last 20 bytes are the seal, so damage there must lose no event.
                assert!(at + 20 < bytes.len() || events.len() == whole.len());
                salvaged += usize::from(events.len() == whole.len());
            }
        }
        fs::write(&file, bytes).unwrap();
    }
    assert!(salvaged > 500);
}

#[test]
fn a_cut_trace_is_reported_with_a_warning() {
    let sandbox = with_saved("format-1.tar.gz", "sealed");
    let whole = sandbox.exact_summary();
    sandbox.shell("truncate -s -1 trace/*.events").run().quiet();
    assert!(sandbox.command(&["inject-report", "trace"]).run().success().stderr.contains("damaged or missing bytes"));
    let cut = sandbox.summary();
    assert_eq!((&cut["complete"], &cut["heap"]["allocations"]), (&false.into(), &whole["heap"]["allocations"]));
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let sandbox = with_saved("format-1.tar.gz", "sealed");
    let body = "inject trace\nformat 9\nrun 0000000000000001\n";
    fs::write(sandbox.path("trace/manifest"), format!("{body}crc {:08x}\n", crc32fast::hash(body.as_bytes()))).unwrap();
    sandbox.command(&["inject-report", "trace"]).run().says(1, "trace format 9");
}
