//! The fast paths: sampling's gates in front of the allocator, and the one for traced functions.

use inject_tests::*;

fn with_program() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/warm.c", "agent");
    sandbox
}

#[test]
fn each_way_to_allocate_is_sampled_once() {
    let sandbox = Sandbox::with(&["programs/one_way.cpp"]);
    for way in ["malloc", "calloc", "null", "grow", "array", "new"] {
        sandbox.launch(&["--sample", "2K", "--set", "SAMPLE_SEED=1", "./one_way", way]).run().quiet();
        let heap = sandbox.exact_summary()["heap"].take();
        let leaked = 30_000 * if way == "grow" { 400 } else { 500 };
        for (key, exact) in [("bytes_allocated", 60_000 * 500), ("leaked_bytes", leaked)] {
            let ratio = integer(&heap[key]) as f64 / f64::from(exact);
            assert!((0.95..1.05).contains(&ratio), "{way} {key}: {ratio}");
        }
        assert_eq!(sandbox.events("alloc_failed").len(), 1, "{way}");
    }
}

#[test]
fn no_gate_hides_a_call_from_a_later_listener() {
    let sandbox = with_program();
    for way in ["heap", "malloc"] {
        sandbox.launch(&["--sample", "1G", "./warm", way]).run().quiet();
    }
    sandbox.launch(&["--sample", "1G", "-F", "libc.so*!calloc", "--events", "heap", "./warm", "heap"]).run().quiet();
    assert!(integer(&sandbox.exact_summary()["functions"][0]["calls"]) >= 300);
}

#[test]
fn a_function_on_its_fast_path_notices_subscribers_toggles_and_forks() {
    let sandbox = with_program();
    let ticks = |way: &str| {
        sandbox.launch(&["-F", "main,tick", "--set", "toggle_signal=usr1", "./warm", way]).run().quiet();
        let entries = sandbox.events(r#""enter""#).into_iter().filter(|event| event["function"] == "tick");
        let pids = Vec::from_iter(entries.map(|event| integer(&event["pid"])));
        Vec::from_iter(pids.chunk_by(|one, next| one == next).map(<[u64]>::len))
    };
    assert_eq!(ticks("calls"), [500]);
    assert_eq!(ticks("switches"), [400, 100]);
}
