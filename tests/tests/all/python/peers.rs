//! Agreement with memray, and the wheel.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::*;

fn five_largest(lines: &HashMap<String, u64>) -> Vec<(&String, u64)> {
    let mut all = Vec::from_iter(lines.iter().map(|(line, &bytes)| (line, bytes)));
    all.sort_by_key(|&(line, bytes)| (Reverse(bytes), line));
    all.truncate(5);
    all
}

/// What each line holds at the heap's peak, by its innermost Python frame. Imports are left out, since memray
/// makes many of them itself before it begins to track.
fn by_inject(sandbox: &Sandbox) -> HashMap<String, u64> {
    let options = ["--format", "json", "--frames", "python", "--space", "heap", "--by", "peak", "--top", "100000"];
    let summary: Value = serde_json::from_str(&sandbox.report(&options)).unwrap();
    let mut lines = HashMap::new();
    for row in items(&summary["stacks"]).iter().filter(|row| row["during_import"] == false) {
        if let Some(file) = row["stack"][0]["file"].as_str() {
            *lines.entry(format!("{file}:{}", row["stack"][0]["line"])).or_default() += integer(&row["peak_bytes"]);
        }
    }
    lines
}

#[test]
#[ignore = "needs memray and pandas: scripts/test runs it"]
fn the_five_largest_lines_are_memrays() {
    let sandbox = with_programs();
    let python = python("bin/python");
    for (workload, allocator) in [("orders.py", "pymalloc"), ("objects.py", "malloc")] {
        let script = source("workloads").join(workload).display().to_string();
        let mut memray =
            sandbox.command(&[&python, "-m", "memray", "run", "-q", "-f", "--aggregate", "-o", "capture", &script]);
        memray.env("PYTHONMALLOC", allocator).run().success();
        sandbox.launch(&[&python, &script]).env("PYTHONMALLOC", allocator).run().quiet();
        let theirs =
            serde_json::from_str(&sandbox.command(&[&python, "memray_lines.py", "capture"]).run().quiet()).unwrap();
        let ours = by_inject(&sandbox);
        let both = format!("{:?}\n{:?}", five_largest(&ours), five_largest(&theirs));
        println!("{both}");
        assert!(five_largest(&ours)[2].1 > 1_000_000, "{both}");
        for (one, other) in [(&ours, &theirs), (&theirs, &ours)] {
            // Only three lines of objects.py hold more than a few kilobytes, and memray's own start-up holds as much.
            for (line, bytes) in five_largest(one).into_iter().filter(|&(_, bytes)| bytes > 10_000) {
                assert!(other.get(line).is_some_and(|other| other.abs_diff(bytes) <= bytes / 20), "{line} in {both}");
            }
        }
    }
}

#[test]
#[ignore = "needs the wheel: scripts/test runs it"]
fn pip_puts_the_three_commands_on_the_path() {
    let sandbox = with_programs();
    let script = format!(
        "{SYSTEM} -m venv --without-pip venv
        {} --python venv/bin/python install --quiet --no-index \"$0\"/inject_run-*manylinux_2_28*.whl
        objdump -p venv/bin/inject-* | grep -o 'GLIBC_[0-9A-Z_.]*' | sort -V | tail -1
        PATH=/usr/bin:/bin; . venv/bin/activate
        inject-run -q -o trace python service.py; inject-report trace | grep -c 'through loads'; inject-info --self-test",
        python("bin/pip")
    );
    let printed = sandbox.shell(&script).arg(release("../dist")).run().success().stdout;
    assert_eq!(printed, "GLIBC_2.28\n3\nheap: ok\nmap: ok\nmodule: ok\n");
}
