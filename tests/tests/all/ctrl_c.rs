//! The launcher dies of SIGINT when Ctrl-C has killed the program, and in no other case.

use inject_tests::*;

const CTRL_C: &str = "\x03";
const CTRL_BACKSLASH: &str = "\x1c";

/// What the terminal has shown. Its last line says how the command has ended.
fn on_terminal(sandbox: &Sandbox, keys: &str, command: &[&str]) -> String {
    sandbox.command(&[&["./terminal", keys], command].concat()).run().quiet()
}

fn sandbox() -> Sandbox {
    Sandbox::with(&["programs/terminal.c", "programs/patient.c"])
}

#[test]
fn the_launcher_finishes_the_trace_and_the_summary_and_then_dies_of_sigint() {
    let sandbox = sandbox();
    let shown = on_terminal(&sandbox, CTRL_C, &["inject-run", "-o", "trace", "./patient"]);
    assert!(shown.contains("inject-report trace") && shown.ends_with("\nsignal 2\n"), "{shown}");
    assert_eq!(sandbox.exact_summary()["processes"][0]["ending"], "killed by SIGINT");
}

#[test]
fn a_shell_loop_ends() {
    let script = "for turn in 1 2; do inject-run -q -o trace$turn ./patient; touch go; done";
    let shown = on_terminal(&sandbox(), CTRL_C, &["bash", "-c", script]);
    assert!(shown.matches("ready").count() == 1 && shown.ends_with("\nsignal 2\n"), "{shown}");
}

#[test]
fn in_every_other_case_the_launcher_exits() {
    let sandbox = sandbox();
    let catching = |action: &str| format!("trap '{action}' INT; echo ready; while :; do sleep 0.01; done");
    for (keys, script, ending) in [
        ("kill", "exec ./patient".into(), "exit 130"),
        ("", "kill -INT $$".into(), "exit 130"),
        (CTRL_BACKSLASH, "ulimit -c 0; exec ./patient".into(), "exit 131"),
        (CTRL_C, catching("exit 130"), "exit 130"),
        (CTRL_C, catching("kill -TERM $$"), "exit 143"),
    ] {
        let shown = on_terminal(&sandbox, keys, &["inject-run", "-q", "sh", "-c", &script]);
        assert_eq!(shown.lines().last(), Some(ending), "{script}: {shown}");
    }
}
