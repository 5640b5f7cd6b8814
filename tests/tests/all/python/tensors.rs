//! `--tensors`, with the real CPU build of PyTorch.

use super::*;

const MIB: u64 = 1 << 20;

fn torch() -> String {
    format!("{}/bin/python", toolchain("torch"))
}

/// What PyTorch's own tools make of the trace's snapshot.
fn snapshot(sandbox: &Sandbox) -> Value {
    sandbox.report(&["--format", "torch-snapshot", "-o", "snapshot"]);
    serde_json::from_str(&sandbox.command(&[&torch(), "read_snapshot.py", "snapshot"]).run().quiet()).unwrap()
}

#[test]
#[ignore = "needs PyTorch: scripts/test runs it"]
fn on_the_cpu_they_are_those_of_pytorchs_profiler() {
    let sandbox = with_programs();
    let outcome = sandbox.command(&["inject-run", "-o", "trace", "--tensors", &torch(), "model.py"]).run().success();
    let profiled: Vec<i64> = serde_json::from_str(&outcome.stdout).unwrap();
    let lines =
        sandbox.shell(r#"inject-report trace --format jsonl | grep -F '"space":"tensor"'"#).run().success().stdout;
    let events = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let mut sizes = std::collections::HashMap::new();
    let changes = Vec::from_iter(events.iter().filter_map(|event| match event["kind"].as_str() {
        Some("alloc") => Some(*sizes.entry(&event["addr"]).insert_entry(integer(&event["size"]) as i64).get()),
        Some("free") => Some(-sizes[&event["addr"]]),
        _ => None,
    }));
    assert!(
        profiled.len() > 5 && changes.windows(profiled.len()).any(|run| run == profiled),
        "{changes:?} {profiled:?}"
    );

    let summary = sandbox.summary();
    let weights = json!(["step", sandbox.path("model.py"), line_of("model.py", "weights =")]);
    assert_eq!(
        [&summary["tensor"]["peak_bytes"], &summary["tensor"]["leaked_bytes"]].map(|bytes| integer(bytes) / MIB),
        [96, 64]
    );
    let failure = &summary["processes"][0]["tensor_failures"][0];
    assert_eq!((integer(&failure["size"]), &python_frames(&failure["holders"][0]["stack"])[0]), (1 << 50, &weights));
    for part in ["out of memory for a tensor of 1.0 PiB on cpu", "64.0 MiB held then: step at "] {
        assert!(outcome.stderr.contains(part), "{}", outcome.stderr);
    }

    let snapshot = snapshot(&sandbox);
    assert!(items(&snapshot["blocks"]).contains(&json!([[64 * MIB, "active_allocated"]])), "{snapshot}");
    assert!(snapshot["memory"].as_str().unwrap().contains(&format!("model.py:{}:step", weights[2])), "{snapshot}");
}

#[test]
#[ignore = "needs PyTorch and NVIDIA's headers: scripts/test runs it"]
fn on_a_gpu_they_are_held_against_what_is_reserved() {
    let sandbox = with_programs();
    sandbox.build("cuda/libcuda.c", &["-isystem", &python("packages/nvidia/cu13/include")]);
    let hint = sandbox.command(&["inject-run", "-o", "plain", &torch(), "caching.py"]).run().success().stderr;
    assert!(hint.contains("this program uses PyTorch: --tensors"), "{hint}");

    sandbox.launch(&["--tensors", &torch(), "caching.py"]).run().quiet();
    let text = sandbox.report(&[]);
    for part in [
        "  cuda:1: peak 10.0 MiB of 20.0 MiB reserved, still held 8.0 MiB of 20.0 MiB reserved\n",
        "out of memory for a tensor of 99.0 MiB on cuda:1, while tensors held 8.0 MiB of 20.0 MiB reserved",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(sandbox.summary()["gpu"]["peak_bytes"], 20 * MIB);
    assert_eq!(allocation(&sandbox, "tensor", 8 * MIB)["device"], 1);

    let snapshot = snapshot(&sandbox);
    let blocks = json!([[[2 * MIB, "inactive"], [8 * MIB, "active_allocated"], [10 * MIB, "inactive"]]]);
    let actions = json!([[], ["segment_alloc", "alloc", "alloc", "free_requested", "free_completed", "oom"]]);
    assert_eq!((&snapshot["blocks"], &snapshot["actions"]), (&blocks, &actions));
    assert!(snapshot["summary"].as_str().unwrap().contains("total_reserved: 20.0MiB"), "{snapshot}");
}
