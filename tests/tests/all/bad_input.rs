//! Bad input gets one line that names the cause, and destroys nothing.

use std::fs;

use inject_tests::*;

#[test]
fn a_program_that_cannot_run_leaves_the_old_trace() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.record(&["./leaks"]);
    let before = sandbox.summary();
    let setup = "touch plain; mkdir folder; printf '#!/bin/sh\\r\\n' >dos; cp leaks alien; chmod +x dos
        printf '\\x2b' | dd of=alien bs=1 seek=18 conv=notrunc status=none";
    sandbox.shell(setup).run().quiet();
    for (program, status, cause) in [
        ("./missing", 127, "No such file"),
        ("leaks", 127, "the one here is ./leaks"),
        ("", 127, "not found"),
        ("./plain", 126, "Permission denied"),
        ("./folder", 126, "Is a directory"),
        ("./dos", 127, "interpreter \"/bin/sh\\r\" does not exist"),
        ("./alien", 126, "Exec format error"),
    ] {
        for output in ["trace", "new"] {
            sandbox.command(&["inject-run", "--overwrite", "-o", output, program]).run().says(status, cause);
        }
    }
    assert_eq!(sandbox.summary(), before);
    assert!(!sandbox.path("new").exists());
}

#[test]
fn an_output_that_cannot_be_used_stops_the_run_before_it_starts() {
    let sandbox = Sandbox::default();
    sandbox.record(&["true"]);
    sandbox.shell("mkdir papers; echo mine >papers/thesis; echo mine >file").run().quiet();
    for (options, cause) in [
        (&["-o", "trace"][..], "--overwrite replaces it"),
        (&["-o", "papers", "--overwrite"], "not empty"),
        (&["-o", "file", "--overwrite"], "Not a directory"),
        (&["-o", "/proc/trace"], "/proc/trace"),
        (&["--events", "heap,disk"], "EVENTS cannot be \"heap,disk\""),
        (&["--stack-depth", "-1"], "from 0 to 1024"),
        (&["--set", "COLOUR=red"], "no setting \"COLOUR\""),
        (&["--set", "EVENTS"], "NAME=VALUE"),
    ] {
        sandbox.command(&[&["inject-run"], options, &["touch", "ran"]].concat()).run().says(125, cause);
    }
    assert_eq!(sandbox.command(&["inject-run", "--colour", "touch", "ran"]).run().status, 125);
    assert!(!sandbox.path("ran").exists());
    assert_eq!(sandbox.shell("cat papers/* file").run().quiet(), "mine\nmine\n");
    assert_eq!(sandbox.summary()["processes"][0]["command"][0], "true");
    sandbox.command(&["inject-run", "-q", "-o", "trace", "--overwrite", "echo"]).run().quiet();
    assert_eq!(
        items(&sandbox.summary()["processes"]).iter().map(|row| &row["command"][0]).collect::<Vec<_>>(),
        ["echo"]
    );
}

#[test]
fn a_bare_preload_warns_and_lets_the_program_run() {
    let sandbox = Sandbox::default();
    for (name, value, cause) in
        [("INJECT_STACK_DEPTH", "deep", "using the default"), ("INJECT_OUTPUT", "/proc/trace", "not recording")]
    {
        let outcome = sandbox.traced(Mode::Preload, &["echo", "ran"]).env(name, value).run();
        assert_eq!(outcome.stdout, "ran\n");
        outcome.says(0, cause);
    }
}

#[test]
fn what_is_no_trace_is_refused() {
    let sandbox = Sandbox::default();
    sandbox.shell("mkdir empty; echo text >file; echo mine >out; mkfifo pipe").run().quiet();
    for (path, cause) in
        [("empty", "not a trace"), ("file", "not a trace"), ("pipe", "not a trace"), ("missing", "No such file")]
    {
        sandbox.command(&["inject-report", path, "-o", "out"]).run().says(1, cause);
    }
    assert_eq!(fs::read_to_string(sandbox.path("out")).unwrap(), "mine\n");
    sandbox.record(&["true"]);
    assert_eq!(sandbox.command(&["inject-report", "trace", "--format", "xml"]).run().status, 2);
    sandbox.command(&["inject-report", "trace", "-o", "/dev/full"]).run().says(1, "No space left");
    sandbox.command(&["inject-report", "trace", "-o", "trace/manifest"]).run().says(1, "part of the trace");
    assert!(sandbox.report(&["--format", " JSON\r"]).starts_with("{\"complete\":true"));
}

/// Builds a program with each compiler command, and checks that it runs untraced for the reason beside that.
fn check_untraced(builds: &[(&str, &str)]) {
    let sandbox = Sandbox::default();
    fs::write(sandbox.path("hello.c"), "#include <stdio.h>\nint main(void) { puts(\"hello\"); return 4; }").unwrap();
    for (compiler, why) in builds {
        sandbox.shell(&format!("{compiler} hello.c -o hello")).run().success();
        for words in [&["./hello"][..], &["sh", "-c", "./hello"]] {
            let outcome = sandbox.traced(Mode::Launcher, words).run();
            assert_eq!(outcome.stdout, "hello\n");
            outcome.says(4, why);
            let summary = sandbox.summary();
            assert!(summary["complete"] == false && summary["warnings"].to_string().contains(why), "{summary}");
        }
    }
    sandbox.traced(Mode::Launcher, &["./hello"]).run();
    assert!(sandbox.report(&[]).contains("heap:   not recorded"));
}

#[test]
fn a_static_program_runs_untraced_and_the_trace_says_why() {
    check_untraced(&[("cc -static", "statically linked"), ("cc -static-pie", "statically linked")]);
}

#[test]
#[ignore = "needs musl and a 32-bit glibc: scripts/test runs it"]
fn a_program_for_another_platform_runs_untraced_and_the_trace_says_why() {
    check_untraced(&[("musl-gcc", "another C library")]);
    if cfg!(target_arch = "x86_64") {
        check_untraced(&[("cc -m32", "another architecture")]);
    }
}

#[test]
fn a_cache_that_the_loader_cannot_name_is_passed_over() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.traced(Mode::Launcher, &["./leaks"]).env("XDG_CACHE_HOME", sandbox.path("a b:c")).run().quiet();
    assert_eq!(sandbox.exact_summary()["heap"]["allocations"], 31);
}
