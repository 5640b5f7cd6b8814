//! Debug information is found wherever distributions put it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::{fs, thread};

use inject_tests::*;

use super::{TABLE, allocation, calls, functions};

/// A stripped `table` with its debug file `table.debug`, after a `script`, and its build ID.
fn stripped(script: &str) -> (Sandbox, String) {
    let sandbox = Sandbox::default();
    sandbox.build("programs/names/table.c", &["-Wl,--build-id"]);
    let split =
        "objcopy --only-keep-debug table table.debug; strip table; readelf -n table | awk '/Build ID/ {print $3}'";
    let id = sandbox.shell(&format!("{script}\n{split}")).run().quiet();
    (sandbox, id.trim().into())
}

/// Asserts that reports, `-F` and `--args` all find the debug information, given these options.
#[track_caller]
fn assert_found(sandbox: &Sandbox, options: &[&str]) {
    sandbox.launch(&[options, &["--args", "make_entry", "./table"]].concat()).run().quiet();
    assert_eq!(calls(sandbox), [("make_entry".into(), 3)]);
    assert_eq!(sandbox.events("\"enter\"")[0]["args"], serde_json::json!([]));
    assert_eq!(functions(&allocation(sandbox, 7001, options)), TABLE);
}

#[test]
fn a_stripped_program_gets_one_line_on_how_to_obtain_names() {
    let (sandbox, id) = stripped("");
    sandbox.record(&["./table"]);
    sandbox.command(&["inject-report", "trace"]).run().says(0, &format!("--debug-dir a file with build ID {id}"));
}

#[test]
fn a_debug_link_leads_to_it() {
    let (sandbox, _) = stripped("");
    sandbox.shell("objcopy --add-gnu-debuglink=table.debug table").run().quiet();
    assert_found(&sandbox, &[]);
}

#[test]
#[ignore = "needs dwz: scripts/test runs it"]
fn a_debug_package_with_a_dwz_file_can_be_unpacked_anywhere() {
    let (sandbox, id) =
        stripped("mkdir -p debug/.dwz; cp table other; dwz -m debug/.dwz/t -M /usr/lib/debug/.dwz/t table other");
    let (first, rest) = id.split_at(2);
    sandbox
        .shell(&format!("mkdir -p debug/.build-id/{first}; mv table.debug debug/.build-id/{first}/{rest}.debug"))
        .run()
        .quiet();
    assert_found(&sandbox, &["--debug-dir", "debug"]);
}

#[test]
#[ignore = "needs xz: scripts/test runs it"]
fn mini_debug_info_gives_the_symbols() {
    let (sandbox, _) = stripped("");
    let script =
        "strip --strip-debug table.debug; xz table.debug; objcopy --add-section .gnu_debugdata=table.debug.xz table";
    sandbox.shell(script).run().quiet();
    sandbox.launch(&["-F", "make_entry", "./table"]).run().quiet();
    assert_eq!(functions(&allocation(&sandbox, 7001, &[])), TABLE[1..]);
    assert_eq!(calls(&sandbox), [("make_entry".into(), 3)]);
}

/// Runs a report that may ask the server at a port, and returns the first stack's functions and the warnings.
fn ask(sandbox: &Sandbox, port: u16) -> (Vec<String>, String) {
    let mut command = sandbox.command(&["inject-report", "trace", "--format", "json"]);
    command
        .env("DEBUGINFOD_URLS", format!("http://127.0.0.1:{port}/"))
        .env("DEBUGINFOD_TIMEOUT", "1")
        .env("no_proxy", "*");
    let report = command.run().success();
    (functions(&serde_json::from_str::<serde_json::Value>(&report.stdout).unwrap()["stacks"][0]), report.stderr)
}

#[test]
#[ignore = "needs curl and gdb: scripts/test runs it"]
fn debuginfod_is_asked_once_and_its_cache_is_gdbs() {
    let (sandbox, id) = stripped("");
    let file = fs::read(sandbox.path("table.debug")).unwrap();
    sandbox.record(&["./table"]);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let (served, downloads) = mpsc::channel();
    thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let is_known = Vec::from_iter(lines)[0].starts_with(&format!("GET /buildid/{id}/debuginfo "));
            let (status, body) = if is_known { ("200 OK", &file[..]) } else { ("404 Not Found", &[][..]) };
            let _ = served.send(is_known);
            let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = client.write_all(&[head.as_bytes(), body].concat());
        }
    });
    assert_eq!(ask(&sandbox, port), (TABLE.map(String::from).into(), String::new()));
    assert_eq!(ask(&sandbox, port).0, TABLE);
    assert_found(&sandbox, &[]);
    let mut gdb = sandbox.command(&[
        "gdb",
        "-nx",
        "-batch",
        "-iex",
        "set debuginfod enabled on",
        "-ex",
        "info scope make_entry",
        "table",
    ]);
    let said = gdb.env("DEBUGINFOD_URLS", format!("http://127.0.0.1:{port}")).env("no_proxy", "*").run().success();
    assert!(said.stdout.contains("make_entry"), "{said:?}");
    assert_eq!(downloads.try_iter().filter(|&is_known| is_known).count(), 1);
}

#[test]
#[ignore = "needs curl: scripts/test runs it"]
fn a_server_that_never_answers_is_given_up_with_one_warning() {
    let (sandbox, _) = stripped("");
    sandbox.record(&["./table"]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (functions, warnings) = ask(&sandbox, silent.local_addr().unwrap().port());
    assert!(functions[0].starts_with("table+0x"), "{functions:?}");
    assert_eq!(warnings.matches("no debug files from http://127.0.0.1").count(), 1, "{warnings}");
}
