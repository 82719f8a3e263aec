//! Draws the README's chart from the results of `bench --json`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{shell, workspace};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What `bench --json` wrote
    results: PathBuf,
}

#[derive(Deserialize)]
struct Report {
    results: Results,
}

#[derive(Deserialize)]
struct Results {
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    row: String,
    llvm_over_offramp: Option<f64>,
}

const LEFT: f64 = 120.0;
const TOP: usize = 40;
const BAR_PITCH: usize = 22;
const DECADE_WIDTH: f64 = 125.0;
const DECADES: i32 = 4;

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let reports: Vec<Report> = serde_json::from_slice(&shell::read(&arguments.results)?)?;
    let rows = &reports.first().context("the file has no results")?.results.rows;
    // The rows of `scale.c` repeat others at more sizes.
    let rows =
        rows.iter().filter(|it| !it.row.contains(|c: char| !c.is_ascii_lowercase() && c != '_'));
    let bars: Vec<_> = rows.filter_map(|it| Some((&*it.row, it.llvm_over_offramp?))).collect();
    ensure!(!bars.is_empty(), "no row was run under both runtimes");
    shell::write(&workspace::root().join("docs/speedup.svg"), draw(&bars)?)
}

fn draw(bars: &[(&str, f64)]) -> Result<String> {
    let bottom = TOP + bars.len() * BAR_PITCH;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{}' font-family='sans-serif' \
         font-size='13' fill='#222'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='{LEFT}' y='22' font-weight='bold'>Times faster than LLVM's runtime (log scale)</text>\n",
        bottom + 30
    );
    for decade in 0..=DECADES {
        let x = LEFT + f64::from(decade) * DECADE_WIDTH;
        let label = 10i32.pow(decade.unsigned_abs());
        writeln!(svg, "<path d='M{x} {}V{bottom}' stroke='#ccc'/>", TOP - 6)?;
        writeln!(svg, "<text x='{x}' y='{}' text-anchor='middle'>{label}</text>", bottom + 18)?;
    }
    for (index, &(name, ratio)) in bars.iter().enumerate() {
        let y = TOP + index * BAR_PITCH;
        let length = ratio.log10() * DECADE_WIDTH;
        let x = LEFT + length.min(0.0);
        let width = length.abs();
        let text_y = y + 12;
        let after = x + width + 6.0;
        let digits = usize::from(ratio < 100.0);
        writeln!(svg, "<text x='{}' y='{text_y}' text-anchor='end'>{name}</text>", LEFT - 10.0)?;
        writeln!(svg, "<rect x='{x:.1}' y='{y}' width='{width:.1}' height='16' fill='#2a6fb0'/>")?;
        writeln!(svg, "<text x='{after:.1}' y='{text_y}'>{ratio:.digits$}</text>")?;
    }
    Ok(svg + "</svg>\n")
}
