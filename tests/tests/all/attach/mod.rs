//! `inject-run --pid`, on processes that the tests have started.

mod recording;
mod refusals;
mod safety;
mod services;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use inject_tests::*;
use rustix::process::{Pid, Signal, kill_process};

/// A program that says `ready`, and answers each line of its input. Dropping this kills it.
struct Service {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Service {
    #[track_caller]
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut service = Self { child, answers };
        assert_eq!(service.answer(), "ready");
        service
    }

    fn pid(&self) -> u32 {
        self.child.id()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Its next line, or nothing if it has ended.
    #[track_caller]
    fn answer(&mut self) -> String {
        wait_until(|| {
            let waiting = rustix::io::ioctl_fionread(self.answers.get_ref()).unwrap();
            waiting > 0 || !self.answers.buffer().is_empty() || self.child.try_wait().unwrap().is_some()
        });
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().into()
    }

    fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    #[track_caller]
    fn ask(&mut self, command: &str) {
        self.tell(command);
        assert_eq!(self.answer(), "ok", "{command}: {:?}", self.child.try_wait());
    }

    fn wait_until_asleep(&self) {
        wait_until(|| proc_file(self.pid(), "status").contains("State:\tS"));
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A sandbox with one of the programs for these tests, which has been started.
#[track_caller]
fn with_service(name: &str) -> (Sandbox, Service) {
    let sandbox = Sandbox::with(&[&format!("programs/attach/{name}.c")]);
    let service = Service::start(&mut sandbox.command(&[format!("./{name}")]));
    (sandbox, service)
}

fn attacher(sandbox: &Sandbox, pid: u32, options: &[&str]) -> Command {
    sandbox.launch(&[options, &["--pid", &pid.to_string()]].concat())
}

/// Returns when recording into `trace` has begun.
#[track_caller]
fn attach(sandbox: &Sandbox, pid: u32, options: &[&str]) -> Running {
    let attacher = attacher(sandbox, pid, options).start();
    let said = attacher.wait_for_error("\n");
    assert!(said.starts_with(&format!("inject: attached to process {pid} ")), "{said}");
    attacher
}

/// Asserts that letting go gives no warning.
#[track_caller]
fn let_go(mut attacher: Running) {
    attacher.signal(Signal::INT);
    attacher.finish().says(0, "attached");
}

fn proc_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()
}

/// What attaching must leave as it was.
#[derive(Debug, PartialEq)]
struct Belongings {
    threads_and_descriptors: [usize; 2],
    /// The mapped files, other than the agent's, and those parts of glibc that a build for old versions links.
    files: Vec<String>,
}

impl Belongings {
    fn of(pid: u32) -> Self {
        let count = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
        let maps = proc_file(pid, "maps");
        let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let mut files = Vec::from_iter(
            paths
                .filter(|path| !["libagent.so", "libdl.so", "libpthread.so"].iter().any(|name| path.contains(name)))
                .map(String::from),
        );
        files.dedup();
        Self { threads_and_descriptors: ["task", "fd"].map(count), files }
    }
}

/// How many bytes of a process's code differ from their files.
fn patched_bytes(pid: u32) -> usize {
    let memory = fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let count = |line: &str| {
        let [range, "r-xp", offset, _, _, path] = Vec::from_iter(line.split_whitespace())[..] else { return None };
        let (start, end) = range.split_once('-').map(|(start, end)| (address(start), address(end)))?;
        let file = fs::read(Some(path).filter(|path| !path.ends_with("libagent.so"))?).ok()?;
        let mut code = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut code, start).unwrap();
        Some(code.iter().zip(&file[address(offset) as usize..]).filter(|(now, before)| now != before).count())
    };
    proc_file(pid, "maps").lines().filter_map(count).sum()
}

#[track_caller]
fn blocks(sandbox: &Sandbox, size: u64) -> usize {
    sandbox.marked("alloc", size).len()
}
