//! Keeps the first tier of tests honest.
//!
//! A test that is not `#[ignore]`d must pass for an ordinary user who has only Rust and a C and C++ compiler. So its
//! commands find nothing else in `PATH`, and it is refused root and whatever `scripts/test` installs, even on a machine
//! that has them.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use crate::{emulated, release};

/// The toolchains, and the programs that a minimal Linux system has. Add to it only programs of those two kinds.
const BASIC_TOOLS: &str = "
    cargo rustc rustup cc c++ gcc g++ addr2line ar as ld nm objcopy objdump readelf strip getconf ldd
    awk bash cmp diff find grep gzip sed sh tar xargs
    basename cat chmod cksum cp cut date dd dirname du echo env false head id ln ls mkdir mkfifo mktemp mv nice nohup
    nproc printenv printf pwd readlink realpath rm rmdir seq sleep sort stat stty tail tee test timeout touch tr true
    truncate uname uniq wc yes
    flock prlimit script setarch setsid taskset";

/// What this test binary prints for `--list` and these options: a line `NAME: test` for each test.
fn list_tests(options: &[&str]) -> String {
    let output = Command::new(env::current_exe().unwrap()).arg("--list").args(options).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// Whether the calling thread runs a test of the first tier. The test runner names each thread after its test.
fn is_first_tier() -> bool {
    static FIRST_TIER: LazyLock<Vec<String>> = LazyLock::new(|| {
        let all = list_tests(&[]);
        let ignored = list_tests(&["--ignored"]);
        let plain = all.lines().filter(|line| !ignored.lines().any(|other| other == *line));
        plain.filter_map(|line| Some(line.strip_suffix(": test")?.to_owned())).collect()
    });
    emulated().is_none() && thread::current().name().is_some_and(|name| FIRST_TIER.iter().any(|test| test == name))
}

/// Fails the calling test if it is of the first tier, which cannot count on `what`.
#[track_caller]
pub fn require_second_tier(what: &str) {
    assert!(!is_first_tier(), "mark this test #[ignore = \"needs {what}: scripts/test runs it\"]");
}

/// The folders in which the calling test's commands are looked for.
pub fn search_path() -> OsString {
    let others = if is_first_tier() { vec![basic_tools()] } else { inherited_path() };
    env::join_paths([release("")].into_iter().chain(others)).unwrap()
}

/// A folder with only the programs that the first tier may use.
pub fn basic_tools() -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(link_basic_tools);
    FOLDER.clone()
}

fn inherited_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

/// Makes a folder with a link to each of the basic tools.
fn link_basic_tools() -> PathBuf {
    let folder = release("basic-tools");
    fs::create_dir_all(&folder).unwrap();
    let path = inherited_path();
    for name in BASIC_TOOLS.split_whitespace() {
        let Some(tool) = path.iter().map(|entry| entry.join(name)).find(|tool| tool.is_file()) else { continue };
        // Renaming replaces an old link at once, for the sake of other test processes that are using it.
        let new_link = folder.join(format!(".{name}.{}", std::process::id()));
        symlink(tool, &new_link).and_then(|()| fs::rename(&new_link, folder.join(name))).unwrap();
    }
    folder
}
