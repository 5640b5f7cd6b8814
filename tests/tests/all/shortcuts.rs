//! What makes a run cheap changes no result: summing during the run, rounded times, edits of stacks, and the cache of jumps.

use std::collections::BTreeSet;

use inject_tests::*;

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
