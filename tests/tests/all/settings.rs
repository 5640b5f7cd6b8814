//! What each setting changes, and what `inject-info` says.

use std::fs;

use inject_tests::*;
use serde_json::{Value, json};

fn with_program() -> Sandbox {
    Sandbox::with(&["programs/settings.cpp"])
}

#[track_caller]
fn run_with(sandbox: &Sandbox, setting: &str, what: &str) -> String {
    sandbox.launch(&["--set", setting, "./settings", what]).run().quiet().trim().into()
}

#[test]
fn the_reference_page_is_the_table() {
    let table = Sandbox::default().command(&["inject-info", "--markdown"]).run().quiet();
    let page = fs::read_to_string(source("../docs/settings.md")).unwrap();
    assert_eq!(page[page.find("| Setting |").unwrap()..], table, "inject-info --markdown prints the table");
}

/// Checks each pair of an allocator to preload, which is empty for glibc's, and an alignment.
fn check_alignment(cases: &[(&str, u32)]) {
    let sandbox = with_program();
    assert_eq!(run_with(&sandbox, "ALLOC_ALIGN=16", "align"), "16");
    let plain = sandbox.exact_summary()["heap"].clone();
    for (allocator, align) in cases {
        let mut command = sandbox.launch(&["--set", &format!("alloc_align={align}"), "./settings", "align"]);
        assert_eq!(command.env("LD_PRELOAD", allocator).run().quiet(), format!("{align}\n"));
        let heap = sandbox.exact_summary()["heap"].clone();
        assert!(heap == plain || !allocator.is_empty(), "{heap} {plain}");
    }
}

#[test]
fn every_block_has_the_least_alignment_and_the_size_that_was_asked_for() {
    check_alignment(&[("", 256), ("", 8192)]);
}

#[test]
#[ignore = "needs jemalloc and tcmalloc: scripts/test runs it"]
fn blocks_of_other_allocators_have_the_least_alignment() {
    check_alignment(&[("libjemalloc.so.2", 256), ("libtcmalloc_minimal.so.4", 64)]);
}

#[test]
fn the_heap_is_caught_by_symbol_or_by_relocation_or_not_at_all() {
    let sandbox = with_program();
    for (hooks, reloc, seen) in [("y", "n", [1, 1]), ("off", " TRUE ", [1, 0]), ("no", "0", [0, 0])] {
        let mut command = sandbox.traced(Mode::Preload, &["./settings", "ways"]);
        command.env("INJECT_MALLOC_HOOKS", hooks).env("INJECT_MALLOC_RELOC", reloc).run().quiet();
        assert_eq!([7001, 7002].map(|size| sandbox.marked("alloc", size).len()), seen);
    }
    assert!(sandbox.report(&[]).contains("heap:   not recorded"));
}

#[test]
fn the_mmap_threshold_can_be_pinned() {
    let sandbox = with_program();
    assert_eq!(
        ["yes", "no"].map(|is| run_with(&sandbox, &format!("DYNAMIC_MMAP_THRESH={is}"), "threshold")),
        ["0", "1"]
    );
}

#[test]
fn a_subscribers_library_stays_loaded_unless_that_is_turned_off() {
    let sandbox = with_program();
    sandbox.build("programs/libbrief.c", &[]);
    let stays = |mode| run_with(&sandbox, &format!("MODULE_UNLOAD_PREVENT_MODE={mode}"), "unload");
    assert_eq!(["lazy", "NOW", "none"].map(stays), ["1", "1", "0"]);
}

#[test]
fn threads_past_the_ring_budget_keep_less_and_lose_nothing() {
    let sandbox = with_program();
    let run = |budget: &str| {
        let resident_kib: u64 = run_with(&sandbox, &format!("RING_BUDGET={budget}"), "threads").parse().unwrap();
        (resident_kib, sandbox.exact_summary()["lost_events"].clone())
    };
    let (ample_kib, _) = run("1/2");
    let (tight_kib, lost_events) = run("512K");
    assert!(tight_kib + 4096 < ample_kib && lost_events == 0, "{ample_kib} {tight_kib} {lost_events}");
}

#[test]
fn events_no_installs_nothing() {
    let sandbox = Sandbox::default();
    let code_outside_files = |value: &str| {
        let maps = sandbox.traced(Mode::Preload, &["cat", "/proc/self/maps"]).env("INJECT_EVENTS", value).run().quiet();
        (
            maps.lines().any(|line| line.contains("r-xp") && line.trim_end().ends_with(" 0")),
            sandbox.path("trace").exists(),
        )
    };
    assert_eq!(["Yes", "No"].map(code_outside_files), [(true, true), (false, false)]);
    sandbox.launch(&["--events", "no", "true"]).run().says(0, "ran untraced: EVENTS is no");
}

#[test]
fn odd_settings_get_a_warning_that_the_log_level_can_silence() {
    let sandbox = Sandbox::default();
    for mode in MODES {
        for (name, value, warning) in [
            ("INJECT_CUDA_RELOC", "y", "deprecated; use CUDA_HOOK_MODE"),
            ("INJECT_DLOPEN_PROCESS_RPATH", "n", "search path is always kept"),
            ("INJECT_BAKTRACE", "y", "did you mean INJECT_BACKTRACE?"),
            ("inject_stack_depth", "1", "did you mean INJECT_STACK_DEPTH?"),
            ("INJECT_LOG_LEVEL", "Info", "is recorded into"),
        ] {
            sandbox.traced(mode, &["true"]).env(name, value).run().says(0, warning);
            sandbox.traced(mode, &["true"]).env(name, value).env("INJECT_LOG_LEVEL", "error").run().quiet();
        }
        assert!(sandbox.traced(mode, &["true"]).env("INJECT_LOG_LEVEL", "debug").run().stderr.contains("libc.so.6"));
        let status = if mode == Mode::Launcher { 125 } else { 0 };
        sandbox
            .traced(mode, &["true"])
            .env("INJECT_ALLOC_ALIGN", "48")
            .run()
            .says(status, r#"ALLOC_ALIGN cannot be "48": it takes a power"#);
    }
}

#[test]
fn rank_0_alone_lists_the_settings_with_their_origins() {
    let sandbox = Sandbox::default();
    for mode in MODES {
        let list = |rank| {
            sandbox
                .traced(mode, &["sh", "-c", "env true"])
                .env("INJECT_VERBOSEENV", "y")
                .env("PMI_RANK", rank)
                .run()
                .stderr
        };
        let first = list("0");
        assert!(
            first.matches("INJECT_VERBOSEENV=y (environment)").count() == 1
                && first.contains("STACK_DEPTH=64 (default)")
        );
        assert_eq!(
            (first.contains("INJECT_OUTPUT=trace (command line)"), list("1")),
            (mode == Mode::Launcher, String::new())
        );
    }
}

#[test]
fn a_sleep_measures_as_the_system_clock_has_it_and_a_wrong_rate_is_a_warning() {
    let sandbox = with_program();
    let said = sandbox.launch(&["--set", "TSC_RATE=1.5 MHz", "./settings", "sleep"]).run().success();
    let events = sandbox.marked("alloc", 7003);
    let truth = said.stdout.trim().parse::<f64>().unwrap();
    let measured = (integer(&events[1]["time_ns"]) - integer(&events[0]["time_ns"])) as f64;
    println!("{measured} ns, and {truth} by the system clock");
    assert!((measured / truth - 1.0).abs() < 0.0005 && said.stderr.contains("TSC_RATE"), "{measured} {said:?}");
    let info: Value = serde_json::from_str(&sandbox.command(&["inject-info", "--json"]).run().quiet()).unwrap();
    let rate = format!("TSC_RATE={}", integer(&info["clock"]["rate_hz"]) / 100 * 102);
    let is_silent =
        |tolerance| sandbox.launch(&["--set", &rate, "--set", tolerance, "sleep", "0.1"]).run().stderr.is_empty();
    let has_counter = info["clock"]["source"] == "the CPU's counter";
    assert_eq!(["TSC_RATE_TOLERANCE=0.05%", "TSC_RATE_TOLERANCE=5%"].map(is_silent), [false, has_counter]);
}

#[test]
fn the_launcher_sets_limits_cpus_and_its_temporary_folder() {
    let sandbox = Sandbox::default();
    let limits = sandbox
        .shell("ulimit -Sn 100; inject-run -q --maximize-rlimits bash -c 'ulimit -Sn; ulimit -Hn'")
        .run()
        .quiet();
    assert_eq!(limits.lines().next(), limits.lines().last());
    let cpu = (0..).find(|&cpu| rustix::thread::sched_getaffinity(None).unwrap().is_set(cpu)).unwrap();
    let allowed = sandbox
        .launch(&["--bind", &format!(" {cpu} - {cpu}"), "grep", "Cpus_allowed_list", "/proc/self/status"])
        .run()
        .quiet();
    assert_eq!(allowed, format!("Cpus_allowed_list:\t{cpu}\n"));
    let refused = sandbox.launch(&["--bind", &format!("{cpu},1023"), "true"]).run();
    assert!(refused.status == 125 && refused.stderr.contains("CPU 1023"), "{refused:?}");
    for (own, folder) in [("", "usual"), ("own", "own")] {
        let mut command = sandbox.command(&["inject-run", "--agent-path"]);
        let path = command.env("XDG_CACHE_HOME", "/a b").env("TMPDIR", "usual").env("INJECT_TMPDIR", own).run().quiet();
        assert!(path.starts_with(sandbox.path(folder).to_str().unwrap()), "{path}");
    }
}

#[test]
fn info_describes_the_build_the_machine_and_the_settings_in_three_forms() {
    let sandbox = Sandbox::default();
    let info = |words: &[&str]| {
        sandbox.command(&[&["inject-info"], words].concat()).env("INJECT_SAMPLE", " 4MiB").run().quiet()
    };
    let facts: Value = serde_json::from_str(&info(&["--json", "--params"])).unwrap();
    let sample = &facts["params"]["INJECT_SAMPLE"];
    assert_eq!(
        json!([sample["type"], sample["default"], sample["value"], sample["origin"]]),
        json!(["size", "0", "4MiB", "environment"])
    );
    let lines = info(&["--parsable"]);
    for line in [
        "mechanisms:inline_patch",
        "mechanisms:system_call_patch",
        "mechanisms:relocation",
        "events:map",
        "events:function",
    ] {
        assert!(lines.contains(&format!("\n{line}:works:yes\n")), "{lines}");
    }
    assert!(info(&[]).contains(&format!("page size                {}\n", rustix::param::page_size())));
}

/// What `inject-info` says of a program that is built with these flags.
fn program_facts(flags: &[&str]) -> Value {
    let sandbox = Sandbox::default();
    sandbox.build("programs/service.c", flags);
    let facts = sandbox.command(&["inject-info", "--json", "service"]).run().quiet();
    serde_json::from_str::<Value>(&facts).unwrap()["program"].take()
}

#[test]
fn info_tells_what_a_program_has_without_running_it() {
    let plain = program_facts(&[]);
    let stripped = program_facts(&["-s"]);
    let static_build = program_facts(&["-static"]);
    assert!(integer(&plain["functions"]["patchable"]) >= 5 && plain["cuda"].is_null(), "{plain}");
    assert_eq!(json!([plain["allocator"], stripped["symbols"]["stripped"]]), json!(["libc's", true]));
    assert_eq!(
        json!([plain["tracing"]["works"], static_build["tracing"]["works"], static_build["linkage"]]),
        json!([true, false, "static"])
    );
    Sandbox::default().command(&["inject-info", "/etc/passwd"]).run().says(2, "neither an ELF program nor a script");
}

#[test]
#[ignore = "needs jemalloc: scripts/test runs it"]
fn info_names_the_allocator_of_a_stripped_program() {
    let facts = program_facts(&["-s", "-Wl,--no-as-needed", "-ljemalloc"]);
    assert_eq!(json!([facts["allocator"], facts["symbols"]["stripped"]]), json!(["jemalloc", true]));
}

/// Each command, with one of its flags.
const COMMANDS: [(&str, &str); 3] =
    [("inject-run", "--stack-depth"), ("inject-report", "--sysroot"), ("inject-info", "--parsable")];

#[test]
fn each_command_has_completions() {
    for (command, flag) in COMMANDS {
        let complete = format!(
            "COMP_WORDS=({command} --); COMP_CWORD=1; $(complete -p {command} | grep -o '_inject[^ ]*') {command} -- {command}"
        );
        let script = format!("source <({command} --completions bash); {complete}; echo ${{COMPREPLY[@]}}");
        assert!(Sandbox::default().shell(&script).run().success().stdout.contains(flag), "{command}");
    }
}

#[test]
#[ignore = "needs man: scripts/test runs it"]
fn each_command_has_a_manual_page() {
    for (command, flag) in COMMANDS {
        let page = Sandbox::default().shell(&format!("{command} --man | man -l -")).run().success().stdout;
        assert!(page.contains(flag), "{command}");
    }
}
