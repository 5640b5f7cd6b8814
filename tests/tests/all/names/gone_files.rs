//! Names do not depend on a file's still being at its path.

use std::fs;

use inject_tests::*;

use super::{TABLE, allocation, calls, functions};

#[test]
fn a_library_that_was_deleted_or_loaded_from_memory_has_names() {
    let sandbox = Sandbox::with(&["programs/names/opens_tree.c"]);
    for mode in MODES {
        for way in ["deleted", "memory"] {
            sandbox.build("programs/names/libtree.c", &[]);
            sandbox.traced(mode, &["./opens_tree", way]).run().quiet();
            assert_eq!(
                functions(&allocation(&sandbox, 7001, &[])),
                ["advance", "build_tree", "main"],
                "{mode:?} {way}"
            );
        }
    }
}

#[test]
fn a_program_that_was_rebuilt_has_its_old_names_and_lines() {
    let sandbox = Sandbox::default();
    for mode in MODES {
        sandbox.build("programs/names/table.c", &[]);
        sandbox.traced(mode, &["./table"]).run().quiet();
        let before = allocation(&sandbox, 7001, &[]);
        sandbox.build("programs/names/table.c", &["-O0", "-Dmake_entry=other"]);
        assert_eq!(allocation(&sandbox, 7001, &[]), before);
        assert_eq!(functions(&before), TABLE);
    }
}

#[test]
fn a_program_that_is_started_through_the_loader_has_names_and_can_be_traced() {
    let sandbox = Sandbox::with(&["programs/names/table.c"]);
    let loader = sandbox.shell("readelf -lW table | grep -o '/[^ ]*ld-linux[^]]*'").run().quiet();
    sandbox.launch(&["-F", "make_entry", loader.trim(), "./table"]).run().quiet();
    assert_eq!(functions(&allocation(&sandbox, 7001, &[])), TABLE);
    assert_eq!(calls(&sandbox), [("make_entry".into(), 3)]);
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_program_of_a_container_that_has_gone_has_names() {
    let sandbox = Sandbox::with(&["programs/names/table.c"]);
    let inside = "mount -t tmpfs none private; mv table private; exec private/table";
    sandbox
        .root_shell(&format!("mkdir private; inject-run -q -o trace unshare --mount sh -ec '{inside}'"))
        .run()
        .quiet();
    assert!(!sandbox.path("private/table").exists());
    assert_eq!(functions(&allocation(&sandbox, 7001, &[])), TABLE);
}

#[test]
fn a_packed_trace_needs_no_other_file() {
    for options in [&[][..], &["--aggregate"]] {
        let sandbox = Sandbox::with(&["programs/names/table.c"]);
        sandbox.launch(&[options, &["--set", "SAVE_SYMBOLS=no", "./table"]].concat()).run().quiet();
        let before = sandbox.summary()["stacks"].clone();
        assert_eq!(functions(&before[0]), TABLE);
        let pack = || sandbox.command(&["inject-report", "trace", "--pack", "-o", "packed"]).run();
        pack().quiet();
        pack().says(1, "not empty");
        fs::remove_file(sandbox.path("table")).unwrap();
        assert_ne!(sandbox.summary()["stacks"], before);
        sandbox.shell("rm -r trace; mv packed trace").run().quiet();
        assert_eq!(sandbox.summary()["stacks"], before);
    }
}
