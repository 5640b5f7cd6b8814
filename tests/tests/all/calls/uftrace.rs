//! The calls, their nesting and their arguments are those that uftrace finds in the same program.

use inject_tests::*;
use serde_json::Value;

use super::function;

/// Whether uftrace's spelling of an argument is this value. It shows in hexadecimal what is large or of a type that it does not know.
fn is_same(ours: &Value, theirs: &str) -> bool {
    let bits = theirs.strip_prefix("0x").map(address);
    match ours {
        // The two runs have different addresses.
        Value::String(text) if text.starts_with("0x") => bits.is_some(),
        Value::String(text) => text == theirs.trim_matches('"'),
        _ if ours.is_f64() => {
            bits.map(f64::from_bits).or(theirs.parse().ok()) == ours.as_f64() || theirs == "0" && *ours == 0.0
        }
        _ => bits.map_or(theirs.parse().ok(), |bits| Some((bits as i32).into())) == ours.as_i64(),
    }
}

/// Compares the calls of the functions that `glob` chooses, which have `app` in their names.
#[track_caller]
fn compare(sandbox: &Sandbox, program: &str, glob: &str) {
    let script =
        format!("uftrace record --no-libcall --auto-args {program}; uftrace replay -f none --no-event --no-comment");
    let listing = sandbox.shell(&script).run().success().stdout;
    let entries = listing
        .lines()
        .filter_map(|line| line.split_once('(').filter(|(name, _)| name.contains("app") && !name.contains("wrapper")));
    let theirs = Vec::from_iter(entries);
    let depth_of = |indented: &str| (indented.len() - indented.trim_start().len()) / 2;

    sandbox.launch(&["--events", "none", "--args", glob, program]).run().quiet();
    let mut depth = depth_of(theirs[0].0);
    let mut theirs = theirs.into_iter();
    let mut names = Vec::new();
    for event in sandbox.events("\"function\"") {
        if event["kind"] == "exit" {
            depth -= 1;
            continue;
        }
        let (their_name, rest) = theirs.next().unwrap();
        let name = event["function"].as_str().unwrap();
        let last_word = name.split(['(', '<']).next().unwrap().trim_end_matches(':').rsplit([':', ' ']).next().unwrap();
        assert!(their_name.contains(last_word) && depth_of(their_name) == depth, "{event} is not {their_name}");
        let arguments = Vec::from_iter(rest.split(')').next().unwrap().split(", "));
        let ours = items(&event["args"]);
        let are_same =
            ours.len() == arguments.len() && ours.iter().zip(arguments).all(|(one, text)| is_same(&one["value"], text));
        assert!(are_same, "{event} is not {their_name}({rest}");
        names.push(name.to_owned());
        depth += 1;
    }
    assert_eq!(theirs.next(), None);
    assert!(names.len() > 50);
    let summary = sandbox.exact_summary();
    assert_eq!(function(&summary, &names[0])["calls"], names.iter().filter(|&name| *name == names[0]).count());
    assert_eq!(items(&summary["functions"]).iter().map(|row| integer(&row["calls"])).sum::<u64>(), names.len() as u64);

    // Each path is one row of the tree, so the rows' counts add up to all calls.
    let tree = sandbox.report(&["--tree", "top-down", "--top", "1000000"]);
    let count = |row: &str| row.get(40..55)?.trim().replace(',', "").parse::<usize>().ok();
    assert_eq!(tree.lines().filter(|row| row.contains("app")).filter_map(count).sum::<usize>(), names.len(), "{tree}");
}

#[test]
#[ignore = "needs uftrace: scripts/test runs it"]
fn in_c_and_cxx() {
    let sandbox = Sandbox::default();
    for (file, program, glob) in [("in_c.c", "./in_c", "app_*"), ("in_cxx.cpp", "./in_cxx", "*app::*")] {
        sandbox.build(&format!("programs/compared/{file}"), &["-pg"]);
        compare(&sandbox, program, glob);
    }
}

#[test]
#[ignore = "needs uftrace: scripts/test runs it"]
fn in_rust() {
    let sandbox = Sandbox::default();
    // uftrace needs the calls of `mcount`, which only an unstable flag adds.
    let mut rustc = sandbox.command(&["rustc", "-g", "-O", "-Zinstrument-mcount", "-Cforce-frame-pointers"]);
    rustc.arg(source("programs/compared/in_rust.rs")).env("RUSTC_BOOTSTRAP", "1").run().success();
    compare(&sandbox, "./in_rust", "*app::*");
}
