//! What `inject-run` leaves to the program, and what it adds.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use inject_tests::*;

#[test]
fn input_output_and_status_are_the_programs() {
    let outcome = Sandbox::default().shell("echo in | inject-run -q sh -c 'cat; echo err >&2; exit 3' -q --help").run();
    assert_eq!(outcome, Outcome { status: 3, stdout: "in\n".into(), stderr: "err\n".into() });
}

#[test]
fn the_program_starts_in_the_state_that_it_would_alone() {
    let sandbox = Sandbox::default();
    let commands = ["env", "grep -E ^Sig(Blk|Ign|Cgt) /proc/self/status", "ls /proc/self/fd"];
    for (command, preload) in commands.into_iter().zip(["LD_PRELOAD=libm.so.6", "", ""]) {
        let state = |launcher: &str| {
            let script = format!(
                "env --ignore-signal=CHLD,PIPE,HUP --block-signal=USR1 Z=1 {preload} A=2 {launcher} $0 <&- 7</"
            );
            sandbox.shell(&script).arg(command).run().quiet()
        };
        assert_eq!(state("inject-run -q"), state(""));
    }
}

#[test]
fn a_preload_that_is_already_set_is_loaded_too() {
    let sandbox = Sandbox::default();
    let mut command = sandbox.traced(Mode::Launcher, &["sh", "-c", "cat /proc/self/maps"]);
    let maps = command.env("LD_PRELOAD", "libBrokenLocale.so.1").run().quiet();
    assert!(maps.contains("libBrokenLocale") && maps.contains("libagent.so"));
}

#[test]
fn a_reader_sees_the_end_of_output_when_the_program_closes_it() {
    let script = "inject-run -q sh -c 'exec >&- 3>&-; until [ -e seen ]; do sleep 0.01; done' 3>&1 | (cat; touch seen)";
    Sandbox::default().shell(script).run().quiet();
}

#[test]
fn the_summary_names_the_leak_and_a_command_that_works() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let folder = OsStr::from_bytes(b"-a b:c'$(d)\xff\x1b");
    fs::create_dir(sandbox.path(folder)).unwrap();
    let program = std::path::Path::new(".").join(folder).join("leaks");
    fs::rename(sandbox.path("leaks"), sandbox.path(&program)).unwrap();
    let output = [OsStr::new("--output="), folder, OsStr::new("/new/trace")].join(OsStr::new(""));
    let mut command = sandbox.command(&["inject-run".as_ref(), output.as_os_str(), program.as_os_str()]);
    let summary = command.run().success().stderr;
    assert!(summary.contains("peak 47.7 MiB, still held 2.9 MiB in 30 blocks, 31 allocations"), "{summary}");
    assert!(summary.contains("47.7 MiB at the peak: spike at "), "{summary}");
    assert!(summary.contains("2.9 MiB still held: make_record at "), "{summary}");
    assert!(summary.lines().count() < 12 && !summary.contains('\x1b'), "{summary}");
    let next = summary.lines().last().unwrap().split_once("run: ").unwrap().1;
    assert!(sandbox.shell(next).run().quiet().contains("lose_records"));
}

#[test]
fn the_default_folder_is_named_after_the_program() {
    let sandbox = Sandbox::default();
    sandbox.shell("inject-run -q /bin/true; inject-report inject.true.[0-9]*").run().quiet();
    let bare = sandbox
        .shell("LD_PRELOAD=$(inject-run --agent-path) /bin/echo hello; inject-report inject.echo.[0-9]* -o text 2>warnings")
        .run();
    assert_eq!(bare.stdout, "hello\n");
    bare.says(0, "recording into \"inject.echo.");
}

#[test]
fn the_events_flag_picks_families() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    for (list, kinds) in
        [("heap", &["alloc", "free"][..]), (" Map, MODULE", &["load", "map", "protect", "unmap"]), ("none", &[])]
    {
        sandbox
            .command(&["inject-run", "-qo", "trace", "--overwrite", "--events", list, "./leaks"])
            .env("INJECT_EVENTS", "all")
            .run()
            .quiet();
        let seen: BTreeSet<_> =
            sandbox.events("").iter().map(|event| event["kind"].as_str().unwrap().to_owned()).collect();
        assert_eq!(Vec::from_iter(seen), kinds);
    }
}

#[test]
fn print_shows_every_event_while_the_program_runs() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let mut run = sandbox.shell("inject-run -q -o trace --print --set events=heap ./patient 2>&1").start();
    run.wait_for("size 7701");
    fs::write(sandbox.path("go"), "").unwrap();
    let printed = run.finish().quiet().matches("] alloc ").count();
    assert_eq!(sandbox.exact_summary()["heap"]["allocations"], printed);
}

#[test]
fn the_ranks_of_one_job_share_a_folder() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let job = "export SLURM_JOB_ID=5 SLURM_STEP_ID=0; for rank in 0 1 2 3; do SLURM_PROCID=$rank inject-run -o trace ./leaks & done; wait";
    sandbox.shell(job).run().says(0, "inject-report trace");
    let ranks: BTreeSet<_> =
        items(&sandbox.exact_summary()["processes"]).iter().map(|row| integer(&row["rank"])).collect();
    assert_eq!(ranks, BTreeSet::from([0, 1, 2, 3]));
    sandbox.shell("SLURM_JOB_ID=5 SLURM_STEP_ID=1 inject-run -o trace ./leaks").run().says(125, "another run");
}
