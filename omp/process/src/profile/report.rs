//! The tables that are printed at exit.

use std::cmp::Reverse;
use std::fmt::{self, Display, Write};
use std::time::Duration;

use offramp_omp::Device;
use offramp_omp::observe::Mapping;

use super::labels::{self, ConstructLabel};
use super::totals::{Cost, Extent, Findings, Totals, Variable};

/// The most rows that the table of costs shows, and that each table of findings does.
const MOST_COSTS: usize = 50;
const MOST_FINDINGS: usize = 10;
/// A construct that repeats a mapping only once is probably not in a loop, and is not reported.
const FEWEST_REMAPPINGS: u64 = 2;

/// The mappings that constructs created and never removed. This leaves out `declare target`
/// variables and associated pointers, which have no reference count and are meant to stay.
pub(super) fn live_mappings<'a>(
    totals: &Totals,
    devices: impl Iterator<Item = &'a Device>,
) -> Findings {
    let mut live = Findings::default();
    for device in devices {
        let counted = device.mappings().into_iter().filter(|it| it.references.is_some());
        for Mapping { range, .. } in counted {
            let origin = totals.origins.get(&Extent::new(device.number(), &range)).copied();
            let (construct, variable) = origin.unwrap_or_else(|| {
                (ConstructLabel::default(), Variable::new(labels::variable(range.name), range.size))
            });
            live.add(construct, variable, range.size);
        }
    }
    live
}

/// Writes the rest of the report after its title. `live` has the mappings that are left at exit.
pub(super) fn write_report(out: &mut String, totals: &Totals, live: &Findings) -> fmt::Result {
    if totals.costs.is_empty() {
        return writeln!(out, ": no construct ran on a device");
    }
    writeln!(out, "\n\n    calls  device time   in kernels    to device  from device  construct")?;
    let mut rows = Vec::from_iter(&totals.costs);
    rows.sort_by_key(|&(construct, cost)| (Reverse(cost.device_time()), construct));
    let (shown, rest) = rows.split_at(rows.len().min(MOST_COSTS));
    shown.iter().try_for_each(|&row| write_costs(out, &[row], &printable(row.0)))?;
    if !rest.is_empty() {
        write_costs(out, rest, &format!("{} more constructs", rest.len()))?;
    }
    write_costs(out, &rows, "total")?;

    let heading = "The same unchanged bytes were sent again. Keep them on the device, and update what changes:";
    write_findings(out, heading, "times", &totals.resent, 1)?;
    let heading = "The same data was mapped afresh in a loop. Map it once, around the loop, with target data:";
    write_findings(out, heading, "repeats", &totals.remapped, FEWEST_REMAPPINGS)?;
    write_findings(out, "Still mapped at exit:", "mappings", live, 1)?;
    if totals.costs.keys().any(ConstructLabel::lacks_line) {
        writeln!(out, "\nBuild with -g or -gline-tables-only to see files and variables by name.")?;
    }
    Ok(())
}

/// Writes one line with the sum of `rows`.
fn write_costs(out: &mut String, rows: &[(&ConstructLabel, &Cost)], what: &str) -> fmt::Result {
    let mut cost = Cost::default();
    rows.iter().for_each(|&(_, &row)| cost += row);
    let device = time(cost.device_time());
    let kernel = time(cost.kernel_time);
    let to = size(cost.bytes_to);
    let from = size(cost.bytes_from);
    writeln!(out, "{:>9} {device:>12} {kernel:>12} {to:>12} {from:>12}  {what}", cost.calls)
}

/// Writes one table, with the rows that happened at least `fewest` times. `counted` is the heading
/// of the column that says how often.
fn write_findings(
    out: &mut String,
    heading: &str,
    counted: &str,
    findings: &Findings,
    fewest: u64,
) -> fmt::Result {
    let mut rows = Vec::from_iter(findings.0.iter().filter(|(_, row)| row.times >= fewest));
    if rows.is_empty() {
        return Ok(());
    }
    rows.sort_by_key(|&(key, row)| (Reverse(row.bytes), key));
    writeln!(out, "\n{heading}\n{counted:>9}        bytes  variable")?;
    for ((construct, variable), row) in rows.iter().take(MOST_FINDINGS) {
        let mut what = match variable {
            Variable::Named(name) => printable(name),
            Variable::Unnamed(bytes) => format!("an item of {bytes} bytes"),
        };
        if *construct != ConstructLabel::default() {
            write!(what, ", {}", printable(construct))?;
        }
        writeln!(out, "{:>9} {:>12}  {what}", row.times, size(row.bytes))?;
    }
    match rows.len().saturating_sub(MOST_FINDINGS) {
        0 => Ok(()),
        more => writeln!(out, "{:24}and {more} smaller", ""),
    }
}

fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        0.0 => "-".into(),
        seconds @ ..1e-3 => format!("{:.1} us", seconds * 1e6),
        seconds @ ..1.0 => format!("{:.2} ms", seconds * 1e3),
        seconds => format!("{seconds:.3} s"),
    }
}

fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().map(|bits| bits / 10) {
        None => "-".into(),
        Some(0) => format!("{bytes} B"),
        Some(unit) => {
            format!("{:.1} {}", bytes as f64 / (1u64 << (unit * 10)) as f64, UNITS[unit as usize])
        }
    }
}

/// Text from the program with its control characters escaped, so that a terminal does not act on
/// them.
pub(super) fn printable(text: &dyn Display) -> String {
    let escape = |letter: char| match letter.is_control() {
        true => letter.escape_default().collect(),
        false => String::from(letter),
    };
    text.to_string().chars().map(escape).collect()
}
