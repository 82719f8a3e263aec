//! Runs built OpenMP programs as tests and as benchmarks.
//!
//! `xtask` builds the programs and describes them in a [`suite::Suite`] or a [`bench::Plan`].
//! It runs these in its own process; a bundle holds them as JSON beside this crate's binary.

pub mod bench;
pub mod gpu;
mod guard;
mod launch;
pub mod parallel;
pub mod suite;

pub use launch::{Backend, Finished, Launch, Runtime};
