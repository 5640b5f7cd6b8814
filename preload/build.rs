//! Has the loader run the agent's constructor before every other.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst,-z,nodelete,-soname,libagent.so");
}
