//! Times a user's own commands under both runtimes, as whole processes.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;

use super::table::{figure, markdown};
use super::{Comparison, Options, Report, list::Entry, median, turns};
use crate::{Finished, Launch, Runtime, suite::tail};

/// The runs of one command under one runtime.
#[derive(Default, Serialize)]
struct Runs {
    seconds: Vec<f64>,
    cpu_seconds: Vec<f64>,
    figures: Vec<f64>,
    /// Whether a run failed. No other follows it.
    failed: bool,
    /// The runtime's library, if the loader picks another unless this one is preloaded.
    preloaded: Option<PathBuf>,
}

/// A command's results. Each ratio is above 1 if offramp did better.
#[derive(Default, Serialize)]
struct Line<'a> {
    name: &'a str,
    group: &'a str,
    command: &'a [String],
    higher_is_better: Option<bool>,
    process_ratio: Option<f64>,
    figure_ratio: Option<f64>,
    offramp: Runs,
    llvm: Runs,
}

#[derive(Serialize)]
struct Group<'a> {
    group: &'a str,
    programs: usize,
    process_ratio: Option<Summary<'a>>,
    figure_ratio: Option<Summary<'a>>,
}

/// One of the ratios, over those commands of a group that have it.
#[derive(Serialize)]
struct Summary<'a> {
    programs: usize,
    geometric_mean: f64,
    best: (&'a str, f64),
    worst: (&'a str, f64),
}

pub(super) fn compare(
    comparison: &Comparison,
    root: &Path,
    options: &Options,
    entries: &[Entry],
) -> Result<Report> {
    let title = format!("Whole processes, {}", comparison.backend.name());
    let mut report = Report { title, ..Report::default() };
    let mut lines: Vec<_> = entries.iter().map(Line::new).collect();
    for round in 0..options.rounds {
        for (entry, line) in entries.iter().zip(&mut lines) {
            eprintln!("{}: round {} of {}", entry.name, round + 1, options.rounds);
            for runtime in turns(round) {
                let (runs, failures) = match runtime {
                    Runtime::Llvm if options.no_llvm => continue,
                    Runtime::Llvm => (&mut line.llvm, &mut report.notes),
                    _ => (&mut line.offramp, &mut report.faults),
                };
                if runs.failed {
                    continue;
                }
                let launch = comparison.launch(&entry.executable, runtime);
                if let Err(error) = runs.add(entry, launch, root, options) {
                    let who = comparison.name(runtime);
                    failures.push(format!("{} failed under {who}: {error:#}", entry.name));
                    runs.failed = true;
                }
            }
        }
    }
    for line in &mut lines {
        line.work_out_ratios();
        for library in [&line.offramp, &line.llvm].into_iter().flat_map(|runs| &runs.preloaded) {
            let (name, library) = (line.name, library.display());
            report.notes.push(format!("{name} finds another runtime, so {library} was preloaded"));
        }
    }
    let groups = groups(&lines);
    report.table = commands_table(&lines, &comparison.name(Runtime::Llvm));
    if lines.len() > 1 && !options.no_llvm {
        report.table = format!("{}\n{}", report.table, groups_table(&groups));
    }
    report.results = serde_json::json!({ "commands": lines, "groups": groups });
    Ok(report)
}

impl Runs {
    /// Takes one sample.
    fn add(
        &mut self,
        entry: &Entry,
        mut launch: Launch,
        root: &Path,
        options: &Options,
    ) -> Result<()> {
        launch.args = entry.command[1..].into();
        launch.folder = Some(entry.folder.clone());
        // LLVM's runtime opens libomp through the library path, and aborts if the program has
        // already loaded another copy.
        let with_libomp = |library: &PathBuf| {
            on_library_path("libomp.so".as_ref(), &launch, root)
                .into_iter()
                .chain([library.clone()])
        };
        launch.preload = self.preloaded.iter().flat_map(with_libomp).collect();
        let run = launch.run(root, options.limit())?;
        // A DT_RPATH outranks the library path, and then the run says nothing about the runtime
        // under test. The loader does not search for a library that is preloaded.
        if let Some(library) = bypassed_library(&run, &launch, root)? {
            ensure!(self.preloaded.is_none(), "it loads a runtime other than {library:?}");
            self.preloaded = Some(library);
            return self.add(entry, launch, root, options);
        }
        let output = [&*run.stdout, &run.stderr].join("\n");
        let with_output = |fault| anyhow!("{fault}{}", tail(output.trim()));
        let idle = (!run.launched).then(|| "no region ran on a device".into());
        if let Some(fault) = run.fault().or(idle) {
            bail!(with_output(fault));
        }
        self.figures.extend(entry.judge(&output).map_err(|error| with_output(error.to_string()))?);
        self.seconds.push(run.took.as_secs_f64());
        self.cpu_seconds.push(run.cpu_time.as_secs_f64());
        Ok(())
    }

    /// The medians of the seconds, the CPU seconds and the figures, unless a run failed.
    fn medians(&self) -> [Option<f64>; 3] {
        [&self.seconds, &self.cpu_seconds, &self.figures]
            .map(|samples| median(samples).filter(|_| !self.failed))
    }
}

/// The libomptarget that the library path offers, if the run loaded another file in its place.
fn bypassed_library(run: &Finished, launch: &Launch, root: &Path) -> Result<Option<PathBuf>> {
    for loaded in &run.runtimes {
        let name = loaded.file_name().unwrap_or_default();
        let offered = on_library_path(name, launch, root).with_context(|| {
            format!("it needs {name:?}; give `cargo xtask bench` that release as --compiler")
        })?;
        if &offered != loaded {
            return Ok(Some(offered));
        }
    }
    Ok(None)
}

fn on_library_path(name: &OsStr, launch: &Launch, root: &Path) -> Option<PathBuf> {
    launch.library_path.iter().map(|folder| root.join(folder).join(name)).find(|file| file.exists())
}

impl<'a> Line<'a> {
    fn new(entry: &'a Entry) -> Self {
        let Entry { name, command, higher_is_better, .. } = entry;
        let higher_is_better = *higher_is_better;
        Self { name, group: entry.group(), command, higher_is_better, ..Self::default() }
    }

    fn work_out_ratios(&mut self) {
        let (ours, theirs) = (self.offramp.medians(), self.llvm.medians());
        let [process, _, figure] = std::array::from_fn(|at| Some(theirs[at]? / ours[at]?));
        self.process_ratio = process;
        self.figure_ratio =
            if self.higher_is_better == Some(true) { figure.map(f64::recip) } else { figure };
    }
}

/// The groups, in the order of their first commands.
fn groups<'a>(lines: &[Line<'a>]) -> Vec<Group<'a>> {
    let mut groups = Vec::<Group>::new();
    for &Line { group, .. } in lines {
        if groups.iter().any(|known| known.group == group) {
            continue;
        }
        let members = || lines.iter().filter(|line| line.group == group);
        let summary = |ratio: fn(&Line) -> Option<f64>| {
            Summary::of(members().filter_map(|line| Some((line.name, ratio(line)?))).collect())
        };
        groups.push(Group {
            group,
            programs: members().count(),
            process_ratio: summary(|line| line.process_ratio),
            figure_ratio: summary(|line| line.figure_ratio),
        });
    }
    groups
}

impl<'a> Summary<'a> {
    fn of(mut ratios: Vec<(&'a str, f64)>) -> Option<Self> {
        ratios.sort_by(|a, b| a.1.total_cmp(&b.1));
        let logarithms: f64 = ratios.iter().map(|(_, ratio)| ratio.ln()).sum();
        Some(Self {
            programs: ratios.len(),
            geometric_mean: (logarithms / ratios.len() as f64).exp(),
            best: *ratios.last()?,
            worst: *ratios.first()?,
        })
    }
}

fn commands_table(lines: &[Line], llvm: &str) -> String {
    let heading = format!(
        "Program|offramp, s|{llvm}, s|Times faster|offramp, CPU s|{llvm}, CPU s|By its own figure"
    );
    let mut cells = vec![heading.split('|').map(String::from).collect()];
    for line in lines {
        let [ours, our_cpu, _] = line.offramp.medians();
        let [theirs, their_cpu, _] = line.llvm.medians();
        let figures = [ours, theirs, line.process_ratio, our_cpu, their_cpu, line.figure_ratio];
        cells.push([line.name.into()].into_iter().chain(figures.map(figure)).collect());
    }
    markdown(&cells, &[0])
}

fn groups_table(groups: &[Group]) -> String {
    let heading = ["Group", "Times faster by", "Programs", "Geometric mean", "Best", "Worst"];
    let mut cells = vec![heading.map(String::from).to_vec()];
    let named = |(name, ratio)| format!("{} ({name})", figure(Some(ratio)));
    for Group { group, programs, process_ratio, figure_ratio } in groups {
        for (measure, summary) in [("whole process", process_ratio), ("own figure", figure_ratio)] {
            let Some(summary) = summary else { continue };
            cells.push(vec![
                group.to_string(),
                measure.into(),
                format!("{} of {programs}", summary.programs),
                figure(Some(summary.geometric_mean)),
                named(summary.best),
                named(summary.worst),
            ]);
        }
    }
    markdown(&cells, &[0, 1, 4, 5])
}
