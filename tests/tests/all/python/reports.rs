//! What the reports make of Python frames.

use std::fs;

use super::*;

const SOURCE: &str = "kept.append(json.loads(request))  # <b>kept</b>";

fn place(sandbox: &Sandbox) -> String {
    format!("handle at {}:{}", sandbox.path("service.py").display(), line_of("service.py", SOURCE))
}

/// The lines that follow the first one with `text` in it, and that one, without their indentation.
#[track_caller]
fn lines_from<'a>(report: &'a str, text: &str) -> Vec<&'a str> {
    assert!(report.contains(text), "{text} in {report}");
    report
        .lines()
        .skip_while(|line| !line.contains(text))
        .map(|line| line.trim_start_matches("inject:").trim())
        .collect()
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn the_users_line_leads_and_imports_are_told_apart() {
    let sandbox = with_programs();
    let brief = sandbox.command(&["inject-run", "-o", "trace", SYSTEM, "service.py"]).run().success().stderr;
    let table = format!("<module> at {}:3, during an import", sandbox.path("settings.py").display());
    let lines = lines_from(&brief, "still held:");
    assert_eq!(lines[..2], [&format!("19.1 MiB still held: {}", place(&sandbox)), SOURCE]);
    assert_eq!(lines[2..4], [&format!("4.8 MiB still held: {table}"), "TABLE = bytearray(5_000_000)"]);

    let text = sandbox.report(&[]);
    let lines = lines_from(&text, "HEAP still held");
    assert!(lines[2].ends_with("in 20 blocks, through loads"), "{text}");
    assert_eq!(lines[3..5], [&place(&sandbox), SOURCE]);
    assert!(lines.contains(&"(importing modules)") && lines.contains(&"(the interpreter itself)"), "{text}");
    assert!(!text.contains("python3.11+"), "{text}");

    let summary = sandbox.summary();
    assert!((5_000_000..8_000_000).contains(&integer(&summary["imports"]["heap"]["leaked_bytes"])));
    assert_eq!([0, 1].map(|index| &summary["stacks"][index]["during_import"]), [false, true]);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_file_that_has_changed_shows_no_source_line() {
    let sandbox = with_programs();
    sandbox.record(&[SYSTEM, "service.py"]);
    assert!(sandbox.report(&[]).contains(SOURCE));
    sandbox.shell("cp -p service.py old; sed -i 1d service.py; touch -r old service.py").run().quiet();
    let text = sandbox.report(&[]);
    assert!(lines_from(&text, "through loads")[2].starts_with("<module> at"), "{text}");
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn the_text_names_the_users_extension_beside_the_python_line() {
    let sandbox = with_programs();
    sandbox.record(&[SYSTEM, "relay.py"]);
    let text = sandbox.report(&[]);
    let lines = lines_from(&text, ", in take_block at ");
    let functions = Vec::from_iter(lines[1..7].iter().map(|line| line.split(' ').next().unwrap()));
    assert_eq!(functions, ["fetch", "bridge.crash()", "on_event", "deliver", "dispatch", "<module>"]);
}

#[test]
#[ignore = "needs Python and the exports' readers: scripts/test runs it"]
fn every_export_has_the_python_line() {
    let sandbox = with_programs();
    sandbox.record(&[SYSTEM, "service.py"]);
    let line = line_of("service.py", SOURCE);
    let label = format!("handle (service.py:{line})");
    for (format, reader, expected) in [
        ("folded", "cat export", format!(";{label};loads (json/__init__.py:")),
        ("massif", "ms_print export", format!("service.py:{line})")),
        ("heaptrack", "heaptrack_print --print-leaks 1 --file export", format!("service.py:{line}\n")),
        ("pprof", "HOME=$PWD go tool pprof -lines -top -cum export", format!("service.py:{line}\n")),
    ] {
        sandbox.report(&["--format", format, "-o", "export"]);
        assert!(sandbox.shell(reader).run().success().stdout.contains(&expected), "{format}");
    }
    sandbox.report(&["--format", "parquet", "-o", "export"]);
    let query = "select distinct function, line from read_parquet('export') where size = 1000049";
    let mut reader = sandbox.command(&[python("bin/python")]);
    let rows = reader.arg(source("programs/read_exports.py")).args(["parquet", query]).run().quiet();
    assert!(rows.contains(&format!("[\"handle\", {line}]")), "{rows}");
    let tree = sandbox.report(&["--tree", "top-down", "--by", "leaked"]);
    assert!(lines_from(&tree, "%  all")[2].ends_with(&label) && !tree.contains("importlib"), "{tree}");
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn suppressions_see_the_frames_that_are_not_shown() {
    let sandbox = with_programs();
    sandbox.record(&[SYSTEM, "service.py"]);
    for (pattern, frames) in [("_PyEval_EvalFrameDefault", "mixed"), ("Py_RunMain", "python"), ("^handle$", "native")] {
        fs::write(sandbox.path("known"), format!("leak:{pattern}")).unwrap();
        let summary = sandbox.exact_summary_with(&["--suppressions", "known", "--frames", frames]);
        assert!(integer(&summary["suppressed_bytes"]) > 20_000_000, "{pattern}");
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_diff_matches_stacks_whether_or_not_the_old_trace_has_python_frames() {
    let sandbox = with_programs();
    sandbox.record(&[SYSTEM, "service.py"]);
    for frames in ["yes", "no"] {
        let mut old = sandbox.command(&["inject-run", "-q", "--overwrite", "-o", "old", SYSTEM, "service.py"]);
        old.env("REQUESTS", "15").env("INJECT_PYTHON_FRAMES", frames).run().quiet();
        let diff: Value = serde_json::from_str(&sandbox.report(&["--diff", "old", "--format", "json"])).unwrap();
        let grown = items(&diff["changes"]).iter().find(|one| one["space"] == "heap" && one["by"] == "leaked").unwrap();
        let top = &grown["grown"][0];
        assert_eq!(integer(&top["new"]) - integer(&top["old"]), 5 * 1_000_049, "{frames}");
    }
}
