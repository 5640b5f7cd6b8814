//! A budget or a figure that the recorded events cannot support is refused or flagged.

use std::fs;

use inject_tests::*;
use serde_json::{Value, json};

fn report(sandbox: &Sandbox, options: &[&str]) -> Outcome {
    sandbox.command(&[&["inject-report", "trace"], options].concat()).run()
}

fn warnings(sandbox: &Sandbox, options: &[&str]) -> String {
    let summary: Value = serde_json::from_str(&sandbox.report(&[&["--format", "json"], options].concat())).unwrap();
    summary["warnings"].to_string()
}

#[test]
fn a_budget_with_no_memory_events_is_refused_before_the_program_starts_and_fails_afterwards() {
    let sandbox = Sandbox::default();
    let unhooked = ["--events", "heap", "--set", "MALLOC_HOOKS=no", "--set", "MALLOC_RELOC=no"];
    for (recording, cause) in [
        (&["--events", "none"][..], "names none of them"),
        (&["--events", "module"], "names none of them"),
        (&["--events", "none", "--aggregate"], "names none of them"),
        (&["--events", "map", "--set", "MMAP_HOOK_MODE=none"], "turned off"),
        (&unhooked, "turned off"),
    ] {
        for flag in ["--max-peak", "--max-leaked"] {
            sandbox.launch(&[recording, &[flag, "1G", "touch", "started"]].concat()).run().says(125, cause);
            assert!(!sandbox.path("started").exists() && !sandbox.path("trace").exists());
            sandbox.launch(&[recording, &["true"]].concat()).run().quiet();
            report(&sandbox, &[flag, "1G"]).says(23, "no heap, map or gpu events were recorded");
        }
    }
    sandbox.launch(&["--max-peak", "1G", "true"]).env("INJECT_EVENTS", "no").run().says(125, "--max-peak needs");
}

#[test]
fn a_budget_says_what_a_partial_recording_hides() {
    let sandbox = Sandbox::with(&["programs/tidy.cpp"]);
    for (recording, budget, status, warning) in [
        (["--events", "map"], ["--max-peak", "1G"], 0, "not recorded: the heap, GPU memory"),
        (["--events", "gpu"], ["--max-leaked", "0"], 0, "not recorded: the heap, mappings"),
        (["--sample", "1T"], ["--max-leaked", "0"], 0, "too rough for --max-leaked"),
        (["--stack-depth", "0"], ["--max-leaked", "0"], 23, "without call stacks"),
    ] {
        for outcome in
            [sandbox.launch(&[&recording[..], &budget, &["./tidy"]].concat()).run(), report(&sandbox, &budget)]
        {
            assert!(outcome.status == status && outcome.stderr.contains(warning), "{recording:?}: {outcome:?}");
        }
    }
}

#[test]
fn a_heap_that_was_not_recorded_never_reads_as_an_empty_one() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.launch(&["--events", "map", "./leaks"]).run().quiet();
    assert_eq!(sandbox.summary()["recorded"], json!(["map"]));
    assert!(warnings(&sandbox, &[]).contains("the heap was not recorded"));
    for format in ["json", "folded", "heaptrack", "massif", "pprof"] {
        report(&sandbox, &["--format", format, "-o", "out"]).says(0, "the heap was not recorded");
    }
}

#[test]
fn a_sampled_peak_is_close_or_has_a_warning() {
    let sandbox = Sandbox::with(&["programs/steady_heap.c"]);
    for (blocks, replacements, is_rough) in [(65536, "0", false), (1024, "1000000", true), (16, "0", true)] {
        for mode in [&[][..], &["--aggregate"]] {
            let words =
                ["--sample", "512K", "--set", "SAMPLE_SEED=1", "./steady_heap", &blocks.to_string(), replacements];
            let launcher = ["inject-run", "--overwrite", "-o", "trace"];
            let said = sandbox.command(&[&launcher[..], mode, &words].concat()).run().success().stderr;
            let summary = sandbox.exact_summary();
            for text in [said, summary["warnings"].to_string()] {
                assert_eq!(text.contains("the heap's peak"), is_rough, "{blocks} blocks: {text}");
            }
            let ratio = integer(&summary["heap"]["peak_bytes"]) as f64 / f64::from(blocks * 4096);
            assert!(is_rough || (0.8..1.2).contains(&ratio), "{ratio}");
        }
    }
}

#[test]
fn the_events_of_a_sampled_heap_are_not_taken_for_all() {
    let sandbox = Sandbox::with(&["programs/steady_heap.c"]);
    sandbox.launch(&["--sample", "64K", "./steady_heap", "65536", "0"]).run().quiet();
    for format in ["jsonl", "replay", "heaptrack", "perfetto", "parquet"] {
        report(&sandbox, &["--format", format, "-o", "out"]).says(0, "the heap was sampled");
    }
    report(&sandbox, &["--by", "short-lived"]).says(0, "cannot be counted");
}

#[test]
fn a_diff_warns_when_its_two_sides_are_not_alike() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.record(&["./leaks"]);
    fs::rename(sandbox.path("trace"), sandbox.path("old")).unwrap();
    sandbox.record(&["./leaks"]);
    let pid = sandbox.summary()["processes"][0]["pid"].to_string();
    assert_eq!(warnings(&sandbox, &["--diff", "old"]), "[]");
    for (flag, value, warning) in
        [("--to", "100s", "also cut old"), ("--from", "1ns", "also cut old"), ("--pid", &pid, "also narrow old")]
    {
        assert!(warnings(&sandbox, &["--diff", "old", flag, value]).contains(warning), "{flag}");
        assert!(report(&sandbox, &["--diff", "old", flag, value]).success().stderr.contains(warning), "{flag}");
    }
    for (flag, value, warning) in [
        ("--events", "heap,gpu", "only one of the traces recorded mappings"),
        ("--sample", "4K", "may be chance"),
        ("--stack-depth", "0", "only one of the traces has call stacks"),
    ] {
        sandbox.launch(&[flag, value, "./leaks"]).run().quiet();
        assert!(warnings(&sandbox, &["--diff", "old"]).contains(warning), "{flag}");
    }
}

#[test]
fn a_suppression_can_name_the_allocating_function() {
    let sandbox = Sandbox::with(&["programs/allocating_calls.cpp"]);
    for (pattern, calls, suppressed_bytes, status) in [
        ("calloc", &["calloc"][..], 1000, 0),
        ("calloc", &["malloc"], 0, 23),
        ("calloc", &["calloc", "malloc", "calloc"], 2000, 23),
        ("operator new", &["new", "new[]"], 2000, 0),
        ("operator new[]", &["new", "new[]"], 1000, 23),
        ("^operator new(unsigned long)$", &["new"], 1000, 0),
        ("^malloc$", &["new"], 0, 23),
        ("^mmap$", &["mmap"], rustix::param::page_size(), 0),
    ] {
        fs::write(sandbox.path("known"), format!("leak:{pattern}\n")).unwrap();
        let budget = ["--max-leaked", "0", "--suppressions", "known"];
        for mode in [&[][..], &["--aggregate"]] {
            let run = sandbox.launch(&[mode, &budget, &["./allocating_calls"], calls].concat()).run();
            let read = report(&sandbox, &budget);
            assert_eq!([run.status, read.status], [status; 2], "{pattern} and {calls:?}: {}", run.stderr);
            assert!(status == 0 || run.stderr.contains("(1,000 bytes)"), "{pattern} and {calls:?}: {}", run.stderr);
            // libstdc++ keeps a block from `malloc` for exceptions.
            if pattern != "^malloc$" {
                let summary = sandbox.report(&["--format", "json", "--suppressions", "known"]);
                assert_eq!(serde_json::from_str::<Value>(&summary).unwrap()["suppressed_bytes"], suppressed_bytes);
            }
        }
    }
}

#[test]
fn every_format_ends_quietly_on_a_closed_pipe_and_keeps_its_verdict() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    sandbox.record(&["./churn", "100000"]);
    let into_closed_pipe = |options: &[&str]| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = sandbox.command(&[&["inject-report"], options].concat()).stdout(writer).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let formats = "text html json jsonl replay folded heaptrack massif pprof perfetto parquet";
    for format in formats.split(' ') {
        assert_eq!(into_closed_pipe(&["trace", "--format", format]), (Some(0), String::new()), "{format}");
        let (status, said) = into_closed_pipe(&["trace", "--format", format, "--max-peak", "1"]);
        assert!(status == Some(23) && !said.contains("cannot write"), "{format}: {said}");
        report(&sandbox, &["--format", format, "-o", "/dev/full"]).says(1, "No space left");
    }
    for options in [&["--man"][..], &["--completions", "bash"], &["trace", "--diff", "trace"]] {
        assert_eq!(into_closed_pipe(options), (Some(0), String::new()), "{options:?}");
    }
    sandbox.shell("truncate -s -1 trace/*.events").run().quiet();
    let (status, said) = into_closed_pipe(&["trace", "--format", "jsonl"]);
    assert!(status == Some(0) && said.contains("damaged or missing bytes"), "{said}");
}
