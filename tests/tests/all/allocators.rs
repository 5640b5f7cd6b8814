//! Allocators other than glibc's, preloaded or linked in.

use inject_tests::*;

use crate::heap::check_every_call;

/// Checks an allocator preloaded as `library`, and linked with each of `links`. `own` names its own malloc and free.
fn check(library: &str, links: &[&[&str]], own: [&str; 2]) {
    let sandbox = Sandbox::with(&["programs/every_call.cpp", "programs/own_entry_points.c", "programs/leaks.c"]);
    let both = format!("{library}:{}", release("libagent.so").display());
    for (mode, preload) in [(Mode::Launcher, library), (Mode::Preload, &both)] {
        let run = |words: &[&str]| sandbox.traced(mode, words).env("LD_PRELOAD", preload).run().quiet();
        check_every_call(&sandbox, &run(&["./every_call"]), false);
        run(&["./own_entry_points", own[0], own[1]]);
        let made = sandbox.marked("alloc", 7201);
        assert_eq!(made.len(), 1);
        let events = sandbox.events(&format!("\"heap\",\"addr\":{}", made[0]["addr"]));
        assert_eq!(events.last().unwrap()["kind"], "free");
        assert_eq!(sandbox.exact_summary()["mapped"]["peak_bytes"], 0);
        run(&["./leaks"]);
        assert_eq!(sandbox.exact_summary()["mapped"]["leaked_bytes"], 9 << 20);
    }
    for flags in links {
        sandbox.build("programs/every_call.cpp", flags);
        check_every_call(&sandbox, &sandbox.record(&["./every_call"]), false);
    }
}

#[test]
#[ignore = "needs jemalloc: scripts/test runs it"]
fn jemalloc() {
    check("libjemalloc.so.2", &[&["-ljemalloc"], &["-l:libjemalloc_pic.a"]], ["mallocx", "dallocx"]);
}

#[test]
#[ignore = "needs mimalloc: scripts/test runs it"]
fn mimalloc() {
    check("libmimalloc.so.2", &[&["-lmimalloc"]], ["mi_malloc", "mi_free"]);
}

#[test]
#[ignore = "needs tcmalloc: scripts/test runs it"]
fn tcmalloc() {
    check("libtcmalloc.so.4", &[&["-ltcmalloc"], &["-l:libtcmalloc_minimal.a"]], ["tc_malloc", "tc_free"]);
}
