//! Runs self-checking programs and counts the verdicts.

use std::{fmt, path::Path, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::launch::Finished;
use crate::{Launch, gpu, parallel};

/// The exit status by which a program asks to be skipped.
const SKIP: i32 = 77;
/// How much of a failed program's output is shown, from each stream.
const TAIL_LINES: usize = 20;

/// A list of tests: the manifest of a test bundle.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Suite {
    /// The tests.
    pub cases: Vec<Case>,
}

/// One test.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    /// The program's name, which filters match.
    pub name: String,
    /// The compiler, device and settings, in words.
    pub variant: String,
    /// How to start it.
    pub launch: Launch,
    /// What it must do to pass.
    pub expect: Expect,
    /// The architecture of the real GPU that it needs. It runs once on each such GPU.
    pub gpu: Option<String>,
    /// It measures or fills a real GPU's memory, so no other test may run beside it.
    pub runs_alone: bool,
}

/// What a program must do to pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expect {
    /// Exit with 0, after printing `ok` as its last line.
    PrintsOk,
    /// Exit with 0.
    Succeeds,
    /// Exit with 0 and not ask to be skipped, since what it needs is known to be there.
    NeverSkips,
    /// Fail, for this reason, on the runtime that it was meant for. That counts as a skip.
    Fails(String),
    /// It is not run, for this reason.
    Skip(String),
}

/// Which tests to run, and how.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Run only the programs whose names contain one of these
    pub names: Vec<String>,
    /// How many programs to build or run at once
    #[arg(short, long, default_value_t = parallel::processors())]
    pub jobs: usize,
    /// The time allowed to each program
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    pub timeout: u64,
    /// List passing programs too
    #[arg(short, long)]
    pub verbose: bool,
}

impl Options {
    /// Whether the filters let this name through.
    pub fn selects(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|part| name.contains(part))
    }
}

/// How many tests ended each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Tests that passed.
    pub passed: usize,
    /// Tests that failed.
    pub failed: usize,
    /// Tests that were not run, or found that they could not.
    pub skipped: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

enum Verdict {
    Passed(Duration),
    Failed(String),
    Skipped(String),
}

impl Suite {
    /// Runs the selected tests, printing each failure and skip as it comes, and the tally last.
    pub fn run(&self, root: &Path, options: &Options) -> Result<Tally> {
        let mut cases = self.for_this_machine()?;
        cases.retain(|case| options.selects(&case.name));

        let run = |case: &Case| {
            let verdict = case.run(root, Duration::from_secs(options.timeout));
            let label = format!("{} [{}]", case.name, case.variant);
            match &verdict {
                Verdict::Passed(took) if options.verbose => println!("ok    {label} {took:.2?}"),
                Verdict::Passed(_) => {}
                Verdict::Failed(why) => println!("FAIL  {label}: {why}"),
                Verdict::Skipped(why) => println!("skip  {label}: {why}"),
            }
            verdict
        };
        let (alone, together): (Vec<Case>, Vec<Case>) =
            cases.into_iter().partition(|case| case.runs_alone);
        let mut verdicts = parallel::map(&together, options.jobs, run);
        verdicts.extend(alone.iter().map(run));
        let mut tally = Tally::default();
        for verdict in verdicts {
            match verdict {
                Verdict::Passed(_) => tally.passed += 1,
                Verdict::Failed(_) => tally.failed += 1,
                Verdict::Skipped(_) => tally.skipped += 1,
            }
        }
        println!("{tally}");
        Ok(tally)
    }

    /// The cases that need no GPU, and the others once for each GPU that they fit.
    fn for_this_machine(&self) -> Result<Vec<Case>> {
        let (for_gpus, mut cases): (Vec<_>, Vec<_>) =
            self.cases.iter().cloned().partition(|case| case.gpu.is_some());
        if for_gpus.is_empty() {
            return Ok(cases);
        }
        let gpus = gpu::present();
        ensure!(!gpus.is_empty(), "no NVIDIA or AMD GPU was found, and these tests need one");
        for (number, gpu) in gpus.iter().enumerate() {
            let before = cases.len();
            let arch = &gpu.arch;
            for case in for_gpus.iter().filter(|case| case.gpu.as_ref() == Some(arch)) {
                let mut case = case.clone();
                case.variant += &format!(", GPU {number}");
                gpu.put_first(&gpus, &mut case.launch);
                cases.push(case);
            }
            ensure!(cases.len() > before, "nothing here fits GPU {number}: add `--arch {arch}`");
        }
        Ok(cases)
    }
}

impl Case {
    fn run(&self, root: &Path, limit: Duration) -> Verdict {
        if let Expect::Skip(why) = &self.expect {
            return Verdict::Skipped(why.clone());
        }
        match self.launch.run(root, limit) {
            Ok(finished) => self.judge(&finished),
            Err(error) => Verdict::Failed(format!("{error:#}")),
        }
    }

    fn judge(&self, run: &Finished) -> Verdict {
        if let Expect::Fails(why) = &self.expect {
            return match (&run.violation, run.exit_code()) {
                (Some(violation), _) => Verdict::Failed(violation.clone()),
                (_, Some(0 | SKIP)) => Verdict::Failed(format!("it did not fail, though {why}")),
                _ => Verdict::Skipped(format!("fails, as {why}")),
            };
        }
        let fault = if run.violation.is_some() && run.exit_code() == Some(SKIP) {
            run.violation.clone()
        } else if run.exit_code() == Some(SKIP) && !matches!(self.expect, Expect::NeverSkips) {
            let reason = run.stdout.lines().last().or(run.stderr.lines().last());
            return Verdict::Skipped(reason.unwrap_or("no reason given").into());
        } else {
            let said_ok = run.stdout.lines().last() == Some("ok");
            let silent = matches!(self.expect, Expect::PrintsOk) && !said_ok;
            run.fault().or(silent.then(|| "its last line is not `ok`".into()))
        };
        match fault {
            Some(fault) => Verdict::Failed(fault + &tail(&run.stdout) + &tail(&run.stderr)),
            None => Verdict::Passed(run.took),
        }
    }
}

/// The last lines of `output`, each indented on a new line.
pub(crate) fn tail(output: &str) -> String {
    let earlier = output.lines().count().saturating_sub(TAIL_LINES);
    output.lines().skip(earlier).flat_map(|line| ["\n      | ", line]).collect()
}
