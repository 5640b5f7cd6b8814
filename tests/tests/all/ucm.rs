//! `libagent_ucm.so` beside UCX's libucm.

use inject_tests::*;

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
