//! Programs of the kinds that break interposers. Each prints `ok` if it ran as it does alone, and its
//! `// expect:` lines name calls that it makes where they are hard to see.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use inject_tests::*;

fn check(probe: &Path) {
    let sandbox = Sandbox::default();
    sandbox.build_folder(probe, "".as_ref());
    let main = ["main.c", "main.cpp"].map(|name| probe.join(name)).into_iter().find(|path| path.exists()).unwrap();
    let markers = directives(&main, "expect");
    assert!(!markers.is_empty());
    for (mode, functions) in [(Mode::Launcher, ""), (Mode::Preload, ""), (Mode::Launcher, "*")] {
        let mut command = sandbox.traced(mode, &[sandbox.path("main").to_str().unwrap()]);
        assert_eq!(command.env("INJECT_FUNCTION", functions).run().quiet(), "ok\n", "{mode:?} {functions}");
        for (call, size) in markers.iter().map(|marker| marker.split_once(' ').unwrap()) {
            let kind = if call == "mmap" { "map" } else { "alloc" };
            assert!(!sandbox.marked(kind, size.parse().unwrap()).is_empty(), "{mode:?} misses {call} {size}");
        }
        sandbox.exact_summary();
    }
}

#[test]
fn every_probe_runs_unharmed_and_leaves_its_markers() {
    let probes: Vec<_> = fs::read_dir(source("probes")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(probes.len() > 40);
    let fails = |probe: &&std::path::PathBuf| {
        eprintln!("{}", probe.display());
        catch_unwind(|| check(probe)).is_err()
    };
    assert_eq!(probes.iter().filter(fails).collect::<Vec<_>>(), Vec::<&Path>::new());
}
