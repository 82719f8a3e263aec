//! The `offramp` command.

mod gcc;
mod info;
mod inspect;
mod library;
mod program;
mod rename;
mod report;
mod run;
mod sonames;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::report::{Format, Report};

const EXAMPLES: &str = "\
Examples:
  offramp run ./a.out --size 100
  offramp run --profile --trace trace.json ./a.out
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
    /// Show a program's compiler, device images and kernels, and which devices here run them
    Inspect {
        /// An executable or a shared library
        program: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Show the devices and their limits, the settings, and why a back end found nothing
    Info {
        /// Also show each host device, and the settings for kinds of GPU that are not here
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
}

impl Task {
    fn run(&self) -> Result<()> {
        match self {
            Self::Run(arguments) => match run::run(arguments)? {},
            Self::Inspect { program, format } => {
                Ok(inspect::Inspection::collect(program)?.print(format)?)
            }
            Self::Info { all, format } => Ok(info::Info::collect(*all)?.print(format)?),
        }
    }
}

fn main() -> ExitCode {
    let task = Task::parse();
    let Err(error) = task.run() else { return ExitCode::SUCCESS };
    eprintln!("offramp: error: {error:#}");
    // A shell and env(1) use 126 and 127 in the same way, so that a script can tell a failure to
    // start from the program's own failure.
    ExitCode::from(match task {
        Task::Run(_) if error.is::<program::NotFound>() => 127,
        Task::Run(_) => 126,
        _ => 1,
    })
}
