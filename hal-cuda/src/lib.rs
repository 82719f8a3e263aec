//! NVIDIA GPUs, through the CUDA driver API.
//!
//! The driver is loaded at run time, so nothing of CUDA is needed to build. Each device uses its
//! primary context and leaves that context's flags alone, so pointers and streams work with cuBLAS,
//! the CUDA runtime and GPU-aware MPI. That context stays current on the calling thread, unless
//! the thread had one that this crate has not opened, which is put back.
#![no_std]

extern crate alloc;

mod active_queues;
mod backend;
mod context;
mod copy_kernel;
mod device;
mod driver;
mod event;
mod graph;
mod info;
mod module;
mod pins;
mod queue;
mod status;
mod sys;

pub use backend::Cuda;
