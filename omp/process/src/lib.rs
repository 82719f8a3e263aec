//! What an OpenMP offload runtime does once for each process, whichever C interface it offers.
//!
//! A [`Process`] owns the one [`Runtime`](offramp_omp::Runtime). It starts the GPU early where
//! that is safe, says what a device number means, chooses between stopping the program and falling
//! back to the host, orders the steps of the exit, and runs the profiler and the checker.
//!
//! This crate exports no C symbol and knows no libomp. A [`FrontEnd`], such as `libomptarget.so`,
//! supplies whatever depends on those.

mod caller;
mod check;
mod early_start;
mod exit;
mod front_end;
mod gate;
mod identity;
mod imports;
mod names;
mod output;
mod policy;
mod profile;
mod relocations;
mod state;
#[cfg(test)]
mod tests;
mod thread;

pub use caller::return_address;
pub use front_end::{ExitHandler, ExitStep, FrontEnd, OffloadPolicy};
pub use gate::{ActiveCall, Caller};
pub use output::Output;
pub use policy::{INVALID_DEVICE, Memory};
pub use state::Process;
