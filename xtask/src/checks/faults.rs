//! Fails each call of a stand-in driver in turn, under a program that uses every feature.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use offramp_runner::{Finished, Launch, Runtime, parallel};

use super::{Arguments, Device};
use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, drivers, shell, workspace};

/// Unless every call is asked for, one in this many fails.
const STRIDE: usize = 3;
/// Timing sometimes makes a pool grow by a signal or two. So growth counts as a leak only if it
/// shows in this many runs in a row.
const RUNS_FOR_A_LEAK: usize = 3;

struct Setting {
    /// `OMP_TARGET_OFFLOAD`.
    policy: &'static str,
    variables: &'static [(&'static str, u32)],
    /// Whether leaks can be checked. With these variables, what the runtime keeps does not depend
    /// on timing, so anything more is a leak.
    shows_leaks: bool,
}

const SETTINGS: [Setting; 2] = [
    // Every wait sleeps.
    Setting {
        policy: "mandatory",
        variables: &[("OFFRAMP_SPIN_MICROSECONDS", 0)],
        shows_leaks: false,
    },
    Setting {
        policy: "default",
        variables: &[
            ("OFFRAMP_SPIN_MICROSECONDS", u32::MAX),
            ("OFFRAMP_POOL_LIMIT", 0),
            ("OFFRAMP_STAGING_LIMIT", 0),
            ("LIBOMPTARGET_NUM_INITIAL_STREAMS", 5),
            ("LIBOMPTARGET_NUM_INITIAL_EVENTS", 8),
        ],
        shows_leaks: true,
    },
];

/// What a stand-in wrote to `OFFRAMP_SIM_COUNTS`.
type Counts = BTreeMap<String, u64>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    RightResults,
    ClearError,
}

pub(super) fn sweep(arguments: &Arguments) -> Result<()> {
    let mut failed = 0;
    if arguments.wants(Device::Cuda) {
        let launch = workload(Target::Ptx, drivers::cuda_standin()?, arguments)?;
        failed += fail_each(&launch, "OFFRAMP_SIM_FAIL", "fallible_calls", arguments)?;
    }
    if arguments.wants(Device::Amdgpu) {
        let launch = workload(Target::Amd("gfx90a".into()), drivers::hsa_simulator()?, arguments)?;
        failed += fail_each(&launch, "OFFRAMP_SIM_FAIL", "fallible", arguments)?;
        failed += fail_each(&launch, "OFFRAMP_SIM_FAIL_COPY", "copies", arguments)?;
    }
    ensure!(failed == 0, "{failed} of the injected faults were mishandled");
    Ok(())
}

fn workload(target: Target, driver: PathBuf, arguments: &Arguments) -> Result<Launch> {
    let builder = Builder::new("programs", &Clang::main()?, target)?;
    let source = Source::named(&workspace::root().join("testing/programs"), "every_feature")?;
    builder.build_all(std::slice::from_ref(&source), arguments.options.jobs);
    let program = builder.executable(&source);
    let backend = builder.target.backend();
    let library_path = vec![dist::libraries()?, driver, builder.clang.libraries];
    let mut launch = Launch::new(program, backend, Some(Runtime::Offramp));
    launch.library_path = library_path;
    launch.simulated = true;
    // With one copy thread, a call's number means much the same call in every run.
    launch.set("OFFRAMP_COPY_THREADS", 1);
    Ok(launch)
}

/// Sets `variable` to each number up to the count named `total`. Returns how many runs went wrong.
fn fail_each(launch: &Launch, variable: &str, total: &str, arguments: &Arguments) -> Result<usize> {
    let limit = Duration::from_secs(arguments.options.timeout);
    let mut failed = 0;
    for Setting { policy, variables, shows_leaks } in SETTINGS {
        let mut launch = launch.clone();
        let started = Instant::now();
        launch.set("OMP_TARGET_OFFLOAD", policy);
        variables.iter().for_each(|(name, value)| launch.set(name, value));
        let label = format!("{}, {policy}, {variable}", launch.backend.name());
        let (baseline, usual) = run(&launch, limit)?;
        let passes = judge(&baseline) == Ok(Outcome::RightResults) && baseline.stderr.is_empty();
        ensure!(passes, "{label}: it fails with no fault:\n{}{}", baseline.stdout, baseline.stderr);

        let total = *usual.get(total).context("the stand-in counted nothing")?;
        let stride = if arguments.every_fault { 1 } else { STRIDE };
        let calls: Vec<u64> = (1..=total).step_by(stride).collect();
        let outcomes = parallel::map(&calls, arguments.options.jobs, |call| {
            let mut launch = launch.clone();
            launch.set(variable, call);
            let outcome = run_with_fault(&launch, limit, shows_leaks.then_some(&usual));
            outcome.inspect_err(|why| println!("FAIL  {label}={call}: {why:#}")).ok()
        });
        let count = |outcome| outcomes.iter().filter(|&&it| it == outcome).count();
        let right = count(Some(Outcome::RightResults));
        let clear = count(Some(Outcome::ClearError));
        let tried = calls.len();
        let seconds = started.elapsed().as_secs();
        println!(
            "{label}: {tried} of {total} failed; {right} right results, {clear} clear errors; {seconds} s"
        );
        ensure!(clear > 0, "{label}: no fault took effect");
        failed += count(None);
    }
    Ok(failed)
}

/// Runs with one injected fault. If the `usual` counts are given, a run that survives the fault
/// must end with no more live objects than those.
fn run_with_fault(launch: &Launch, limit: Duration, usual: Option<&Counts>) -> Result<Outcome> {
    let mut runs_left = RUNS_FOR_A_LEAK;
    loop {
        let (finished, counts) = run(launch, limit)?;
        let with_output = |why| anyhow!("{why}\n{}{}", finished.stdout, finished.stderr);
        let outcome = judge(&finished).map_err(with_output)?;
        let usual = usual.filter(|_| outcome == Outcome::RightResults);
        runs_left -= 1;
        match usual.and_then(|usual| leak(&finished, &counts, usual)) {
            None => return Ok(outcome),
            Some(why) if runs_left == 0 => return Err(with_output(why)),
            Some(_) => {}
        }
    }
}

fn run(launch: &Launch, limit: Duration) -> Result<(Finished, Counts)> {
    let file = tempfile::NamedTempFile::new()?;
    let mut launch = launch.clone();
    launch.set("OFFRAMP_SIM_COUNTS", file.path().display());
    let finished = launch.run(workspace::target(), limit)?;
    let text = shell::read_text(file.path())?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let counts = pairs.map(|(name, count)| Ok((name.into(), count.parse()?)));
    Ok((finished, counts.collect::<Result<_>>()?))
}

fn judge(run: &Finished) -> Result<Outcome, String> {
    let errors = run.stderr.matches("offramp: error: ").count();
    let mut complaints = run.stderr.lines().filter(|line| line.starts_with("cuda-standin: "));
    match run.fault() {
        _ if run.stderr.contains("panicked") => Err("it panicked".into()),
        _ if complaints.any(|line| !line.contains("OFFRAMP_SIM_FAIL")) => {
            Err("it misused the driver".into())
        }
        _ if run.exit_code() == Some(1) && errors == 1 && run.stdout.is_empty() => {
            Ok(Outcome::ClearError)
        }
        Some(fault) => Err(fault),
        None if errors == 0 && run.stdout == "ok\n" => Ok(Outcome::RightResults),
        None => Err("it did not just print `ok`".into()),
    }
}

/// What was never released, beyond what a run with no fault keeps.
fn leak(run: &Finished, counts: &Counts, usual: &Counts) -> Option<String> {
    // This is not a leak: a pool whose slab is refused silently allocates one stream's buffer
    // instead, and gets the slab later.
    let extra = |name: &str| counts.get(name)?.checked_sub(usual[name]);
    let used_smaller_buffer = !run.stderr.contains("offramp: ")
        && (extra("live_allocations"), extra("live_bytes")) == (Some(1), Some(64 << 10));
    let is_watched = |name: &str| match name {
        "live_allocations" | "live_bytes" => !used_smaller_buffer,
        _ => name.starts_with("live_"),
    };
    usual.iter().filter(|(name, _)| is_watched(name)).find_map(|(name, usual)| {
        let count = counts.get(name).filter(|&count| count > usual)?;
        Some(format!("{name} is {count}, and {usual} with no fault"))
    })
}
