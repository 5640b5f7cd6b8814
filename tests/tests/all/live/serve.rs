//! `inject-report --serve`.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::*;

use super::*;

struct Server {
    _process: Running,
    /// `HOST:PORT`.
    address: String,
}

impl Server {
    fn start(sandbox: &Sandbox) -> Self {
        let process = sandbox.command(&["inject-report", "trace", "--serve", "0"]).start();
        let line = process.wait_for_error("/\n");
        let address = line.split_once("http://").unwrap().1.trim_end_matches(['/', '\n']).to_owned();
        assert!(address.starts_with("127.0.0.1:"), "{line}");
        Self { _process: process, address }
    }

    /// The status and the body.
    fn request(&self, method_and_path: &str, host: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let request = format!("{method_and_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = Vec::new();
        stream.read_to_end(&mut response).unwrap();
        let response = String::from_utf8_lossy(&response);
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    fn get(&self, path: &str) -> (u16, String) {
        self.request(&format!("GET {path}"), &self.address)
    }

    /// The JSON that the page is drawn from.
    fn data_of_page(&self) -> String {
        let (_, page) = self.get("/");
        let (_, element) = page.split_once("<script id=\"data\"").unwrap();
        let packed = BASE64_STANDARD.decode(element.split(['>', '<']).nth(1).unwrap()).unwrap();
        std::io::read_to_string(flate2::read::DeflateDecoder::new(&*packed)).unwrap()
    }

    /// Waits until the metrics have all these values.
    #[track_caller]
    fn wait_for(&self, metrics: &[(&str, u64)]) {
        wait_until(|| {
            let (_, text) = self.get("/metrics");
            metrics.iter().all(|(name, value)| text.contains(&format!("\ninject_{name} {value}\n")))
        });
    }
}

#[test]
fn metrics_follow_the_heap_and_counters_never_fall() {
    for options in WITH_AND_WITHOUT_AGGREGATE {
        let mut service = Service::start(options);
        let server = Server::start(&service.sandbox);
        server.wait_for(&[("heap_bytes", 7001), ("allocations_total", 1), ("running", 1), ("events_missing", 0)]);
        service.ask("ccw");
        server.wait_for(&[("heap_bytes", 5_007_001), ("allocations_total", 202), ("processes", 2)]);
        service.ask("e");
        server.wait_for(&[("heap_bytes", 3_007_001), ("allocations_total", 202), ("frees_total", 200)]);
        let (status, page) = server.get("/");
        assert!(status == 200 && page.starts_with("<!doctype html>"));
        assert!(server.data_of_page().contains("make_workspace"));
        service.stop();
        server.wait_for(&[("heap_bytes", 0), ("allocations_total", 202), ("running", 0), ("events_missing", 0)]);
    }
}

#[test]
fn the_server_goes_on_when_events_give_way_to_totals() {
    let service = Service::start(&["--max-trace", "6M"]);
    let server = Server::start(&service.sandbox);
    service.ask("c");
    server.wait_for(&[("heap_bytes", 1_007_001)]);
    service.ask("bbs");
    server.wait_for(&[("heap_bytes", 1_107_001), ("allocations_total", 2_002_101), ("events_missing", 0)]);
    assert!(server.data_of_page().contains("--max-trace of"));
}

#[test]
fn the_server_only_reads_and_only_under_its_own_names() {
    let service = Service::start(&[]);
    let server = Server::start(&service.sandbox);
    for (request, host, status) in [
        ("GET /metrics", "localhost:1234", 200),
        ("HEAD /", "LocalHost", 200),
        ("GET /metrics", "other.example", 403),
        ("DELETE /", "localhost", 405),
        ("GET /manifest", "localhost", 404),
        ("GET /debug/pprof/heap?space=Mapped&gc=1", "localhost", 200),
        ("GET /debug/pprof/heap?space=disk", "localhost", 400),
    ] {
        assert_eq!(server.request(request, host).0, status, "{request} of {host}");
    }
    let report = |words: &[&str]| service.sandbox.command(&[&["inject-report"], words].concat()).run();
    report(&["trace", "--serve", &server.address]).says(1, "already in use");
    report(&["nowhere", "--serve", "0"]).says(1, "nowhere");
    assert_eq!(report(&["trace", "--serve", "port"]).status, 2);
    assert_eq!(report(&["trace", "--serve", "0", "--format", "json"]).status, 2);
}

#[test]
#[ignore = "needs Go and promtool: scripts/test runs it"]
fn pprof_and_promtool_read_what_is_served() {
    let service = Service::start(&[]);
    let sandbox = &service.sandbox;
    let server = Server::start(sandbox);
    // The bytes that a function has allocated itself, in the profile's default measure.
    let flat = |profile: &str, function: &str| {
        let url = format!("http://{}/debug/pprof/{profile}", server.address);
        let mut pprof = sandbox.command(&["go", "tool", "pprof", "-top", "-nodefraction=0", "-unit=B", &url]);
        let outcome = pprof.env("PPROF_TMPDIR", sandbox.path("profiles")).run().success();
        assert!(
            outcome.stderr.lines().all(|line| line.starts_with("Fetching") || line.starts_with("Saved")),
            "{outcome:?}"
        );
        let line = outcome.stdout.lines().find(|line| line.ends_with(function));
        line.map(|line| line.split_whitespace().next().unwrap().to_owned())
    };
    service.ask("ccc");
    assert_eq!(flat("heap", "fill_cache").as_deref(), Some("3000000B"));
    service.ask("ec");
    assert_eq!(flat("heap", "fill_cache").as_deref(), Some("1000000B"));
    assert_eq!(flat("allocs", "fill_cache").as_deref(), Some("4000000B"));

    let (_, metrics) = server.get("/metrics");
    assert!(metrics.contains("\ninject_resident_bytes "), "{metrics}");
    fs::write(sandbox.path("metrics"), metrics).unwrap();
    assert_eq!(sandbox.shell("promtool check metrics <metrics").run().quiet(), "");
}
