//! offramp as a plugin for the libomptarget of LLVM 16, 17 and 18.
//!
//! LLVM keeps the mapping table, and calls the plugin to allocate, copy and launch. It loads the
//! plugins of all devices into one namespace, so no export may call another by name.

mod exports;
mod heap;
mod images;
mod kernel;
mod placement;
mod queue;
mod state;
