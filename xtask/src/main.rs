//! Every developer command. `docs/testing.md` is the manual.

mod aarch64;
mod bench;
mod bundle;
mod cases;
mod chart;
mod checks;
mod demo;
mod dist;
mod drivers;
mod fuzz;
mod openmp;
mod plugins;
mod sanitize;
mod shell;
mod soak;
mod test_gpu;
mod toolchain;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// offramp's developer commands. Each installs what it lacks, and says so
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build an OpenMP example and run it on the best device present
    Demo,
    /// Run every check that needs no GPU
    Test(checks::Arguments),
    /// Run the suites on every GPU present
    TestGpu(test_gpu::Arguments),
    /// Run the Rust tests and the host device's programs for aarch64, under qemu
    TestAarch64(aarch64::Arguments),
    /// Compare offramp with LLVM's runtime
    Bench(bench::Arguments),
    /// Draw docs/speedup.svg from the results of `bench --json`
    Chart(chart::Arguments),
    /// Run random constructs from 32 threads, and check them against a model
    Soak(soak::Arguments),
    /// Feed every parser random input
    Fuzz(fuzz::Arguments),
    /// Run the crates' tests under AddressSanitizer and ThreadSanitizer
    Sanitize(sanitize::Arguments),
    /// Build the no_std crates for a bare-metal target
    NoStd,
    /// Rewrite testing/surface.txt, the record of the crates' public items
    Surface,
    /// Build the simulated AMD GPU as target/sim/libhsa-runtime64.so.1
    Sim,
    /// Write the distribution to target/dist, and a tarball of it
    Dist(dist::Arguments),
    /// Install the distribution under a prefix
    Install(dist::Layout),
}

impl Task {
    fn run(self) -> Result<()> {
        match self {
            Self::Demo => demo::run(),
            Self::Test(arguments) => checks::run(&arguments),
            Self::TestGpu(arguments) => test_gpu::run(arguments),
            Self::TestAarch64(arguments) => aarch64::run(&arguments),
            Self::Bench(arguments) => bench::run(arguments),
            Self::Chart(arguments) => chart::run(&arguments),
            Self::Soak(arguments) => soak::run(arguments),
            Self::Fuzz(arguments) => fuzz::run(arguments),
            Self::Sanitize(arguments) => sanitize::run(arguments),
            Self::NoStd => checks::rust::no_std(),
            Self::Surface => checks::surface::rewrite_record(),
            Self::Sim => drivers::hsa_simulator().map(|folder| {
                println!("Put {} on LD_LIBRARY_PATH for a simulated AMD GPU.", folder.display());
            }),
            Self::Dist(arguments) => dist::tarball(arguments.target).map(drop),
            Self::Install(layout) => dist::install(&layout),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
