//! Which architecture and glibc a test's programs are built for.

use std::path::Path;

use crate::{source, tier};

/// The architecture that `scripts/test --target` has the tests emulate, if any.
pub fn emulated() -> Option<String> {
    std::env::var("TEST_TARGET").ok()
}

/// Whether a part of a test can run: it can, unless it is emulated and `not-emulated.txt` lists it.
pub fn can_run(part: &str) -> bool {
    emulated().is_none() || !include_str!("../not-emulated.txt").contains(&format!("\n{part} "))
}

/// The compilers for C and C++, and the flags that make a program run where it was built for.
pub(crate) struct Platform {
    pub c_compiler: String,
    pub cxx_compiler: String,
    pub flags: Vec<String>,
}

impl Default for Platform {
    fn default() -> Self {
        let Some(arch) = emulated() else {
            return Self { c_compiler: "cc".into(), cxx_compiler: "c++".into(), flags: Vec::new() };
        };
        let libraries = format!("/usr/{arch}-linux-gnu/lib");
        // With full paths, the report can open the libraries without the emulator's path translation.
        let flags = vec![format!("-Wl,--dynamic-linker={},-rpath,{libraries}", loader(libraries.as_ref()))];
        Self { c_compiler: format!("{arch}-linux-gnu-gcc"), cxx_compiler: format!("{arch}-linux-gnu-g++"), flags }
    }
}

fn toolchain(glibc: &str) -> String {
    tier::require_second_tier("another glibc");
    let folder = source("../target/toolchains").join(format!("glibc-{glibc}"));
    folder.canonicalize().expect("scripts/test installs what the tests need").display().to_string()
}

fn sysroot(glibc: &str) -> String {
    format!("{}/{}-conda-linux-gnu/sysroot", toolchain(glibc), std::env::consts::ARCH)
}

/// The loader in a folder of libraries.
pub fn loader(libraries: &Path) -> String {
    let mut paths = libraries.read_dir().unwrap().map(|entry| entry.unwrap().path().display().to_string());
    paths.find(|path| path.contains("/ld-linux")).unwrap()
}

/// Two folders: that glibc's libraries, and a libstdc++ and libgcc that work with every supported glibc.
pub fn libraries_of(glibc: &str) -> [String; 2] {
    [format!("{}/lib64", sysroot(glibc)), format!("{}/lib", toolchain("2.28"))]
}

impl Platform {
    pub fn of_glibc(version: &str) -> Self {
        let libraries = libraries_of(version);
        let compiler = format!("{}/bin/{}-conda-linux-gnu", toolchain("2.28"), std::env::consts::ARCH);
        let run = format!("-Wl,--dynamic-linker={},-rpath,{}", loader(libraries[0].as_ref()), libraries.join(":"));
        // Linking the libraries that the agent needs makes the loader take them from that glibc too.
        let flags =
            [&format!("--sysroot={}", sysroot(version)), &run, "-Wl,--no-as-needed", "-ldl", "-lpthread", "-lm"];
        Self {
            c_compiler: format!("{compiler}-gcc"),
            cxx_compiler: format!("{compiler}-g++"),
            flags: flags.map(Into::into).into(),
        }
    }
}
