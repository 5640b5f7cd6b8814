//! Builds the `libagent.so` that the launcher embeds, since `cargo install` installs only programs.
//!
//! It writes the equivalent of the `preload` package into `OUT_DIR`, and runs Cargo on that.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let source = |name: &str| env::var(format!("DEP_INJECT_AGENT_{name}"));
    let (agent, hook, trace) = (source("AGENT")?, source("HOOK")?, source("TRACE")?);
    let protocol = source("PROTOCOL")?;
    // A package has its lock file beside the manifest, and a checkout one folder up.
    let lock = ["Cargo.lock", "../Cargo.lock"].into_iter().find(|path| Path::new(path).exists());
    let commits = Some("../.git/logs/HEAD").filter(|path| Path::new(path).exists());
    for path in ["build.rs", &agent, &hook, &protocol, &trace].into_iter().chain(lock).chain(commits) {
        println!("cargo::rerun-if-changed={path}");
    }
    let (package, target) = (PathBuf::from(env::var("OUT_DIR")?).join("preload"), env::var("TARGET")?);
    let version = format!("={}", env::var("CARGO_PKG_VERSION")?);
    let manifest = toml::toml! {
        [workspace]

        [package]
        name = "inject-embedded"
        edition = "2024"

        [lib]
        name = "agent"
        path = "lib.rs"
        crate-type = ["cdylib"]

        [dependencies]
        inject-agent = version

        [patch.crates-io]
        inject-agent = { path = agent }
        inject-hook = { path = hook }
        inject-protocol = { path = protocol }
        inject-trace = { path = trace }

        [profile.release.package.inject-agent]
        codegen-units = 1
    };
    fs::create_dir_all(&package)?;
    fs::write(package.join("Cargo.toml"), manifest.to_string())?;
    fs::write(package.join("lib.rs"), "inject_agent::preload!();\n")?;
    if let Some(lock) = lock {
        fs::write(package.join("Cargo.lock"), fs::read(lock)?)?;
    }
    // CI builds this package several times over, and names one folder so that the library is built once.
    let built = env::var_os("AGENT_BUILD_DIR").map_or_else(|| package.join("target"), PathBuf::from);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--release", "--target", &target, "--manifest-path"]).arg(package.join("Cargo.toml"));
    cargo.args(["--", "-Clink-arg=-Wl,-z,initfirst,-z,nodelete,-soname,libagent.so,-init,__gmon_start__"]);
    // The outer Cargo holds the locks of its own folders.
    cargo.env("CARGO_TARGET_DIR", &built).env("CARGO_BUILD_BUILD_DIR", &built);
    // Flags such as `target-cpu` would have hooks use registers that they do not save.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "").env_remove("RUSTFLAGS").env_remove("RUSTC_WORKSPACE_WRAPPER");
    if !cargo.status()?.success() {
        return Err("the agent did not build".into());
    }
    let output = |program: &str, words: &[&str]| {
        let output = Command::new(program).args(words).output().ok().filter(|output| output.status.success());
        output.map_or("unknown".into(), |output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    println!(
        "cargo::rustc-env=BUILD_COMMIT={}",
        output("git", &["--git-dir=../.git", "rev-parse", "--short=12", "HEAD"])
    );
    println!("cargo::rustc-env=BUILD_COMPILER={}", output(&env::var("RUSTC")?, &["--version"]));
    println!("cargo::rustc-env=BUILD_TARGET={target}");

    let library = package.join("libagent.so");
    fs::copy(built.join(target).join("release/libagent.so"), &library)?;
    let hash = blake2s_simd::Params::new().hash_length(12).hash(&fs::read(&library)?);
    println!("cargo::rustc-env=AGENT_FILE={}", library.display());
    println!("cargo::rustc-env=AGENT_HASH={}", hash.to_hex());
    Ok(())
}
