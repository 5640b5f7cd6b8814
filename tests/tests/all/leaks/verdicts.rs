//! What counts as lost. The figures are Valgrind's for the same programs.

use super::*;

#[test]
fn each_kind_of_leak_has_its_figures_and_its_stack() {
    let sandbox = with_programs(&["kinds.c"]);
    for options in [&[][..], &["--aggregate"]] {
        let leaks = scan(&sandbox, &[options, &["./kinds"]].concat());
        assert_eq!(kinds(&leaks), [256, 1632, 1344]);
        assert_eq!(
            json!([leaks["lost_blocks"], leaks["indirectly_lost_blocks"], leaks["reachable_bytes"]]),
            json!([2, 11, 204_800])
        );
        let first = &leaks["stacks"][0];
        assert_eq!((caller(first), kinds(first)), ("lose_list", [160, 1440, 0]));
    }
    let text = sandbox.report(&[]);
    assert!(text.contains("160 B in 1 block lost, and with that 1.4 KiB in 9 blocks\n      lose_list at "), "{text}");
    sandbox.record(&["./kinds"]);
    assert!(sandbox.summary()["leaks"].is_null() && !sandbox.report(&[]).contains("lost"));
}

#[test]
fn every_root_holds_and_no_dead_memory_does() {
    let sandbox = with_programs(&["libstate.c", "roots.c", "stale.c", "ways.c", "containers.cpp"]);
    let leaks = scan(&sandbox, &["./roots", "./libstate.so"]);
    assert!(kinds(&leaks) == [0; 3] && integer(&leaks["reachable_bytes"]) >= 3_100_000, "{leaks}");
    assert_eq!(kinds(&scan(&sandbox, &["./stale"])), [1600 + 3200 + 6400, 0, 0]);
    assert_eq!(kinds(&scan(&sandbox, &["./ways", "reused"])), [5000, 0, 0]);
    assert_eq!(kinds(&scan(&sandbox, &["./ways", "main_ended"])), [7008, 0, 0]);
    assert_eq!(kinds(&scan(&sandbox, &["./containers"])), [0; 3]);
}

#[test]
#[ignore = "is slow: scripts/test runs it"]
fn running_threads_and_unreadable_memory_cause_no_false_leak() {
    let sandbox = with_programs(&["busy.c", "sparse.c"]);
    (0..20).for_each(|_| assert_eq!(kinds(&scan(&sandbox, &["./busy"]))[..2], [7008, 0]));
    assert_eq!(kinds(&scan(&sandbox, &["./sparse", &(1u64 << 38).to_string()])), [7008, 0, 0]);
}

#[test]
fn a_childs_inherited_blocks_hold_its_own_and_do_not_count_again() {
    let sandbox = with_programs(&["ways.c"]);
    assert_eq!(kinds(&scan(&sandbox, &["./ways", "child"])), [10_000, 0, 0]);
    let summary = sandbox.summary();
    let own = |process: &Value| json!([process["leaks"]["lost_bytes"], process["leaks"]["reachable_bytes"]]);
    assert_eq!(Value::from_iter(items(&summary["processes"]).iter().map(own)), json!([[2000, 1000], [8000, 4000]]));
}

#[test]
fn a_mapping_whose_address_nothing_holds_is_lost() {
    let sandbox = with_programs(&["ways.c"]);
    let outcome = sandbox.launch(&["--max-lost", "0", "./ways", "mappings"]).run();
    assert!(outcome.status == 23 && outcome.stderr.contains("64.0 KiB in 1 mapping lost"), "{}", outcome.stderr);
    let leaks = leaks_of(&sandbox);
    assert_eq!(json!([leaks["lost_bytes"], leaks["lost_mapped_bytes"]]), json!([0, 65_536]));
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn a_gpu_block_whose_address_only_the_driver_holds_is_lost() {
    let sandbox = crate::gpu::with_driver(crate::gpu::CUDA_13);
    sandbox.build("programs/leaks/ways.c", &[]);
    sandbox.launch(&["--leaks", "./ways", "gpu"]).env("LD_PRELOAD", sandbox.path("libcuda.so")).run().success();
    let leaks = leaks_of(&sandbox);
    assert_eq!((kinds(&leaks), &leaks["stacks"][0]["space"]), ([8192, 0, 0], &json!("gpu")));
}

#[test]
fn leaks_on_purpose_and_suppressed_ones_take_what_they_hold_with_them() {
    let sandbox = with_programs(&["ways.c", "kinds.c"]);
    assert_eq!(kinds(&scan(&sandbox, &["./ways", "on_purpose"])), [3000, 3001, 0]);
    scan(&sandbox, &["./kinds"]);
    std::fs::write(sandbox.path("known"), "leak:lose_list\n").unwrap();
    let leaks = sandbox.exact_summary_with(&["--suppressions", "known"])["leaks"].take();
    assert_eq!((kinds(&leaks), integer(&leaks["suppressed_bytes"])), ([96, 192, 1344], 1600));
}

#[test]
#[ignore = "needs jemalloc, mimalloc and tcmalloc: scripts/test runs it"]
fn other_allocators_give_the_same_verdicts() {
    let sandbox = with_programs(&["libstate.c", "roots.c", "stale.c", "kinds.c"]);
    for library in ["libjemalloc.so.2", "libmimalloc.so.2", "libtcmalloc.so.4"] {
        let lost = |words: &[&str]| {
            sandbox.launch(&[&["--leaks"], words].concat()).env("LD_PRELOAD", library).run().quiet();
            kinds(&leaks_of(&sandbox))
        };
        assert_eq!(lost(&["./kinds"]), [256, 1632, 1344], "{library}");
        assert_eq!(lost(&["./stale"]), [11_200, 0, 0], "{library}");
        assert_eq!(lost(&["./roots", "./libstate.so"]), [0; 3], "{library}");
    }
}

#[test]
fn a_scan_that_cannot_be_made_is_never_a_zero() {
    let sandbox = with_programs(&["ways.c"]);
    let is_unproven = |why: &str| {
        assert!(sandbox.summary()["leaks"].is_null());
        let outcome = sandbox.command(&["inject-report", "trace", "--max-lost", "1G"]).run();
        assert!(outcome.status == 23 && outcome.stderr.contains(why), "{}", outcome.stderr);
    };
    sandbox.launch(&["--leaks", "./ways", "killed"]).run().says(137, "not scanned for leaks: it was killed by SIGKILL");
    is_unproven("SIGKILL");
    sandbox.record(&["./ways"]);
    is_unproven("without --leaks");
    sandbox.traced(Mode::Preload, &["./ways"]).env("INJECT_LEAKS", "yes").run().says(0, "LEAKS needs inject-run");
    is_unproven("without --leaks");
    for options in [["--sample", "512K"], ["--events", "heap"], ["--stack-depth", "0"]] {
        sandbox
            .launch(&[&options[..], &["--max-lost", "0", "./ways"]].concat())
            .run()
            .says(125, "cannot scan for leaks");
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_process_that_forbids_reading_it_fails_the_budget() {
    let sandbox = with_programs(&["ways.c"]);
    let script = "chmod 777 .; cp $(command -v inject-run) .
        setpriv --reuid 60001 --regid 60001 --clear-groups env HOME=$PWD XDG_CACHE_HOME=$PWD/own ./inject-run -q -o trace --max-lost 1G ./ways undumpable";
    let outcome = sandbox.root_shell(script).run();
    assert!(outcome.status == 23 && outcome.stderr.contains("was not scanned for leaks"), "{}", outcome.stderr);
}
