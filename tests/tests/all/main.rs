//! Every test that runs a program, in one binary.

mod allocators;
mod bad_input;
mod damage;
mod deaths;
mod functions;
mod gpu;
mod hardship;
mod heap;
mod install;
mod launcher;
mod mappings;
mod neighbours;
mod privacy;
mod probes;
mod processes;
mod reports;
mod runtimes;
mod signals;
mod subscribers;
mod ucm;
