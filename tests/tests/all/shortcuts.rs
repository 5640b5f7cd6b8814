//! What makes a run cheap changes no result: summing during the run and in parallel, rounded times, walking and writing only
//! what has changed in a stack, and the cache of jumps.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;

use inject_tests::*;
use serde_json::Value;
use trace::read::{Trace, What};

#[test]
fn the_closing_summary_is_the_reports_however_much_was_added_up_during_the_run() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    for budget in ["1G", "1", "0"] {
        let setting = format!("SUMMARY_BUDGET={budget}");
        let script = "./churn 200000; sleep 0.2; ./churn 50000 2; exec ./churn 100000";
        let words = ["inject-run", "-o", "trace", "--overwrite", "--set", &setting, "sh", "-c", script];
        let summary = sandbox.command(&words).run().success().stderr;
        let (_, heap) = summary.lines().find_map(|line| line.split_once("heap:")).unwrap();
        assert!(heap.contains(" 400,") && sandbox.report(&[]).contains(heap.trim()), "{budget}: {summary}");
    }
}

#[test]
fn events_in_a_burst_keep_their_order_among_those_of_other_rings() {
    let sandbox = Sandbox::with(&["programs/bursts.c"]);
    for mode in [Mode::Launcher, Mode::Preload] {
        sandbox.traced(mode, &["./bursts"]).run().quiet();
        let blocks = sandbox.events("\"size\":1");
        let named = Vec::from_iter(blocks.iter().filter(|event| (10000..12000).contains(&integer(&event["size"]))));
        assert_eq!(named.len(), 4000);
        for event in named {
            assert_eq!(event["thread_name"], event["size"].to_string());
        }
    }
}

#[test]
fn stacks_that_differ_in_a_few_frames_are_all_told_apart() {
    let sandbox = Sandbox::with(&["workloads/stacks.c"]);
    // Each block is 13 calls below the first. With a depth of 8, stacks that differ only further out are one.
    for (depth, distinct) in [("64", 1 << 13), ("8", 1 << 8)] {
        sandbox.launch(&["--stack-depth", depth, "./stacks", "13"]).run().quiet();
        let folded = sandbox.report(&["--format", "folded", "--by", "count"]);
        let rows = folded.lines().filter_map(|line| line.rsplit_once(' '));
        let own = Vec::from_iter(rows.filter(|(names, _)| names.ends_with("left") || names.ends_with("right")));
        assert_eq!(own.len(), distinct);
        assert_eq!(
            BTreeSet::from_iter(own.iter().map(|&(_, count)| count)),
            [&*((1 << 13) / distinct).to_string()].into()
        );
    }
}

#[test]
fn each_stack_is_right_however_much_it_shares_with_the_last() {
    let sandbox = Sandbox::with(&["programs/wander.c"]);
    for (depth, deepest) in [(1, 30), (8, 30), (64, 150), (1024, 1500)] {
        let printed =
            sandbox.launch(&["--stack-depth", &depth.to_string(), "./wander", &deepest.to_string()]).run().quiet();
        let path_of = |event: &Value| {
            let names = items(&event["stack"]).iter().filter_map(|frame| frame["function"].as_str());
            String::from_iter(names.filter(|name| name.len() == 1))
        };
        let mut events = sandbox.events("\"size\":7");
        events.retain(|event| event["kind"] == "alloc");
        let paths = HashMap::<_, _>::from_iter(events.iter().map(|event| (integer(&event["size"]), path_of(event))));
        for (size, path) in printed.lines().map(|line| line.split_once(' ').unwrap()) {
            assert_eq!(
                paths[&size.parse().unwrap()],
                String::from_iter(path.chars().rev().take(depth)),
                "{size} bytes"
            );
        }
        assert_eq!(printed.lines().count(), 2100);
    }
}

#[test]
fn a_stack_that_keeps_coming_back_is_defined_a_bounded_number_of_times() {
    let sandbox = Sandbox::with(&["programs/revisits.c"]);
    sandbox.record(&["./revisits", "100"]);
    let mut definitions = 0;
    let Ok(_) = Trace::open(&sandbox.path("trace")).unwrap().replay(|event| {
        definitions += usize::from(matches!(event.what, What::Stack { .. }));
        Ok::<_, Infallible>(())
    });
    assert!((8192..33 * 8192).contains(&definitions), "{definitions}");
    let folded = sandbox.report(&["--format", "folded", "--by", "count"]);
    assert!(folded.contains(&format!(";descend {}\n", 100 * 8192)), "{folded}");
}

/// Checks that a script's trace has the same reports on one core as on all.
pub fn adds_up_alike_in_parallel(sandbox: &Sandbox, options: &[&str], script: &str) {
    sandbox.build("workloads/forks.c", &[]);
    // With this many processes, even two cores add up a share each.
    sandbox.launch(&[options, &["sh", "-c", &format!("./forks 300 & {script}; wait")]].concat()).run().success();
    let cores = rustix::thread::sched_getaffinity(None).unwrap();
    assert!(cores.count() > 1, "this test needs two cores");
    let core = (0..).find(|&core| cores.is_set(core)).unwrap().to_string();
    for format in ["json", "text", "massif"] {
        let report = ["inject-report", "trace", "--format", format, "--top", "1000", "--max-peak", "1000G"];
        let on_one = sandbox.command(&[&["taskset", "-c", &core], &report[..]].concat()).run().success();
        let on_all = sandbox.command(&report).run().success();
        assert_eq!(on_all.stdout, on_one.stdout);
        assert_eq!(on_all.stderr, on_one.stderr);
    }
}

#[test]
fn processes_that_are_added_up_in_parallel_have_the_figures_of_one_pass() {
    let sandbox = Sandbox::with(&["workloads/churn.c", "programs/leaks.c"]);
    let script =
        "./churn 30000 2 & ./leaks & (./churn 20000; exec ./leaks) & ./churn 40000; ./leaks; sh -c 'kill -9 $$'";
    adds_up_alike_in_parallel(&sandbox, &["-F", "lose_*"], script);
    assert!(integer(&sandbox.exact_summary()["heap"]["peak_bytes"]) > 50_000_000);
}

#[test]
fn a_damaged_cache_of_jumps_is_made_again() {
    let script = "inject-run -q -o first ./churn 9; cd $(dirname $(inject-run --agent-path))/jumps; cksum * >../sums
        for file in *; do printf x | dd of=$file bs=1 seek=9 conv=notrunc status=none; truncate -s -8 $file; done
        (cd $OLDPWD; inject-run -q -o trace ./churn 9); cksum * | cmp - ../sums";
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    sandbox.shell(script).run().quiet();
    sandbox.exact_summary();
}

#[test]
fn no_code_is_left_writable() {
    let maps = Sandbox::default().record(&["cat", "/proc/self/maps"]);
    assert!(maps.contains(" r-xp ") && !maps.contains(" rwxp "), "{maps}");
}
