//! CUDA and HIP, against the stand-ins in `tests/cuda`. Those print what they do, and the trace must agree.

use std::collections::BTreeSet;

use inject_tests::*;
use serde_json::{Value, json};

/// Where NVIDIA's wheels put each version.
const CUDA_12: &str = "packages/nvidia/cuda_runtime";
pub const CUDA_13: &str = "packages/nvidia/cu13";

fn build(sandbox: &Sandbox, cuda: &str, file: &str, flags: &[&str]) {
    // Only CUDA 13 has a wheel with the compiler's headers, so both versions use those.
    let [own, later] = [cuda, CUDA_13].map(|version| python(&format!("{version}/include")));
    let common = ["-isystem", &own, "-isystem", &later, "-L.", "-Wl,-rpath,$ORIGIN"];
    sandbox.build(&format!("cuda/{file}"), &[&common, flags].concat());
}

pub fn with_driver(cuda: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    build(&sandbox, cuda, "libcuda.c", &[]);
    std::os::unix::fs::symlink("libcuda.so", sandbox.path("libcuda.so.1")).unwrap();
    sandbox
}

fn with_runtime(program: &str) -> Sandbox {
    let sandbox = with_driver(CUDA_13);
    build(&sandbox, CUDA_13, "libcudart.c", &[]);
    build(&sandbox, CUDA_13, program, &["-lcudart"]);
    sandbox
}

fn gpu_events(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.events(r#""vendor":"#)
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn processes_that_are_added_up_in_parallel_have_the_same_figures_for_each_device() {
    let sandbox = with_runtime("exhaust.c");
    crate::shortcuts::adds_up_alike_in_parallel(&sandbox, &[], "./exhaust & ./exhaust & ./exhaust");
    assert!(integer(&sandbox.summary()["gpu"]["peak_bytes"]) > 0);
}

/// Records a command, checks the trace against what the driver has printed, and returns the calls in it.
#[track_caller]
fn agrees(sandbox: &Sandbox, mode: &str, words: &[&str]) -> BTreeSet<String> {
    let mut command = sandbox.traced(Mode::Launcher, words);
    let truth = command.env("INJECT_CUDA_HOOK_MODE", mode).env("LD_LIBRARY_PATH", sandbox.path("")).run().success();
    // NVIDIA's bindings run ldconfig, which is static.
    assert!(truth.stderr.lines().all(|line| line.contains("ldconfig untraced")), "{}", truth.stderr);
    let events = gpu_events(sandbox);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let line = |event: &Value| match &*text(&event["kind"]) {
        "free" => format!("free {}\n", text(&event["addr"])),
        _ => {
            let device = event["device"].as_i64().unwrap_or(-1);
            format!("alloc {} {} {device} {}\n", text(&event["addr"]), text(&event["space"]), event["size"])
        }
    };
    // What the runtime frees at exit is the program's leak.
    let by_the_program = truth.stdout.split("the runtime shuts down").next().unwrap();
    let changes = events.iter().filter(|event| event["kind"] != "alloc_failed");
    assert_eq!(changes.map(line).collect::<String>(), by_the_program, "{mode}");
    events.iter().map(|event| text(&event["call"])).collect()
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn every_entry_point_of_the_driver_is_one_event_however_it_is_reached_and_hooked() {
    for cuda in [CUDA_12, CUDA_13] {
        let sandbox = with_driver(cuda);
        build(&sandbox, cuda, "driver_calls.c", &["-lcuda"]);
        for mode in ["patch", "reloc", "Bistro, RELOC"] {
            // 11 more functions are hooked, but those neither allocate nor free.
            assert_eq!(agrees(&sandbox, mode, &["./driver_calls"]).len(), 40, "{mode}");
        }
        build(&sandbox, cuda, "driver_calls.c", &["-DBY_DLSYM"]);
        assert_eq!(agrees(&sandbox, "patch", &["./driver_calls"]).len(), 40);
    }
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn events_have_their_stream_and_stack_and_reports_have_each_device() {
    let sandbox = with_driver(CUDA_13);
    build(&sandbox, CUDA_13, "driver_calls.c", &["-lcuda"]);
    let said = sandbox.command(&["inject-run", "-o", "trace", "./driver_calls"]).run().success().stderr;
    assert!(said.contains("gpu:    peak 5.0 GiB") && said.contains("still held: contexts at"), "{said}");
    let streams = [1001, 2001, 2003, 2004].map(|size| sandbox.marked("alloc", size)[0]["stream"].clone());
    assert_eq!(json!(streams), json!([null, "0x57e", "0x2", "0x0"]));
    let summary = sandbox.summary();
    assert_eq!(
        places(&summary),
        json!([
            ["device", 0, 5u64 << 30, 8005],
            ["device", 1, 6 << 20, 4008],
            ["managed", 0, 1001, 0],
            ["pinned", null, 4001, 0],
            ["imported", 0, 44000, 0],
            ["imported", 1, 9000, 0]
        ])
    );
    assert!(sandbox.report(&[]).contains("GPU, device 1, still held at the end"));
    sandbox.launch(&["--set", "CUDA_HOOK_MODE=none", "./driver_calls"]).run().quiet();
    assert_eq!(gpu_events(&sandbox).len(), 0);
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn a_runtime_is_seen_through_the_driver_if_static_and_at_its_imports_if_shared() {
    let sandbox = with_runtime("runtime_calls.c");
    for mode in ["reloc", "patch,reloc"] {
        let calls = agrees(&sandbox, mode, &["./runtime_calls"]);
        assert!(calls.len() == 25 && calls.iter().all(|call| call.starts_with("cuda")), "{calls:?}");
    }
    for cuda in [CUDA_12, CUDA_13] {
        build(&sandbox, cuda, "runtime_calls.c", &[source("cuda/libcudart.c").to_str().unwrap()]);
        assert!(agrees(&sandbox, "patch", &["./runtime_calls"]).contains("cuMemAlloc_v2"));
    }
}

#[test]
#[ignore = "needs NVIDIA's Python bindings: scripts/test runs it"]
fn nvidias_bindings_are_seen_with_either_default_stream() {
    let sandbox = with_driver(CUDA_13);
    let script = source("cuda/bindings.py");
    for (per_thread, call) in [("0", "cuMemAllocAsync"), ("1", "cuMemAllocAsync_ptsz")] {
        let variable = format!("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM={per_thread}");
        let calls = agrees(&sandbox, "patch", &["env", &variable, &python("bin/python"), script.to_str().unwrap()]);
        assert!(calls.len() == 5 && calls.contains(call), "{calls:?}");
    }
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn a_driver_may_be_reopened_and_unloaded() {
    let sandbox = with_driver(CUDA_13);
    build(&sandbox, CUDA_13, "reopen.c", &[]);
    agrees(&sandbox, "patch", &["./reopen"]);
    assert_eq!(sandbox.summary()["gpu"]["frees"], 3);
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn running_out_is_reported_with_what_was_held_and_by_whom() {
    let sandbox = with_runtime("exhaust.c");
    assert!(sandbox.record(&["./exhaust"]).contains("errors 0 2\n"));
    let failure = &sandbox.summary()["processes"][0]["gpu_failures"][0];
    assert_eq!(json!([failure["size"], failure["error"], failure["held_bytes"]]), json!([3u64 << 30, 2, 6u64 << 30]));
    let text = sandbox.report(&[]);
    let (_, holders) = text.split_once("of 3.0 GiB failed with error 2, while 6.0 GiB was held in device 0").unwrap();
    assert!(holders.find("make_batch").unwrap() < holders.find("load_weights").unwrap(), "{text}");
}

fn places(summary: &Value) -> Value {
    let row = |place: &Value| json!([place["space"], place["device"], place["peak_bytes"], place["leaked_bytes"]]);
    items(&summary["gpu"]["devices"]).iter().map(row).collect()
}

#[test]
#[ignore = "needs NVIDIA's headers: scripts/test runs it"]
fn a_leak_outlasts_the_runtime_and_other_memory_and_probes_do_not_count() {
    let sandbox = with_driver(CUDA_13);
    build(&sandbox, CUDA_13, "libcudart.c", &[]);
    build(&sandbox, CUDA_13, "miscounts.c", &["-lcudart", "-lcuda"]);
    for mode in ["patch", "reloc", "patch,reloc"] {
        agrees(&sandbox, mode, &["./miscounts"]);
        let summary = sandbox.exact_summary();
        let expected = json!([
            ["device", 0, 1 << 20, 1 << 20],
            ["managed", null, 3 << 20, 0],
            ["pinned", null, (4 << 20) + 1000, 0],
            ["imported", 0, 44000, 44000]
        ]);
        assert_eq!(places(&summary), expected, "{mode}");
        let totals = ["allocations", "frees", "leaked_bytes", "failures"].map(|key| &summary["gpu"][key]);
        assert_eq!(json!(totals), json!([5, 4, 1 << 20, 1]), "{mode}");
        assert_eq!(sandbox.events("alloc_failed").len(), 1);
    }
    let budget = |bytes: u32| {
        sandbox.launch(&["--events", "gpu", "--max-leaked", &bytes.to_string(), "./miscounts"]).run().status
    };
    assert_eq!([1 << 20, (1 << 20) - 1].map(budget), [0, 23]);
}

#[test]
#[ignore = "needs AMD's headers: scripts/test runs it"]
fn every_entry_point_of_hip_is_one_event_that_names_its_vendor_and_keeps_the_last_error() {
    let sandbox = Sandbox::default();
    let flags = ["-isystem", &toolchain("debian-13/hip/usr/include"), "-L.", "-Wl,-rpath,$ORIGIN"];
    sandbox.build("cuda/libamdhip64.c", &flags);
    sandbox.build("cuda/hip_calls.c", &[&flags[..], &["-lamdhip64"]].concat());
    for mode in ["patch", "reloc", "patch,reloc"] {
        // 5 more functions are hooked, but those neither allocate nor free.
        assert_eq!(agrees(&sandbox, mode, &["./hip_calls"]).len(), 35, "{mode}");
        assert!(gpu_events(&sandbox).iter().all(|event| event["vendor"] == "amd"));
        let summary = sandbox.exact_summary();
        assert_eq!(json!([summary["gpu"]["leaked_bytes"], summary["gpu"]["failures"]]), json!([3001, 1]));
    }
}

#[test]
#[ignore = "needs NVIDIA's headers and Python: scripts/test runs it"]
fn the_script_for_real_gpus_runs_what_it_can_and_says_what_it_cannot() {
    let sandbox = with_driver(CUDA_13);
    let script = source("../scripts/test-gpu");
    let mut command = sandbox.command(&[script, release("")]);
    command.env("PYTHON", python("bin/python")).env("LD_LIBRARY_PATH", sandbox.path(""));
    // Any real compiler stays out of it.
    let said = command.env("PATH", basic_tools()).env("CUDA_HOME", sandbox.path("")).run().quiet();
    let lines = Vec::from_iter(said.lines());
    assert_eq!(lines[0], "the CUDA driver, leak, pools and a failure: passed");
    assert!(lines[1].starts_with("nvcc: skipped: ") && lines[2].starts_with("PyTorch: skipped: "), "{said}");
    assert!(lines[4].starts_with("1 passed, 0 failed, "), "{said}");
}

#[test]
#[ignore = "needs NVIDIA's runtimes: scripts/test runs it"]
fn the_errors_of_nvidias_runtimes_pass_through() {
    for (cuda, name) in [(CUDA_12, "libcudart.so.12"), (CUDA_13, "libcudart.so.13")] {
        let sandbox = Sandbox::default();
        let folder = python(&format!("{cuda}/lib"));
        build(&sandbox, cuda, "exhaust.c", &[&format!("{folder}/{name}"), "-Wl,-rpath", &folder]);
        // Hiding any GPU makes the calls fail on every machine.
        let alone = sandbox.command(&["./exhaust"]).env("CUDA_VISIBLE_DEVICES", "").run().quiet();
        let mut traced = sandbox.launch(&["--set", "CUDA_HOOK_MODE=reloc", "./exhaust"]);
        assert_eq!(traced.env("CUDA_VISIBLE_DEVICES", "").run().quiet(), alone);
        let [first, second] =
            [6u64 << 30, 3 << 30].map(|size| sandbox.marked("alloc_failed", size)[0]["error"].clone());
        assert_eq!(format!("errors {first} {second}\n"), alone);
    }
}

#[test]
#[ignore = "needs NVIDIA's headers and UCX: scripts/test runs it"]
fn subscribers_are_called_after_an_allocation_and_before_a_free_whether_ucx_patches_first_or_second() {
    let sandbox = with_driver(CUDA_13);
    let folder = release("").display().to_string();
    build(&sandbox, CUDA_13, "listeners.c", &["-lcuda", "-L", &folder, "-Wl,-rpath", &folder, "-lagent"]);
    let expected = "ucx hears of 4096\nalloc 0x10010000 device 1 4096\nwe hear of cuMemCreate, 4096 on 1\n\
                 we hear of cuMemRelease, 4096 on 1\nfree 0x10010000\n";
    for words in [&["./listeners"][..], &["./listeners", "first"]] {
        assert_eq!(sandbox.command(words).run().quiet(), expected);
        assert_eq!(sandbox.record(words), expected);
        assert_eq!(gpu_events(&sandbox).len(), 2);
    }
}
