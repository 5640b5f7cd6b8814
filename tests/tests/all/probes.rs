//! Programs that do things known to break preloaded libraries. Each prints `ok` if it ran as it does alone. Its
//! `// expect:` lines name calls that are hard to catch, and that the trace must have.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use inject_tests::*;

fn check(sandbox: Sandbox, probe: &Path, ways: &[(Mode, &str)], starts_late: bool) {
    sandbox.build_folder(probe, "".as_ref());
    let main = ["main.c", "main.cpp"].map(|name| probe.join(name)).into_iter().find(|path| path.exists()).unwrap();
    let markers = directives(&main, "expect");
    assert!(!markers.is_empty());
    for &(mode, functions) in ways {
        let mut command = sandbox.traced(mode, &[sandbox.path("main").to_str().unwrap()]);
        assert_eq!(command.env("INJECT_FUNCTION", functions).run().quiet(), "ok\n", "{mode:?} {functions}");
        if starts_late {
            return assert!(sandbox.summary()["warnings"].to_string().contains("libpthread.so.0 starts first"));
        }
        for (call, size) in markers.iter().map(|marker| marker.split_once(' ').unwrap()) {
            let kind = if call == "mmap" { "map" } else { "alloc" };
            assert!(!sandbox.marked(kind, size.parse().unwrap()).is_empty(), "{mode:?} misses {call} {size}");
        }
        sandbox.exact_summary_with(&["--top", "0"]);
    }
    // Naming the stacks takes most of a report's time, so that is done for one run only.
    sandbox.exact_summary();
}

/// Runs each probe in these ways: a mode, and the functions to trace. The probes in `early` allocate before the agent can
/// start, and the trace must say so.
pub fn check_all(new_sandbox: impl Fn() -> Sandbox + std::panic::RefUnwindSafe, ways: &[(Mode, &str)], early: &[&str]) {
    let mut probes: Vec<_> = fs::read_dir(source("probes")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(probes.len() > 40);
    probes.retain(|probe| can_run(&format!("probes/{}", probe.file_name().unwrap().display())));
    let fails = |probe: &&std::path::PathBuf| {
        eprintln!("{}", probe.display());
        catch_unwind(|| check(new_sandbox(), probe, ways, early.iter().any(|name| probe.ends_with(name)))).is_err()
    };
    assert_eq!(probes.iter().filter(fails).collect::<Vec<_>>(), Vec::<&Path>::new());
}

#[test]
fn every_probe_runs_unharmed_and_leaves_its_markers() {
    let ways = [(Mode::Preload, ""), (Mode::Launcher, "*"), (Mode::Launcher, "")];
    check_all(Sandbox::default, &ways[..if can_run("probes/third_way") { 3 } else { 2 }], &[]);
}
