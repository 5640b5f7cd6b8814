//! Totals, names and the text, JSON and JSONL formats.

use std::fs;

use inject_tests::*;
use serde_json::json;

/// `FILE:LINE` for the line of a test program that ends with `comment`.
fn place(file: &str, comment: &str) -> String {
    let text = fs::read_to_string(source("programs").join(file)).unwrap();
    format!("{file}:{}", text.lines().position(|line| line.ends_with(comment)).unwrap() + 1)
}

/// The heading and the first frame of the largest leak in the text report.
fn first_leak(sandbox: &Sandbox) -> [String; 2] {
    let text = sandbox.report(&[]);
    let mut lines = text.lines().skip_while(|line| !line.starts_with("HEAP still held")).skip(2);
    [(); 2].map(|()| lines.next().unwrap().trim().to_owned())
}

#[test]
fn peak_leaks_and_counts_go_to_their_call_stacks() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.record(&["./leaks"]);
    let summary = sandbox.exact_summary();
    let fields = ["allocations", "bytes_allocated", "peak_bytes", "leaked_bytes"];
    let figures = |row: &serde_json::Value| fields.map(|field| integer(&row[field]));
    assert_eq!(figures(&summary["heap"]), [31, 53_000_000, 50_000_000, 3_000_000]);
    assert_eq!((&summary["heap"], figures(&summary["gpu"])), (&summary["processes"][0]["heap"], [0; 4]));
    let [leak, spike, ..] = items(&summary["stacks"]) else { panic!("{summary}") };
    assert_eq!((figures(leak), figures(spike)), ([30, 3_000_000, 0, 3_000_000], [1, 50_000_000, 50_000_000, 0]));
    let functions: Vec<_> = items(&leak["stack"]).iter().map(|frame| &frame["function"]).collect();
    assert_eq!(functions[..3], ["make_record", "lose_records", "main"]);
    let [heading, frame] = first_leak(&sandbox);
    assert_eq!(heading, "2.9 MiB (100%) in 30 blocks");
    assert!(frame.starts_with("make_record at ") && frame.ends_with(&place("leaks.c", "the inlined call")), "{frame}");
}

#[test]
fn events_are_in_time_order_with_the_documented_fields() {
    let sandbox = Sandbox::with(&["programs/containers.cpp"]);
    sandbox.record(&["sh", "-c", "./containers & ./containers; wait"]);
    let lines = sandbox.report(&["--format", "jsonl"]);
    let events: Vec<serde_json::Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.is_sorted_by_key(|event| integer(&event["time_ns"])));
    assert!(events.iter().any(|event| event["tid"] != event["pid"]));
    for event in &events {
        let fields = match event["kind"].as_str().unwrap() {
            "alloc" => "call space addr size",
            "free" => "call space addr",
            "map" | "unmap" => "call addr size",
            "protect" => "call addr size prot",
            _ => "path",
        };
        let names: Vec<_> = event.as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(names.join(" "), format!("kind time_ns pid tid {fields}"));
    }
    sandbox.shell("set -o pipefail; inject-report trace --format jsonl | head -1").run().quiet();
}

#[test]
fn the_users_cxx_frame_comes_first() {
    let sandbox = Sandbox::default();
    for flags in [&["-O2"][..], &["-O0"], &["-O0", "-g0"]] {
        sandbox.build("programs/containers.cpp", flags);
        sandbox.record(&["./containers"]);
        let [heading, frame] = first_leak(&sandbox);
        let end = if flags.contains(&"-g0") { "in containers".into() } else { place("containers.cpp", "the leak") };
        assert!(heading.starts_with("4.0 MiB") && heading.contains("through std::vector<int"), "{heading}");
        assert!(frame.starts_with("shop::Basket::fill(int) ") && frame.ends_with(&end), "{frame}");
    }
}

#[test]
fn the_users_rust_frame_comes_first() {
    let sandbox = Sandbox::default();
    for flags in [&["-g", "-O"][..], &["-g", "-Csymbol-mangling-version=v0"], &[]] {
        sandbox.command(&[&["rustc", source("programs/leaks.rs").to_str().unwrap()], flags].concat()).run().quiet();
        sandbox.record(&["./leaks"]);
        let [_, frame] = first_leak(&sandbox);
        let end = if flags.is_empty() { "in leaks".into() } else { place("leaks.rs", "the leak") };
        assert!(frame.starts_with("leaks::shop::fill ") && frame.ends_with(&end), "{frame}");
    }
}

#[test]
fn a_separate_debug_file_is_found_by_its_link_and_checked() {
    for build_id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let sandbox = Sandbox::default();
        sandbox.build("programs/leaks.c", &[build_id]);
        let split = "mkdir .debug; objcopy --only-keep-debug --compress-debug-sections leaks .debug/leaks.debug
            objcopy --strip-all --add-gnu-debuglink=.debug/leaks.debug leaks";
        sandbox.shell(split).run().quiet();
        sandbox.launch(&["--set", "SAVE_SYMBOLS=no", "./leaks"]).run().quiet();
        assert!(first_leak(&sandbox)[1].ends_with(&place("leaks.c", "the inlined call")));
        sandbox.build("programs/leaks.c", &[build_id, "-O0", "-o", ".debug/leaks.debug"]);
        assert!(first_leak(&sandbox)[1].starts_with("leaks+0x"));
    }
}

#[test]
#[ignore = "needs glibc's debug package: scripts/test runs it"]
fn an_installed_debug_file_is_found_by_build_id() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.record(&["./leaks"]);
    let stack = sandbox.events("\"size\":50000000")[0]["stack"].to_string();
    assert!(stack.contains("libc_start_call_main.h"), "libc's debug package is needed: {stack}");
}

#[test]
fn a_rebuilt_program_whose_symbols_were_not_saved_gets_a_warning_and_no_names() {
    for (build_id, why) in [("-Wl,--build-id", "build ID differs"), ("-Wl,--build-id=none", "changed since the run")] {
        let sandbox = Sandbox::default();
        sandbox.build("programs/leaks.c", &[build_id]);
        sandbox.launch(&["--set", "SAVE_SYMBOLS=no", "./leaks"]).run().quiet();
        sandbox.build("programs/leaks.c", &[build_id, "-O0"]);
        assert!(first_leak(&sandbox)[1].starts_with("leaks+0x"));
        sandbox.command(&["inject-report", "trace"]).run().says(0, why);
        assert_eq!(sandbox.summary()["stacks"][0]["stack"][0]["line"], json!(null));
    }
}

#[test]
#[ignore = "needs GNU time: scripts/test runs it"]
fn the_reports_memory_does_not_grow_with_the_trace() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    let [short, long] = ["500000", "5000000"].map(|pairs| {
        sandbox.record(&["./churn", pairs]);
        let measure = ["time", "-f", "%M", "inject-report", "trace", "--format", "json", "--top", "0"];
        sandbox.command(&measure).run().success().stderr.trim().parse::<u64>().unwrap()
    });
    assert!(long < short + 2048, "{short} KiB, and then {long} KiB");
}
