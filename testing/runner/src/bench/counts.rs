//! Counts the calls, packets and copies that each runtime makes on the HSA simulator. Times would
//! mean nothing there.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::rows::{self, OVERHEAD};
use super::{Comparison, Options, Report, table::markdown};
use crate::{Runtime, parallel, suite::tail};

/// The simulator's names for what is compared.
const COUNTERS: [&str; 3] = ["calls", "packets", "copies"];
/// Divides the work of `overhead.c`.
const SCALE: u32 = 200;

#[derive(Serialize)]
struct Line {
    row: &'static str,
    counter: &'static str,
    offramp: u64,
    llvm: u64,
}

pub(super) fn compare(comparison: &Comparison, root: &Path, options: &Options) -> Result<Report> {
    let count = |row: &str, runtime| -> Result<Vec<u64>> {
        let file = tempfile::NamedTempFile::new()?;
        let mut launch = comparison.launch(OVERHEAD.program, runtime);
        launch.args = vec![row.into()];
        launch.set("SCALE", SCALE);
        // Both runtimes add a barrier packet only behind a copy that is still under way. Delaying
        // every copy keeps the count from depending on timing.
        launch.set("OFFRAMP_SIM_LAZY_COPIES", 1);
        launch.set("OFFRAMP_SIM_COUNTS", file.path().display());
        let run = launch.run(root, options.limit())?;
        if let Some(fault) = run.fault() {
            bail!("{} failed at {row}: {fault}{}", comparison.name(runtime), tail(&run.stderr));
        }
        let counts = rows::parse(&fs::read_to_string(&file)?);
        let read = |name| counts.get(name).with_context(|| format!("no count of {name} came"));
        COUNTERS.into_iter().map(|name| Ok(*read(name)? as u64)).collect()
    };
    let names: Vec<_> = options.selected(&OVERHEAD).iter().map(|row| row.name).collect();
    let counted = parallel::map(&names, parallel::processors(), |row| {
        (count(row, Runtime::Offramp), count(row, Runtime::Llvm))
    });

    let mut report = Report { title: comparison.title.clone(), ..Report::default() };
    let llvm_name = comparison.name(Runtime::Llvm);
    let headings = COUNTERS.iter().flat_map(|name| [format!("offramp {name}"), llvm_name.clone()]);
    let mut cells = vec![["Row".into()].into_iter().chain(headings).collect()];
    let mut lines = Vec::new();
    for (row, counted) in names.into_iter().zip(counted) {
        match counted {
            (Err(error), _) => report.faults.push(format!("{error:#}")),
            (_, Err(error)) => report.notes.push(format!("{error:#}")),
            (Ok(ours), Ok(theirs)) => {
                let mut figures = vec![row.to_owned()];
                for ((counter, offramp), llvm) in COUNTERS.into_iter().zip(ours).zip(theirs) {
                    if offramp > llvm {
                        report.faults.push(format!("{row}: more {counter} than {llvm_name}"));
                    }
                    figures.extend([offramp.to_string(), llvm.to_string()]);
                    lines.push(Line { row, counter, offramp, llvm });
                }
                cells.push(figures);
            }
        }
    }
    report.notes.push(format!("Each figure is a whole process, run with SCALE={SCALE}."));
    report.table = markdown(&cells, &[0]);
    report.results = serde_json::to_value(lines)?;
    Ok(report)
}
