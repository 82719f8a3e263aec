//! Runs the manifest of a test or benchmark bundle.

use std::path::{Path, PathBuf};
use std::{fs, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use offramp_runner::{bench, suite};
use serde::de::DeserializeOwned;

/// Runs built OpenMP programs as tests or benchmarks
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Run tests
    Test {
        /// A JSON list of tests
        manifest: PathBuf,
        /// A folder with LLVM's runtime, for the tests of the plugins
        #[arg(long, value_name = "DIR")]
        llvm: Option<PathBuf>,
        #[command(flatten)]
        options: suite::Options,
    },
    /// Compare offramp with LLVM's runtime
    Bench {
        /// A JSON list of comparisons
        manifest: PathBuf,
        /// A folder with LLVM's runtime
        #[arg(long, value_name = "DIR")]
        llvm: Option<PathBuf>,
        #[command(flatten)]
        options: bench::Options,
    },
}

/// The manifest, and the folder at which its relative paths start.
fn load<T: DeserializeOwned>(manifest: &Path) -> Result<(T, PathBuf)> {
    let about = || format!("cannot read the manifest {}", manifest.display());
    let contents = serde_json::from_slice(&fs::read(manifest).with_context(about)?);
    let mut root = std::path::absolute(manifest)?;
    root.pop();
    Ok((contents.with_context(about)?, root))
}

fn run(task: Task) -> Result<bool> {
    match task {
        Task::Test { manifest, llvm, options } => {
            let (mut suite, root) = load::<suite::Suite>(&manifest)?;
            suite.cases.iter_mut().for_each(|case| case.launch.library_path.extend(llvm.clone()));
            let tally = suite.run(&root, &options)?;
            ensure!(tally != suite::Tally::default(), "no test has such a name");
            Ok(tally.failed == 0)
        }
        Task::Bench { manifest, llvm, options } => {
            let (mut plan, root) = load::<bench::Plan>(&manifest)?;
            for comparison in &mut plan.comparisons {
                comparison.llvm_path.splice(0..0, llvm.clone());
                comparison.offramp_path.extend(llvm.clone().filter(|_| comparison.plugin));
            }
            plan.run(&root, &options).map(|()| true)
        }
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse().task) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
