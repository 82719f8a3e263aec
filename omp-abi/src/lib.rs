//! The binary layouts that clang 16 to 22 emit, decoded into the types of `offramp-omp`.
//!
//! This is the one crate that knows them, and it holds no policy. The libraries beside it export
//! the C entry points.

mod arguments;
mod backends;
mod export;
mod initial_thread;
// For the libraries beside this crate only.
#[doc(hidden)]
pub mod libomp;
mod registration;
mod symbol;

pub use arguments::{Ident, KernelArgs, Mapper, RawMaps, push_component};
pub use backends::{backends, describe, discover};
// Only the fuzz test needs it.
#[doc(hidden)]
pub use registration::EntryLayout;
pub use registration::{BinaryDescriptor, DeviceImage, Registration, decode_entries};
pub use symbol::KernelSymbol;
