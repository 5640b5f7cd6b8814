//! Finds or builds the `libagent.so` that the launcher embeds, since `cargo install` installs only programs.
//!
//! The library must be optimised, must unwind, and must be compiled without flags such as `target-cpu`, which would
//! let its hooks use registers that they do not save. A plain release build of this workspace meets all three, so
//! there the launcher embeds the output of its dependency `inject-preload`. Any other build runs a second Cargo.

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use toml_writer::ToTomlValue;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The crates that the agent is made of. `agent/build.rs` passes on where the source of each one is.
const AGENT_CRATES: [&str; 4] = ["agent", "hook", "protocol", "trace"];

/// Keep equal to the flags in `preload/build.rs`.
const LINK_ARG: &str = "-Wl,-z,initfirst,-z,nodelete,-soname,libagent.so,-init,__gmon_start__,--build-id=sha1";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=AGENT_WORKSPACE");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let library = match dependency_folder(&out_dir).filter(|_| is_plain_release_build()) {
        Some(folder) => use_dependency(&folder)?,
        None => build_separately(&out_dir.join("preload"))?,
    };
    println!("cargo::rustc-env=AGENT_FILE={}", library.display());
    describe_build()
}

/// Whether this workspace's release profile applies, with no flags added and nothing overridden.
fn is_plain_release_build() -> bool {
    let is = |name: &str, value: &str| env::var(name).is_ok_and(|actual| actual == value);
    let workspace = env::var_os("AGENT_WORKSPACE").and_then(|path| fs::canonicalize(path).ok());
    let is_overridden = env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"CARGO_PROFILE_RELEASE_"));
    workspace.is_some_and(|workspace| fs::canonicalize("..").is_ok_and(|parent| parent == workspace))
        && is("PROFILE", "release")
        && is("OPT_LEVEL", "3")
        && is("CARGO_ENCODED_RUSTFLAGS", "")
        && !is_overridden
}

/// Where Cargo puts dependencies, if its layout is the known one: `deps` beside `build/PACKAGE/out`.
fn dependency_folder(out_dir: &Path) -> Option<PathBuf> {
    let build = out_dir.ancestors().nth(2).filter(|folder| folder.ends_with("build"))?;
    Some(build.with_file_name("deps")).filter(|folder| folder.is_dir())
}

/// The path of `inject-preload`'s library. Cargo links it before it compiles this package.
fn use_dependency(folder: &Path) -> Result<PathBuf> {
    let library = folder.join("libagent.so");
    // `cargo check` links nothing, and `include_bytes!` still needs a file.
    File::options().create(true).append(true).open(&library)?;
    println!("cargo::rustc-env=AGENT_SHARES_PROFILE=yes");
    Ok(library)
}

/// Writes the equivalent of `inject-preload` into the folder `package`, builds it, and returns the library's path.
fn build_separately(package: &Path) -> Result<PathBuf> {
    write_package(package)?;
    let target = env::var("TARGET")?;
    // CI builds the launcher in several ways, and names one folder so that they all share this build.
    let built = env::var_os("AGENT_BUILD_DIR").map_or_else(|| package.join("target"), PathBuf::from);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--release", "--target", &target, "--manifest-path"]).arg(package.join("Cargo.toml"));
    cargo.args(["--", &format!("-Clink-arg={LINK_ARG}")]);
    // The outer Cargo holds the locks of its own folders.
    cargo.env("CARGO_TARGET_DIR", &built).env("CARGO_BUILD_BUILD_DIR", &built);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "").env_remove("RUSTFLAGS").env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind");
    if !cargo.status()?.success() {
        return Err("the agent did not build".into());
    }
    let library = package.join("libagent.so");
    fs::copy(built.join(target).join("release/libagent.so"), &library)?;
    Ok(library)
}

fn write_package(package: &Path) -> Result<()> {
    let version = env::var("CARGO_PKG_VERSION")?;
    let mut manifest = format!(
        r#"workspace = {{}}
package = {{ name = "inject-embedded", edition = "2024" }}
lib = {{ name = "agent", path = "lib.rs", crate-type = ["cdylib"] }}
dependencies.inject-agent = "={version}"
profile.release.package.inject-agent.codegen-units = 1
"#
    );
    for name in AGENT_CRATES {
        let source = env::var(format!("DEP_INJECT_AGENT_{}", name.to_uppercase()))?;
        println!("cargo::rerun-if-changed={source}");
        manifest += &format!("patch.crates-io.inject-{name}.path = {}\n", source.to_toml_value());
    }
    fs::create_dir_all(package)?;
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::write(package.join("lib.rs"), "inject_agent::preload!();\n")?;
    // A published package has its lock file beside the manifest, and a checkout has it one folder up.
    if let Some(lock) = ["Cargo.lock", "../Cargo.lock"].into_iter().find(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={lock}");
        fs::write(package.join("Cargo.lock"), fs::read(lock)?)?;
    }
    Ok(())
}

/// Passes on the commit, the compiler and the target, for `inject-info` to show.
fn describe_build() -> Result<()> {
    let commit_log = "../.git/logs/HEAD";
    if Path::new(commit_log).exists() {
        println!("cargo::rerun-if-changed={commit_log}");
    }
    let commit = output_of("git", &["--git-dir=../.git", "rev-parse", "--short=12", "HEAD"]);
    println!("cargo::rustc-env=BUILD_COMMIT={commit}");
    println!("cargo::rustc-env=BUILD_COMPILER={}", output_of(&env::var("RUSTC")?, &["--version"]));
    println!("cargo::rustc-env=BUILD_TARGET={}", env::var("TARGET")?);
    Ok(())
}

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().ok().filter(|output| output.status.success());
    output.map_or("unknown".into(), |output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
