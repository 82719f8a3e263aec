//! Runs the same binaries under offramp and under LLVM's runtime, and compares them.

mod commands;
mod counts;
mod list;
mod rows;
mod table;
mod timing;

use std::path::{Path, PathBuf};
use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Backend, Launch, Runtime, gpu};
use rows::{Benchmark, Row};

/// A list of comparisons: the manifest of a benchmark bundle.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Each gives one table.
    pub comparisons: Vec<Comparison>,
}

/// One build of the benchmarks, and the two runtimes to run it on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Comparison {
    /// The compiler and device, in words.
    pub title: String,
    /// The folder of executables.
    pub programs: PathBuf,
    /// The device's back end.
    pub backend: Backend,
    /// Whether the device is the HSA simulator, where operations are counted and not timed.
    pub simulated: bool,
    /// The architecture of the real GPU that the programs need.
    pub gpu: Option<String>,
    /// `floor.c`, built.
    pub floor: Option<PathBuf>,
    /// The library path that gives offramp.
    pub offramp_path: Vec<PathBuf>,
    /// Whether offramp is only the plugin, under LLVM's runtime.
    pub plugin: bool,
    /// The library path that gives LLVM's runtime.
    pub llvm_path: Vec<PathBuf>,
    /// The release of LLVM's runtime.
    pub llvm_release: u32,
    /// The release of flang that built the Fortran programs, if there are any.
    pub flang_release: Option<u32>,
}

/// What to measure, and how.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Measure only these rows, or the rows of these programs (overhead, scale, ...). With
    /// --commands, only these programs or groups
    #[arg(value_name = "NAME")]
    pub rows: Vec<String>,
    /// Compare the commands in this TOML file, in place of the rows
    #[arg(long, value_name = "FILE")]
    pub commands: Option<PathBuf>,
    /// Compare this program with these arguments, in place of the rows
    #[arg(last = true, conflicts_with_all = ["rows", "commands"])]
    pub command: Vec<String>,
    /// How many times each runtime takes its turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Measure offramp alone
    #[arg(long)]
    pub no_llvm: bool,
    /// The time allowed to each run of a program
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub timeout: u64,
    /// Also write the results, with every sample, to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

impl Options {
    fn selected(&self, benchmark: &Benchmark) -> Vec<&'static Row> {
        let named = |name| self.rows.iter().any(|wanted| wanted == name);
        let all = self.rows.is_empty() || named(benchmark.program);
        benchmark.rows.iter().filter(|row| all || named(row.name)).collect()
    }

    /// Whether the user's own commands take the place of the rows.
    pub fn has_commands(&self) -> bool {
        self.commands.is_some() || !self.command.is_empty()
    }

    fn entries(&self) -> Result<Vec<list::Entry>> {
        match &self.commands {
            Some(file) => list::read(file, &self.rows).with_context(|| file.display().to_string()),
            None if self.command.is_empty() => Ok(Vec::new()),
            None => Ok(vec![list::Entry::of_command(&self.command)?]),
        }
    }

    /// The names of our programs that have a selected row. A name that selects nothing is an error,
    /// and so is a mistake in the user's commands.
    pub fn programs(&self) -> Result<Vec<&'static str>> {
        if self.has_commands() {
            return self.entries().map(|_| Vec::new());
        }
        let rows: Vec<_> = rows::ALL.iter().flat_map(|all| all.rows).map(|row| row.name).collect();
        for name in &self.rows {
            let known = rows.contains(&&**name) || rows::ALL.iter().any(|all| all.program == name);
            ensure!(known, "there is no row `{name}`; the rows are {}", rows.join(", "));
        }
        let wanted = rows::ALL.iter().filter(|benchmark| !self.selected(benchmark).is_empty());
        let mut programs: Vec<_> = wanted.map(|benchmark| benchmark.program).collect();
        programs.dedup();
        Ok(programs)
    }

    fn limit(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }
}

/// What a comparison found.
#[derive(Default, Serialize)]
struct Report {
    title: String,
    #[serde(skip)]
    table: String,
    results: serde_json::Value,
    /// Remarks for the reader, such as crashes of LLVM's runtime.
    notes: Vec<String>,
    /// What offramp did wrong.
    faults: Vec<String>,
}

impl Plan {
    /// Prints a Markdown table for each comparison that this machine can run.
    pub fn run(&self, root: &Path, options: &Options) -> Result<()> {
        options.programs()?;
        let mut reports = Vec::new();
        for comparison in self.for_this_machine(options)? {
            let report = if options.has_commands() {
                commands::compare(comparison, root, options, &options.entries()?)?
            } else if comparison.simulated {
                counts::compare(comparison, root, options)?
            } else {
                timing::compare(comparison, root, options)?
            };
            println!("\n### {}\n\n{}", report.title, report.table);
            report.notes.iter().chain(&report.faults).for_each(|remark| println!("- {remark}"));
            reports.push(report);
        }
        if let Some(path) = &options.json {
            fs::write(path, serde_json::to_vec_pretty(&reports)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let faults: usize = reports.iter().map(|report| report.faults.len()).sum();
        ensure!(faults == 0, "offramp fell short in {faults} of the measurements above");
        Ok(())
    }

    fn for_this_machine(&self, options: &Options) -> Result<Vec<&Comparison>> {
        let needs_gpu = self.comparisons.iter().any(|comparison| comparison.gpu.is_some());
        let gpus = if needs_gpu { gpu::present() } else { Vec::new() };
        let fits = |comparison: &&Comparison| {
            let first = gpus.iter().find(|gpu| gpu.backend == comparison.backend);
            // The user's commands need not be built for the same architecture as our programs.
            comparison.gpu.as_ref() == first.map(|gpu| &gpu.arch)
                || options.has_commands() && first.is_some()
        };
        let fitting: Vec<_> = self.comparisons.iter().filter(fits).collect();
        if fitting.is_empty() {
            let arch = &gpus.first().context("no GPU was found, and these programs need one")?.arch;
            anyhow::bail!("nothing here fits the GPU: build with `--arch {arch}`");
        }
        Ok(fitting)
    }
}

impl Comparison {
    /// `program` is one of ours, or an absolute path.
    fn launch(&self, program: impl AsRef<Path>, runtime: Runtime) -> Launch {
        let program = self.programs.join(program);
        let loaded =
            if self.plugin && runtime == Runtime::Offramp { Runtime::Plugin } else { runtime };
        let mut launch = Launch::new(program, self.backend, Some(loaded));
        launch.simulated = self.simulated;
        launch.library_path.clone_from(match runtime {
            Runtime::Offramp | Runtime::Plugin => &self.offramp_path,
            Runtime::Llvm => &self.llvm_path,
        });
        launch
    }

    fn name(&self, runtime: Runtime) -> String {
        match runtime {
            Runtime::Offramp | Runtime::Plugin => "offramp".into(),
            Runtime::Llvm => format!("LLVM {}", self.llvm_release),
        }
    }
}

/// The order of the runtimes in a round. The one that goes second finds the device warm, so they
/// take turns.
fn turns(round: u32) -> [Runtime; 2] {
    let mut order = [Runtime::Offramp, Runtime::Llvm];
    order.rotate_left(round as usize % 2);
    order
}

fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let upper = *sorted.get(sorted.len() / 2)?;
    Some(sorted[(sorted.len() - 1) / 2].midpoint(upper))
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn medians() {
        assert_eq!(median(&[]), None);
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), Some(3.0));
    }
}
