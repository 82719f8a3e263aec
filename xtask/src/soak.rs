//! Runs `testing/programs/soak.c` for as long as it is asked to.

use anyhow::{Context, Result};
use offramp_runner::{Launch, Runtime, gpu};

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, drivers, workspace};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where the constructs run
    #[arg(long, value_enum, default_value_t = Device::Host)]
    device: Device,
    /// How many to run
    #[arg(long, default_value_t = 10_000_000)]
    constructs: u64,
    /// Run for this long instead
    #[arg(long, conflicts_with = "constructs")]
    seconds: Option<u64>,
    /// Chooses each thread's constructs
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// The release of clang that builds the program
    #[arg(long, value_name = "RELEASE", default_value_t = Clang::MAIN)]
    compiler: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    /// The CPU
    Host,
    /// The CUDA stand-in
    Cuda,
    /// The HSA simulator
    Amdgpu,
    /// The first real GPU
    Gpu,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    let (target, driver) = match arguments.device {
        Device::Host => (Target::Host, None),
        Device::Cuda => (Target::Ptx, Some(drivers::cuda_standin()?)),
        Device::Amdgpu => (Target::Amd("gfx90a".into()), Some(drivers::hsa_simulator()?)),
        Device::Gpu => {
            let first = gpu::present().into_iter().next();
            (Target::gpu(&first.context("no NVIDIA or AMD GPU was found")?.arch)?, None)
        }
    };
    let builder = Builder::new("programs", &Clang::get(arguments.compiler)?, target)?;
    let source = Source::named(&workspace::root().join("testing/programs"), "soak")?;
    let mut launch =
        Launch::new(builder.build(&source)?, builder.target.backend(), Some(Runtime::Offramp));
    launch.simulated = driver.is_some();
    let folders = [Some(dist::libraries()?), driver, Some(builder.clang.libraries.clone())];
    launch.library_path = folders.into_iter().flatten().collect();
    launch.set("SOAK_SEED", arguments.seed);
    match arguments.seconds {
        Some(seconds) => launch.set("SOAK_SECONDS", seconds),
        None => launch.set("SOAK_CONSTRUCTS", arguments.constructs),
    }
    println!("Soaking ({})", builder.variant());
    let finished = launch.run(workspace::target(), std::time::Duration::MAX)?;
    print!("{}{}", finished.stdout, finished.stderr);
    finished.fault().map_or(Ok(()), |fault| anyhow::bail!("the soak failed: {fault}"))
}
