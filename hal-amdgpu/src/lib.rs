//! AMD GPUs for offramp, through the HSA runtime (ROCr 5.2 to 7), which is loaded at run time.
//!
//! ```no_run
//! use offramp_core::hal::Backend;
//! use offramp_core::{Context, Settings};
//!
//! let settings = Settings::default();
//! let gpus = offramp_hal_amdgpu::Amdgpu::discover(&settings)?;
//! let context = Context::new(gpus.open(0)?, &settings)?;
//! println!("{} runs {}", context.info().name, context.info().target);
//! # Ok::<(), offramp_core::Error>(())
//! ```
#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

#[macro_use]
mod hsa;

mod backend;
mod code;
#[cfg(test)]
#[path = "../tests/support/compile.rs"]
mod compile;
mod device;
mod engines;
mod fault;
mod hip;
mod kernarg;
mod memory;
mod no_gpu;
mod packet;
mod pins;
mod pointer;
mod queue;
mod ring;
mod signal;
mod system;
mod timing;
mod topology;
mod tracker;

pub use backend::Amdgpu;
