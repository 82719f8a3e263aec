//! The `offramp` command.

mod library;
mod program;
mod run;
mod soname;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

const EXAMPLES: &str = "\
Examples:
  offramp run ./a.out --size 100
  mpirun -n 4 offramp run --bind-device ./a.out
  OFFRAMP_BACKENDS=host offramp run ./a.out
  offramp inspect ./a.out
  offramp info --json";

/// Runs OpenMP offload programs built by clang on the offramp runtime, with no rebuild
#[derive(Parser)]
#[command(name = "offramp", version, after_help = EXAMPLES)]
enum Task {
    /// Run a program with offramp in place of LLVM's libomptarget
    #[command(after_help = EXAMPLES)]
    Run(run::Arguments),
}

impl Task {
    fn run(&self) -> Result<()> {
        match self {
            Self::Run(arguments) => match run::run(arguments)? {},
        }
    }
}

fn main() -> ExitCode {
    let task = Task::parse();
    let Err(error) = task.run() else { return ExitCode::SUCCESS };
    eprintln!("offramp: error: {error:#}");
    // As with a shell or env(1), these keep a failure to start apart from the program's own.
    ExitCode::from(match task {
        Task::Run(_) if error.is::<program::NotFound>() => 127,
        Task::Run(_) => 126,
    })
}
