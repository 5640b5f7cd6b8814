//! Mapping and module events, by both mechanisms.

use inject_tests::*;

/// Whether the trace has an unmapping that covers the address `lost`.
pub fn has_loss(sandbox: &Sandbox, lost: u64) -> bool {
    sandbox.events("\"unmap\"").iter().any(|event| {
        let start = address(event["addr"].as_str().unwrap());
        // The loader maps a library over a range that it has reserved, which is not its unloading.
        let by_loader = event["call"] == "mmap" && integer(&event["size"]) != 1 << 20;
        (start..start + integer(&event["size"])).contains(&lost) && !by_loader
    })
}

/// The ways to lose memory in `unmaps.c` that the trace does not show under these settings.
pub fn missed_ways(sandbox: Sandbox, mode: Mode, settings: &[(&str, &str)]) -> Vec<String> {
    sandbox.build("workloads/unmaps.c", &[]);
    let ways = sandbox.command(&["./unmaps"]).run().quiet();
    assert_eq!(ways.lines().count(), 26);
    let is_missed = |way: &&str| {
        let lost = sandbox.traced(mode, &["./unmaps", way]).envs(settings.iter().copied()).run().quiet();
        !has_loss(&sandbox, address(&lost))
    };
    ways.lines().filter(|way| can_run(&format!("unmaps/{way}"))).filter(is_missed).map(Into::into).collect()
}

#[test]
fn patching_sees_all_26_ways_to_lose_memory() {
    assert_eq!(missed_ways(Sandbox::default(), Mode::Launcher, &[("INJECT_SCAN_SYSCALLS", "all")]), [""; 0]);
    assert_eq!(missed_ways(Sandbox::default(), Mode::Preload, &[]), ["inline_syscall"]);
}

#[test]
fn the_manual_lists_what_relocation_misses() {
    let manual = std::fs::read_to_string(source("../docs/limits.md")).unwrap();
    let section = manual.split("## What `reloc` misses").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(
        missed_ways(Sandbox::default(), Mode::Launcher, &[("INJECT_MMAP_HOOK_MODE", "reloc")]),
        rows.collect::<Vec<_>>()
    );
}

#[test]
fn mapped_totals_follow_partial_unmaps_and_leave_out_the_allocator() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    for mechanism in ["patch", "reloc"] {
        sandbox.traced(Mode::Launcher, &["./leaks"]).env("INJECT_MMAP_HOOK_MODE", mechanism).run().quiet();
        assert_eq!(
            sandbox.exact_summary()["mapped"],
            serde_json::json!({"peak_bytes": 10 << 20, "leaked_bytes": 9 << 20})
        );
        let mapped = &sandbox.events("\"size\":10485760")[0];
        assert_eq!((&mapped["call"], &mapped["stack"][1]["function"]), (&"mmap".into(), &"lose_pages".into()));
        let protected = sandbox.marked("protect", 8192);
        assert!(protected.iter().any(|event| event["addr"] == mapped["addr"] && event["prot"] == 1));
    }
}

#[test]
fn mappings_that_are_not_caught_are_not_shown_as_zero() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.traced(Mode::Launcher, &["./leaks"]).env("INJECT_MMAP_HOOK_MODE", "none").run().quiet();
    assert!(sandbox.events("map\"").is_empty());
    assert!(sandbox.report(&[]).contains("mapped: not recorded"));
}

#[test]
fn libraries_that_share_an_address_in_turn_keep_their_own_names() {
    let sandbox = Sandbox::default();
    sandbox.build_folder(&source("probes/dlclose_reuse"), "".as_ref());
    sandbox.record(&["./main"]);
    let mut loaded = None;
    let mut checked = 0;
    for event in sandbox.events("") {
        let library =
            |path: &serde_json::Value| ["libone", "libtwo"].into_iter().find(|name| path.to_string().contains(name));
        match (event["kind"].as_str().unwrap(), library(&event["path"]), library(&event["stack"][0]["file"])) {
            ("load", Some(name), _) => assert_eq!(loaded.replace(name), None),
            ("unload", Some(name), _) => assert_eq!(loaded.take(), Some(name)),
            ("alloc", _, Some(name)) => {
                assert_eq!(loaded, Some(name));
                checked += 1;
            }
            _ => {}
        }
    }
    assert!(checked >= 2 && loaded.is_none());
}
