//! Unwinding goes on wherever gdb's does, and a stack that is cut says so.

use std::fs;

use inject_tests::*;

use super::{TABLE, allocation, functions};

/// Records `odd_frames.c`, and deletes its perf map.
fn odd_frames(mode: Mode) -> Sandbox {
    let sandbox = Sandbox::with(&["programs/names/odd_frames.c"]);
    fs::remove_file(sandbox.traced(mode, &["./odd_frames"]).run().quiet().trim()).unwrap();
    sandbox
}

#[test]
fn it_goes_through_expressions_frame_pointers_and_generated_code() {
    for mode in MODES {
        let sandbox = odd_frames(mode);
        for (size, odd) in [(7001, "realigned"), (7002, "chained"), (7004, "script::hot_loop")] {
            let event = allocation(&sandbox, size, &[]);
            assert_eq!(functions(&event), ["allocate", odd, "through", "main"], "{mode:?}");
            assert!(event.get("stack_truncated").is_none(), "{event}");
        }
    }
}

#[test]
fn a_stack_that_is_too_deep_or_ends_at_opaque_code_says_so() {
    let sandbox = odd_frames(Mode::Launcher);
    let opaque = allocation(&sandbox, 7003, &[]);
    assert_eq!(functions(&opaque), ["allocate", "opaque"]);
    assert_eq!(opaque["stack_truncated"], true);
    assert_eq!(allocation(&sandbox, 7005, &[])["stack_truncated"], true);
    let folded = sandbox.report(&["--format", "folded", "--space", "heap"]);
    let cut = Vec::from_iter(folded.lines().filter(|line| line.starts_with("[truncated];")));
    assert!(cut.len() == 2 && cut.contains(&"[truncated];opaque;allocate 7003"), "{folded}");

    let text = sandbox.report(&["--by", "leaked", "--space", "heap"]);
    assert!(text.contains("[truncated]") && text.contains("--full-stacks"), "{text}");
    let full = sandbox.report(&["--by", "leaked", "--space", "heap", "--full-stacks"]);
    assert!(!full.contains("--full-stacks") && full.matches("descend").count() == 64, "{full}");
}

#[test]
fn unwind_entries_need_no_index_and_may_be_in_the_debug_section() {
    let sandbox = Sandbox::default();
    for flags in [&["-Wl,--no-eh-frame-hdr"][..], &["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"]] {
        sandbox.build("programs/names/table.c", &[flags, &["-fomit-frame-pointer"]].concat());
        sandbox.record(&["./table"]);
        let event = allocation(&sandbox, 7001, &[]);
        assert_eq!(functions(&event), TABLE, "{flags:?}");
        assert!(event.get("stack_truncated").is_none(), "{event}");
    }
}

const NODE: &str =
    "function grow(rows) { for (let i = 0; i < 20000; i++) rows.push(Buffer.alloc(9000)); return rows.length }
    console.log(grow([]), require('zlib').gzipSync(JSON.stringify(process.versions)).length > 0)";
const JAVA: &str = "public class Grow { static int grow() { int sum = 0;
        for (int i = 0; i < 20000; i++) sum += java.nio.ByteBuffer.allocateDirect(9000).capacity(); return sum; }
    public static void main(String[] words) { System.out.println(grow()); } }";
const LUA: &str =
    "local ffi = require('ffi'); ffi.cdef('void *malloc(size_t)'); for i = 1, 20000 do ffi.C.malloc(9000) end";
const JAVA_FLAGS: &str = "-XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
const NODE_FLAGS: &str = "--perf-basic-prof --interpreted-frames-native-stack";

/// Records a command, deletes any perf map that it has left, and returns the heap's folded stacks and the report's warnings.
fn folded(command: &str) -> (String, String) {
    let sandbox = Sandbox::default();
    for (name, text) in [("grow.js", NODE), ("Grow.java", JAVA), ("grow.lua", LUA)] {
        fs::write(sandbox.path(name), text).unwrap();
    }
    let words = Vec::from_iter(["--stack-depth", "1024"].into_iter().chain(command.split(' ')));
    sandbox.launch(&words).run().success();
    let _ = fs::remove_file(format!("/tmp/perf-{}.map", sandbox.exact_summary()["processes"][0]["pid"]));
    let report = sandbox.command(&["inject-report", "trace", "--format", "folded", "--space", "heap"]).run().success();
    (report.stdout, report.stderr)
}

/// The share of all bytes whose stacks pass a test.
fn share(folded: &str, passes: impl Fn(&str) -> bool) -> f64 {
    let bytes = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    folded.lines().filter(|line| passes(line)).map(bytes).sum::<f64>() / folded.lines().map(bytes).sum::<f64>()
}

#[test]
#[ignore = "needs OpenSSL, Node.js, Java and LuaJIT: scripts/test runs it"]
fn real_programs_have_whole_stacks() {
    for command in [
        "openssl speed -seconds 1 rsa2048".into(),
        "node grow.js".into(),
        format!("java {JAVA_FLAGS} Grow.java"),
        format!("rustc -O {}", source("programs/leaks.rs").display()),
        "luajit -joff grow.lua".into(),
    ] {
        let whole = share(&folded(&command).0, |line| !line.starts_with("[truncated]"));
        println!("{command}: {:.2}% of bytes have a whole stack", 100.0 * whole);
        assert!(whole >= 0.99, "{command}: {whole}");
    }
}

#[test]
#[ignore = "needs Node.js and Java: scripts/test runs it"]
fn generated_code_has_names_or_the_report_says_which_flags_give_them() {
    for (runtime, flags, script, name) in
        [("node", NODE_FLAGS, "grow.js", "grow "), ("java", JAVA_FLAGS, "Grow.java", "DirectByteBuffer.<init>")]
    {
        let (_, warnings) = folded(&format!("{runtime} {script}"));
        assert!(warnings.contains(&format!("run {runtime} with {flags}")), "{warnings}");
        let (stacks, warnings) = folded(&format!("{runtime} {flags} {script}"));
        assert!(share(&stacks, |line| line.contains(name)) > 0.1, "{runtime}");
        assert!(!warnings.contains("generated code"), "{warnings}");
    }
}

#[test]
#[ignore = "needs LuaJIT: scripts/test runs it"]
fn luajits_compiled_code_has_no_frame_pointer_and_its_stacks_say_so() {
    let (stacks, warnings) = folded("luajit grow.lua");
    assert!(share(&stacks, |line| line.starts_with("[truncated];0x")) > 0.9, "{stacks}");
    assert!(warnings.contains("run it with -joff"), "{warnings}");
}

#[test]
#[ignore = "needs Python 3.12: scripts/test runs it"]
fn pythons_perf_trampolines_are_passed_and_named() {
    let sandbox = Sandbox::default();
    let python = format!("{}/bin/python3", toolchain("python-3.12"));
    sandbox.record(&[&python, "-X", "perf", "-c", "def grow(): return bytearray(700000)\nkept = grow()"]);
    fs::remove_file(format!("/tmp/perf-{}.map", sandbox.exact_summary()["processes"][0]["pid"])).unwrap();
    let native = allocation(&sandbox, 700_001, &["--frames", "native"]);
    assert!(functions(&native).iter().any(|name| name.starts_with("py::grow")), "{native}");
    assert!(native.get("stack_truncated").is_none(), "{native}");
    assert_eq!(functions(&allocation(&sandbox, 700_001, &["--frames", "python"])), ["grow", "<module>"]);
}
