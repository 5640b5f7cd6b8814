//! `libagent.so`. The launcher embeds this library, or an equivalent one that its build script makes.

// `cargo test FILTER` builds this crate as a test despite `test = false`, and that test would record itself.
#[cfg(not(test))]
inject_agent::preload!();
