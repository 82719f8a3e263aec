//! The tables that are printed at exit.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter, Write};
use std::time::Duration;

use offramp_omp::Device;

use super::labels::{self, ConstructLabel};
use super::totals::{Cost, Extent, Findings, Totals, Variable};

const MOST_COSTS: usize = 50;
const MOST_FINDINGS: usize = 10;
/// A construct that repeats a mapping only once is probably not in a loop, and is not reported.
const FEWEST_REMAPPINGS: u64 = 2;

/// Displays as the whole report.
pub(super) struct Report<'a> {
    pub(super) title: String,
    pub(super) totals: &'a Totals,
    pub(super) live: Findings,
}

/// The mappings that constructs created and never removed. This leaves out `declare target`
/// variables and associated pointers, which have no reference count and are meant to stay.
pub(super) fn live_mappings<'a>(
    totals: &Totals,
    devices: impl Iterator<Item = &'a Device>,
) -> Findings {
    let mut live = Findings::default();
    for device in devices {
        for range in
            device.mappings().iter().filter(|it| it.references.is_some()).map(|it| it.range)
        {
            let origin = totals.origins.get(&Extent::new(device.number(), &range)).copied();
            let (construct, variable) = origin.unwrap_or_else(|| {
                (ConstructLabel::default(), Variable::new(labels::variable(range.name), range.size))
            });
            live.add(construct, variable, range.size);
        }
    }
    live
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Totals { costs, resent, remapped, .. } = self.totals;
        if costs.is_empty() {
            return writeln!(f, "{}: no construct ran on a device", self.title);
        }
        writeln!(f, "{}\n", self.title)?;
        writeln!(f, "    calls  device time   in kernels    to device  from device  construct")?;
        let mut rows = Vec::from_iter(costs);
        rows.sort_by_key(|&(construct, cost)| (Reverse(cost.device_time()), construct));
        let sum = |rows: &[(&ConstructLabel, &Cost)]| {
            let mut sum = Cost::default();
            rows.iter().for_each(|&(_, &cost)| sum += cost);
            sum
        };
        let (shown, rest) = rows.split_at(rows.len().min(MOST_COSTS));
        shown
            .iter()
            .try_for_each(|(construct, cost)| write_cost(f, cost, &Printable(construct)))?;
        if !rest.is_empty() {
            write_cost(f, &sum(rest), &format_args!("{} more constructs", rest.len()))?;
        }
        write_cost(f, &sum(&rows), &"total")?;

        let heading = "The same unchanged bytes were sent again. Keep them on the device, and update what changes:";
        write_findings(f, heading, "times", resent, 1)?;
        let heading = "The same data was mapped afresh in a loop. Map it once, around the loop, with target data:";
        write_findings(f, heading, "repeats", remapped, FEWEST_REMAPPINGS)?;
        write_findings(f, "Still mapped at exit:", "mappings", &self.live, 1)?;
        if costs.keys().any(ConstructLabel::lacks_line) {
            writeln!(
                f,
                "\nBuild with -g or -gline-tables-only to see files and variables by name."
            )?;
        }
        Ok(())
    }
}

fn write_cost(f: &mut Formatter<'_>, cost: &Cost, what: &dyn Display) -> fmt::Result {
    let device = time(cost.device_time());
    let kernel = time(cost.kernel_time);
    let calls = cost.calls;
    let to = size(cost.bytes_to);
    let from = size(cost.bytes_from);
    writeln!(f, "{calls:>9} {device:>12} {kernel:>12} {to:>12} {from:>12}  {what}")
}

/// Writes one table, with the rows that happened at least `fewest` times. `counted` is the heading
/// of the column that says how often.
fn write_findings(
    f: &mut Formatter<'_>,
    heading: &str,
    counted: &str,
    findings: &Findings,
    fewest: u64,
) -> fmt::Result {
    let mut rows =
        Vec::from_iter(findings.0.iter().filter(|(_, occurrences)| occurrences.times >= fewest));
    if rows.is_empty() {
        return Ok(());
    }
    rows.sort_by_key(|&(key, occurrences)| (Reverse(occurrences.bytes), key));
    writeln!(f, "\n{heading}\n{counted:>9}        bytes  variable")?;
    for ((construct, variable), occurrences) in rows.iter().take(MOST_FINDINGS) {
        write!(f, "{:>9} {:>12}  ", occurrences.times, size(occurrences.bytes))?;
        match variable {
            Variable::Named(name) => write!(f, "{}", Printable(name))?,
            Variable::Unnamed(bytes) => write!(f, "an item of {bytes} bytes")?,
        }
        if *construct != ConstructLabel::default() {
            write!(f, ", {}", Printable(construct))?;
        }
        writeln!(f)?;
    }
    match rows.len().saturating_sub(MOST_FINDINGS) {
        0 => Ok(()),
        more => writeln!(f, "{:24}and {more} smaller", ""),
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

/// Displays text from the program with its control characters escaped, so that a terminal does not
/// act on them.
pub(super) struct Printable<T>(pub(super) T);

impl<T: Display> Display for Printable<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|letter| match letter.is_control() {
            true => letter.escape_default().fmt(f),
            false => f.write_char(letter),
        })
    }
}
