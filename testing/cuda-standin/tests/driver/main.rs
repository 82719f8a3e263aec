//! Drives the stand-in through its C interface, and shows each of its rules firing.

extern crate cuda_standin;

mod arithmetic;
mod backend;
mod cuda;
mod graphs;
mod kernels;
mod memory;
mod process;
mod settings;
mod streams;
