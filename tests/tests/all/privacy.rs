//! Other users cannot read a trace or change the cached library, and names in a trace cannot control a terminal.

use inject_tests::*;

#[test]
fn traces_and_the_library_are_private_whatever_the_umask() {
    let script =
        "umask 0; inject-run -q -o trace sh -c 'find trace cache -perm /077; find trace -name \"*.rings\" | grep -c .'";
    assert!(Sandbox::default().shell(script).run().quiet().trim().parse::<u32>().unwrap() > 0);
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_cache_that_others_can_change_is_refused() {
    for change in [
        "chmod o+w cache",
        "chmod g+w cache/inject",
        "chmod o+w cache/inject/*",
        "chown 65534 cache",
        "chown 65534 cache/inject",
    ] {
        let script = format!("export XDG_CACHE_HOME=$PWD/cache; inject-run -q true; {change}; inject-run echo ran");
        let outcome = Sandbox::default().root_shell(&script).run();
        assert_eq!(outcome.stdout, "");
        outcome.says(125, "refusing the cache folder");
    }
}

#[test]
fn a_damaged_library_is_unpacked_again() {
    let sandbox = Sandbox::default();
    sandbox.shell("truncate -s 5000 $(inject-run --agent-path)").run().quiet();
    sandbox.record(&["true"]);
    sandbox.exact_summary();
}

/// Puts a copy of `id` that runs as another user where setuid is honoured.
const SETUID_PROGRAM: &str =
    "mkdir open; mount -t tmpfs none open; cp /usr/bin/id open; chown 65534 open/id; chmod u+s open/id";

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_setuid_program_runs_untraced_with_a_warning() {
    let outcome = Sandbox::default().root_shell(&format!("{SETUID_PROGRAM}; inject-run -o trace open/id -u")).run();
    assert_eq!(outcome.stdout, "65534\n");
    outcome.says(0, "setuid");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn the_agent_ignores_its_settings_in_a_setuid_process() {
    let script = format!(
        "mkdir open; mount -t tmpfs none open; cp {:?} open; echo 'int main(void) {{}}' >open/main.c; chmod o+x .
        cc open/main.c -o open/main -Wl,--no-as-needed,-rpath,$PWD/open open/libagent.so
        INJECT_OUTPUT=open/plain open/main; chown 65534 open/main; chmod u+s open/main
        INJECT_OUTPUT=open/setuid open/main; ls open",
        release("libagent.so")
    );
    assert_eq!(Sandbox::default().root_shell(&script).run().quiet(), "libagent.so\nmain\nmain.c\nplain\n");
}

#[test]
fn names_in_a_trace_cannot_send_escapes() {
    let sandbox = Sandbox::default();
    let name = "\x1b]0;x\x07\u{9b}2J";
    let program = format!("./{name}");
    let files = format!("-fdebug-prefix-map={}={name}", source("programs").display());
    sandbox.build("programs/leaks.c", &[&files, "-o", &program]);
    let mut shown = sandbox.command(&["inject-run", "--print", "-o", "trace", &program, name]).run().success().stderr;
    for format in ["text", "json", "jsonl"] {
        let report = sandbox.report(&["--stacks", "--format", format]);
        assert!(report.contains("2J/leaks.c"), "{report}");
        shown += &report;
    }
    std::fs::remove_file(sandbox.path(name)).unwrap();
    shown += &sandbox.command(&["inject-report", "trace"]).run().stderr;
    assert!(!shown.contains(|character: char| character.is_control() && character != '\n'));
    assert_eq!(sandbox.summary()["processes"][0]["command"][1], name);
}
