//! The previous release's subscribers with today's agent, and the reverse. That release is built from its source
//! in `tests/releases/`, so that a shallow clone can run these tests too.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use inject_tests::*;

const PREVIOUS_RELEASE: &str = "7fad754";

#[track_caller]
fn succeed(command: &mut Command, cause: &str) {
    let output = command.output().expect(cause);
    assert!(output.status.success(), "{cause}\n{}", String::from_utf8_lossy(&output.stderr));
}

/// The source of the previous release, with `libagent.so` and the crate built in its `target/release`.
static PREVIOUS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = source("../target/releases").join(PREVIOUS_RELEASE);
    fs::create_dir_all(&folder).unwrap();
    // The archive's files have the time of the commit, so unpacking them again causes no rebuild.
    let archive = source(format!("releases/{PREVIOUS_RELEASE}.tar.gz"));
    succeed(Command::new("tar").current_dir(&folder).arg("-xf").arg(archive), "cannot unpack the previous release");
    // The archive has only the agent's crates.
    let members = r#"s/^\(.*members\) = .*/\1 = ["agent", "preload"]/"#;
    succeed(Command::new("sed").current_dir(&folder).args(["-i", members, "Cargo.toml"]), "cannot edit its manifest");
    let build = ["build", "--release", "--target-dir=target"];
    succeed(Command::new(env!("CARGO")).current_dir(&folder).args(build), "cannot build the previous release");
    folder
});

/// Builds `any_release.c` with the header of the `repository`, and runs it with the library in the folder `built`.
fn run_c(repository: &Path, built: &Path) -> String {
    let sandbox = Sandbox::default();
    let mut compiler = sandbox.command(&["cc", "-O2", "-o", "client"]);
    compiler.arg(source("programs/any_release.c")).arg("-I").arg(repository.join("agent/include"));
    compiler.arg("-L").arg(built).arg("-lagent").run().success();
    sandbox.command(&["./client"]).env("LD_LIBRARY_PATH", built).run().quiet()
}

/// Builds `any_release.rs` with the crate in the folder `linked`, and runs it with the library in `preloaded`.
fn run_rust(linked: &Path, preloaded: &Path, flags: &[&str]) -> String {
    let sandbox = Sandbox::default();
    let mut compiler = sandbox.command(&["rustc", "--edition=2024", "-o", "client"]);
    compiler.arg(source("programs/any_release.rs")).args(flags);
    compiler.arg(format!("--extern=inject_agent={}", linked.join("libinject_agent.rlib").display()));
    compiler.arg(format!("-Ldependency={}", linked.join("deps").display())).run().success();
    let output = sandbox.traced(Mode::Preload, &["./client"]).env("LD_PRELOAD", preloaded.join("libagent.so")).run();
    assert_eq!([sandbox.marked("alloc", 7402).len(), sandbox.marked("alloc_failed", 7403).len()], [1, 1], "{output:?}");
    output.quiet()
}

#[test]
#[ignore = "needs a minute to build the previous release: scripts/test runs it"]
fn the_previous_releases_subscribers_work_with_todays_agent() {
    assert_eq!(run_c(&PREVIOUS, &release("")), "2 events of 120 bytes\n");
    assert_eq!(run_rust(&PREVIOUS.join("target/release"), &release(""), &[]), "1 event, failed: true\nrefused: true\n");
}

#[test]
#[ignore = "needs a minute to build the previous release: scripts/test runs it"]
fn todays_subscribers_work_with_the_previous_agent_and_say_what_it_lacks() {
    let previous = PREVIOUS.join("target/release");
    assert_eq!(run_c(&source(".."), &previous), "2 events of 120 bytes\nversion 1\n");
    let refusals = ["call_stack", "Subscriber::stacks", "Lock::try_lock_now"].map(|feature| {
        format!("{feature} needs a newer release of inject than the one that has hooked this process\n")
    });
    assert_eq!(
        run_rust(&release(""), &previous, &["--cfg=today"]),
        format!("1 event, failed: true\n{}", refusals.concat())
    );
}
