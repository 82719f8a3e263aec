//! The report as tables.

use std::fmt::{self, Write};

use super::summary::{ConstructRow, Summary, Times, kind_name};
use super::waste::Kind;
use crate::names::printable;

/// The most rows that each table shows. The JSON has them all.
const MOST_CONSTRUCTS: usize = 50;
const MOST_KERNELS: usize = 20;
const MOST_COPIES: usize = 10;
const MOST_FINDINGS: usize = 10;
/// Waste of fewer bytes than this in the whole run is only in the JSON.
const LEAST_WASTE: u64 = 1024;

/// Each kind of waste, with its table's heading and that of the column which says how often.
#[rustfmt::skip]
const FINDINGS: [(Kind, &str, &str); 7] = [
    (Kind::RepeatedUpload, "times",
     "The same unchanged bytes were sent again. Keep them on the device, and update what changes:"),
    (Kind::RepeatedDownload, "times",
     "Unchanged bytes were copied back. Map them with 'to', or copy them back only when they change:"),
    (Kind::OverwrittenUpload, "times",
     "Uploads were overwritten before a kernel could use them. Drop them, or map with 'alloc':"),
    (Kind::UnusedUpload, "times",
     "Uploads were never used: no later region was given them. Drop them:"),
    (Kind::UnusedAllocation, "times",
     "Device memory was never used by a region. Drop it, unless CUDA or HIP code uses it:"),
    (Kind::RepeatedMapping, "repeats",
     "The same data was mapped afresh in a loop. Map it once, around the loop, with target data:"),
    (Kind::MappedAtExit, "mappings", "Still mapped at exit:"),
];

/// Writes the rest of the report after its title.
pub(super) fn write_report(out: &mut String, summary: &Summary) -> fmt::Result {
    if let Some(signal) = summary.signal {
        write!(out, ", ended by {signal}")?;
    }
    if summary.constructs.is_empty() && summary.waste.is_empty() {
        return writeln!(out, ": no construct ran on a device");
    }
    write_times(out, &summary.time)?;
    if summary.background_start_up_seconds > 0.0 {
        let took = time(summary.background_start_up_seconds);
        writeln!(out, "\nThe start-up took {took} on a thread of its own, beside the program.")?;
    }
    for device in &summary.devices {
        let Some(construct) = &device.peak_at else { continue };
        let (number, name) = (device.number, printable(&device.name));
        let (peak, all) = (size(device.peak_bytes), size(device.memory_bytes));
        let construct = shown(construct);
        writeln!(
            out,
            "\nPeak data on device {number} ({name}): {peak} of {all}, reached by {construct}."
        )?;
    }
    write_constructs(out, &summary.constructs)?;
    write_kernels(out, summary)?;
    write_copies(out, summary)?;
    let is_sampled = summary.kernels.iter().any(|it| it.timed_calls < it.calls)
        || summary.copies.iter().any(|it| it.timed_calls < it.calls);
    if is_sampled && summary.signal.is_none() {
        let remedy = "OFFRAMP_PROFILE_SAMPLING=off times them all";
        writeln!(
            out,
            "\nCalls that were not timed count as the mean of a random sample; {remedy}."
        )?;
    }
    FINDINGS.iter().try_for_each(|table| write_findings(out, summary, table))?;
    if summary.lacks_lines {
        let flags = "-gline-tables-only (for flang, -gline-directives-only)";
        writeln!(out, "\nBuild with {flags} to see files and variables by name.")?;
    }
    Ok(())
}

fn write_times(out: &mut String, times: &Times) -> fmt::Result {
    writeln!(out, "\n\n        time   share  spent on")?;
    for (seconds, what) in [
        (times.start_up, "waiting for the driver and the device to start"),
        (times.allocation, "allocating and freeing"),
        (times.kernels, "kernels"),
        (times.copies, "copies"),
        (times.hashing, "the profiler's hashing of large copies"),
        (times.rest_of_constructs, "the rest of constructs: mapping, launching and waiting"),
        (-times.overlap, "counted twice: work that overlapped, or the error of a sample"),
        (
            times.idle_between_constructs,
            "the host between constructs, with no OpenMP work on the device",
        ),
        (times.before_first_construct, "the host before the first construct"),
        (times.after_last_construct, "the host after the last construct"),
        (times.wall, "wall time"),
    ] {
        if seconds != 0.0 {
            writeln!(out, "{:>12} {:>7}  {what}", time(seconds), percent(seconds / times.wall))?;
        }
    }
    Ok(())
}

fn write_constructs(out: &mut String, rows: &[ConstructRow]) -> fmt::Result {
    const HEADING: &str =
        "    calls      elapsed   in kernels    in copies    to device  from device  construct";
    writeln!(out, "\n{HEADING}")?;
    let (first, rest) = rows.split_at(rows.len().min(MOST_CONSTRUCTS));
    first.chunks(1).try_for_each(|row| write_sum(out, row, &shown(&row[0].construct)))?;
    if !rest.is_empty() {
        write_sum(out, rest, &format!("{} more constructs", rest.len()))?;
    }
    write_sum(out, rows, "total")
}

/// Writes one line with the sum of `rows`.
fn write_sum(out: &mut String, rows: &[ConstructRow], what: &str) -> fmt::Result {
    let calls: u64 = rows.iter().map(|it| it.calls).sum();
    let elapsed = time(rows.iter().map(|it| it.elapsed_seconds).sum());
    let copy = time(rows.iter().map(|it| it.copy_seconds).sum());
    let kernel = time(rows.iter().map(|it| it.kernel_seconds).sum());
    let to = size(rows.iter().map(|it| it.bytes_to_device).sum());
    let from = size(rows.iter().map(|it| it.bytes_from_device).sum());
    writeln!(out, "{calls:>9} {elapsed:>12} {kernel:>12} {copy:>12} {to:>12} {from:>12}  {what}")
}

fn write_kernels(out: &mut String, summary: &Summary) -> fmt::Result {
    const HEADING: &str = "  share    calls    timed       mean      least       most    teams  \
                           threads  registers  occupancy  kernel";
    if !summary.kernels.is_empty() {
        writeln!(out, "\n{HEADING}")?;
    }
    for row in summary.kernels.iter().take(MOST_KERNELS) {
        write!(out, "{:>7} {:>8} {:>8}", percent(row.share), row.calls, row.timed_calls)?;
        for seconds in [row.mean_seconds, row.least_seconds, row.most_seconds] {
            write!(out, " {:>10}", time(seconds))?;
        }
        let [teams, threads, registers] = [row.teams, row.threads, row.registers.map(u64::from)]
            .map(|count| count.map_or("-".into(), |count| count.to_string()));
        let occupancy = row.occupancy.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
        write!(out, " {teams:>8} {threads:>8} {registers:>10} {occupancy:>10}")?;
        writeln!(out, "  {}", shown(&row.construct).trim_start_matches("target at "))?;
    }
    write_rest(out, summary.kernels.len(), MOST_KERNELS)
}

fn write_copies(out: &mut String, summary: &Summary) -> fmt::Result {
    if !summary.copies.is_empty() {
        writeln!(
            out,
            "\n    calls    timed        bytes       time     GB/s  direction    variables"
        )?;
    }
    for row in summary.copies.iter().take(MOST_COPIES) {
        let rate = match row.gigabytes_per_second {
            None => "-".into(),
            Some(..0.01) => "<0.01".into(),
            Some(rate) => format!("{rate:.2}"),
        };
        let (bytes, time) = (size(row.bytes), time(row.seconds));
        write!(out, "{:>9} {:>8} {bytes:>12} {time:>10} {rate:>8}", row.calls, row.timed_calls)?;
        let mut variables = printable(&row.variables.join(", "));
        if !variables.is_empty() {
            variables += if row.has_more_variables { " and more, " } else { ", " };
        }
        writeln!(out, "  {:<11}  {variables}{}", row.direction, shown(&row.construct))?;
    }
    write_rest(out, summary.copies.len(), MOST_COPIES)
}

fn write_findings(
    out: &mut String,
    summary: &Summary,
    &(kind, counted, heading): &(Kind, &str, &str),
) -> fmt::Result {
    let rows = summary.waste.iter().filter(|it| it.kind == kind_name(kind));
    let rows =
        Vec::from_iter(rows.filter(|it| kind == Kind::MappedAtExit || it.bytes >= LEAST_WASTE));
    let cost = |text: &str| {
        if kind == Kind::MappedAtExit { String::new() } else { format!(" {text:>10}") }
    };
    if !rows.is_empty() {
        writeln!(out, "\n{heading}\n{counted:>9}        bytes{}  variable", cost("cost"))?;
    }
    for row in rows.iter().take(MOST_FINDINGS) {
        let what = format!("{}, {}", printable(&row.variable), shown(&row.construct));
        let cost = cost(&time(row.seconds));
        writeln!(out, "{:>9} {:>12}{cost}  {what}", row.times, size(row.bytes))?;
    }
    write_rest(out, rows.len(), MOST_FINDINGS)?;
    if rows.len() > 1 {
        let times: u64 = rows.iter().map(|it| it.times).sum();
        let bytes = size(rows.iter().map(|it| it.bytes).sum());
        let cost = cost(&time(rows.iter().map(|it| it.seconds).sum()));
        writeln!(out, "{times:>9} {bytes:>12}{cost}  total")?;
    }
    Ok(())
}

/// A construct's name without its file's folders.
fn shown(construct: &str) -> String {
    let (kind, place) = construct.split_once(" at ").unwrap_or_default();
    let file = place.split(" in ").next().unwrap_or_default();
    let folders = file.rfind('/').map_or(0, |last| last + 1);
    printable(&format_args!("{kind} at {}", &place[folders..]))
}

fn write_rest(out: &mut String, rows: usize, shown: usize) -> fmt::Result {
    match rows.saturating_sub(shown) {
        0 => Ok(()),
        more => writeln!(out, "    and {more} smaller"),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn time(seconds: f64) -> String {
    match seconds.abs() {
        0.0 => "-".into(),
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.3} s"),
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
