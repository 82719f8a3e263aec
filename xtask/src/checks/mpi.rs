//! Four MPI ranks on this machine, each bound to its own host device by `offramp run`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::{Clang, debian};
use crate::{dist, shell, workspace};

const RANKS: usize = 4;
/// LLVM's runtime always has four host devices, so only offramp can answer with this many.
const DEVICES: usize = 5;

pub(super) fn check() -> Result<()> {
    debian::install("mpich libmpich-dev")?;
    let compiler = ["mpicc.mpich", "mpicc"].into_iter().find_map(shell::which);
    let Some((compiler, launcher)) = compiler.zip(shell::which("mpiexec.hydra")) else {
        println!("skipped: this needs MPICH on PATH");
        return Ok(());
    };
    let clang = Clang::main()?;
    let program = build(&clang, &compiler)?;
    let scratch = tempfile::tempdir()?;

    let mut mpirun = Command::new(launcher);
    // The ranks talk through shared memory, and to the launcher over the loopback interface.
    mpirun.args(["-launcher", "fork", "-hosts", "localhost", "-localhost", "127.0.0.1"]);
    mpirun.env("UCX_TLS", "self,sm").env("MPIEXEC_TIMEOUT", "180");
    mpirun.args(["-n", &RANKS.to_string(), "-errfile-pattern"]).arg(scratch.path().join("log.%r"));
    mpirun.arg(dist::folder()?.join("bin/offramp")).args(["run", "--bind-device", "--trace"]);
    mpirun.arg(scratch.path().join("trace.json")).arg(program);
    mpirun.env("LD_LIBRARY_PATH", &clang.libraries).env("OMP_TARGET_OFFLOAD", "mandatory");
    mpirun.env("OFFRAMP_HOST_DEVICES", DEVICES.to_string()).env("LIBOMPTARGET_INFO", "16");
    let log =
        |rank| shell::read_text(&scratch.path().join(format!("log.{rank}"))).unwrap_or_default();
    let printed = shell::output(mpirun.env("SCALE", "1000"))
        .map_err(|error| error.context((0..RANKS).map(log).collect::<String>()))?;

    for rank in 0..RANKS {
        let line = format!("rank {rank} of {RANKS} is on device {rank} of {DEVICES}");
        ensure!(printed.contains(&line), "no rank printed `{line}`:\n{printed}");
        uses_only(rank, &log(rank))?;
        is_trace_of(rank, &scratch.path().join(format!("trace.rank{rank}.json")))?;
    }
    let mut traces = shell::entries(scratch.path())?;
    traces.retain(|file| shell::file_name(file).starts_with("trace"));
    ensure!(traces.len() == RANKS, "there should be one trace for each rank, not {traces:?}");
    println!("{RANKS} ranks: each started its own device and no other, and wrote its own trace");
    Ok(())
}

fn build(clang: &Clang, mpicc: &Path) -> Result<PathBuf> {
    let mut halo = Source::named(&workspace::root().join("examples/mpi"), "halo")?;
    let command = shell::output(Command::new(mpicc).arg("-show"))?;
    let is_for_mpi = |word: &&str| ["-I", "-L", "-l"].iter().any(|flag| word.starts_with(flag));
    halo.flags.extend(command.split_whitespace().filter(is_for_mpi).map(String::from));
    Builder::new("mpi", clang, Target::Host)?.build(&halo)
}

/// `log` is what `LIBOMPTARGET_INFO` says of the devices that started and the kernels that ran.
fn uses_only(device: usize, log: &str) -> Result<()> {
    let own = format!("offramp: info: device {device}: ");
    let said = |what| log.contains(&format!("{own}{what}"));
    let others = log.lines().any(|it| it.starts_with("offramp: ") && !it.starts_with(&own));
    ensure!(said("started") && said("launching") && !others, "rank {device} reported:\n{log}");
    Ok(())
}

/// The file is whole, names the rank, and has the example's kernel.
fn is_trace_of(rank: usize, file: &Path) -> Result<()> {
    let trace: serde_json::Value = serde_json::from_slice(&shell::read(file)?)?;
    let events = trace["traceEvents"].to_string();
    for phrase in [&format!("rank {rank},"), "diffuse"] {
        ensure!(events.contains(phrase), "{} lacks `{phrase}`", file.display());
    }
    Ok(())
}
