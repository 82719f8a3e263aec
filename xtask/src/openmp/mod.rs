//! Builds OpenMP programs, for any compiler and device.

mod builder;
pub(crate) mod rust_kernel;
mod source;

pub(crate) use builder::{Builder, Target};
pub(crate) use source::Source;
