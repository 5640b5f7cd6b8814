//! The launcher's library, on real programs.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use inject_run::{Command, Event, Events, Frame, Record};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

fn piped(script: &str) -> Command {
    let mut command = shell(script);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Reads its input to the end, and then writes more than a pipe holds to both outputs.
const FILL_BOTH_PIPES: &str = "cat; seq 100000 >&2; seq 200000";

fn numbers_up_to(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

#[test]
fn run_closes_a_piped_input_and_collects_piped_output() {
    let outcome = piped(FILL_BOTH_PIPES).run(|_| {}).unwrap();
    assert!(outcome.status.success() && outcome.warnings.is_empty(), "{:?}", outcome.warnings);
    assert!(outcome.stdout == numbers_up_to(200_000) && outcome.stderr == numbers_up_to(100_000));
}

#[test]
fn wait_with_output_does_the_same_for_a_spawned_program() {
    let outcome = piped(FILL_BOTH_PIPES).spawn(|_| {}).unwrap().wait_with_output().unwrap();
    assert!(outcome.stdout == numbers_up_to(200_000) && outcome.stderr == numbers_up_to(100_000));
}

#[test]
fn a_daemon_neither_holds_run_up_nor_loses_its_pipe_and_its_trace_is_finished() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace");
    let daemon = "while [ -e stay ]; do sleep 0.01; done; seq 200000 && touch written; exec sh -c 'kill -KILL $$'";
    std::fs::write(folder.path().join("stay"), "").unwrap();
    let outcome = piped(&format!("({daemon}) & echo early")).current_dir(&folder).trace(&trace).run(|_| {}).unwrap();
    assert_eq!(outcome.stdout, b"early\n");
    assert!(outcome.warnings.iter().any(|warning| warning.contains("still running")), "{:?}", outcome.warnings);
    std::fs::remove_file(folder.path().join("stay")).unwrap();
    // The writer's lock goes when the last process has ended.
    std::fs::File::open(trace.join("manifest")).unwrap().lock().unwrap();
    assert!(folder.path().join("written").exists());
    assert_eq!(inject_run::read(&trace).unwrap().warnings(), [""; 0]);
}

#[test]
fn a_spawned_program_can_be_talked_to_and_killed() {
    let (sender, records) = mpsc::channel();
    let mut command = piped("read word; echo $word $$; read never");
    let mut child = command.events(Events::ALLOC).spawn(move |record| sender.send(record).unwrap()).unwrap();
    writeln!(child.stdin.as_ref().unwrap(), "hello").unwrap();
    let answer = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(answer, format!("hello {}", child.id()));
    let first = records.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(first.pid == child.id() && matches!(first.event, Event::Alloc { .. }));
    assert!(child.try_wait().unwrap().is_none());

    child.kill().unwrap();
    let outcome = child.wait().unwrap();
    assert!(outcome.status.signal() == Some(libc::SIGKILL) && outcome.warnings.is_empty(), "{outcome:?}");
    child.kill().unwrap();
    assert_eq!(child.try_wait().unwrap().unwrap().status, outcome.status);
}

#[test]
fn spawn_reports_a_program_that_does_not_exist() {
    let error = Command::new("/no/such/program").spawn(|_| {}).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
}

#[test]
#[should_panic = "from the callback"]
fn a_callbacks_panic_comes_out_of_wait() {
    let _ = shell("true").spawn(|_| panic!("from the callback")).unwrap().wait();
}

/// Builds `blocks.c` in a new folder, and returns a command that runs it.
fn blocks_program() -> (tempfile::TempDir, Command) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("blocks");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/blocks.c");
    assert!(std::process::Command::new("cc").args(["-g", source, "-o"]).arg(&program).status().unwrap().success());
    (folder, Command::new(program))
}

fn records_of(command: &mut Command) -> Vec<Record> {
    let mut records = Vec::new();
    let outcome = command.run(|record| records.push(record)).unwrap();
    assert!(outcome.status.success() && outcome.warnings.is_empty(), "{outcome:?}");
    records
}

/// The stack of the allocation of 7001 bytes.
fn stack_of_first_block(records: impl IntoIterator<Item = Record>) -> Vec<Frame> {
    records.into_iter().find(|record| matches!(record.event, Event::Alloc { size: 7001, .. })).unwrap().stack
}

#[test]
fn records_have_named_stacks_only_when_asked() {
    let (folder, mut command) = blocks_program();
    assert_eq!(stack_of_first_block(records_of(&mut command)), []);

    let stack = stack_of_first_block(records_of(command.stacks(true)));
    let places = Vec::from_iter(stack.iter().map(|frame| (frame.function.as_deref(), frame.line)));
    assert_eq!(places[..3], [(Some("inlined"), Some(6)), (Some("make_block"), Some(8)), (Some("main"), Some(12))]);
    assert!(stack[0].file.as_ref().unwrap().ends_with("tests/blocks.c"));
    assert!(stack[0].address == stack[1].address && stack[1].address != stack[2].address);

    let trace = folder.path().join("trace");
    let live = stack_of_first_block(records_of(command.trace(&trace)));
    assert_eq!(stack_of_first_block(inject_run::read_with_stacks(&trace).unwrap()), live);
    assert_eq!(stack_of_first_block(inject_run::read(&trace).unwrap()), []);
}

#[test]
fn a_free_has_the_size_of_a_block_that_its_process_has_allocated() {
    let (_folder, mut command) = blocks_program();
    let sizes = records_of(command.events(Events::FREE)).into_iter().map(|record| match record.event {
        Event::Free { size, .. } => size,
        other => panic!("{other:?}"),
    });
    // The second free is the child's, of a block that it has inherited.
    assert_eq!(Vec::from_iter(sizes), [Some(7001), None, Some(7002)]);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn records_have_python_frames() {
    let mut frames = Vec::new();
    let mut command = Command::new("/usr/bin/python3");
    command.args(["-c", "def grow():\n  bytearray(7_700_000)\ngrow()"]).events(Events::ALLOC).stacks(true);
    let note = |record: Record| {
        if matches!(record.event, Event::Alloc { size: 7_700_001, .. }) {
            frames.extend(record.stack.into_iter().filter(|frame| frame.address == 0));
        }
    };
    command.run(note).unwrap();
    let seen = Vec::from_iter(frames.iter().map(|frame| (frame.function.as_deref(), frame.line)));
    assert_eq!(seen, [(Some("grow"), Some(2)), (Some("<module>"), Some(3))]);
}
