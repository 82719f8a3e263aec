//! OpenMP's rules for devices, over any offramp back end.
//!
//! A [`Runtime`] is told of [`Library`]s and numbers the [`Device`]s that can run them. Each
//! directive is a [`Construct`]: its [`MapList`] first becomes a plan, worked out from the device's
//! mapping table with no driver call, and the plan then runs as a few large copies.
//!
//! The crate knows no binary layout of the compiler's; `offramp-omp-abi` decodes those.
#![no_std]

extern crate alloc;

mod construct;
mod device;
mod discovery;
mod geometry;
mod host_memory;
mod info;
mod item;
mod label;
mod library;
mod map;
pub mod observe;
mod observers;
mod program;
mod runtime;
mod scratch;
mod shared;
mod slab;
mod workspace;

pub use construct::Construct;
pub use device::Device;
pub use discovery::Discover;
pub use geometry::{Geometry, Mode, Request};
pub use item::{Dimension, Item, MapType};
pub use label::{Name, Source};
pub use library::{Entry, EntryKind, Library, Requirements};
pub use map::MapList;
#[cfg(feature = "std")]
pub use program::rpc_handlers;
pub use runtime::Runtime;

// These are for offramp's own crates, and may change in any release.
#[doc(hidden)]
pub use {
    device::Fallback,
    program::{LoadOptions, Program, Region, rpc_layout},
    scratch::Scratch,
};
