//! Builds OpenMP programs, for any compiler and device.

mod builder;
mod fortran;
pub(crate) mod rust_kernel;
mod source;

pub(crate) use builder::{Builder, Target};
pub(crate) use source::Source;
