//! Working with other tools: libraries of VampirTrace hooks, and UCX's patcher.

pub mod ucx;
pub mod vampir;
