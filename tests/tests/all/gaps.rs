//! Runs whose trace could be wrong or lack events without saying so.

use inject_tests::*;

#[test]
fn the_allocators_mappings_are_not_the_programs_when_the_heap_is_not_recorded() {
    let sandbox = Sandbox::with(&["programs/frees_all.c"]);
    for options in [["--events", "map"], ["--set", "MALLOC_HOOKS=no"]] {
        for (arguments, leaked) in [(&[][..], 0), (&["leak"], 1 << 20)] {
            sandbox.launch(&[&options[..], &["./frees_all"], arguments].concat()).run().success();
            assert_eq!(sandbox.summary()["mapped"]["leaked_bytes"], leaked, "{options:?}");
        }
    }
}

#[test]
fn a_program_under_a_launcher_of_its_own_is_a_gap_in_the_outer_trace() {
    let sandbox = Sandbox::with(&["programs/frees_all.c"]);
    sandbox.launch(&["sh", "-c", "inject-run -q -o inner ./frees_all && true"]).run().success();
    let summary = sandbox.summary();
    assert!(
        summary["complete"] == false && summary["warnings"].to_string().contains("another inject-run"),
        "{summary}"
    );
    assert!(
        sandbox.command(&["inject-report", "inner", "--format", "json"]).run().quiet().contains("\"complete\":true")
    );
}

#[test]
fn an_agent_that_is_opened_late_records_and_says_what_it_has_missed() {
    let sandbox = Sandbox::with(&["programs/opens_agent.c"]);
    sandbox.command(&["./opens_agent"]).arg(release("libagent.so")).run().success();
    assert_eq!(sandbox.marked("alloc", 7001).len(), 1);
    assert!(sandbox.summary()["warnings"].to_string().contains("opened with dlopen"));
}

#[test]
fn each_range_that_process_madvise_drops_is_an_unmapping() {
    let sandbox = Sandbox::with(&["programs/advise_many.c"]);
    let dropped: usize = sandbox.record(&["./advise_many"]).trim().parse().unwrap();
    println!("this kernel has dropped {dropped} of 2 ranges");
    let events = sandbox.marked("unmap", 192 << 10);
    assert!(events.len() == dropped && events.iter().all(|event| event["call"] == "process_madvise"), "{events:?}");
}
