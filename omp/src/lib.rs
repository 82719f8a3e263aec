//! OpenMP's rules for devices, over any offramp back end.
//!
//! A front end registers each [`Library`] with the [`Runtime`], which numbers the [`Device`]s that
//! can run them. Each directive is a [`Construct`], whose [`MapList`] has the items of its clauses.
//! The construct first makes a plan from the device's mapping table, with no driver call, and then
//! carries the plan out as a few large copies.
//!
//! This crate does not know how a compiler lays out its calls on the host; `offramp-omp-abi`
//! decodes those. It does know the variables of LLVM's runtime on the device, and keeps that
//! knowledge in one private module.
#![no_std]

extern crate alloc;

mod construct;
#[doc(hidden)]
pub mod demangle;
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
#[doc(hidden)]
pub use device::check;
pub use discovery::Discover;
pub use geometry::{Geometry, Mode, Request, SharedFallback};
pub use item::{Dimension, Item, MapType};
pub use label::{FortranName, Name, Source, split_kernel};
pub use library::{Entry, EntryKind, Library, Requirements};
pub use map::MapList;
#[cfg(feature = "std")]
pub use program::{add_rpc_callback, rpc_handlers};
pub use runtime::Runtime;

// These are for offramp's own crates, and may change in any release.
#[doc(hidden)]
pub use {
    device::Fallback,
    program::{LoadOptions, Program, Region, rpc_layout},
    scratch::Scratch,
};
