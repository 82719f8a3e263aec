//! `offramp run --profile` and `--trace`, on the scenarios of `testing/programs/profile_workload.c`.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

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
    fn output(&self, options: &str, scenario: &str, env: &[(&str, &str)]) -> Result<Output> {
        let mut command = Command::new(&self.offramp);
        command.arg("run").args(options.split_whitespace()).arg(&self.program).arg(scenario);
        command.current_dir(&self.folder).env("OMP_TARGET_OFFLOAD", "mandatory");
        Ok(command.envs(env.iter().copied()).output()?)
    }

    /// Returns what was printed on standard error.
    fn run(&self, options: &str, scenario: &str, env: &[(&str, &str)]) -> Result<String> {
        let output = self.output(options, scenario, env)?;
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        let stdout = stdout?;
        let stderr = stderr?;
        ensure!(output.status.success(), "{scenario} failed:\n{stdout}{stderr}");
        Ok(stderr)
    }

    fn text(&self, name: &str) -> Result<String> {
        Ok(String::from_utf8(shell::read(&self.folder.path().join(name))?)?)
    }

    fn json(&self, name: &str) -> Result<serde_json::Value> {
        serde_json::from_str(&self.text(name)?).context(name.to_owned())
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
    let checks: [(&str, &Path, Check); 10] = [
        ("timeline", &labelled, timeline),
        ("no debug information", &plain, without_lines),
        ("children", &labelled, children),
        ("ranks", &labelled, ranks),
        ("closed library", &labelled, closed_library),
        ("sudden end", &labelled, sudden_end),
        ("report files", &labelled, report_files),
        ("signals", &labelled, signals),
        ("other files", &labelled, other_files),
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

fn report_files(fixture: &Fixture) -> Result<()> {
    let options = "--profile-file p.txt --profile-json p.json";
    fixture.run(options, "three", &[("PMI_RANK", "2")])?;
    let printed = fixture.run(options, "threads", &[("PMI_RANK", "2")])?;
    ensure!(printed.is_empty(), "the report was printed too:\n{printed}");
    expect(&fixture.text("p.rank2.txt")?, &["rank 2", "wall time", "occupancy", "GB/s"])?;
    let report = fixture.json("p.rank2.json")?;
    let kernels = report["kernels"].as_array().context("there are no kernels")?;
    let kernel = kernels.iter().find(|it| it["construct"] == REGION);
    ensure!(report["rank"] == 2 && kernel.is_some_and(|it| it["calls"] == 12), "{report}");
    let sign = |name: &str| if matches!(name, "wall" | "overlap") { -1.0 } else { 1.0 };
    let times = report["time"].as_object().context("there are no times")?.iter();
    let left: f64 = times.map(|(name, time)| sign(name) * time.as_f64().unwrap_or(1.0)).sum();
    ensure!(left.abs() < 1e-6 && report["time"]["wall"] != 0.0, "{left} s are left of {report}");

    fixture.run("--profile-json f.json", "family", &[])?;
    let files = shell::entries(fixture.folder.path())?.len();
    ensure!(fixture.json("f.json")?["kernels"][0]["calls"] == 1 && files == 5, "{files} files");
    Ok(())
}

fn signals(fixture: &Fixture) -> Result<()> {
    let options = "--profile-json p.json --trace t.json";
    let endings = [
        ("terminated", Some((libc::SIGTERM, "SIGTERM"))),
        ("interrupted", Some((libc::SIGINT, "SIGINT"))),
        ("exits_in_handler", None),
        ("survives", None),
    ];
    for (scenario, signal) in endings.repeat(5) {
        let Output { status, stderr, .. } = fixture.output(options, scenario, &[])?;
        let (number, name) = signal.unzip();
        ensure!(
            status.signal() == number && status.code().unwrap_or(0) == 0,
            "{scenario}: {status}"
        );
        expect(&String::from_utf8(stderr)?, &["wall time", name.unwrap_or_default()])?;
        let report = fixture.json("p.json")?;
        let kernel = &report["kernels"][0];
        let timed = kernel["timed_calls"].as_u64().unwrap_or(0) as usize;
        let drawn = fixture.trace("t.json")?.spans("kernel").len();
        ensure!(report["signal"].as_str() == name && timed >= 3 && drawn == timed, "{report}");
    }
    Ok(())
}

/// The command refuses to overwrite a file of another kind, and the library writes beside it.
fn other_files(fixture: &Fixture) -> Result<()> {
    shell::write(&fixture.folder.path().join("in.json"), "{}")?;
    for flag in ["--trace", "--profile-file", "--profile-json"] {
        let Output { status, stderr, .. } =
            fixture.output(&format!("{flag} in.json"), "three", &[])?;
        ensure!(!status.success(), "{flag} took the file");
        expect(&String::from_utf8(stderr)?, &[flag, "would overwrite in.json"])?;
    }
    let printed = fixture.run("", "three", &[("LIBOMPTARGET_PROFILE", "in.json")])?;
    expect(&printed, &["is no trace", "in.pid"])?;
    ensure!(fixture.text("in.json")? == "{}", "the file has changed");
    shell::write(&fixture.folder.path().join("llvm.json"), r#"{"traceEvents":[]}"#)?;
    fixture.run("--trace llvm.json", "three", &[])?;
    ensure!(fixture.trace("llvm.json")?.spans("kernel").len() == 3, "LLVM's trace was kept");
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
