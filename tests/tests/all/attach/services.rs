//! Real services under load, another user's process, and one in a container.

use std::io::Read;
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::*;

/// Runs `start`, which must become `asked.c` or a parent of it, and attaches to that twice as root.
#[track_caller]
fn attach_as_root(sandbox: &Sandbox, start: &str) {
    let script = format!(
        "chmod 755 .; mkfifo commands answers
        ({start}) <commands >answers & pid=$!
        exec 3>commands 4<answers; read -t 60 line <&4
        pid=$(pgrep -P $pid asked || echo $pid)
        ask() {{ echo \"$@\" >&3; read -t 60 line <&4; [ \"$line\" = ok ]; }}
        before=$(ls /proc/$pid/fd)
        for size in 7001 7002; do
            rm -rf trace; : >log; inject-run -q -o trace --pid $pid 2>log & attacher=$!
            until grep -q . log; do sleep 0.01; done
            ask churn $size; ask thread 7003; ask fork 7004
            kill $attacher; wait $attacher; sed 1d log >&2
            [ \"$before\" = \"$(ls /proc/$pid/fd)\" ]; if grep trace/ /proc/$pid/maps; then exit 1; fi
        done
        echo exit 0 >&3; wait; [ ! -d root ] || umount root"
    );
    sandbox.root_shell(&script).run().quiet();
    assert_eq!([7001, 7002, 7003, 7004].map(|size| blocks(sandbox, size)), [0, 100_000, 1000, 1000]);
    let summary = sandbox.exact_summary();
    assert_eq!(Vec::from_iter(items(&summary["processes"]).iter().map(|process| &process["ending"])), ["let go"; 2]);
    assert_eq!(sandbox.events("\"size\":7003,")[0]["stack"][0]["function"], "make_blocks");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn root_records_another_users_process() {
    let sandbox = Sandbox::with(&["programs/attach/asked.c"]);
    attach_as_root(&sandbox, "exec setpriv --reuid 60001 --regid 60001 --clear-groups ./asked");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn the_host_records_a_process_in_a_container_whose_root_is_read_only() {
    let sandbox = Sandbox::with(&["programs/attach/asked.c"]);
    let enter = "mkdir root; mount -t tmpfs none root; mkdir root/proc root/app; cp asked root/app
        for library in $(ldd asked $(inject-run --agent-path) | grep -o '[[:space:]]/[^ ]*'); do cp --parents -L $library root; done
        mount -o remount,ro root
        exec unshare --mount --pid --net --fork --root root --mount-proc --setuid 60001 --setgid 60001 /app/asked";
    attach_as_root(&sandbox, enter);
}

#[test]
#[ignore = "needs Redis: scripts/test runs it"]
fn redis_fails_no_request() {
    let sandbox = Sandbox::default();
    let script = "redis-server --port 0 --unixsocket socket --save '' >/dev/null & pid=$!
        until redis-cli -s socket ping >/dev/null 2>&1; do sleep 0.01; done
        redis-benchmark -s socket -l -q -r 100000 -c 20 -t set,get,lpush,lpop >load 2>&1 & load=$!
        until [ $(redis-cli -s socket dbsize) -gt 0 ]; do sleep 0.01; done
        inject-run -q -o trace --duration 10s --pid $pid 2>log; sed 1d log >&2
        redis-cli -s socket info; kill $load $pid; if grep -i error load; then exit 1; fi";
    let info = sandbox.root_shell(script).run().quiet();
    for line in ["total_error_replies:0", "rejected_connections:0"] {
        assert!(info.contains(line), "{info}");
    }
    assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) > 1000);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_python_web_server_fails_no_request_and_its_growth_has_a_line_and_a_holder() {
    let sandbox = Sandbox::default();
    let program = source("programs/python/web.py");
    let server = sandbox.command(&["/usr/bin/python3", program.to_str().unwrap()]).start();
    let port: u16 = server.wait_for("\n").trim().parse().unwrap();
    let pid = server.pid().as_raw_pid() as u32;
    let is_done = AtomicBool::new(false);
    let request = |number: u32| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        write!(stream, "GET /{number} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.0 200") && response.ends_with(&format!("/{number}")), "{response}");
    };
    let outcomes = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..).take_while(|_| !is_done.load(Relaxed)).for_each(request));
        }
        let options: [&[&str]; 2] = [&["--duration", "100ms"], &["--duration", "10s", "--leaks", "--python-objects"]];
        let outcomes = options.map(|options| attacher(&sandbox, pid, options).run());
        is_done.store(true, Relaxed);
        outcomes
    });
    outcomes.into_iter().for_each(|outcome| outcome.says(0, "attached"));
    request(0);
    let summary = sandbox.exact_summary();
    assert_eq!(summary["leaks"]["holders"][0]["name"], "__main__.history");
    let most = &summary["growing"][0];
    let frame = items(&most["stack"]).iter().find(|frame| frame["language"] == "python").unwrap();
    let line = fs::read_to_string(program).unwrap().lines().position(|line| line.contains("history[len")).unwrap() + 1;
    assert_eq!(json!([frame["function"], frame["line"]]), json!(["remember", line]));
}
