//! The release archive, other versions of glibc, and systems on which code cannot be patched.

use inject_tests::*;

use crate::mappings::missed_ways;
use crate::probes::check_all;

fn unpacked_archive() -> Sandbox {
    let sandbox = Sandbox::default();
    let archive = format!(
        "{}/inject-{}-{}-linux.tar.gz",
        release("../dist").display(),
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH
    );
    sandbox.command(&["tar", "--strip-components=1", "-xzf", &archive]).run().success();
    sandbox
}

#[test]
#[ignore = "needs the release archive: scripts/test runs it"]
fn the_archive_needs_only_glibc_2_28_and_has_all_that_a_client_needs() {
    let sandbox = unpacked_archive();
    let files = "bin/* lib/*.so $(bin/inject-run --agent-path)";
    let newest =
        sandbox.shell(&format!("objdump -p {files} | grep -o 'GLIBC_[0-9A-Z_.]*' | sort -V | tail -1")).run().quiet();
    assert_eq!(newest, "GLIBC_2.28\n");
    assert_eq!(sandbox.shell(&format!("objdump -p {files} | grep -c 'RPATH\\|RUNPATH' || true")).run().quiet(), "0\n");
    let client = format!(
        "cc -shared -fPIC -Wl,-z,defs {:?} $(pkg-config --cflags --libs inject)",
        source("programs/libbrief.c")
    );
    let script =
        format!("{client}; ls share/man/man1/*.1 share/*/*completions*/inject-* share/zsh/*/_inject-* | wc -l");
    assert_eq!(sandbox.shell(&script).env("PKG_CONFIG_PATH", "lib/pkgconfig").run().quiet(), "12\n");
}

/// With no launcher, only the parent can say how its children died.
fn check_reaping(sandbox: Sandbox) {
    sandbox.build("programs/reaps.c", &[]);
    sandbox.traced(Mode::Preload, &["./reaps"]).run().quiet();
    let summary = sandbox.exact_summary();
    assert_eq!(items(&summary["processes"]).iter().filter(|process| process["signal"] == 9).count(), 5);
}

fn check_glibc(version: &str, early_probes: &[&str]) {
    let libraries = libraries_of(version);
    let info =
        [&loader(libraries[0].as_ref()), "--library-path", &libraries.join(":"), "bin/inject-info", "--self-test"];
    assert_eq!(unpacked_archive().command(&info).run().quiet(), "heap: ok\nmap: ok\nmodule: ok\n");
    assert_eq!(missed_ways(Sandbox::on_glibc(version), Mode::Launcher, &[("INJECT_SCAN_SYSCALLS", "all")]), [""; 0]);
    check_reaping(Sandbox::on_glibc(version));
    check_all(|| Sandbox::on_glibc(version), &[(Mode::Preload, "*")], early_probes);
}

#[test]
#[ignore = "needs glibc 2.28: scripts/test runs it"]
fn glibc_2_28_passes_the_self_test_the_unmappings_and_the_probes() {
    check_glibc("2.28", &["ctor_early", "profiled"]);
}

#[test]
#[ignore = "needs glibc 2.39: scripts/test runs it"]
fn glibc_2_39_passes_the_self_test_the_unmappings_and_the_probes() {
    check_glibc("2.39", &[]);
}

#[test]
#[ignore = "needs glibc 2.41: scripts/test runs it"]
fn glibc_2_41_passes_the_self_test_the_unmappings_and_the_probes() {
    check_glibc("2.41", &[]);
}

#[test]
fn where_code_may_not_be_written_imports_are_hooked_and_the_trace_says_what_is_missed() {
    let sandbox = Sandbox::with(&["programs/leaks.c", "programs/no_writable_code.c"]);
    let said =
        sandbox.command(&["./no_writable_code", "inject-run", "-q", "-o", "trace", "./leaks"]).run().success().stderr;
    assert!(said.contains("caught by relocation, which misses libc's own") && said.lines().count() <= 4, "{said}");
    assert_eq!([sandbox.marked("alloc", 100_000).len(), sandbox.marked("map", 10 << 20).len()], [30, 1]);
    assert_eq!(sandbox.summary()["complete"], false);
    sandbox.build_folder(&source("probes/dlclose_reuse"), "".as_ref());
    sandbox
        .command(&["./no_writable_code", "inject-run", "-q", "--overwrite", "-o", "trace", "./main"])
        .run()
        .success();
    assert!(
        sandbox.events("libtwo.c").iter().any(|event| event["kind"] == "alloc") && sandbox.events("unload").len() >= 2
    );
    let facts = sandbox.command(&["./no_writable_code", "inject-info", "--parsable"]).run().quiet();
    assert!(facts.contains("inline_patch:works:no") && facts.contains("relocation:works:yes"), "{facts}");
}
