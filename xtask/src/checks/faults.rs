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
/// Now and then timing makes a pool grow by a signal or two. A leak shows in this many runs in a row.
const RUNS_FOR_A_LEAK: usize = 3;

struct Setting {
    /// `OMP_TARGET_OFFLOAD`.
    policy: &'static str,
    variables: &'static [(&'static str, u32)],
    /// What the runtime keeps does not depend on timing, so anything more is a leak.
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
    let (program, backend) = (builder.executable(&source), builder.target.backend());
    let library_path = vec![dist::libraries()?, driver, builder.clang.libraries];
    let mut launch = Launch::new(program, backend, Some(Runtime::Offramp));
    (launch.library_path, launch.simulated) = (library_path, true);
    // So that a number means much the same call in every run.
    launch.set("OFFRAMP_COPY_THREADS", 1);
    Ok(launch)
}

/// Sets `variable` to each number up to the count named `total`. Returns how many runs went wrong.
fn fail_each(launch: &Launch, variable: &str, total: &str, arguments: &Arguments) -> Result<usize> {
    let (limit, mut failed) = (Duration::from_secs(arguments.options.timeout), 0);
    for Setting { policy, variables, shows_leaks } in SETTINGS {
        let (mut launch, started) = (launch.clone(), Instant::now());
        launch.set("OMP_TARGET_OFFLOAD", policy);
        variables.iter().for_each(|(name, value)| launch.set(name, value));
        let label = format!("{}, {policy}, {variable}", launch.backend.name());
        let (sound, usual) = run(&launch, limit)?;
        let is_sound = judge(&sound) == Ok(Outcome::RightResults) && sound.stderr.is_empty();
        ensure!(is_sound, "{label}: it fails with no fault:\n{}{}", sound.stdout, sound.stderr);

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
        let (right, clear) = (count(Some(Outcome::RightResults)), count(Some(Outcome::ClearError)));
        let (tried, seconds) = (calls.len(), started.elapsed().as_secs());
        println!(
            "{label}: {tried} of {total} failed; {right} right results, {clear} clear errors; {seconds} s"
        );
        ensure!(clear > 0, "{label}: no fault took effect");
        failed += count(None);
    }
    Ok(failed)
}

/// With the `usual` counts, a run that goes on must hold no more than those at its end.
fn run_with_fault(launch: &Launch, limit: Duration, usual: Option<&Counts>) -> Result<Outcome> {
    let mut runs_left = RUNS_FOR_A_LEAK;
    loop {
        let (finished, counts) = run(launch, limit)?;
        let blame = |why| anyhow!("{why}\n{}{}", finished.stdout, finished.stderr);
        let outcome = judge(&finished).map_err(blame)?;
        let usual = usual.filter(|_| outcome == Outcome::RightResults);
        runs_left -= 1;
        match usual.and_then(|usual| leak(&finished, &counts, usual)) {
            None => return Ok(outcome),
            Some(why) if runs_left == 0 => return Err(blame(why)),
            Some(_) => {}
        }
    }
}

fn run(launch: &Launch, limit: Duration) -> Result<(Finished, Counts)> {
    let (file, mut launch) = (tempfile::NamedTempFile::new()?, launch.clone());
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
    // A pool that is refused a slab silently takes one stream's buffer, and gets the slab later.
    let extra = |name: &str| counts.get(name)?.checked_sub(usual[name]);
    let made_do = !run.stderr.contains("offramp: ")
        && (extra("live_allocations"), extra("live_bytes")) == (Some(1), Some(64 << 10));
    let is_watched = |name: &str| match name {
        "live_allocations" | "live_bytes" => !made_do,
        _ => name.starts_with("live_"),
    };
    usual.iter().filter(|(name, _)| is_watched(name)).find_map(|(name, usual)| {
        let count = counts.get(name).filter(|&count| count > usual)?;
        Some(format!("{name} is {count}, and {usual} with no fault"))
    })
}
