//! Stands in for UCX's libucm: `abi` has its layouts, `handlers` its subscriptions, `calls` its forms of the mapping
//! calls, `options` its configuration, and `regions` its list of what is mapped. `docs/ucm.md` lists the differences.

// The contract of each exported function is that of its namesake in libucm.
#![allow(clippy::missing_safety_doc)]

mod abi;
mod calls;
mod handlers;
mod options;
mod regions;
