//! `offramp run --profile` and `--trace`, on the scenarios of `testing/programs/profile_workload.c`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

/// The workload's region is said to be in a file with this name.
const REGION: &str = "target at a \"quoted\" \\ and\ttabbed é.c:7 in add";

#[derive(Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: String,
    cat: String,
    tid: u32,
    ts: f64,
    dur: f64,
    args: serde_json::Value,
}

impl Trace {
    fn read(path: &Path) -> Result<Self> {
        serde_json::from_slice(&shell::read(path)?).with_context(|| path.display().to_string())
    }

    fn spans(&self, category: &str) -> Vec<&Event> {
        self.events.iter().filter(|event| event.cat == category).collect()
    }

    fn track(&self, span: &Event) -> &str {
        let naming = self.events.iter().find(|it| it.name == "thread_name" && it.tid == span.tid);
        naming.and_then(|event| event.args["name"].as_str()).unwrap_or_default()
    }
}

/// A program, and an empty folder to run it in.
struct Fixture {
    offramp: PathBuf,
    program: PathBuf,
    folder: TempDir,
}

impl Fixture {
    /// Returns what was printed on standard error.
    fn run(&self, options: &str, scenario: &str, env: &[(&str, &str)]) -> Result<String> {
        let mut command = Command::new(&self.offramp);
        command.arg("run").args(options.split_whitespace()).arg(&self.program).arg(scenario);
        command.current_dir(&self.folder).env("OMP_TARGET_OFFLOAD", "mandatory");
        let output = command.envs(env.iter().copied()).output()?;
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        let stdout = stdout?;
        let stderr = stderr?;
        ensure!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
        Ok(stderr)
    }

    fn trace(&self, name: &str) -> Result<Trace> {
        Trace::read(&self.folder.path().join(name))
    }

    /// How many kernels each file in the folder has.
    fn kernels_by_file(&self) -> Result<BTreeMap<String, usize>> {
        let count =
            |path: &PathBuf| Ok((shell::file_name(path), Trace::read(path)?.spans("kernel").len()));
        shell::entries(self.folder.path())?.iter().map(count).collect()
    }
}

fn expect(printed: &str, phrases: &[&str]) -> Result<()> {
    let missing = phrases.iter().find(|&phrase| !printed.contains(phrase));
    missing.map_or(Ok(()), |phrase| anyhow::bail!("`{phrase}` is not in:\n{printed}"))
}

pub(super) fn check() -> Result<()> {
    type Check = fn(&Fixture) -> Result<()>;
    let offramp = dist::folder()?.join("bin/offramp");
    let clang = Clang::main()?;
    let mut source =
        Source::named(&workspace::root().join("testing/programs"), "profile_workload")?;
    let plain = Builder::new("profile-plain", &clang, Target::Host)?.build(&source)?;
    source.flags.push("-g".into());
    source.libraries.iter_mut().for_each(|library| library.flags.push("-g".into()));
    let builder = Builder::new("profile", &clang, Target::Host)?;
    builder.build_all(std::slice::from_ref(&source), 1);
    let labelled = builder.executable(&source);
    let checks: [(&str, &Path, Check); 7] = [
        ("timeline", &labelled, timeline),
        ("no debug information", &plain, without_lines),
        ("children", &labelled, children),
        ("ranks", &labelled, ranks),
        ("closed library", &labelled, closed_library),
        ("sudden end", &labelled, sudden_end),
        ("long run", &labelled, long_run),
    ];
    for (name, program, check) in checks {
        let offramp = offramp.clone();
        let program = program.into();
        let folder = TempDir::new()?;
        check(&Fixture { offramp, program, folder }).context(name)?;
        println!("{name}: ok");
    }
    Ok(())
}

fn timeline(fixture: &Fixture) -> Result<()> {
    let report = fixture.run("--profile --trace T.json", "threads", &[])?;
    expect(&report, &[&REGION.replace('\t', "\\t"), "T.json"])?;
    let trace = fixture.trace("T.json")?;
    let constructs = trace.spans("construct");
    let kernels = trace.spans("kernel");
    let copies = trace.spans("copy");
    ensure!((constructs.len(), kernels.len(), copies.len()) == (14, 13, 26), "spans are missing");
    ensure!(kernels.iter().filter(|it| it.name == REGION).count() == 12, "a name is garbled");
    ensure!(copies.iter().all(|it| it.args["bytes"] == 1024), "a copy has the wrong size");
    ensure!(copies.iter().any(|it| it.args["variables"] == "data[0:N]"), "a copy has no name");
    ensure!(
        constructs.iter().all(|it| trace.track(it).ends_with(" thread")),
        "a thread has no name"
    );
    let threads =
        BTreeSet::from_iter(constructs.iter().filter(|it| it.name == REGION).map(|it| it.tid));
    ensure!(threads.len() == 3, "three threads are drawn as {}", threads.len());
    for step in kernels.iter().chain(&copies) {
        let within = |it: &&Event| {
            trace.track(step)
                == format!("device {} stream {}", it.args["device"], it.args["stream"])
                && it.ts <= step.ts
                && step.ts + step.dur <= it.ts + it.dur + 0.01
        };
        ensure!(constructs.iter().any(within), "`{}` is in no construct of its stream", step.name);
    }
    Ok(())
}

fn without_lines(fixture: &Fixture) -> Result<()> {
    let report = fixture.run("--profile", "threads", &[])?;
    let places = ["target at line ", " in add\n", "enter data at profile_workload+0x"];
    expect(&report, &[&places[..], &["an item of 1024 bytes", "Build with -g"]].concat())?;
    ensure!(fixture.kernels_by_file()?.is_empty(), "a trace was written unasked");
    Ok(())
}

fn children(fixture: &Fixture) -> Result<()> {
    fixture.run("--trace t.json", "family", &[])?;
    let files = fixture.kernels_by_file()?;
    let mut counts = Vec::from_iter(files.values().copied());
    counts.sort_unstable();
    ensure!(files.get("t.json") == Some(&1) && counts == [1, 2, 3], "kernels by file: {files:?}");
    Ok(())
}

/// A later run replaces a trace, and a later process of the same run does not.
fn ranks(fixture: &Fixture) -> Result<()> {
    fixture.run("--trace t.json", "threads", &[("PMI_RANK", "2")])?;
    fixture.run("--trace t.json", "three", &[("PMI_RANK", "2")])?;
    let env = [
        ("LIBOMPTARGET_PROFILE", "t.json"),
        ("OMPI_COMM_WORLD_RANK", "11"),
        ("OFFRAMP_TRACE_RUN", "a"),
    ];
    ensure!(fixture.run("", "three", &env)?.is_empty(), "a report was printed unasked");
    fixture.run("", "threads", &env)?;
    let files = fixture.kernels_by_file()?;
    let kept = ["t.rank2.json", "t.rank11.json"].iter().all(|&name| files.get(name) == Some(&3));
    ensure!(kept && files.len() == 3, "kernels by file: {files:?}");
    Ok(())
}

fn closed_library(fixture: &Fixture) -> Result<()> {
    let report = fixture.run("--profile", "closed", &[])?;
    let row =
        report.lines().find(|line| line.contains("plugin.cpp:") && line.ends_with("in deposit"));
    ensure!(row.is_some_and(|row| row.trim_start().starts_with("2 ")), "wrong row:\n{report}");
    Ok(())
}

fn sudden_end(fixture: &Fixture) -> Result<()> {
    fixture.run("--trace t.json", "killed", &[])?;
    let kernels = fixture.trace("t.json")?.spans("kernel").len();
    ensure!(kernels > 800, "only {kernels} of 1000 kernels were written");
    Ok(())
}

/// The program checks its own memory.
fn long_run(fixture: &Fixture) -> Result<()> {
    let report =
        fixture.run("--profile --trace t.json", "lengthy", &[("OFFRAMP_TRACE_LIMIT", "1M")])?;
    expect(&report, &["200000 ", "OFFRAMP_TRACE_LIMIT"])?;
    ensure!(!fixture.trace("t.json")?.spans("kernel").is_empty(), "the trace is empty");
    ensure!(shell::read(&fixture.folder.path().join("t.json"))?.len() <= 1 << 20, "it is too long");
    Ok(())
}
