//! Each stack has the Python frames that the interpreter itself reports, in their places among the native ones.

use std::collections::{HashMap, HashSet};

use super::*;

/// Records a program that uses `witness.py`, and compares each marked block's stack. Returns how many there were.
#[track_caller]
fn agrees_with_traceback(sandbox: &Sandbox, words: &[&str]) -> usize {
    let printed = sandbox.launch(words).run().success().stdout;
    let mut events = sandbox.events(r#""size":770"#);
    events.retain(|event| event["call"] == "malloc");
    let recorded: HashMap<_, _> = events.iter().map(|event| (integer(&event["size"]), &event["stack"])).collect();
    for line in printed.lines() {
        let (size, expected): (u64, Vec<Value>) = serde_json::from_str(line).unwrap();
        // The innermost is the witness's own.
        assert_eq!(python_frames(recorded[&size])[1..], expected, "{size} bytes, in {words:?}");
    }
    printed.lines().count()
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn every_version_has_the_lines_that_traceback_has() {
    let sandbox = with_programs();
    for python in every_python() {
        assert_eq!(agrees_with_traceback(&sandbox, &[&python, "flows.py"]), 125);
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_subinterpreter_has_its_own_frames() {
    let sandbox = with_programs();
    for python in ["3.9", "3.11", "3.12", "3.14"].map(conda) {
        assert_eq!(agrees_with_traceback(&sandbox, &[&python, "tenant.py"]), 1);
        let frames = python_frames(&allocation(&sandbox, "heap", 7_800_001)["stack"]);
        assert_eq!(frames, [json!(["serve", "<string>", 2]), json!(["<module>", "<string>", 4])], "{python}");
    }
}

/// Before 3.12, a thread without the GIL shows only its frames in the main interpreter.
#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn one_native_stack_can_have_the_frames_of_two_interpreters() {
    let sandbox = with_programs();
    sandbox.launch(&[&conda("3.11"), "unlocks.py"]).run().quiet();
    for (size, expected) in [(7_700_003, ["serve", "run_in_subinterp"]), (7_700_004, ["run_in_subinterp", "host"])] {
        let stack = allocation(&sandbox, "heap", size)["stack"].take();
        let names = items(&stack).iter().filter_map(|frame| frame["function"].as_str());
        assert!(names.filter(|name| ["serve", "run_in_subinterp", "host"].contains(name)).eq(expected), "{stack}");
    }
}

#[test]
#[ignore = "needs greenlet: scripts/test runs it"]
fn each_greenlet_has_its_own_frames() {
    assert_eq!(agrees_with_traceback(&with_programs(), &["--python-objects", SYSTEM, "switches.py"]), 200);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn each_stack_is_right_however_much_it_shares_with_the_last() {
    let sandbox = with_programs();
    let runs = every_python().into_iter().map(|python| (python, 1024)).chain([(SYSTEM.into(), 6), (conda("3.13"), 6)]);
    for (python, depth) in runs {
        let printed = sandbox.launch(&["--stack-depth", &depth.to_string(), &python, "wander.py"]).run().quiet();
        let events = sandbox.events(r#""size":77"#);
        let recorded: HashMap<_, _> = events.iter().map(|event| (integer(&event["size"]), &event["stack"])).collect();
        let brief = |frame: &Value| match frame["function"].as_str()? {
            name if is_python(frame) => Some(json!([name.rsplit('.').next(), frame["line"]])),
            name => (name == "deliver").then(|| json!(name)),
        };
        for line in printed.lines() {
            let (size, mut expected): (u64, Vec<Value>) = serde_json::from_str(line).unwrap();
            if depth < 1024 {
                // The native frames do not reach the bridge.
                expected = expected.into_iter().filter(Value::is_array).take(depth - 1).collect();
            }
            let frames = Vec::from_iter(items(recorded[&size]).iter().filter_map(brief));
            assert_eq!(frames[1..], expected, "{size} bytes, in {python}");
        }
        assert_eq!(printed.lines().count(), 450);
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn stacks_that_differ_only_in_where_c_comes_between_are_told_apart() {
    let sandbox = with_programs();
    for levels in [10, 60, 64, 200] {
        sandbox.launch(&["--stack-depth", "1024", SYSTEM, "detour.py", &levels.to_string()]).run().quiet();
        for detour in 0..4 {
            // There is a byte for a final zero.
            let stack = allocation(&sandbox, "heap", 7_700_001 + detour)["stack"].take();
            let names = items(&stack).iter().rev().filter_map(|frame| frame["function"].as_str());
            let steps_before = names.take_while(|&name| name != "ffi_call").filter(|&name| name == "step").count();
            assert_eq!(steps_before as u64, detour + 1, "{levels} levels: {stack}");
        }
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn frames_keep_their_places_when_a_native_stack_comes_again_with_others() {
    let sandbox = with_programs();
    for python in every_python() {
        sandbox.launch(&["--python-objects", &python, "-IS", "returns.py"]).run().quiet();
        let mut innermost = HashSet::new();
        for event in sandbox.events(r#""function":"dispatch""#) {
            let names = Vec::from_iter(items(&event["stack"]).iter().filter_map(|frame| frame["function"].as_str()));
            if names.contains(&"callback") && names.contains(&"deliver") {
                let ours = |name: &&&str| ["callback", "deliver", "dispatch"].contains(name);
                assert!(names.iter().filter(ours).eq(&["callback", "deliver", "dispatch"]), "{python}: {names:?}");
                innermost.insert(python_frames(&event["stack"])[0][0].as_str().unwrap().replace("Mortal.", ""));
            }
        }
        assert_eq!(["dive", "__del__", "collecting"].map(|name| innermost.contains(name)), [true; 3], "{python}");
    }
}

/// The frames of `relay.py` and its library.
fn relay_frames(stack: &Value) -> Vec<&str> {
    let is_ours =
        |frame: &&Value| is_python(frame) || frame["file"].as_str().is_some_and(|file| file.ends_with("bridge.c"));
    items(stack).iter().filter(is_ours).map(|frame| frame["function"].as_str().unwrap()).collect()
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn both_kinds_of_frame_are_in_the_order_of_the_calls() {
    let sandbox = with_programs();
    for python in every_python() {
        sandbox.record(&[&python, "relay.py"]);
        let stack = allocation(&sandbox, "heap", 7_700_001)["stack"].take();
        assert_eq!(
            relay_frames(&stack),
            ["take_block", "fetch", "on_event", "deliver", "dispatch", "<module>"],
            "{python}"
        );
        assert!(!stack.to_string().contains("_PyEval_EvalFrameDefault"), "{stack}");
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn frames_chooses_a_kind_and_each_has_the_depth_to_itself() {
    let sandbox = with_programs();
    sandbox.launch(&["--stack-depth", "2", SYSTEM, "relay.py"]).run().quiet();
    for (frames, pythons, natives) in [("mixed", 2, 2), (" Python", 2, 0), ("native", 0, 2)] {
        let events = sandbox.report(&["--format", "jsonl", "--stacks", "--frames", frames]);
        let event: Value =
            serde_json::from_str(events.lines().find(|line| line.contains(":7700001,")).unwrap()).unwrap();
        let (python, native): (Vec<_>, Vec<_>) = items(&event["stack"]).iter().partition(|frame| is_python(frame));
        assert_eq!((python.len(), native.len()), (pythons, natives), "{event}");
    }
    sandbox.launch(&["--set", "PYTHON_FRAMES=no", SYSTEM, "relay.py"]).run().quiet();
    assert_eq!(relay_frames(&allocation(&sandbox, "heap", 7_700_001)["stack"]), ["take_block", "deliver"]);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_crash_has_its_python_line() {
    let sandbox = with_programs();
    assert_eq!(sandbox.launch(&["--set", "BACKTRACE=yes", SYSTEM, "relay.py", "crash"]).run().status, 139);
    let stack = sandbox.summary()["processes"][0]["crash"]["stack"].take();
    assert_eq!(relay_frames(&stack), ["crash", "fetch", "on_event", "deliver", "dispatch", "<module>"]);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn threads_that_outlive_their_frames_do_no_harm() {
    let sandbox = with_programs();
    for python in every_python() {
        for _ in 0..3 {
            assert_eq!(sandbox.record(&[&python, "shutdown.py"]), "ok\n", "{python}");
        }
    }
    assert_eq!(sandbox.marked("alloc", 7_700_002).len(), 1);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn an_unknown_version_has_native_frames_and_one_warning() {
    let sandbox = with_programs();
    let twice = format!("{0} relay.py; {0} relay.py", conda("3.8"));
    sandbox.launch(&["sh", "-c", &twice]).run().says(0, "only those of CPython 3.9 to 3.14 can be read");
    sandbox.exact_summary();
    assert_eq!(relay_frames(&sandbox.events(":7700001,")[0]["stack"]), ["take_block", "deliver"]);
}

#[test]
#[ignore = "needs libpython: scripts/test runs it"]
fn an_embedded_interpreter_may_be_started_twice() {
    let sandbox = Sandbox::default();
    let variable = |name: &str| {
        let script = format!("import sysconfig; print(sysconfig.get_config_var('{name}'), end='')");
        sandbox.command(&[SYSTEM, "-c", &script]).run().quiet()
    };
    let folder = variable("LIBPL");
    let shared = format!("libpython{}.so", variable("VERSION"));
    let archive = format!("{folder}/{}", variable("LIBRARY"));
    // Linked so, the program exports none of the interpreter's symbols.
    let linked_in = ["-DLINKED", "-no-pie", &archive, "-lm", "-lz", "-lexpat"];
    for (flags, words) in [(&[][..], &["./embed", &shared][..]), (&linked_in, &["./embed"])] {
        sandbox.build("programs/python/embed.c", flags);
        sandbox.launch(&[&["--python-objects"], words].concat()).run().quiet();
        for round in 0..2 {
            for space in ["heap", "python"] {
                let frames = python_frames(&allocation(&sandbox, space, 7_700_001 + round)["stack"]);
                assert_eq!(
                    frames,
                    [json!([format!("round{round}"), "<string>", 2]), json!(["<module>", "<string>", 3])]
                );
            }
        }
        assert_eq!(sandbox.marked("alloc", 7_800_000).len(), 2);
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn the_agents_own_calls_of_the_interpreter_are_not_traced() {
    let sandbox = Sandbox::default();
    let calls = |setting: &str| {
        let globs = ["-F", "PyGILState_GetThisThreadState,*Py_IsFinalizing,pthread_getspecific"];
        sandbox.launch(&[&globs[..], &["--set", setting, SYSTEM, "-S", "-c", "pass"]].concat()).run().quiet();
        items(&sandbox.summary()["functions"]).iter().map(|function| integer(&function["calls"])).sum::<u64>()
    };
    let own = calls("PYTHON_FRAMES=no");
    assert!(own > 0);
    assert_eq!(calls("PYTHON_FRAMES=yes"), own);
}
