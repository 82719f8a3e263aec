//! The `offramp` command, as a user meets it: from the distribution, on programs built by clang.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

pub(super) fn check() -> Result<()> {
    let dist = dist::folder()?;
    for clang in Clang::available(&Clang::RELEASES)? {
        // The hardest case: a DT_RPATH outranks LD_LIBRARY_PATH.
        let mut saxpy = Source::named(&workspace::root().join("examples/openmp"), "saxpy")?;
        saxpy.flags.push(format!("-Wl,--disable-new-dtags,-rpath,{}", clang.libraries.display()));
        let program = Builder::new("command", &clang, Target::Host)?.build(&saxpy)?;
        runs_on_offramp(&dist, &program)?;
        println!("clang {}: ok", clang.release);
    }
    Ok(())
}

fn offramp(dist: &Path, args: &str) -> Command {
    let mut command = Command::new(dist.join("bin/offramp"));
    command.args(args.split(' ')).env("OMP_TARGET_OFFLOAD", "mandatory");
    command
}

fn expect(command: &mut Command, phrases: &[&str]) -> Result<()> {
    let printed = shell::output(command)?;
    for phrase in phrases {
        ensure!(printed.contains(phrase), "{command:?} did not print `{phrase}`:\n{printed}");
    }
    Ok(())
}

/// LLVM's runtime always has four host devices, so only offramp can answer with three.
fn runs_on_offramp(dist: &Path, program: &Path) -> Result<()> {
    let mut run = offramp(dist, "run --bind-device");
    run.arg(program).env("OFFRAMP_HOST_DEVICES", "3").env("OMPI_COMM_WORLD_LOCAL_RANK", "5");
    expect(&mut run, &["on device 2 of 3"])
}
