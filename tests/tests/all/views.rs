//! The questions that reports answer: RSS, views, budgets and what grew.

use std::fs;

use inject_tests::*;
use serde_json::{Value, json};

pub fn recorded_service() -> Sandbox {
    let sandbox = Sandbox::with(&["programs/service.c"]);
    sandbox.launch(&["-F", "remember_session", "-F", "serve_requests", "./service"]).run().quiet();
    sandbox
}

fn narrowed(sandbox: &Sandbox, options: &[&str]) -> Value {
    serde_json::from_str(&sandbox.report(&[&["--format", "json"], options].concat())).unwrap()
}

#[test]
fn the_default_report_names_both_leaks_and_explains_the_rss() {
    let sandbox = Sandbox::with(&["programs/service.c"]);
    for mode in MODES {
        sandbox.traced(mode, &["./service"]).run().quiet();
        let text = sandbox.report(&[]);
        let rss = sandbox.exact_summary()["processes"][0]["rss"].clone();
        println!("{}", text.split("PROCESSES").next().unwrap());
        assert!(
            ["remember_session at", ", from map_buffer\n", "1.0 GiB         mapped by reserve_arena"]
                .iter()
                .all(|part| text.contains(part)),
            "{text}"
        );
        let megabytes = ["live_heap_bytes", "free_heap_bytes"].map(|key| integer(&rss[key]) / 1_000_000);
        assert_eq!((megabytes, &rss["mapped_bytes"]), ([10, 60], &json!(40 << 20)), "{rss}");
        assert!(integer(&rss["unexplained_bytes"]) < integer(&rss["bytes"]) / 100, "{rss}");
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn the_rss_of_a_process_that_is_running_or_was_killed_is_explained_too() {
    let sandbox = Sandbox::default();
    let script = "import mmap, time; m = mmap.mmap(-1, 80 << 20); m.write(b'x' * (50 << 20)); time.sleep(600)";
    let mut running = sandbox.launch(&["/usr/bin/python3", "-c", script]).start();
    let is_explained = || {
        let report = sandbox.command(&["inject-report", "trace", "--format", "json"]).run().stdout;
        serde_json::from_str::<Value>(&report)
            .is_ok_and(|summary| summary["processes"][0]["rss"]["mappings"][0]["bytes"] == 50 << 20)
    };
    wait_until(is_explained);
    running.signal(rustix::process::Signal::TERM);
    assert!(running.finish().status == 143 && is_explained());
}

#[test]
fn views_rank_by_each_measure_and_as_trees() {
    let sandbox = recorded_service();
    for (measure, first) in [("peak", "serve_requests"), (" Leaked", "remember_session"), ("short-lived", "churn")] {
        assert_eq!(narrowed(&sandbox, &["--by", measure])["stacks"][0]["stack"][0]["function"], first);
    }
    assert_eq!(sandbox.summary()["heap"]["short_lived"], 5000);
    let [down, up] =
        ["top-down", "bottom-up"].map(|direction| sandbox.report(&["--by", "leaked", "--tree", direction]));
    assert!(down.contains("%    main\n") && down.contains("9.5 MiB 100%        remember_session\n"), "{down}");
    assert!(up.contains("9.5 MiB 100%    remember_session\n") && up.contains("%        main\n"), "{up}");
}

#[test]
fn views_are_narrowed_by_function_time_thread_and_process() {
    let sandbox = recorded_service();
    let heap = |options: &[&str]| {
        ["allocations", "leaked_bytes", "unmatched_frees"].map(|key| integer(&narrowed(&sandbox, options)["heap"][key]))
    };
    assert_eq!(
        [heap(&["-F", "remember*"]), heap(&["-F", "serve_requests"])],
        [[10_000, 10_000_000, 0], [20_000, 10_000_000, 0]]
    );
    let events = sandbox.marked("alloc", 6000);
    let [from, to] = [1000, 3000].map(|index| format!("{}ns", integer(&events[index]["time_ns"]) - 1));
    assert_eq!(heap(&["--from", &from, "--to", &to]), [4000, 2000 * 7000, 0]);
    assert_eq!(narrowed(&sandbox, &["--from", &from, "--to", &to])["functions"][0]["calls"], 2000);
    let own = events[0]["pid"].to_string();
    for option in ["--pid", "--thread"] {
        assert_eq!([heap(&[option, &own]), heap(&[option, "1"])], [heap(&[]), [0; 3]]);
        sandbox.command(&["inject-report", "trace", option, "1"]).run().says(0, "warning: no ");
    }
}

#[test]
fn budgets_cover_the_heap_and_accessible_mappings_and_name_the_stacks() {
    let sandbox = Sandbox::with(&["programs/service.c"]);
    // The service leaks 49.5 MiB and peaks at 106.8 MiB. With an argument it makes 64 MiB more accessible.
    for (words, status, blamed) in [
        (&["--max-leaked", "50M", "--max-peak", "107 MiB", "./service"][..], 0, ""),
        (&["--max-leaked", "49M", "./service"], 23, "map_buffer at"),
        (&["--max-peak", "106m", "./service"], 23, "serve_requests at"),
        (&["--max-leaked", "113M", "./service", "open"], 23, "reserve_arena at"),
        (&["--aggregate", "--max-leaked", "113M", "./service", "open"], 23, "reserve_arena at"),
        (&["--max-leaked", "114M", "./service", "open"], 0, ""),
    ] {
        let limits =
            Vec::from_iter(words.iter().copied().filter(|word| !["./service", "open", "--aggregate"].contains(word)));
        for outcome in
            [sandbox.launch(words).run(), sandbox.command(&[&["inject-report", "trace"], &limits[..]].concat()).run()]
        {
            assert!(outcome.status == status && outcome.stderr.contains(blamed), "{words:?}: {}", outcome.stderr);
        }
    }
}

#[test]
fn a_budget_says_when_it_has_only_estimates_or_no_process() {
    let sandbox = Sandbox::with(&["programs/tidy.cpp"]);
    sandbox.launch(&["--sample", "512K", "--max-peak", "1G", "./tidy"]).run().says(0, "held against estimates");
    let nobody = sandbox.command(&["inject-report", "trace", "--rank", "4", "--max-peak", "1G"]).run();
    assert!(nobody.status == 23 && nobody.stderr.contains("no process to judge"), "{nobody:?}");
}

#[test]
fn the_runtimes_own_buffers_are_no_leaks_and_what_it_hands_out_is() {
    let sandbox = Sandbox::with(&["programs/tidy.cpp"]);
    sandbox.launch(&["--max-leaked", "0", "./tidy"]).run().quiet();
    let outcome = sandbox.launch(&["--max-leaked", "0", "./tidy", "sixsix"]).run();
    assert!(outcome.status == 23 && outcome.stderr.contains("still held 7 B"), "{outcome:?}");
}

#[test]
fn suppressions_are_read_as_people_save_them() {
    let sandbox = recorded_service();
    let judge = |text: &str| {
        fs::write(sandbox.path("list"), text).unwrap();
        sandbox.command(&["inject-report", "trace", "--max-leaked", "0", "--suppressions", "list"]).run()
    };
    assert!(
        !judge("\u{feff}# known\r\n\r\n  leak:^remember_*n$ \r\nLeak: map_buf # too\r\n")
            .success()
            .stdout
            .contains("%) in 10,000 blocks")
    );
    let lists = ["leak:service.c", "# old\rleak:remember\rleak:map_buffer\r", "leak:^session\nleak:map_buffer"];
    assert_eq!(lists.map(|text| judge(text).status), [0, 0, 23]);
    let refused = judge("leak:main\nrace:main\n");
    assert!(refused.status == 2 && refused.stderr.contains("line 2 is not leak:PATTERN"), "{refused:?}");
}

#[test]
fn an_incomplete_trace_does_not_pass_a_budget() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/service.c", &["-static"]);
    let outcome = sandbox.launch(&["--max-peak", "1T", "./service"]).run();
    assert!(outcome.status == 23 && outcome.stderr.contains("the trace is incomplete"), "{outcome:?}");
}

#[test]
fn a_diff_shows_what_grew_across_a_rebuild() {
    let sandbox = recorded_service();
    fs::rename(sandbox.path("trace"), sandbox.path("old")).unwrap();
    sandbox.build("programs/service.c", &["-DSESSIONS=12000", "-O1"]);
    sandbox.record(&["./service"]);
    let changes = narrowed(&sandbox, &["--diff", "old", "--by", "leaked"])["changes"].take();
    let grown = &changes[0]["grown"];
    assert_eq!(
        json!([items(grown).len(), grown[0]["old"], grown[0]["new"], changes[1]["grown"]]),
        json!([1, 10_000_000, 12_000_000, []])
    );
    let text = sandbox.command(&["inject-report", "trace", "--diff", "old"]).run().quiet();
    assert!(text.contains("+1.9 MiB, from 9.5 MiB to 11.4 MiB\n      remember_session at"), "{text}");
}

#[test]
fn a_terminal_gets_a_progress_bar_when_reading_is_slow() {
    let sandbox = recorded_service();
    // The pipe's reader waits until the bar has appeared, which keeps the report from finishing.
    let slow = "inject-report trace --format jsonl | (until [ -s seen ] && grep -q 'reading the trace' seen; do sleep 0.1; done; cat >/dev/null)";
    sandbox.command(&["timeout", "60", "script", "-qefc", slow, "seen"]).env("TERM", "xterm").run().success();
}
