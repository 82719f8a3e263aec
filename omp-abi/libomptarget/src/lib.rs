//! offramp as `libomptarget.so`.
//!
//! Every C entry point is in `exports`, and turns its arguments into calls of `offramp-omp` and
//! `offramp-omp-process`. The other modules hold what depends on libomp: `nowait` tasks, OMPT, and
//! the answers that the process asks of its front end.
//!
//! A panic cannot unwind out of an `extern "C"` function. It ends the process with its message.

#[macro_use(export)]
extern crate offramp_omp_abi;

mod construct;
mod exit_handlers;
mod exports;
mod front_end;
mod interop;
mod nowait;
mod ompt;
mod other_copies;
mod state;
