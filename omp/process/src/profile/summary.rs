//! The figures of the report. The tables show these, and the JSON has them under the same names.
//!
//! Times are in seconds. Constructs with the same label share a row, whatever their device.

use std::cmp::Ordering;

use offramp_core::hal::DeviceInfo;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::costs::ClassCost;
use super::labels::{ConstructLabel, Interned};
use super::record::{ConstructId, Work};
use super::recording::Recording;
use super::waste::{Charge, Kind, Variable};

/// A construct that repeats a mapping only once is probably not in a loop, and is not reported.
const FEWEST_REMAPPINGS: u64 = 2;

#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub(super) program: String,
    pub(super) process: u32,
    pub(super) rank: Option<u32>,
    /// The signal that is ending the process.
    pub(super) signal: Option<&'static str>,
    pub(super) time: Times,
    /// How long the start-up took on offramp's own thread, which is no part of `time`.
    pub(super) background_start_up_seconds: f64,
    pub(super) devices: Vec<DeviceRow>,
    pub(super) constructs: Vec<ConstructRow>,
    pub(super) kernels: Vec<KernelRow>,
    pub(super) copies: Vec<CopyRow>,
    pub(super) waste: Vec<WasteRow>,
    #[serde(skip)]
    pub(super) lacks_lines: bool,
}

/// `wall` is the sum of the others, less `overlap`.
#[derive(Default, Serialize)]
pub(super) struct Times {
    pub(super) wall: f64,
    pub(super) start_up: f64,
    pub(super) allocation: f64,
    pub(super) kernels: f64,
    pub(super) copies: f64,
    pub(super) hashing: f64,
    pub(super) rest_of_constructs: f64,
    pub(super) idle_between_constructs: f64,
    pub(super) before_first_construct: f64,
    pub(super) after_last_construct: f64,
    pub(super) overlap: f64,
}

#[derive(Serialize)]
pub(super) struct DeviceRow {
    pub(super) number: usize,
    pub(super) name: String,
    pub(super) memory_bytes: u64,
    pub(super) peak_bytes: u64,
    pub(super) peak_at: Option<String>,
}

#[derive(Clone, Default, Serialize)]
pub(super) struct ConstructRow {
    pub(super) construct: String,
    pub(super) calls: u64,
    pub(super) elapsed_seconds: f64,
    pub(super) kernel_seconds: f64,
    pub(super) copy_seconds: f64,
    pub(super) allocation_seconds: f64,
    pub(super) bytes_to_device: u64,
    pub(super) bytes_from_device: u64,
}

#[derive(Default, Serialize)]
pub(super) struct KernelRow {
    pub(super) construct: String,
    pub(super) symbol: Interned,
    pub(super) calls: u64,
    pub(super) timed_calls: u64,
    pub(super) seconds: f64,
    /// Its part of the time of all kernels.
    pub(super) share: f64,
    pub(super) mean_seconds: f64,
    pub(super) least_seconds: f64,
    pub(super) most_seconds: f64,
    pub(super) teams: Option<u64>,
    pub(super) threads: Option<u64>,
    pub(super) registers: Option<u32>,
    pub(super) occupancy: Option<f64>,
}

#[derive(Default, Serialize)]
pub(super) struct CopyRow {
    pub(super) construct: String,
    pub(super) direction: &'static str,
    pub(super) variables: Vec<Interned>,
    pub(super) has_more_variables: bool,
    pub(super) calls: u64,
    pub(super) timed_calls: u64,
    pub(super) bytes: u64,
    pub(super) seconds: f64,
    pub(super) gigabytes_per_second: Option<f64>,
}

#[derive(Default, Serialize)]
pub(super) struct WasteRow {
    pub(super) kind: &'static str,
    pub(super) construct: String,
    pub(super) variable: String,
    pub(super) times: u64,
    pub(super) bytes: u64,
    pub(super) seconds: f64,
}

pub(super) fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::RepeatedUpload => "repeated_upload",
        Kind::RepeatedDownload => "repeated_download",
        Kind::OverwrittenUpload => "overwritten_upload",
        Kind::UnusedUpload => "unused_upload",
        Kind::UnusedAllocation => "unused_allocation",
        Kind::RepeatedMapping => "repeated_mapping",
        Kind::MappedAtExit => "mapped_at_exit",
    }
}

/// The positions of `keys`, with the most seconds first, and then the most bytes.
fn ranking(keys: &[(f64, u64, &str)]) -> Vec<usize> {
    let compare = |&a: &usize, &b: &usize| -> Ordering {
        let (a, b) = (keys[a], keys[b]);
        b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)).then(a.2.cmp(b.2))
    };
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_unstable_by(compare);
    order
}

/// Sorts rows by their [`ranking`]. All the tables share that one copy of the sort's code.
fn rank<T: Default>(rows: &mut Vec<T>, key: fn(&T) -> (f64, u64, &str)) {
    let order = ranking(&Vec::from_iter(rows.iter().map(key)));
    *rows = order.into_iter().map(|index| std::mem::take(&mut rows[index])).collect();
}

/// The name of each construct that is the `first` with its label. Different kernels can have the
/// same short name, and those after the first get a number.
fn distinct_names(recording: &Recording, first: &[ConstructId]) -> Vec<String> {
    let mut seen = FxHashMap::<String, u32>::default();
    let mut names = vec![String::new(); first.len()];
    for (id, cost) in recording.constructs.iter().enumerate() {
        if first[id] as usize == id {
            let name = cost.label.to_string();
            let count = *seen.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
            names[id] = if count == 1 { name } else { format!("{name} #{count}") };
        }
    }
    names
}

impl Summary {
    /// Fills in all but the process's identity. `wall` is what closing its wall time returned.
    pub(super) fn new(recording: &Recording, wall: f64, devices: &[(usize, DeviceInfo)]) -> Self {
        let mut summary = Self::default();
        // For each construct, the first one that has its label.
        let mut firsts = FxHashMap::<ConstructLabel, ConstructId>::default();
        let ids = (0..).zip(&recording.constructs);
        let first = Vec::from_iter(ids.map(|(id, it)| *firsts.entry(it.label).or_insert(id)));
        let names = distinct_names(recording, &first);
        let label = |id: ConstructId| &names[first[id as usize] as usize];

        let mut rows = vec![ConstructRow::default(); first.len()];
        for (cost, &first) in recording.constructs.iter().zip(&first) {
            let row = &mut rows[first as usize];
            row.construct = label(first).clone();
            row.calls += cost.calls;
            row.elapsed_seconds += cost.elapsed.as_secs_f64();
            row.allocation_seconds += cost.allocation_time.as_secs_f64();
            summary.time.allocation += cost.allocation_time.as_secs_f64();
            summary.lacks_lines |= cost.label.lacks_line;
        }
        let mut groups = FxHashMap::<(ConstructId, Work), Vec<&ClassCost>>::default();
        for cost in &recording.classes {
            let Some(&first) = first.get(cost.class.construct as usize) else { continue };
            let work = if cost.is_read_ahead() { Work::Download } else { cost.class.work };
            groups.entry((first, work)).or_default().push(cost);
        }
        for (&(first, work), classes) in &groups {
            summary.add_steps(&mut rows[first as usize], work, classes);
        }
        summary.constructs = rows.into_iter().filter(|row| row.calls > 0).collect();

        let seconds_of = |&(construct, work, bytes): &Charge| {
            let cost = &recording.constructs[construct as usize];
            let (seconds, all_bytes) = match work {
                None => (cost.allocation_time.as_secs_f64(), cost.allocation_bytes),
                Some(work) => {
                    groups.get(&(first[construct as usize], work)).map_or((0.0, 0), |it| sums(it))
                }
            };
            seconds * bytes as f64 / all_bytes.max(1) as f64
        };
        let mut waste = FxHashMap::<_, WasteRow>::default();
        for (&(kind, (construct, variable)), finding) in &recording.waste.findings.0 {
            let row = waste.entry((kind, (first[construct as usize], variable))).or_default();
            row.kind = kind_name(kind);
            row.construct = label(construct).clone();
            row.variable = match variable {
                Variable::Named(name) => name.into(),
                Variable::Unnamed(bytes) => format!("an item of {bytes} bytes"),
            };
            row.times += finding.times;
            row.bytes += finding.bytes;
            row.seconds += finding.charges.iter().map(seconds_of).sum::<f64>();
        }
        waste.retain(|&(kind, _), row| {
            kind != Kind::RepeatedMapping || row.times >= FEWEST_REMAPPINGS
        });
        summary.waste = waste.into_values().collect();

        for (number, info) in devices {
            let memory = recording.waste.devices.get(*number);
            let (peak_bytes, at) = memory.map_or((0, 0), |it| (it.peak, it.near_peak.1));
            summary.devices.push(DeviceRow {
                number: *number,
                name: info.name.clone(),
                memory_bytes: info.memory_bytes,
                peak_bytes,
                peak_at: (peak_bytes > 0).then(|| label(at).clone()),
            });
        }
        summary.add_times(recording, wall);
        rank(&mut summary.constructs, |it| {
            (it.elapsed_seconds.max(it.kernel_seconds + it.copy_seconds), it.calls, &it.construct)
        });
        rank(&mut summary.kernels, |it| (it.seconds, it.calls, &it.construct));
        rank(&mut summary.copies, |it| (it.seconds, it.bytes, &it.construct));
        rank(&mut summary.waste, |it| (it.seconds, it.bytes, &it.variable));
        summary
    }

    /// Adds the row for a construct's kernel, or for its copies in one direction.
    fn add_steps(&mut self, row: &mut ConstructRow, work: Work, classes: &[&ClassCost]) {
        let construct = row.construct.clone();
        let (seconds, units) = sums(classes);
        let calls = classes.iter().filter(|it| !it.is_read_ahead()).map(|it| it.all.steps).sum();
        // Where results are read ahead, that is what takes the time.
        let reads_ahead = classes.iter().any(|it| it.is_read_ahead());
        let measured = classes.iter().filter(|it| it.is_read_ahead() == reads_ahead);
        let timed_calls = measured.map(|it| it.timed.steps).sum();
        if work != Work::Kernel {
            row.copy_seconds += seconds;
            self.time.copies += seconds;
            *if work == Work::Download {
                &mut row.bytes_from_device
            } else {
                &mut row.bytes_to_device
            } += units;
            let mut variables = Vec::new();
            for name in classes.iter().flat_map(|it| &it.variables) {
                variables.extend((!variables.contains(name)).then_some(*name));
            }
            let gigabytes_per_second = (seconds > 0.0).then(|| units as f64 / seconds / 1e9);
            let direction = work.name();
            return self.copies.push(CopyRow {
                construct,
                direction,
                variables,
                has_more_variables: classes.iter().any(|it| it.has_more_variables),
                calls,
                timed_calls,
                bytes: units,
                seconds,
                gigabytes_per_second,
            });
        }
        row.kernel_seconds += seconds;
        self.time.kernels += seconds;
        let costliest = classes.iter().max_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        let Some(kernel) = costliest.and_then(|it| it.kernel) else { return };
        let most = classes.iter().map(|it| it.most).max().unwrap_or_default();
        let least = classes.iter().map(|it| it.least).fold(most, Ord::min);
        self.kernels.push(KernelRow {
            construct,
            symbol: kernel.symbol,
            calls,
            timed_calls,
            seconds,
            share: 0.0,
            mean_seconds: seconds / calls.max(1) as f64,
            least_seconds: least.as_secs_f64(),
            most_seconds: most.as_secs_f64(),
            teams: kernel.shape.map(|it| it.teams),
            threads: kernel.shape.map(|it| it.threads),
            registers: kernel.registers,
            occupancy: kernel.occupancy,
        });
    }

    fn add_times(&mut self, recording: &Recording, wall: f64) {
        let (time, parts) = (&mut self.time, &recording.wall_time);
        self.background_start_up_seconds = recording.background_start_up.as_secs_f64();
        time.wall = wall;
        time.start_up = parts.start_up.as_secs_f64();
        time.hashing = recording.hashing_time.as_secs_f64();
        time.idle_between_constructs = parts.between.as_secs_f64();
        time.before_first_construct = parts.before_first.as_secs_f64();
        time.after_last_construct = parts.after_last.as_secs_f64();
        let known = time.allocation + time.kernels + time.copies + time.hashing;
        let rest = parts.in_constructs.as_secs_f64() - known;
        time.rest_of_constructs = rest.max(0.0);
        time.overlap = (-rest).max(0.0);
        for row in self.kernels.iter_mut().filter(|_| time.kernels > 0.0) {
            row.share = row.seconds / time.kernels;
        }
    }
}

/// The seconds and the units of some classes together. Bytes that are read ahead count only once.
fn sums(classes: &[&ClassCost]) -> (f64, u64) {
    let units = classes.iter().filter(|it| !it.is_read_ahead()).map(|it| it.all.units).sum();
    (classes.iter().map(|it| it.seconds()).sum(), units)
}

#[cfg(test)]
mod tests {
    use offramp_omp::Source;
    use offramp_omp::observe::{Activity, Site};

    use super::*;
    use crate::profile::record::Record;

    #[test]
    fn kernels_share_a_row_only_if_they_have_the_same_symbol() {
        let mut recording = Recording::default();
        let activity = Activity::Target;
        for symbol in ["first", "second", "first"] {
            let label = ConstructLabel::of(&Site::new(activity, Source::default()), "", 0);
            let label = label.with_kernel(symbol, |_| Some(("apply<...>", 5)));
            recording.add(Record::NewConstruct { device: 0, activity, label });
        }
        recording.constructs.iter_mut().for_each(|it| it.calls = 1);
        let rows = Summary::new(&recording, 1.0, &[]).constructs;
        let rows = Vec::from_iter(rows.iter().map(|it| (it.calls, &*it.construct)));
        let name = "target at line 5 in apply<...>";
        assert_eq!(rows, [(2, name), (1, &format!("{name} #2"))]);
    }
}
