//! What the tests of several crates share. No product crate links it.

pub mod fuzz;
pub mod mock;
#[cfg(loom)]
pub mod model;
pub mod pthread;
pub mod start_up;
