//! Processes that outlive the launcher, give up their rights, or move to another PID namespace.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use inject_tests::*;
use serde_json::Value;

/// The size of every block that `daemon.c` allocates in its work.
const BLOCK_BYTES: u64 = 7901;
const WITH_AND_WITHOUT_AGGREGATE: [&str; 2] = ["", "--aggregate"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with(&["programs/daemon.c"]);
    fs::set_permissions(sandbox.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(sandbox.path("empty")).unwrap();
    sandbox
}

/// A script that waits until no launcher or background writer has the trace locked.
const AWAIT_WRITER: &str = "flock --timeout 120 trace/manifest true";

/// A script that records `daemon.c`, lets it go on when the launcher has returned, and waits for the trace.
fn recording(options: &str, steps: &str) -> String {
    format!("rm -rf trace go; inject-run -q -o trace {options} ./daemon {steps}; touch go; {AWAIT_WRITER}")
}

/// Asserts that the trace is complete, and has this many of the blocks. All else that is allocated is small.
#[track_caller]
fn assert_whole(sandbox: &Sandbox, blocks: u64, what: &str) -> Value {
    let summary = sandbox.summary();
    assert_eq!(summary["complete"], true, "{what}: {}", summary["warnings"]);
    let bytes = integer(&summary["heap"]["bytes_allocated"]);
    let others = integer(&summary["heap"]["allocations"]).checked_sub(blocks);
    let expected = blocks * BLOCK_BYTES..=blocks * BLOCK_BYTES + others.unwrap_or(0) * 400;
    assert!(others.is_some_and(|others| others < 200) && expected.contains(&bytes), "{what}: {}", summary["heap"]);
    summary
}

#[test]
fn a_daemon_is_recorded_to_its_end_however_that_comes() {
    let sandbox = sandbox();
    for options in WITH_AND_WITHOUT_AGGREGATE {
        for steps in ["detach await work=100000", "detach await work=100000 die", "detach work=100000"] {
            sandbox.shell(&recording(options, steps)).run().success();
            assert_whole(&sandbox, 100_000, &format!("{options} {steps}"));
            assert_eq!(fs::read_dir(sandbox.path("trace/live")).unwrap().count(), 0);
        }
    }
}

#[test]
fn a_program_that_starts_as_its_parent_exits_is_not_missed() {
    let sandbox = sandbox();
    for _ in 0..10 {
        let launch = "inject-run -q -o trace --aggregate sh -c './daemon await work=5 &'";
        sandbox.shell(&format!("rm -rf trace go; {launch}; touch go; {AWAIT_WRITER}")).run().success();
        let summary = sandbox.exact_summary();
        assert_eq!(items(&summary["processes"]).last().unwrap()["heap"]["peak_bytes"], BLOCK_BYTES);
    }
}

#[test]
fn the_totals_follow_a_daemon_while_it_runs() {
    let sandbox = sandbox();
    let script = "setsid --fork sh -c 'until [ -e start ]; do sleep 0.01; done; exec ./daemon work=100000 await'";
    let _launched = sandbox.launch(&["--aggregate", "sh", "-c", script]).run().success();
    fs::write(sandbox.path("start"), "").unwrap();
    wait_until(|| integer(&sandbox.summary()["heap"]["bytes_allocated"]) >= 100_000 * BLOCK_BYTES);
    assert_eq!(sandbox.summary()["complete"], false);
    sandbox.shell(&format!("touch go; {AWAIT_WRITER}")).run().quiet();
    sandbox.exact_summary();
}

#[test]
fn the_writer_holds_nothing_of_its_caller_and_ends_with_the_daemon() {
    let sandbox = sandbox();
    // The pipeline ends only if nothing keeps the pipe open.
    let said =
        sandbox.shell("inject-run -o trace sh -c 'exec ./daemon detach await 7>&-' 2>&1 7>&1 | cat").run().quiet();
    let pid = said.split_once(" (inject-writer)").unwrap().0.rsplit(' ').next().unwrap();
    let process = std::path::Path::new("/proc").join(pid);
    wait_until(|| fs::read_to_string(process.join("comm")).unwrap() == "inject-writer\n");
    let stat = fs::read_to_string(process.join("stat")).unwrap();
    let session_and_terminal = Vec::from_iter(stat.split(' ').skip(5).take(2));
    assert_eq!(session_and_terminal, [pid, "0"]);
    for name in ["fd/0", "fd/1", "fd/2"] {
        assert_eq!(fs::read_link(process.join(name)).unwrap().to_str(), Some("/dev/null"));
    }
    fs::write(sandbox.path("go"), "").unwrap();
    wait_until(|| fs::read_to_string(process.join("stat")).map_or(true, |stat| stat.contains(") Z ")));
    sandbox.exact_summary();
}

#[test]
fn no_writer_is_left_when_all_processes_have_ended() {
    let said =
        sandbox().shell("inject-run -o trace ./daemon workers=3 work=1; flock --nonblock trace/manifest true").run();
    assert!(said.status == 0 && !said.stderr.contains("inject-writer"), "{said:?}");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_change_of_user_root_or_pid_namespace_loses_nothing() {
    let sandbox = sandbox();
    for options in WITH_AND_WITHOUT_AGGREGATE {
        for steps in [
            "detach workers=2 user await work=50000",
            "detach workers=2 root await work=50000",
            "namespace workers=2 work=50000",
            "namespace work=100000 die",
            "detach namespace workers=2 root user await work=50000 die",
        ] {
            sandbox.root_shell(&recording(options, steps)).run().success();
            assert_whole(&sandbox, 100_000, &format!("{options} {steps}"));
        }
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn children_and_threads_that_start_after_a_change_of_user_or_root_are_recorded_whole() {
    let sandbox = sandbox();
    for options in WITH_AND_WITHOUT_AGGREGATE {
        for (steps, blocks) in [
            ("user detach await work=100000", 100_000),
            ("root user detach workers=3 await work=50000 die", 150_000),
            ("root namespace workers=2 work=50000", 100_000),
            ("user turns=400 work=1000", 400_000),
            ("user threads=40", 40_000),
            ("detach root workers=2 threads=20", 40_000),
        ] {
            sandbox.root_shell(&recording(options, steps)).run().success();
            assert_whole(&sandbox, blocks, &format!("{options} {steps}"));
            assert_eq!(fs::read_dir(sandbox.path("trace/live")).unwrap().count(), 0);
        }
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_child_that_cannot_be_recorded_runs_on_and_is_reported() {
    let sandbox = sandbox();
    let assert_incomplete = |script: &str, cause: &str| {
        sandbox.root_shell(&format!("rm -rf trace go; {script}")).run().success();
        let summary = sandbox.summary();
        assert!(
            summary["complete"] == false && summary["warnings"].to_string().contains(cause),
            "{}",
            summary["warnings"]
        );
    };
    // The root process seals its child's image, perhaps before the grandchild has run.
    let preload = "INJECT_OUTPUT=trace LD_PRELOAD=$(inject-run --agent-path)";
    assert_incomplete(&format!("{preload} ./daemon workers=1 user detach work=10"), "Permission denied");
    let crowd = "inject-run -q -o trace ./daemon user workers=130 await work=10 &
        until inject-report trace 2>&1 | grep -q 'spare files'; do sleep 0.1; done; touch go; wait $!";
    assert_incomplete(crowd, "spare files");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_budget_counts_a_program_in_another_pid_namespace() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let launch = "inject-run -q -o trace --aggregate --max-peak 16M unshare --pid --fork --mount-proc ./leaks";
    assert_eq!(sandbox.root_shell(launch).run().status, 23);
    assert!(integer(&sandbox.exact_summary()["heap"]["peak_bytes"]) >= 50_000_000);
}

/// Makes `count` requests, a hundred on each connection.
fn fetch_pages(port: u16, count: usize) {
    for _ in 0..count / 100 {
        let mut connection = TcpStream::connect(("127.0.0.1", port)).unwrap();
        for _ in 0..100 {
            connection.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
            let mut answer = Vec::new();
            while !answer.ends_with(b"the page") {
                let mut buffer = [0; 1024];
                let length = connection.read(&mut buffer).unwrap();
                assert!(length > 0, "{}", String::from_utf8_lossy(&answer));
                answer.extend(&buffer[..length]);
            }
            assert!(answer.starts_with(b"HTTP/1.1 200 OK"));
        }
    }
}

#[test]
#[ignore = "needs nginx and root: scripts/test runs it"]
fn nginx_serves_ten_thousand_requests_as_a_daemon_with_a_complete_trace() {
    for options in WITH_AND_WITHOUT_AGGREGATE {
        let sandbox = sandbox();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let temporary_paths =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|name| format!("{name}_temp_path {name};"));
        let configuration = format!(
            "user www-data; worker_processes 2; pid nginx.pid; error_log errors; events {{}}
            http {{ access_log off; {} server {{ listen 127.0.0.1:{port}; root .; }} }}",
            temporary_paths.join(" ")
        );
        fs::write(sandbox.path("nginx.conf"), configuration).unwrap();
        fs::write(sandbox.path("index.html"), "the page").unwrap();
        // The script stops nginx when the test is done, and also when the test has failed and its folder is gone.
        let script = format!(
            "chmod a+r index.html; PATH=$PATH:/usr/sbin
            inject-run -q -o trace {options} nginx -p $PWD -c nginx.conf -e errors
            until [ -s nginx.pid ]; do sleep 0.01; done
            setsid --fork sh -c \"while [ -e index.html ]; do sleep 0.05; done; kill -QUIT $(cat nginx.pid)\"
            echo started; while [ -e index.html ]; do sleep 0.05; done; {AWAIT_WRITER}"
        );
        let mut server = sandbox.root_shell(&script).start();
        server.wait_for("started");
        fetch_pages(port, 10_000);
        fs::remove_file(sandbox.path("index.html")).unwrap();
        server.finish().success();
        let summary = sandbox.summary();
        assert_eq!(summary["complete"], true, "{options}: {}", summary["warnings"]);
        // The process that was started, the master, and two workers.
        let processes = items(&summary["processes"]);
        assert_eq!(Vec::from_iter(processes.iter().map(|process| &process["ending"])), ["exit 0"; 4]);
        let in_workers: u64 = processes[2..].iter().map(|worker| integer(&worker["heap"]["allocations"])).sum();
        assert!(in_workers >= 20_000, "{in_workers}");
    }
}
