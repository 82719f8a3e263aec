//! offramp as a plugin for the libomptarget of LLVM 16, 17 and 18.
//!
//! LLVM keeps the mapping table, and calls the plugin to allocate, copy and launch. Every C entry
//! point is in `exports`. LLVM loads the plugins of all devices into one namespace, so an export
//! must never call another by name: the call could reach a different plugin.

mod exports;
mod heap;
mod images;
mod placement;
mod queue;
mod state;
