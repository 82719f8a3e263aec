//! Draws the README's chart from the results of `bench --json`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{shell, workspace};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What `bench --json` wrote: for a list of commands, for the rows, or one file of each
    #[arg(required = true, num_args = 1..=2)]
    results: Vec<PathBuf>,
    /// The group of commands to show [default: the first]
    #[arg(long)]
    group: Option<String>,
    /// Where to write the chart [default: docs/speedup.svg]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Report {
    results: Results,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Results {
    commands: Vec<Command>,
    groups: Vec<Group>,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Command {
    name: String,
    group: String,
    process_ratio: Option<f64>,
}

#[derive(Deserialize)]
struct Group {
    group: String,
    process_ratio: Option<Summary>,
}

#[derive(Deserialize)]
struct Summary {
    geometric_mean: f64,
}

#[derive(Deserialize)]
struct Row {
    row: String,
    llvm_over_offramp: Option<f64>,
}

/// Bars that share a logarithmic axis. Each starts at 1.
struct Panel<'a> {
    title: &'static str,
    /// The ratio of each grid line to the one before it.
    step: f64,
    bars: Vec<(&'a str, f64)>,
}

const MEAN: &str = "Geometric mean";
const LEFT: f64 = 150.0;
const AXIS_WIDTH: f64 = 500.0;
const BAR_PITCH: usize = 22;

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let mut all = Vec::new();
    for file in &arguments.results {
        let reports: Vec<Report> = serde_json::from_slice(&shell::read(file)?)
            .with_context(|| format!("{} does not hold times from `bench`", file.display()))?;
        all.extend(reports.into_iter().map(|report| report.results));
    }
    let commands = all.iter().find(|results| !results.commands.is_empty());
    let commands = commands.map(|it| commands_panel(it, arguments.group.as_deref())).transpose()?;
    let rows = all.iter().map(rows_panel).find(|panel| !panel.bars.is_empty());
    let panels: Vec<_> = commands.into_iter().chain(rows).collect();
    ensure!(!panels.is_empty(), "nothing was run under both runtimes");
    let default = || workspace::root().join("docs/speedup.svg");
    shell::write(&arguments.output.clone().unwrap_or_else(default), draw(&panels)?)
}

fn commands_panel<'a>(results: &'a Results, wanted: Option<&str>) -> Result<Panel<'a>> {
    let group = results.groups.iter().find(|it| wanted.is_none_or(|name| it.group == name));
    let Group { group, process_ratio } = group.context("the results have no such group")?;
    let summary = process_ratio.as_ref();
    let summary = summary.with_context(|| format!("nothing in {group} ran under both runtimes"))?;
    let members = results.commands.iter().filter(|it| it.group == *group);
    let mut bars: Vec<_> = members.filter_map(|it| Some((&*it.name, it.process_ratio?))).collect();
    bars.sort_by(|a, b| b.1.total_cmp(&a.1));
    bars.push((MEAN, summary.geometric_mean));
    Ok(Panel { title: "Programs, from start to exit", step: 2.0, bars })
}

fn rows_panel(results: &Results) -> Panel<'_> {
    // The rows of `scale.c` repeat others at more sizes.
    let repeats = |row: &str| row.starts_with("lookup_") || row.starts_with("deep_copy_");
    let rows = results.rows.iter().filter(|it| !repeats(&it.row));
    let bars = rows.filter_map(|it| Some((&*it.row, it.llvm_over_offramp?))).collect();
    Panel { title: "Our own benchmarks", step: 10.0, bars }
}

fn draw(panels: &[Panel]) -> Result<String> {
    let mut body = String::new();
    let height = panels.iter().try_fold(0, |top, panel| panel.draw(&mut body, top))?;
    Ok(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' \
         font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='720' height='{height}' fill='white'/>\n{body}</svg>\n"
    ))
}

impl Panel<'_> {
    /// Appends the panel below `top`, and returns where it ends.
    fn draw(&self, svg: &mut String, top: usize) -> Result<usize> {
        let powers = || self.bars.iter().map(|(_, ratio)| ratio.log(self.step));
        let (low, high) = (powers().fold(0.0, f64::min), powers().fold(1.0, f64::max));
        let x_of = |power: f64| LEFT + (power - low) / (high - low) * AXIS_WIDTH;
        let first = top + 42;
        let bottom = first + self.bars.len() * BAR_PITCH;
        let title = format!("{}: times faster than LLVM's runtime (log scale)", self.title);
        writeln!(svg, "<text x='20' y='{}' font-weight='bold'>{title}</text>", top + 24)?;
        for power in low.ceil() as i32..=high.floor() as i32 {
            let x = x_of(power.into());
            let (y, label) = (bottom + 16, self.step.powi(power));
            writeln!(svg, "<path d='M{x:.1} {}V{bottom}' stroke='#ccc'/>", first - 6)?;
            writeln!(svg, "<text x='{x:.1}' y='{y}' text-anchor='middle'>{label}</text>")?;
        }
        for (index, (&(name, ratio), power)) in self.bars.iter().zip(powers()).enumerate() {
            let (y, x) = (first + index * BAR_PITCH, x_of(power.min(0.0)));
            let width = x_of(power.max(0.0)) - x;
            let (weight, fill) =
                if name == MEAN { ("bold", "#d9791f") } else { ("normal", "#2a6fb0") };
            let text = format!("<text y='{}' font-weight='{weight}'", y + 12);
            let name = name.replace('&', "&amp;").replace('<', "&lt;");
            let digits = usize::from(ratio < 100.0) + usize::from(ratio < 10.0);
            writeln!(svg, "{text} x='{}' text-anchor='end'>{name}</text>", LEFT - 10.0)?;
            writeln!(
                svg,
                "<rect x='{x:.1}' y='{y}' width='{width:.1}' height='16' fill='{fill}'/>"
            )?;
            writeln!(svg, "{text} x='{:.1}'>{ratio:.digits$}</text>", x + width + 6.0)?;
        }
        Ok(bottom + 30)
    }
}
