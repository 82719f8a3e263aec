//! What every offramp back end shares.
//!
//! A back end implements the traits of [`hal`]. A [`Context`] wraps one of its devices, and adds
//! pooled memory and [`Stream`]s that stage, batch and order work. [`typed`] is a safe layer on top
//! of those.
//!
//! The crate needs an allocator and a [`platform::Platform`], but no operating system.
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod context;
mod error;
pub mod hal;
pub mod image;
#[doc(hidden)]
pub mod memory;
pub mod platform;
pub mod settings;
pub mod stream;
pub mod sync;
pub mod typed;
mod watch;

pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use memory::pool::{Allocation, LARGEST_SHARED_ALLOCATION};
pub use settings::Settings;
pub use stream::Stream;
pub use stream::event::Event;
pub use watch::Watch;
