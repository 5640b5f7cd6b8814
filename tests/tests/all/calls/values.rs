//! `--args`: arguments and results.

use inject_tests::*;
use serde_json::json;

use super::replay;

/// The replay of `values.c`, run in one of its ways.
#[track_caller]
fn values(sandbox: &Sandbox, options: &[&str], way: &str) -> Vec<String> {
    let words = [&["--events", "none", "--args", "take_*"], options, &["./values", way]].concat();
    assert_eq!(sandbox.launch(&words).run().success().stdout, "ok\n");
    replay(sandbox, &[])
}

#[track_caller]
fn assert_numbers(sandbox: &Sandbox) {
    let lines = values(sandbox, &[], "numbers");
    for wanted in [
        "take_nothing()",
        "take_integers(tiny=-2, small=65535, count=-42, offset=-5000000000, mask=4000000000, flag=1) = 65494",
        "take_floats(ratio=0.1, times=0, extra=-0.25) = -0.25",
        "take_colour(colour=-3) = -3",
        "take_ten(a=1, b=2, c=3, d=4, e=5, f=6, g=7, h=8, i=900, j=-10) = 926",
        "take_structures(pair=?, after_pair=30, point=?, after_point=60.5, large=?, last=80) = 189",
        "take_and_give_large(seed=9)",
        "take_last(number=21) = 42",
    ] {
        assert_eq!(lines.iter().filter(|&line| line == wanted).count(), 3, "{wanted} in {lines:#?}");
    }
    // What an optimiser has dropped may be unknown, but is never another parameter's value.
    let fewer = lines.iter().find(|line| line.starts_with("take_fewer")).unwrap();
    for choices in [["unused=111,", "unused=?,"], ["constant=3,", "constant=?,"], ["kept=5)", "kept=5)"]] {
        assert!(choices.iter().any(|choice| fewer.contains(choice)), "{fewer}");
    }
}

#[test]
fn numbers_are_named_and_typed_however_the_program_was_built() {
    let sandbox = Sandbox::default();
    for flags in [&["-O0"][..], &["-O2"], &["-O3", "-gdwarf-4"], &["-O2", "-gz", "-flto"]] {
        sandbox.build("programs/values.c", flags);
        assert_numbers(&sandbox);
    }
}

#[test]
#[ignore = "needs Clang: scripts/test runs it"]
fn clangs_debug_information_serves_too() {
    let sandbox = Sandbox::default();
    for level in ["-O0", "-O2"] {
        sandbox
            .command(&["clang", "-g", level, "-pthread", "-o", "values"])
            .arg(source("programs/values.c"))
            .run()
            .success();
        assert_numbers(&sandbox);
    }
}

#[test]
fn strings_are_cut_at_their_limit_or_their_page_and_stay_text() {
    let sandbox = Sandbox::with(&["programs/values.c"]);
    let lines = values(&sandbox, &[], "strings");
    let texts = Vec::from_iter(sandbox.events("\"enter\"").iter().map(|event| event["args"][0]["value"].clone()));
    let markup = "\"</script>\\\x1b[2J\n\u{fffd}";
    assert_eq!(json!(texts), json!(["hello", "", markup, "across", "x".repeat(100), "xxx", "0x0", "0x10"]));
    assert!(lines.len() == 8 && !lines[2].contains('\x1b') && lines[5].contains("\"xxx\"..."), "{lines:#?}");
    assert!(!sandbox.report(&[]).contains('\x1b'));
    assert!(values(&sandbox, &["--set", "STRING_LENGTH=3"], "strings")[0].starts_with("take_text(text=\"hel\"..., "));
    assert!(values(&sandbox, &["--set", "STRING_LENGTH=0"], "strings")[0].starts_with("take_text(text=0x"));
}

#[test]
fn a_string_that_another_thread_takes_away_is_no_fault() {
    let sandbox = Sandbox::with(&["programs/values.c"]);
    assert_eq!(values(&sandbox, &[], "race").len(), 100_000);
}

#[test]
fn a_seccomp_filter_that_kills_for_the_agents_calls_is_kept_to() {
    let sandbox = Sandbox::with(&["programs/values.c"]);
    assert!(values(&sandbox, &[], "filtered")[0].starts_with("take_text(text=\"hello\", number=1)"));
}

#[test]
fn without_debug_information_there_are_registers_and_libcs_signatures() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/values.c", &["-g0"]);
    let lines = values(&sandbox, &["--args", "getenv"], "strings");
    assert_eq!(lines.last().unwrap(), "getenv(name=\"NO_SUCH_VARIABLE\") = 0x0");
    assert_eq!(sandbox.events("\"enter\"")[3]["args"][1]["value"], 4);
    assert!(sandbox.summary()["warnings"].to_string().contains("build it with -g"));
}

#[test]
fn nothing_is_read_unless_it_is_asked_for() {
    let sandbox = Sandbox::with(&["programs/values.c"]);
    sandbox
        .launch(&["--events", "none", "-F", "take_*", "--args", "take_nothing", "./values", "strings"])
        .run()
        .success();
    assert_eq!(replay(&sandbox, &[]), ["take_text"; 8]);
}

#[test]
fn cxx_objects_do_not_displace_their_neighbours() {
    let sandbox = Sandbox::with(&["programs/values.cpp"]);
    sandbox.launch(&["--events", "none", "--args", "*take_*", "./values"]).run().success();
    let lines = replay(&sandbox, &[]).join("\n");
    for wanted in ["first=11, view=", "second=21)", "row=2, column=\"a\") = 103", "extra=31) = 42"] {
        assert!(lines.contains(wanted), "{wanted} in {lines}");
    }
}

#[test]
fn rusts_strings_have_their_lengths() {
    let sandbox = Sandbox::default();
    for level in ["-Copt-level=0", "-Copt-level=3"] {
        sandbox.command(&["rustc", "-g", level]).arg(source("programs/values.rs")).run().success();
        sandbox
            .launch(&["--events", "none", "--args", "*::take_text", "--args", "*::take_others", "./values"])
            .run()
            .success();
        let lines = replay(&sandbox, &[]).join("\n");
        for wanted in ["take_text(text=\"hello world\", after=6)", "ratio=1.5, maybe=?, "] {
            assert!(lines.contains(wanted), "{level}: {wanted} in {lines}");
        }
        // Rust does not say which registers an enum takes, so only an optimised build's locations lead past one.
        assert!(
            lines.ends_with("last=700) = 716") || level.ends_with('0') && lines.ends_with("last=?) = 716"),
            "{lines}"
        );
    }
}
