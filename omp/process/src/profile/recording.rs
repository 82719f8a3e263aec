//! Follows each construct from its beginning to its end, and adds it to the totals and the
//! timeline.

use std::collections::HashMap;
use std::ops;
use std::time::Duration;

use offramp_core::hal::Direction;
use offramp_omp::Item;
use offramp_omp::observe::{Activity, Launched, Range, Site};

use super::labels::{ConstructLabel, Interned};
use super::totals::{ConstructRecord, Extent, Totals, Variable};
use super::trace::{Span, Trace, Track};
use crate::thread;

/// Copies that are issued together are one span of the timeline, which names this many variables.
const NAMES_SHOWN: usize = 8;

/// Reads the monotonic clock. All processes on a machine share it, so their timelines line up.
pub(super) fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn this_thread() -> Track {
    Track::Thread(thread::current_id() as u32)
}

/// The row of the timeline for the site's copies and kernels. A track has only one construct or
/// routine at a time, so it also identifies that construct.
fn track_of(site: &Site) -> Track {
    match site.activity {
        Activity::Routine => this_thread(),
        _ => Track::Stream { device: site.device, stream: site.stream },
    }
}

/// A range that has been copied.
pub(super) struct CopiedRange {
    pub(super) range: Range,
    pub(super) name: Interned,
    /// A hash of the host's bytes, if sending them twice would count as waste.
    pub(super) hash: Option<u64>,
}

/// A construct or routine that has begun and not ended.
struct OpenConstruct {
    record: ConstructRecord,
    thread: Track,
    began: Duration,
    /// When its latest copy or kernel began.
    step_began: Duration,
    /// For `target update`, the host ranges of its contiguous items. Its other copies are strided.
    contiguous: Vec<ops::Range<usize>>,
}

/// Everything that the profiler has recorded for one process.
pub(super) struct Recording {
    open: HashMap<Track, OpenConstruct>,
    pub(super) totals: Totals,
    pub(super) trace: Option<Trace>,
}

impl Recording {
    pub(super) fn new(trace: Option<Trace>) -> Self {
        Self { open: HashMap::new(), totals: Totals::default(), trace }
    }

    pub(super) fn begin(&mut self, site: &Site, construct: ConstructLabel, items: &[Item]) {
        let updated = if site.activity == Activity::Update { items } else { &[] };
        let contiguous =
            updated.iter().map(|it| it.begin..it.begin.saturating_add(it.size)).collect();
        let record = ConstructRecord::at(construct);
        let thread = this_thread();
        let began = now();
        let open = OpenConstruct { record, thread, began, step_began: began, contiguous };
        self.open.insert(track_of(site), open);
    }

    pub(super) fn end(&mut self, site: &Site, ended: Duration) {
        let Some(OpenConstruct { record, thread, began, .. }) = self.open.remove(&track_of(site))
        else {
            return;
        };
        if let Some(trace) = self.trace.as_mut().filter(|_| site.activity != Activity::Routine) {
            trace.add(&Span {
                track: thread,
                category: "construct",
                name: &record.construct,
                time: [began, ended],
                numbers: &[("device", site.device as u64), ("stream", site.stream.into())],
                texts: &[],
            });
        }
        self.totals.add(record);
    }

    pub(super) fn label(&self, site: &Site) -> ConstructLabel {
        self.open.get(&track_of(site)).map(|open| open.record.construct).unwrap_or_default()
    }

    /// Whether the site's copy of `range` is known not to be strided.
    pub(super) fn is_contiguous(&self, site: &Site, range: &Range) -> bool {
        let listed =
            |open: &OpenConstruct| open.contiguous.iter().any(|it| it.contains(&range.host));
        site.activity != Activity::Update || self.open.get(&track_of(site)).is_some_and(listed)
    }

    /// Notes that a copy or a kernel is about to be issued. A kernel gives the construct a new
    /// label.
    pub(super) fn begin_step(&mut self, site: &Site, new_label: Option<ConstructLabel>) {
        if let Some(open) = self.open.get_mut(&track_of(site)) {
            open.record.construct = new_label.unwrap_or(open.record.construct);
            open.step_began = now();
        }
    }

    pub(super) fn kernel_ran(&mut self, site: &Site, kernel: &Launched<'_>, ended: Duration) {
        let track = track_of(site);
        let Some(OpenConstruct { record, step_began, .. }) = self.open.get_mut(&track) else {
            return;
        };
        record.cost.kernel_time += ended.saturating_sub(*step_began);
        if let Some(trace) = &mut self.trace {
            let count = |shape: [u32; 3]| shape.into_iter().map(u64::from).product();
            let teams = count(kernel.geometry.teams);
            let threads = count(kernel.geometry.threads);
            trace.add(&Span {
                track,
                category: "kernel",
                name: &record.construct,
                time: [*step_began, ended],
                numbers: &[("teams", teams), ("threads", threads)],
                texts: &[("symbol", &kernel.name), ("mode", &kernel.mode)],
            });
        }
    }

    pub(super) fn copied(
        &mut self,
        site: &Site,
        direction: Direction,
        ranges: &[CopiedRange],
        ended: Duration,
    ) {
        let track = track_of(site);
        let Some(OpenConstruct { record, step_began, .. }) = self.open.get_mut(&track) else {
            return;
        };
        let bytes = ranges.iter().map(|it| it.range.size as u64).sum();
        let (total, name) = match direction {
            Direction::Upload => (&mut record.cost.bytes_to, "to device"),
            Direction::Download => (&mut record.cost.bytes_from, "from device"),
            _ => (&mut record.cost.bytes_to, "device to device"),
        };
        *total += bytes;
        record.cost.copy_time += ended.saturating_sub(*step_began);
        for CopiedRange { range, name, hash } in ranges {
            if let Some(hash) = *hash {
                let extent = Extent::new(site.device, range);
                let variable = Variable::new(name, range.size);
                self.totals.copied(record, direction, extent, variable, hash);
            }
        }
        if let Some(trace) = &mut self.trace {
            let names = ranges.iter().map(|it| it.name).filter(|name| !name.is_empty());
            let variables = Vec::from_iter(names.take(NAMES_SHOWN)).join(", ");
            trace.add(&Span {
                track,
                category: "copy",
                name: &name,
                time: [*step_began, ended],
                numbers: &[
                    ("bytes", bytes),
                    ("items", ranges.len() as u64),
                    ("device", site.device as u64),
                ],
                texts: &[("variables", &variables)],
            });
        }
    }

    pub(super) fn mapped(&mut self, site: &Site, range: &Range, name: Interned) {
        if let Some(OpenConstruct { record, .. }) = self.open.get_mut(&track_of(site)) {
            self.totals.mapped(
                record,
                Extent::new(site.device, range),
                Variable::new(name, range.size),
            );
        }
    }

    pub(super) fn unmapped(&mut self, site: &Site, range: &Range) {
        self.totals.origins.remove(&Extent::new(site.device, range));
    }
}
