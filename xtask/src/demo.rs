//! Builds an example and runs it on the best device present.

use std::{env, process::Command};

use anyhow::Result;
use offramp_runner::gpu;

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

pub(crate) fn run() -> Result<()> {
    let target = gpu::present().first().map_or(Ok(Target::Host), |gpu| Target::gpu(&gpu.arch))?;
    if target == Target::Host {
        println!("No GPU was found, so the CPU is the device.");
    }
    let builder = Builder::new("demo", &Clang::main()?, target)?;
    let offramp = dist::folder()?.join("bin/offramp");
    println!("Building examples/openmp/saxpy.c ({})", builder.variant());
    let saxpy =
        builder.build(&Source::named(&workspace::root().join("examples/openmp"), "saxpy")?)?;

    // Not every system's loader knows where libomp is.
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [builder.clang.libraries].into_iter().chain(env::split_paths(&inherited));
    let library_path = env::join_paths(folders.filter(|folder| !folder.as_os_str().is_empty()))?;
    println!("$ {} run {}", offramp.display(), saxpy.display());
    let mut command = Command::new(offramp);
    command.env("LD_LIBRARY_PATH", library_path).env("OMP_TARGET_OFFLOAD", "mandatory");
    shell::run(command.arg("run").arg(saxpy))
}
