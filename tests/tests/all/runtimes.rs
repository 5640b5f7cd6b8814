//! Real runtimes print what they do alone, and leave complete traces.

use std::fs;

use inject_tests::*;

/// Runs a script alone and recorded, and returns what it printed both times.
#[track_caller]
fn same_as_alone(sandbox: &Sandbox, script: &str, least_allocations: u64) -> String {
    let alone = sandbox.shell(script).run().success();
    for mode in MODES {
        assert_eq!(sandbox.traced(mode, &["bash", "-ec", script]).run(), alone, "{mode:?}");
        let allocations = integer(&sandbox.exact_summary()["heap"]["allocations"]);
        assert!(allocations > least_allocations, "{allocations}");
    }
    alone.stdout
}

#[test]
#[ignore = "needs Node.js: scripts/test runs it"]
fn node() {
    let program = "const {Worker} = require('worker_threads');
        const rows = Array.from({length: 200000}, (_, i) => JSON.stringify({i}));
        console.log(require('zlib').gzipSync(rows.join()).length > 0, String(require('child_process').execSync('echo child')));
        new Worker('console.log(Buffer.alloc(1e7).length)', {eval: true});";
    assert!(same_as_alone(&Sandbox::default(), &format!("node -e \"{program}\""), 10_000).ends_with("10000000\n"));
}

#[test]
#[ignore = "needs Java: scripts/test runs it"]
fn java() {
    let sandbox = Sandbox::default();
    let program = "public class Sum { public static void main(String[] words) throws Exception {
        System.out.println(java.util.stream.IntStream.range(0, 2000000).parallel().mapToObj(Integer::toString).mapToLong(String::length).sum());
        try { words[0].length(); } catch (RuntimeException error) { System.out.println(new ProcessBuilder(\"true\").start().waitFor()); } } }";
    fs::write(sandbox.path("Sum.java"), program).unwrap();
    assert_eq!(same_as_alone(&sandbox, "java Sum.java", 10_000), "12888890\n0\n");
}

#[test]
#[ignore = "needs Python and NumPy: scripts/test runs it"]
fn python_with_numpy() {
    let program = "import numpy as n; a = n.arange(250000.0).reshape(500, 500); print((a @ a).trace(), n.fft.fft(a).real.sum().round())";
    same_as_alone(&Sandbox::default(), &format!("/usr/bin/python3 -c '{program}'"), 5_000);
}

#[test]
#[ignore = "needs Redis: scripts/test runs it"]
fn redis_under_its_benchmark() {
    let script = "rm -f dump.rdb; redis-server --port 0 --unixsocket socket >log &
        until redis-cli -s socket ping >/dev/null 2>&1; do sleep 0.05; done
        redis-benchmark -s socket -n 20000 -t set,incr,lpush -q >/dev/null
        redis-cli -s socket bgsave
        until grep -q 'saving terminated with success' log; do sleep 0.05; done
        redis-cli -s socket llen mylist; redis-cli -s socket shutdown nosave; wait";
    assert!(same_as_alone(&Sandbox::default(), script, 200_000).ends_with("\n20000\n"));
}

#[test]
fn rustc() {
    let script = format!("rustc -O {:?}; ./leaks; cksum leaks", source("programs/leaks.rs"));
    same_as_alone(&Sandbox::default(), &script, 50_000);
}

#[test]
#[ignore = "needs stress-ng: scripts/test runs it"]
fn stress_ng() {
    for stressor in [
        "malloc 2 --malloc-ops 100000 --malloc-pthreads 2",
        "mmap 2 --mmap-ops 20 --mmap-bytes 4m",
        "mremap 2 --mremap-ops 20 --mremap-bytes 4m",
        "fork 2 --fork-ops 300",
        "pthread 2 --pthread-ops 1000 --pthread-max 50",
    ] {
        let script = format!(
            "set -o pipefail; stress-ng --verify --{stressor} 2>&1 | grep -Eo 'fail|error|(un)?successful run completed'"
        );
        assert_eq!(same_as_alone(&Sandbox::default(), &script, 100), "successful run completed\n");
    }
}
