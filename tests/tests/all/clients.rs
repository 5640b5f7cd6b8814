//! What a C client can ask about an event, and when its subscription is refused.

use inject_tests::*;

#[test]
fn a_callback_gets_call_stacks_and_the_sizes_of_frees() {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/client_details.cpp", "agent");
    assert_eq!(sandbox.command(&["./client_details"]).run().quiet(), "ok\n");
    assert_eq!(sandbox.record(&["./client_details"]), "ok\n");
}

#[test]
fn a_late_subscription_is_refused_only_if_free_cannot_be_patched() {
    let sandbox = Sandbox::with(&["programs/no_writable_code.c"]);
    sandbox.build_against("programs/late_client.c", "agent");
    assert_eq!(sandbox.command(&["./late_client"]).run().quiet(), "freed\nfreed\n");
    let refused = sandbox.command(&["./no_writable_code", "./late_client"]).run().success();
    assert_eq!(refused.stdout, "refused\nrefused\n");
    assert!(refused.stderr.contains("cannot subscribe: free in "), "{refused:?}");
}

#[test]
#[ignore = "needs jemalloc, mimalloc and tcmalloc: scripts/test runs it"]
fn a_late_subscription_works_with_other_allocators() {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/late_client.c", "agent");
    let run = |library| sandbox.command(&["./late_client"]).env("LD_PRELOAD", library).run();
    let outcomes = ["libjemalloc.so.2", "libmimalloc.so.2", "libtcmalloc.so.4"].map(run);
    assert!(outcomes.iter().all(|outcome| outcome.stdout == "freed\nfreed\n"), "{outcomes:#?}");
}
