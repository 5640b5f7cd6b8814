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

/// A path in what `scripts/toolchain` has installed. It begins with the toolchain's name.
#[track_caller]
pub fn toolchain(path: &str) -> String {
    tier::require_second_tier("a downloaded toolchain");
    let path = source("../target/toolchains").join(path);
    path.canonicalize().expect("scripts/test installs what the tests need").display().to_string()
}

/// The glibc of Debian 13. Programs for it are built against the latest that conda-forge has.
const CURRENT_GLIBC: &str = "2.41";

fn sysroot(glibc: &str) -> String {
    let glibc = if glibc == CURRENT_GLIBC { "2.39" } else { glibc };
    toolchain(&format!("glibc-{glibc}/{}-conda-linux-gnu/sysroot", std::env::consts::ARCH))
}

/// The loader in a folder of libraries.
pub fn loader(libraries: &Path) -> String {
    let mut paths = libraries.read_dir().unwrap().map(|entry| entry.unwrap().path().display().to_string());
    paths.find(|path| path.contains("/ld-linux")).unwrap()
}

/// Two folders: that glibc's libraries, and a libstdc++ and libgcc that work with every supported glibc.
pub fn libraries_of(glibc: &str) -> [String; 2] {
    let own = match glibc {
        CURRENT_GLIBC => toolchain(&format!("debian-13/usr/lib/{}-linux-gnu", std::env::consts::ARCH)),
        _ => format!("{}/lib64", sysroot(glibc)),
    };
    [own, toolchain("glibc-2.28/lib")]
}

impl Platform {
    pub fn of_glibc(version: &str) -> Self {
        let libraries = libraries_of(version);
        let compiler = format!("{}/bin/{}-conda-linux-gnu", toolchain("glibc-2.28"), std::env::consts::ARCH);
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
