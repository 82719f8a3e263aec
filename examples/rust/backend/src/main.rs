//! A back end from outside offramp, which runs the conformance suite on itself.
//!
//! Its device is the CPU made to behave like a GPU: each queue is a thread that works while the
//! host goes on. Pools, staging, events, fills and strided copies all come from `offramp-core`.

mod device;
mod module;
mod queue;

use std::process::ExitCode;

use offramp_conformance::{IMAGES, Options};

fn main() -> ExitCode {
    let mut options = Options::default();
    options.echo = true;
    // SAFETY: these are the suite's own images.
    let report = unsafe { offramp_conformance::run(&device::Threads::new(), IMAGES, &options) };
    println!("{report}");
    if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
