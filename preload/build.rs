//! Has the loader start the agent before all else. The usual `_init` would first call the `__gmon_start__` of a
//! program that is built for gprof.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst,-z,nodelete,-soname,libagent.so,-init,__gmon_start__");
}
