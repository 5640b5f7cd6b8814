//! Function entries and exits.

use std::collections::{BTreeMap, HashMap};

use inject_tests::*;
use serde_json::Value;

#[track_caller]
fn record(sandbox: &Sandbox, options: &[&str], words: &[&str]) -> String {
    sandbox.launch(&[options, words].concat()).run().quiet()
}

fn row<'a>(summary: &'a Value, name: &str) -> &'a Value {
    items(&summary["functions"]).iter().find(|row| row["name"] == name).unwrap_or(&Value::Null)
}

#[track_caller]
fn calls<const N: usize>(sandbox: &Sandbox, names: [&str; N]) -> [u64; N] {
    let summary = sandbox.exact_summary();
    names.map(|name| row(&summary, name)["calls"].as_u64().unwrap_or(0))
}

/// The replay's lines, without their durations and threads.
fn replay_lines(sandbox: &Sandbox, options: &[&str]) -> Vec<String> {
    let text = sandbox.report(&[&["--format", "replay"], options].concat());
    text.lines().skip(1).map(|line| line.split_once("| ").unwrap().1.to_owned()).collect()
}

/// Asserts that each function has as many exits as entries.
#[track_caller]
fn assert_balanced(sandbox: &Sandbox) {
    let mut open = HashMap::<_, i64>::new();
    for line in sandbox.report(&["--format", "jsonl"]).lines() {
        if let Some((_, name)) = line.split_once(r#","function":"#) {
            *open.entry(name.to_owned()).or_default() += if line.starts_with(r#"{"kind":"enter""#) { 1 } else { -1 };
        }
    }
    assert!(!open.is_empty() && open.values().all(|&count| count == 0), "{open:?}");
}

fn target_arch() -> String {
    emulated().unwrap_or(std::env::consts::ARCH.into())
}

/// Checks the counts of calls under each set of flags that changes how a function begins.
fn check_every_build(compiler: &str) {
    let sandbox = Sandbox::default();
    let file = source("workloads/calls.c");
    let own = if target_arch() == "x86_64" {
        ["-fcf-protection", "-pg -mfentry"]
    } else {
        ["-mbranch-protection=standard", "-mbranch-protection=pac-ret+leaf+b-key"]
    };
    let common = [
        "",
        "-O0",
        "-no-pie -fno-plt",
        "-pg",
        "-finstrument-functions",
        "-fpatchable-function-entry=5",
        "-fpatchable-function-entry=7,2",
    ];
    for flags in common.iter().chain(&own) {
        let alone =
            sandbox.shell(&format!("{compiler} -O2 {flags} \"$0\" -o calls; ./calls 1000")).arg(&file).run().success();
        assert_eq!(record(&sandbox, &["-F", "*"], &["./calls", "1000"]), alone.stdout);
        assert_eq!(calls(&sandbox, ["main", "step", "leaf", "printf"]), [1, 1000, 2000, 1], "{compiler} {flags}");
    }
}

#[test]
fn every_build_by_gcc_gives_exact_counts() {
    check_every_build(&emulated().map_or("gcc".into(), |arch| format!("{arch}-linux-gnu-gcc")));
}

#[test]
#[ignore = "needs clang: scripts/test runs it"]
fn every_build_by_clang_gives_exact_counts() {
    // clang does not know the attribute `noipa`, so it needs `-fno-inline` and would warn.
    check_every_build(&format!("clang --target={}-linux-gnu -fno-inline -w", target_arch()));
}

#[test]
fn a_bare_preload_takes_the_globs_from_its_variables() {
    let sandbox = Sandbox::with(&["workloads/calls.c"]);
    let mut command = sandbox.traced(Mode::Preload, &["./calls", "100000"]);
    command.env("INJECT_FUNCTION", " l*f , st?p,main\r").env("INJECT_NOT_FUNCTION", "step").run().quiet();
    assert_eq!(calls(&sandbox, ["main", "step", "leaf", "printf"]), [1, 0, 200_000, 0]);
}

#[test]
fn a_rust_program_is_counted_through_its_panics() {
    let sandbox = Sandbox::default();
    sandbox.command(&["rustc", "-O", source("programs/calls.rs").to_str().unwrap()]).run().quiet();
    for glob in ["calls::*", "*"] {
        assert_eq!(record(&sandbox, &["-F", glob], &["./calls"]), "10\n");
        assert_eq!(calls(&sandbox, ["calls::step", "calls::leaf"]), [1000, 1980]);
        assert_eq!(
            replay_lines(&sandbox, &[]).iter().filter(|line| line.ends_with("calls::step, unwound")).count(),
            10
        );
        assert_balanced(&sandbox);
    }
}

#[test]
fn libraries_are_traced_at_their_imports_and_inside_even_when_stripped() {
    let sandbox = Sandbox::with(&["programs/libplugin.c", "programs/opens_plugin.c"]);
    let counts = |globs: &[&str]| {
        record(&sandbox, &globs.iter().flat_map(|glob| ["-F", glob]).collect::<Vec<_>>(), &["./opens_plugin"]);
        calls(&sandbox, ["MPI_Outer", "inner"])
    };
    assert_eq!(counts(&["libplugin!*"]), [2, 4]);
    for binding in ["-Wl,-z,lazy", "-Wl,-z,now", "-fno-plt"] {
        sandbox.build("programs/opens_plugin.c", &["-DLINKED", "-s", binding, "-L.", "-lplugin", "-Wl,-rpath,$ORIGIN"]);
        assert_eq!([counts(&["MPI_*"]), counts(&["MPI_*", "libplugin.so!*"])], [[2, 0], [2, 4]]);
    }
    sandbox.build("programs/libplugin.c", &["-s"]);
    assert_eq!(counts(&["libplugin!*"]), [2, 0]);
}

#[test]
fn calls_that_do_not_return_leave_the_program_whole_and_the_trace_balanced() {
    let sandbox = Sandbox::with(&["programs/control_flow.cpp"]);
    for (way, names, expected) in [
        ("exceptions", ["thrower", "after"], [50, 10]),
        ("jumps", ["jumper", "after"], [50, 10]),
        ("cancellation", ["cancelled", "sleeper"], [1, 1]),
        ("tail_calls", ["even", "odd"], [1_000_001, 1_000_000]),
        ("recursion", ["descend", "malloc"], [20_001, 1]),
        ("coroutines", ["yield_now", "resume"], [9, 10]),
        ("signatures", ["many", "sum"], [3, 3]),
    ] {
        assert_eq!(record(&sandbox, &["-F", "*"], &["./control_flow", way]), "ok\n");
        assert_eq!(calls(&sandbox, names), expected, "{way}");
        if ["exceptions", "jumps"].contains(&way) {
            let lines = replay_lines(&sandbox, &[]);
            let depth = |line: &String| line.len() - line.trim_start().len();
            let within = lines.iter().find(|line| line.ends_with(&format!("{way} {{"))).map(depth).unwrap() + 2;
            assert!(lines.iter().filter(|line| line.ends_with(" after")).all(|line| depth(line) == within));
            assert_eq!(lines.iter().filter(|line| line.ends_with(&format!("{}, unwound", names[0]))).count(), 50);
        }
        if way != "tail_calls" {
            assert_balanced(&sandbox);
        }
    }
}

#[test]
fn signal_handlers_may_interrupt_a_hook_anywhere() {
    let sandbox = Sandbox::with(&["programs/control_flow.cpp"]);
    let printed = record(&sandbox, &["-F", "*"], &["./control_flow", "signals"]);
    let [work, ticks] = calls(&sandbox, ["work", "tick"]);
    assert_eq!(printed, format!("{work} {ticks}\nok\n"));
}

#[test]
fn allocation_stacks_are_the_same_through_traced_frames() {
    let sandbox = Sandbox::with(&["programs/control_flow.cpp"]);
    let [plain, traced] = [&[][..], &["-F", "*"]].map(|options| {
        record(&sandbox, options, &["./control_flow", "exceptions"]);
        Vec::from_iter(sandbox.events("\"alloc\"").into_iter().map(|event| event["stack"].clone()))
    });
    assert!(plain.len() > 20 && plain == traced);
}

#[test]
fn the_report_has_the_open_calls_of_each_thread_at_a_death() {
    let sandbox = Sandbox::with(&["programs/control_flow.cpp"]);
    assert_eq!(sandbox.launch(&["-F", "*", "-N", "p*", "./control_flow", "death"]).run().status, 137);
    let summary = sandbox.exact_summary();
    let names =
        |thread: &Value| Vec::from_iter(items(&thread["calls"]).iter().take(4).map(|call| call["name"].clone()));
    let threads = Vec::from_iter(items(&summary["processes"][0]["open_calls"]).iter().map(names));
    assert!(
        threads.len() == 2 && threads.contains(&["raise", "crash", "death", "main"].map(Value::from).to_vec()),
        "{threads:?}"
    );
    assert!(threads.contains(&["sleeper", "cancelled"].map(Value::from).to_vec()), "{threads:?}");
    assert!(sandbox.report(&[]).split_once("OPEN CALLS").unwrap().1.contains("  sleeper\n"));
}

#[test]
fn the_table_and_the_replay_put_time_and_memory_where_they_belong() {
    let sandbox = Sandbox::with(&["programs/regions.c"]);
    assert_eq!(sandbox.command(&["./regions"]).run().quiet(), "ok\n");
    record(&sandbox, &["--events", "heap", "-F", "outer,quick,allocating,slow"], &["./regions"]);
    let summary = sandbox.exact_summary();
    let figures = |name| ["total_ns", "self_ns", "bytes_allocated"].map(|field| integer(&row(&summary, name)[field]));
    let [region, outer, quick, allocating, slow] = ["set up", "outer", "quick", "allocating", "slow"].map(figures);
    assert!(slow[0] >= 299_000_000 && slow[0] == slow[1]);
    assert_eq!((outer[0], region[0]), (outer[1] + quick[0] + allocating[0] + slow[0], region[1] + outer[0]));
    assert_eq!([region, outer, quick, allocating, slow].map(|row| row[2]), [7003, 7003, 0, 7003, 0]);
    let pid = summary["processes"][0]["pid"].to_string();
    let block = &sandbox.marked("alloc", 7003)[0]["addr"];
    let event = format!("      - alloc malloc {} size 7003", block.as_str().unwrap());
    let expected = [
        "set up {",
        "  outer {",
        "    quick",
        "    allocating {",
        &event,
        "    } allocating",
        "    slow",
        "  } outer",
        "} set up",
    ];
    assert_eq!(replay_lines(&sandbox, &["--thread", &pid])[..9], expected);
    assert!(sandbox.report(&[]).contains("6.8 KiB  allocating\n"));
}

#[test]
fn depth_and_duration_limits_leave_calls_out() {
    let sandbox = Sandbox::with(&["programs/regions.c"]);
    let names = ["set up", "outer", "quick", "allocating", "slow"];
    for (limit, expected) in [("--call-depth=2", [1, 1, 0, 0, 0]), ("--min-duration=250 MS", [1, 1, 0, 1, 1])] {
        record(&sandbox, &[limit, "-F", "outer,quick,allocating,slow"], &["./regions"]);
        assert_eq!(calls(&sandbox, names), expected);
        assert_balanced(&sandbox);
    }
}

#[test]
fn recording_is_turned_off_and_on_by_the_program_and_by_a_signal() {
    let sandbox = Sandbox::with(&["programs/regions.c"]);
    record(&sandbox, &["--set", "toggle_signal=usr1", "-F", "hidden,shown,quick"], &["./regions", "signal"]);
    assert_eq!(calls(&sandbox, ["quick", "hidden", "shown"]), [1, 0, 3]);
    record(&sandbox, &["--set", "record_calls=no", "-F", "hidden,shown,quick"], &["./regions"]);
    assert_eq!(calls(&sandbox, ["quick", "hidden", "shown"]), [0, 0, 1]);
}

#[test]
fn what_is_not_hooked_is_named_and_a_glob_that_matches_nothing_is_a_warning() {
    let sandbox = Sandbox::with(&["programs/control_flow.cpp"]);
    sandbox
        .launch(&["-F", "*jmp", "-F", "nothing*", "./control_flow", "jumps"])
        .run()
        .says(0, "no function matches \"nothing*\"");
    let summary = sandbox.exact_summary();
    let [unhooked] = items(&summary["unhooked_functions"]) else { panic!("{summary}") };
    assert_eq!([&unhooked["name"], &unhooked["reason"]], ["_setjmp", "it returns twice"]);
    assert!(sandbox.report(&[]).ends_with("it returns twice:\n      _setjmp in control_flow\n"));
    let brief = sandbox.command(&["inject-run", "-F", "*jmp", "./control_flow", "jumps"]).run().success().stderr;
    assert!(brief.contains("10 calls of 1 function; 1 hooked, and 1 that could not be"), "{brief}");
    sandbox.launch(&["-F", "[a-", "true"]).run().says(125, "FUNCTION cannot be \"[a-\"");
}

#[test]
#[ignore = "needs SQLite and Python: scripts/test runs it"]
fn large_programs_work_with_nearly_all_their_functions_traced() {
    let sandbox = Sandbox::default();
    let query = "with n(i) as (select 1 union all select i + 1 from n limit 2000) select count(distinct hex(i * i % 97)) from n";
    let script = "import json, re; print(json.dumps(sorted(re.findall('[a-z]+', open('/etc/passwd').read()))))";
    for (glob, words) in [("libsqlite3!*", ["sqlite3", ":memory:", query]), ("*", ["/usr/bin/python3", "-c", script])] {
        assert_eq!(record(&sandbox, &["-F", glob], &words), sandbox.command(&words).run().quiet());
        let summary = sandbox.exact_summary();
        let hooked = integer(&summary["hooked_functions"]);
        let unhooked = items(&summary["unhooked_functions"]).len() as u64;
        eprintln!("{}: {hooked} hooked, and {unhooked} not", words[0]);
        assert!(hooked > 1000 && unhooked * 49 <= hooked && items(&summary["functions"]).len() > 200);
    }
}

#[test]
fn vampirtrace_hooks_are_called_in_order_and_balanced() {
    let sandbox = Sandbox::with(&["programs/regions.c", "programs/libvampir.c", "programs/libplugin.c"]);
    let hooks = ["--set", "VT_HOOKS=libvampir.so", "--set", "VT_HOOKS_PREFIX=adapt_vt_ext"];
    let log = |words: &[&str]| {
        sandbox.launch(&[&hooks, words].concat()).run().success().stderr.replace("ffffffff ffffffff ffffffff ", "")
    };
    let expected = "open, 0 define main Application 2, 0 enter main, 0 define set up Application 4, 0 enter set up, 0 exit, \
        0 off, 1 define shown Application 2, 1 enter shown, 1 exit, 0 on, 0 off, 2 enter shown, 2 exit, 0 on, 0 enter shown, 0 exit, \
        reset, 0 define shown Application 2, 0 enter shown, 0 exit, close_on_signal, 0 exit, close";
    assert_eq!(log(&["-F", "main,shown", "./regions", "fork"]).trim_end().replace('\n', ", "), expected);
    sandbox.build("programs/opens_plugin.c", &[]);
    assert!(log(&["-F", "libplugin!MPI_*", "./opens_plugin"]).contains("0 define MPI_Outer MPI 8\n"));

    sandbox.launch(&[hooks[0], hooks[1], "./regions"]).run().says(125, "\"vt_api_hooks\"");
    let variables = BTreeMap::from([("INJECT_VT_HOOKS", "libvampir.so"), ("INJECT_VT_HOOKS_PREFIX", "other")]);
    sandbox.traced(Mode::Preload, &["./regions"]).envs(variables).run().says(0, "other_");
}

#[test]
fn a_library_of_hooks_is_found_by_its_name_and_replaces_functions_as_libadapt_does() {
    let sandbox = Sandbox::with(&["programs/libvampir.c"]);
    sandbox.build("programs/dynamic_threads.c", &["-fopenmp"]);
    sandbox.shell("mkdir lib; mv libvampir.so lib/libadapt.so").run().quiet();
    assert_eq!(sandbox.command(&["./dynamic_threads"]).run().quiet(), "0\n");
    let hooks =
        ["-F", "*", "--set", "VT_HOOKS=libadapt.so", "--set", "VT_HOOKS_PREFIX=adapt_vt_ext", "./dynamic_threads"];
    let outcome = sandbox.launch(&hooks).env("LD_LIBRARY_PATH", "/nowhere:lib").run().success();
    assert!(outcome.stdout == "1\n" && outcome.stderr.contains("0 enter main"), "{outcome:?}");
}

#[test]
fn rust_attaches_to_a_function_and_replaces_it_with_or_without_a_trace() {
    let sandbox = Sandbox::default();
    let example = release("examples/attach");
    let expected = "widths 3, areas 12\nwidths 6, areas 24\nreplaced: 30\nrestored: 12\nno function matches \"no_such_function\"\n";
    assert_eq!(sandbox.command(&[&example]).run().quiet(), expected);
    assert_eq!(record(&sandbox, &["-F", "attach::area"], &[example.to_str().unwrap()]), expected);
    assert_eq!(calls(&sandbox, ["attach::area", "the example"]), [6, 1]);
}

#[test]
fn first_instructions_that_depend_on_their_address_are_moved() {
    let sandbox = Sandbox::with(&["programs/first_instructions.c"]);
    let names = sandbox.launch(&["-F", "first_*", "./first_instructions"]).run().quiet();
    let summary = sandbox.exact_summary();
    assert!(names.lines().count() >= 7);
    for name in names.lines() {
        assert_eq!(row(&summary, name)["calls"], 2, "{name}: {}", summary["unhooked_functions"]);
    }
}
