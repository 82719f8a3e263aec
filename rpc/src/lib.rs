//! Calls from GPU code to the host, wire-compatible with LLVM's GPU libc.
//!
//! A kernel writes a request into a buffer of host memory, and a [`Server`] on the host answers
//! while the kernel runs. The buffer is divided into *ports*, and each port carries one call at a
//! time. A *wave* (a warp, on NVIDIA) is a group of threads that run together, and each of those
//! threads is a *lane*. The lanes that make a call together share one port.
//!
//! The crate knows no vendor and needs no allocator. A runtime connects it in five steps:
//!
//! 1. Look for each of [`Generation::SYMBOLS`] in a device image and [`Generation::recognise`] it.
//! 2. Size the ports with [`Layout::new`], or with [`Layout::bounded`] and then
//!    [`Layout::fit_launch`] on every launch.
//! 3. Allocate [`Layout::buffer_bytes`] of host memory that the device can reach, and
//!    [`Layout::lock_bytes`] of device memory. Zero both.
//! 4. Copy [`Layout::client_image`] to the image's client.
//! 5. While a kernel is in flight, call [`Server::poll`] with a [`Host`].
//!
//! Device code calls through [`client`], or through `offramp/rpc.h` in C and C++.

#![no_std]
#![cfg_attr(
    any(target_arch = "nvptx64", target_arch = "amdgpu"),
    feature(link_llvm_intrinsics),
    allow(internal_features)
)]

#[cfg(feature = "std")]
extern crate std;

pub mod client;
mod fault;
mod generation;
#[cfg(feature = "std")]
mod handlers;
#[cfg(all(feature = "std", not(loom)))]
mod heap_buffer;
mod host;
mod layout;
mod ports;
mod printf;
mod server;
mod sizing;
#[cfg(feature = "std")]
mod stdio;
mod transcript;
mod wire;

pub use fault::{Cause, Fault, FormatError};
pub use generation::{Generation, UnknownClient};
#[cfg(feature = "std")]
pub use handlers::Handlers;
#[cfg(all(feature = "std", not(loom)))]
pub use heap_buffer::HeapBuffer;
pub use host::{File, FileOp, Host, Item, Shape};
pub use layout::{ClientImage, Demand, Layout};
pub use ports::Ports;
pub use server::{LlvmCallback, Loan, PortState, Server, UNHANDLED_OPCODE};
pub use sizing::{SizingError, Teams};
#[cfg(feature = "std")]
pub use stdio::{DeviceHeap, StdioHost};
pub use transcript::{Bytes, Reply, Request};
pub use wire::Packet;

#[cfg(not(loom))]
use core::sync::atomic;
#[cfg(loom)]
use loom::sync::atomic;
