//! Growth, and the budgets that a project's tests can be run under.

use super::*;

#[track_caller]
fn fails(outcome: Outcome, words: &[&str]) {
    assert!(outcome.status == 23 && words.iter().all(|word| outcome.stderr.contains(word)), "{}", outcome.stderr);
}

#[test]
#[ignore = "is slow: scripts/test runs it"]
fn only_a_leak_grows_however_it_is_recorded_and_freeing_it_at_the_end_hides_nothing() {
    let sandbox = with_programs(&["grows.c", "wrapper.c"]);
    let growing = |options: &[&str]| {
        let summary = sandbox.exact_summary_with(options);
        Vec::from_iter(items(&summary["growing"]).iter().map(|entry| caller(entry).to_owned()))
    };
    for options in [&[][..], &["--aggregate"], &["--sample", "32K"]] {
        let run = |words: &[&str]| sandbox.launch(&[options, &["--max-growth", "4M"], words].concat()).run();
        run(&["./grows", "mended"]).success();
        assert_eq!(growing(&[]), [""; 0], "{options:?}");
        fails(run(&["./wrapper", "./grows"]), &["grew from", "log_request at "]);
        assert_eq!([growing(&[]), growing(&["--process", "grows"])], [["log_request"]; 2], "{options:?}");
        let summary = sandbox.summary();
        let leaked_bytes =
            integer(&summary["growing"][0]["bytes_per_second"]) * integer(&summary["duration_ns"]) / 1_000_000_000;
        assert!((12 << 20..20 << 20).contains(&leaked_bytes), "{options:?}: {leaked_bytes}");
    }
    let judge =
        |options: &[&str]| sandbox.command(&[&["inject-report", "trace", "--max-growth"], options].concat()).run();
    judge(&["12M"]).success();
    fails(judge(&["12M", "--warm-up", "0s"]), &["warm_cache"]);
    fails(judge(&["1G", "--warm-up", "1h"]), &["no process has outlived the --warm-up"]);
    let summary = sandbox.command(&["inject-run", "-o", "other", "./grows"]).run().success().stderr;
    assert!(
        summary.starts_with("inject: growing") && summary.lines().nth(1).unwrap().contains("log_request"),
        "{summary}"
    );
}

#[test]
fn budgets_and_views_take_the_processes_that_are_named() {
    let sandbox = with_programs(&["wrapper.c", "server.c"]);
    for options in [&[][..], &["--aggregate"]] {
        let run = |glob: &str| {
            sandbox
                .launch(&[options, &["--max-lost", "0", "--process", glob, "./wrapper", "./server", "0"]].concat())
                .run()
        };
        run(" serv* ").quiet();
        fails(run("wrap*"), &["(./wrapper) lost 4.7 KiB", "lose_options at "]);
        for (name, lost_bytes) in [("server", 0), ("wrapper", 4800)] {
            let summary = sandbox.exact_summary_with(&["--process", name]);
            assert_eq!(
                json!([items(&summary["processes"]).len(), summary["leaks"]["lost_bytes"]]),
                json!([1, lost_bytes])
            );
        }
    }
    fails(
        sandbox.command(&["inject-report", "trace", "--max-lost", "1G", "--process", "other"]).run(),
        &["no process to judge"],
    );
}

#[test]
fn the_budget_for_rss_counts_use_and_not_address_space() {
    let sandbox = with_programs(&["server.c"]);
    sandbox.launch(&["--max-rss", "4M", "./server", "0"]).run().quiet();
    assert!(sandbox.report(&[]).contains("mapped: address space, not use: peak 1.0 GiB"));
    fails(sandbox.launch(&["--max-rss", "40M", "./server", "50"]).run(), &["had an RSS of 5", "main at "]);
}

#[test]
#[ignore = "needs CMake and pytest: scripts/test runs it"]
fn the_recipes_for_ctest_cargo_and_pytest_judge_the_tests_alone() {
    let sandbox = Sandbox::default();
    let manual = std::fs::read_to_string(source("../docs/recipes.md")).unwrap();
    sandbox
        .shell("cp -r \"$0\"/* .; cmake -B build >/dev/null; cmake --build build")
        .arg(source("programs/leaks/project"))
        .run()
        .success();
    let path = format!("{}:{}:$PATH", python("bin"), std::path::Path::new(env!("CARGO")).parent().unwrap().display());
    for tool in ["ctest", "cargo test", "pytest"] {
        let recipe = manual
            .lines()
            .find(|line| line.starts_with("    ") && line.contains("inject-run") && line.contains(tool))
            .unwrap();
        let run = |leak: &str| {
            sandbox
                .shell(&format!("PATH={path}; rm -rf inject.*; {recipe} 2>&1"))
                .env("LEAK", leak)
                .env_remove("CARGO_TARGET_DIR")
                .run()
        };
        let clean = run("");
        assert_eq!(clean.status, 0, "{recipe}: {}", clean.stdout);
        let leaky = run("yes");
        assert!(
            leaky.status != 0 && leaky.stdout.contains("over budget") && leaky.stdout.contains("parse_name"),
            "{recipe}: {}",
            leaky.stdout
        );
    }
}
