//! The safe layer: typed buffers, modules, streams and signals.
//!
//! Work is added to the [`Stream`] of a [`Context::scope`]. The scope borrows everything that the
//! work uses, and waits for the work before it returns. That does not depend on any destructor that
//! the caller could forget.
//!
//! Only the two steps that run device code are unsafe: [`Module::load`] and [`Stream::launch`].
//!
//! ```
//! use offramp_core::typed::{Buffer, Module};
//! use offramp_core::{Context, Result};
//!
//! # const PTX: &[u8] = b"";
//! fn saxpy(context: &Context, a: f32, x: &[f32], y: &mut [f32]) -> Result<()> {
//!     // SAFETY: the image is our own, and has no constructors.
//!     let kernel = unsafe { Module::load(context, &[PTX]) }?.kernel("saxpy")?;
//!     let (xs, ys) = (Buffer::from_slice(context, x)?, Buffer::from_slice(context, y)?);
//!     let count = x.len().min(y.len());
//!     context.scope(|stream| {
//!         // SAFETY: the kernel takes these four, and touches `count` elements of each buffer.
//!         unsafe { stream.launch(&kernel, kernel.grid_for(count), (count, a, &xs, &ys)) }?;
//!         stream.download(y, &ys)?;
//!         Ok(())
//!     })
//! }
//! ```
//!
//! # What does not compile
//!
//! Freeing a buffer that unfinished work uses:
//!
//! ```compile_fail,E0505
//! # use offramp_core::{Context, Result, typed::Buffer};
//! # fn f(context: &Context, buffer: Buffer<'_, u32>) -> Result<()> {
//! context.scope(|stream| {
//!     stream.upload(&buffer, &[1])?;
//!     drop(buffer);
//!     Ok(())
//! })
//! # }
//! ```
//!
//! Uploading memory that dies before the scope ends:
//!
//! ```compile_fail,E0597
//! # use offramp_core::{Context, Result, typed::Buffer};
//! # fn f(context: &Context, buffer: Buffer<'_, u32>) -> Result<()> {
//! context.scope(|stream| {
//!     let brief = [1];
//!     stream.upload(&buffer, &brief)?;
//!     Ok(())
//! })
//! # }
//! ```
//!
//! Looking at the destination of an unfinished download, even after forgetting it:
//!
//! ```compile_fail,E0503
//! # use offramp_core::{Context, Result, typed::Buffer};
//! # fn f(context: &Context, buffer: Buffer<'_, u32>, host: &mut [u32]) -> Result<u32> {
//! context.scope(|stream| {
//!     core::mem::forget(stream.download(host, &buffer)?);
//!     Ok(host[0])
//! })
//! # }
//! ```
//!
//! Giving a kernel a buffer that dies before the scope ends:
//!
//! ```compile_fail,E0597
//! # use offramp_core::{Context, Result, typed::{Buffer, Grid, Kernel}};
//! # fn f(context: &Context, kernel: Kernel<'_>) -> Result<()> {
//! context.scope(|stream| {
//!     let brief = Buffer::<u32>::zeroed(context, 1)?;
//!     unsafe { stream.launch(&kernel, Grid::new(1, 1), (&brief,)) }?;
//!     Ok(())
//! })
//! # }
//! ```
//!
//! Using one buffer from two threads at once:
//!
//! ```compile_fail,E0277
//! # fn f(buffer: offramp_core::typed::Buffer<'_, u32>) {
//! std::thread::scope(|threads| drop(threads.spawn(|| buffer.to_vec())));
//! # }
//! ```

mod argument;
mod buffer;
mod module;
mod stream;

pub use argument::{Argument, Arguments};
pub use buffer::{Buffer, Plain, Slice};
pub use module::{Grid, Kernel, Module};
pub use stream::{Download, Signal, Stream};

use crate::{Context, Result, error};

/// Fails unless a buffer or kernel that was made on the context `its` belongs to the stream's
/// context, `ours`.
fn require_same(ours: &Context, its: &Context, thing: &str) -> Result<()> {
    if core::ptr::eq(ours, its) {
        return Ok(());
    }
    Err(error!(InvalidArgument, "the {thing} is of another context; make it on the stream's"))
}
