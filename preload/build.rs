//! Sets the linker's flags for `libagent.so`. `injector/build.rs` has a copy of them.

/// `initfirst` has the loader start the agent before any other library. `-init` replaces the usual `_init`, which
/// would first call the `__gmon_start__` of a program built for gprof. The launcher names its cache by the build ID.
const LINK_ARG: &str = "-Wl,-z,initfirst,-z,nodelete,-soname,libagent.so,-init,__gmon_start__,--build-id=sha1";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `rustc-link-arg-cdylib` would also reach every cdylib that depends on the launcher.
    println!("cargo::rustc-link-arg={LINK_ARG}");
}
