//! Times each row under both runtimes, in interleaved rounds.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, bail};
use serde::Serialize;

use super::rows::{self, Benchmark, Llvm, Row};
use super::table::{figure, markdown};
use super::{Comparison, Options, Report, median, turns};
use crate::{Backend, Launch, Runtime, suite::tail};

/// How often in one round LLVM's runtime may crash on a row before the row is given up.
const ATTEMPTS: u32 = 3;
/// A row on which LLVM's runtime is this many times slower is not run on it again: such rows take
/// most of the time, and noise cannot change what they say.
const CONCLUSIVE_RATIO: f64 = 50.0;

#[derive(Default, Serialize)]
struct Samples {
    offramp: Vec<f64>,
    llvm: Vec<f64>,
}

impl Samples {
    fn ratio(&self) -> Option<f64> {
        Some(median(&self.llvm)? / median(&self.offramp)?)
    }
}

#[derive(Serialize)]
struct Line {
    row: &'static str,
    unit: &'static str,
    offramp: Option<f64>,
    llvm: Option<f64>,
    llvm_over_offramp: Option<f64>,
    floor: Option<f64>,
    offramp_over_floor: Option<f64>,
    floor_formula: Option<String>,
    samples: Samples,
}

struct Measurement<'a> {
    comparison: &'a Comparison,
    root: &'a Path,
    options: &'a Options,
    samples: BTreeMap<&'static str, Samples>,
    report: Report,
}

pub(super) fn compare(comparison: &Comparison, root: &Path, options: &Options) -> Result<Report> {
    let samples = BTreeMap::new();
    let report = Report { title: comparison.title.clone(), ..Report::default() };
    let mut measurement = Measurement { comparison, root, options, samples, report };
    for round in 0..options.rounds {
        eprintln!("{}: round {} of {}", comparison.title, round + 1, options.rounds);
        for benchmark in rows::ALL.iter().filter(|benchmark| round == 0 || !benchmark.once) {
            turns(round)
                .into_iter()
                .try_for_each(|runtime| measurement.sample_rows(benchmark, runtime))?;
        }
    }
    measurement.finish()
}

impl Measurement<'_> {
    fn selected(&self, benchmark: &Benchmark) -> Vec<&'static Row> {
        let mut rows = self.options.selected(benchmark);
        rows.retain(|row| !row.needs_gpu || self.comparison.backend != Backend::Host);
        rows.retain(|row| !row.is_fortran || self.comparison.flang_release.is_some());
        rows
    }

    fn needs_sample(&self, row: &Row, runtime: Runtime) -> bool {
        let on_host = self.comparison.backend == Backend::Host;
        let llvm_is_fast_enough =
            row.llvm == Llvm::Everywhere || row.llvm == Llvm::OnTheHost && on_host;
        let ratio = self.samples.get(row.name).and_then(Samples::ratio);
        let is_conclusive = ratio.is_some_and(|ratio| ratio > CONCLUSIVE_RATIO);
        let Comparison { flang_release, llvm_release, .. } = *self.comparison;
        match runtime {
            // LLVM's runtime runs only the programs of its own release.
            Runtime::Llvm if row.is_fortran && flang_release != Some(llvm_release) => false,
            Runtime::Llvm => !self.options.no_llvm && llvm_is_fast_enough && !is_conclusive,
            // Under a plugin the mapping table is still LLVM's, so the same rows are too slow.
            _ => llvm_is_fast_enough || !self.comparison.plugin,
        }
    }

    /// Takes one sample of each row that needs one, starting the program again if it dies.
    fn sample_rows(&mut self, benchmark: &Benchmark, runtime: Runtime) -> Result<()> {
        let selected = self.selected(benchmark).into_iter();
        let mut pending: Vec<_> =
            selected.filter(|row| self.needs_sample(row, runtime)).map(|row| row.name).collect();
        let mut crashes = BTreeMap::<_, u32>::new();
        let mut launch = self.comparison.launch(benchmark.program, runtime);
        while !pending.is_empty() {
            launch.args = pending.iter().map(|&name| name.into()).collect();
            let run = launch.run(self.root, self.options.limit())?;
            if let Some(violation) = &run.violation {
                bail!("{}: {violation}{}", benchmark.program, tail(&run.stderr));
            }
            let printed = rows::parse(&run.stdout);
            for (name, &value) in
                pending.iter().filter_map(|&name| Some((name, printed.get(name)?)))
            {
                let samples = self.samples.entry(name).or_default();
                match runtime {
                    Runtime::Offramp | Runtime::Plugin => samples.offramp.push(value),
                    Runtime::Llvm => samples.llvm.push(value),
                }
            }
            pending.retain(|&name| !printed.contains_key(name));

            let unprinted = pending.first().map(|_| "it printed no result".to_owned());
            let Some(fault) = run.fault().or(unprinted) else { break };
            let place = pending.first().copied().unwrap_or("exit");
            let who = self.comparison.name(runtime);
            let program = benchmark.program;
            let remark = format!("{who} failed in {program} at {place}: {fault}");
            let attempts = crashes.entry(place).or_default();
            *attempts += 1;
            let is_llvms = runtime == Runtime::Llvm;
            if is_llvms {
                self.report.notes.push(remark);
            } else {
                self.report.faults.push(remark + &tail(&run.stderr));
            }
            let hung = run.took >= self.options.limit();
            // When plugins are compared, both sides suffer from the bugs in LLVM's mapping table,
            // so neither gets a second try.
            if !is_llvms || self.comparison.plugin || hung || *attempts == ATTEMPTS {
                pending.retain(|&name| name != place);
            }
        }
        Ok(())
    }

    fn measure_floor(&mut self) -> Result<BTreeMap<String, f64>> {
        let Some(program) = &self.comparison.floor else { return Ok(BTreeMap::new()) };
        let launch = Launch::new(program, self.comparison.backend, None);
        let run = launch.run(self.root, self.options.limit())?;
        if let Some(fault) = run.fault() {
            self.report.notes.push(format!("floor.c failed: {fault}{}", tail(&run.stderr)));
        }
        Ok(rows::parse(&run.stdout))
    }

    fn finish(mut self) -> Result<Report> {
        let floors = self.measure_floor()?;
        let ours = self.samples.iter().map(|(&row, it)| Some((row.into(), median(&it.offramp)?)));
        let terms = ours.flatten().chain(floors.clone()).collect();
        let selected: Vec<_> = rows::ALL.iter().flat_map(|all| self.selected(all)).collect();
        let lines: Vec<_> = selected
            .into_iter()
            .map(|row| Line::new(row, self.samples.remove(row.name).unwrap_or_default(), &terms))
            .collect();

        let llvm = self.comparison.name(Runtime::Llvm);
        let heading =
            ["Row", "Unit", "offramp", &llvm, "Times faster", "Floor", "Times floor", "Floor is"];
        let mut cells = vec![heading.map(String::from).to_vec()];
        cells.extend(lines.iter().map(Line::cells));
        if lines.iter().all(|line| line.floor.is_none()) {
            cells.iter_mut().for_each(|line| line.truncate(5));
        }
        self.report.table = markdown(&cells, &[0, 1, 7]);
        self.report.results = serde_json::json!({ "rows": lines, "floor": floors });
        Ok(self.report)
    }
}

impl Line {
    fn new(row: &Row, samples: Samples, floors: &BTreeMap<String, f64>) -> Self {
        let offramp = median(&samples.offramp);
        let formula = row.floor.as_ref();
        let floor = formula.and_then(|formula| formula.value(floors));
        let whole_floor = floor.filter(|_| formula.is_some_and(|formula| !formula.lacks_kernel));
        Self {
            row: row.name,
            unit: row.unit,
            offramp,
            llvm: median(&samples.llvm),
            llvm_over_offramp: samples.ratio(),
            floor,
            offramp_over_floor: offramp.zip(whole_floor).map(|(offramp, floor)| offramp / floor),
            floor_formula: floor.and(formula).map(|formula| formula.formula()),
            samples,
        }
    }

    fn cells(&self) -> Vec<String> {
        let figures =
            [self.offramp, self.llvm, self.llvm_over_offramp, self.floor, self.offramp_over_floor];
        let mut cells = vec![self.row.into(), self.unit.into()];
        cells.extend(figures.map(figure));
        cells.push(self.floor_formula.clone().unwrap_or_default());
        cells
    }
}
