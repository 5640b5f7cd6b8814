//! `libagent.so`. The launcher's build script makes the same library for embedding.

inject_agent::preload!();
