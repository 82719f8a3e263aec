//! The binary layouts that clang 16 to 23 emit, decoded into the types of `offramp-omp`.
//!
//! This crate reads what a program passes to an offload runtime, and starts the back ends that
//! offramp ships. It holds no policy and exports no C symbol. The two libraries that are built on
//! it, `libomptarget.so` and the plugin, have the C entry points.

mod arguments;
mod backends;
mod export;
mod initial_thread;
// Only the two C libraries use these two modules.
#[doc(hidden)]
pub mod libomp;
#[doc(hidden)]
pub mod loader;
mod registration;
mod section;
mod symbol;

pub use arguments::{Ident, KernelArgs, Mapper, RawMaps, push_component};
pub use backends::{backends, describe, discover};
// Only the fuzz test needs it.
#[doc(hidden)]
pub use registration::EntryLayout;
pub use registration::{BinaryDescriptor, DeviceImage, Registration, decode_entries};
pub use symbol::KernelSymbol;
