//! `libagent_ucm.so` beside UCX's libucm.

use std::process::Command;

use inject_tests::*;

/// The oldest and the latest that `libagent_ucm.so` stands in for.
const VERSIONS: [&str; 2] = ["ucx-1.12", "ucx-1.22"];

/// Builds a client against the headers and libraries of a version of UCX.
fn build_for(sandbox: &Sandbox, version: &str, file: &str, more: &[&str]) {
    let [headers, libraries] = ["include", "lib"].map(|folder| toolchain(&format!("{version}/{folder}")));
    let run_path = format!("-Wl,--no-as-needed,--enable-new-dtags,-rpath,{libraries}");
    let mut flags = vec!["-isystem", &headers, "-L", &libraries, &run_path, "-lucm", "-lucs"];
    flags.extend((version != VERSIONS[0]).then_some("-DHAS_NEW_ADDRESS"));
    sandbox.build(file, &[&flags, more].concat());
}

/// A command in which `libagent_ucm.so` comes before libucm, for libucs too.
fn with_ours(sandbox: &Sandbox, words: &[&str]) -> Command {
    let mut command = sandbox.command(words);
    command.env("LD_PRELOAD", release("libagent_ucm.so"));
    command
}

#[test]
#[ignore = "needs UCX: scripts/test runs it"]
fn one_client_gets_the_same_callbacks_from_both() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/ucm_log.c", &["-Wl,--no-as-needed", "-lucm", "-lucs"]);
    let theirs = sandbox.command(&["./ucm_log"]).run().quiet();
    assert!(theirs.lines().count() > 80, "{theirs}");
    sandbox.build_against("programs/ucm_log.c", "agent_ucm");
    assert_eq!(sandbox.command(&["./ucm_log"]).run().quiet(), theirs);
    assert_eq!(sandbox.record(&["./ucm_log"]), theirs);
}

#[test]
#[ignore = "needs two versions of UCX: scripts/test runs it"]
fn it_stands_in_under_an_old_and_a_current_libucs() {
    for version in VERSIONS {
        let sandbox = Sandbox::default();
        build_for(&sandbox, version, "programs/ucm_log.c", &[]);
        let theirs = sandbox.command(&["./ucm_log"]).run().quiet();
        assert_eq!(theirs.contains("onto 30"), version != VERSIONS[0]);
        assert_eq!(with_ours(&sandbox, &["./ucm_log"]).run().quiet(), theirs, "{version}");

        let libucs = toolchain(&format!("{version}/lib/libucs.so.0"));
        let ours = release("libagent_ucm.so");
        let names = "grep -o 'ucm_.*' | sort";
        let missing =
            format!("diff <(nm -Du {libucs} | {names}) <(nm -D --defined-only {ours:?} | {names}) | grep '^<'");
        assert_eq!(sandbox.shell(&missing).run().stdout, "", "{version}");
    }
}

#[test]
#[ignore = "needs two versions of UCX: scripts/test runs it"]
fn the_options_work_in_either_layout_and_reloc_mode_still_tells_of_a_free() {
    for version in VERSIONS {
        let sandbox = Sandbox::default();
        let [headers, ours] = [toolchain(&format!("{version}/include")), release("").display().to_string()];
        sandbox.build("programs/ucm_cache.c", &["-isystem", &headers, "-L", &ours, "-Wl,-rpath", &ours, "-lagent_ucm"]);
        for mode in ["bistro", " Reloc"] {
            assert_eq!(sandbox.command(&["./ucm_cache"]).env("UCX_MEM_MMAP_HOOK_MODE", mode).run().quiet(), "heard\n");
        }
        assert_eq!(sandbox.command(&["./ucm_cache", "off"]).run().quiet(), "refused\n");
    }
}

#[test]
#[ignore = "needs two versions of UCX and AMD's headers: scripts/test runs it"]
fn gpu_memory_has_the_types_of_the_clients_version_and_what_exists_is_told_first() {
    for version in VERSIONS {
        let sandbox = Sandbox::default();
        let hip = ["-isystem", &toolchain("debian-13/hip/usr/include"), "-L.", "-Wl,-rpath,$ORIGIN"];
        sandbox.build("cuda/libamdhip64.c", &hip);
        build_for(&sandbox, version, "programs/ucm_gpu.c", &[&hip[..], &["-lamdhip64"]].concat());
        let heard = with_ours(&sandbox, &["./ucm_gpu"]).run().success().stderr;
        assert_eq!(heard, "existing\nalloc 1000 rocm\nfree 1000 rocm\nalloc 2000 rocm-managed\n", "{version}");
    }
}

#[test]
#[ignore = "needs UCX's headers: scripts/test runs it"]
fn it_reads_ucxs_spelling_of_the_settings() {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/ucm_log.c", "agent_ucm");
    for (name, value) in
        [("UCX_MEM_MMAP_HOOK_MODE", " None"), ("UCX_MEM_EVENTS", "No"), ("INJECT_MMAP_HOOK_MODE", "none")]
    {
        assert_eq!(sandbox.command(&["./ucm_log"]).env(name, value).run().stdout, "status -22\n");
    }
    sandbox
        .command(&["./ucm_log"])
        .env("UCX_MEM_MMAP_HOOK_MODE", "fast")
        .run()
        .says(0, "UCX_MEM_MMAP_HOOK_MODE cannot be");
}

#[test]
#[ignore = "needs UCX's headers: scripts/test runs it"]
fn a_handler_for_sbrk_is_told_the_distance_and_the_old_break() {
    let sandbox = Sandbox::default();
    let folder = release("").display().to_string();
    sandbox.build(
        "programs/ucm_log.c",
        &["-DCALLS=UCM_EVENT_SBRK", "-L", &folder, &format!("-Wl,-rpath,{folder}"), "-lagent_ucm"],
    );
    let log = sandbox.command(&["./ucm_log"]).run().quiet();
    let calls: Vec<_> = log.lines().filter_map(|line| line.strip_prefix("  late 0x20 ")).collect();
    assert_eq!(calls, ["0 16384", "4 -4096", "1 4096"]);
}
