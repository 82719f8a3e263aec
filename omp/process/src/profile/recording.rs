//! Follows each construct from its beginning to its end, and adds it to the totals and the
//! timeline.

use std::collections::HashMap;
use std::ops;
use std::time::Duration;

use offramp_core::hal::Direction;
use offramp_omp::Item;
use offramp_omp::observe::{Activity, Launched, Range, Site};

use super::bounded_map::BoundedMap;
use super::labels::{ConstructLabel, Interned};
use super::totals::{Cost, Extent, LARGEST_SCALAR, Totals, Variable};
use super::trace::{Properties, Trace, Track, json};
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

/// The row of the timeline for the site's copies and kernels. A track has only one construct or
/// routine at a time, so it also identifies that construct.
fn track_of(site: &Site) -> Track {
    match site.activity {
        Activity::Routine => Track::Thread(thread::current_id()),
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

/// A construct or routine that has begun and not ended. It is added to the totals only at its end,
/// because its label is not final until its kernel is known.
#[derive(Default)]
struct OpenConstruct {
    label: ConstructLabel,
    cost: Cost,
    /// The thread on which it began.
    thread: u32,
    began: Duration,
    /// When its latest copy or kernel began.
    step_began: Duration,
    /// For `target update`, the host ranges of its contiguous items. Its other copies are strided.
    contiguous: Vec<ops::Range<usize>>,
    /// Its uploads of unchanged bytes, each with its size.
    resent: Vec<(Variable, usize)>,
    /// The mappings that it has created, except those of scalars.
    mapped: Vec<(Variable, Extent)>,
}

/// Everything that the profiler has recorded for one process.
#[derive(Default)]
pub(super) struct Recording {
    open: HashMap<Track, OpenConstruct>,
    /// A hash of the bytes that were last copied, in either direction.
    contents: BoundedMap<Extent, u64>,
    mapped_before: BoundedMap<(ConstructLabel, Extent), ()>,
    pub(super) totals: Totals,
    pub(super) trace: Option<Trace>,
}

impl Recording {
    pub(super) fn new(trace: Option<Trace>) -> Self {
        Self { trace, ..Self::default() }
    }

    pub(super) fn begin(&mut self, site: &Site, label: ConstructLabel, items: &[Item]) {
        let mut open = OpenConstruct { label, thread: thread::current_id(), ..Default::default() };
        if site.activity == Activity::Update {
            open.contiguous
                .extend(items.iter().map(|it| it.begin..it.begin.saturating_add(it.size)));
        }
        open.began = now();
        open.step_began = open.began;
        self.open.insert(track_of(site), open);
    }

    pub(super) fn end(&mut self, site: &Site, ended: Duration) {
        let Some(open) = self.open.remove(&track_of(site)) else { return };
        let OpenConstruct { label, cost, thread, began, .. } = open;
        if let Some(trace) = self.trace.as_mut().filter(|_| site.activity != Activity::Routine) {
            let properties: &Properties = &[("device", &site.device), ("stream", &site.stream)];
            trace.add(Track::Thread(thread), "construct", &label, began..ended, properties);
        }
        *self.totals.costs.entry(label).or_default() += Cost { calls: 1, ..cost };
        for (variable, bytes) in open.resent {
            self.totals.resent.add(label, variable, bytes);
        }
        for (variable, extent) in open.mapped {
            if self.mapped_before.replace((label, extent), ()).is_some() {
                self.totals.remapped.add(label, variable, extent.size);
            }
        }
    }

    pub(super) fn label(&self, site: &Site) -> ConstructLabel {
        self.open.get(&track_of(site)).map(|open| open.label).unwrap_or_default()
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
            open.label = new_label.unwrap_or(open.label);
            open.step_began = now();
        }
    }

    pub(super) fn kernel_ran(&mut self, site: &Site, kernel: &Launched<'_>, ended: Duration) {
        let track = track_of(site);
        let Some(open) = self.open.get_mut(&track) else { return };
        open.cost.kernel_time += ended.saturating_sub(open.step_began);
        let Some(trace) = &mut self.trace else { return };
        let count = |shape: [u32; 3]| shape.into_iter().map(u64::from).product::<u64>();
        let properties: &Properties = &[
            ("teams", &count(kernel.geometry.teams)),
            ("threads", &count(kernel.geometry.threads)),
            ("symbol", &json(&kernel.name)),
            ("mode", &json(&kernel.mode)),
        ];
        trace.add(track, "kernel", &open.label, open.step_began..ended, properties);
    }

    /// Notes that copies which were issued together have ended. An upload of unchanged bytes is
    /// waste.
    pub(super) fn copied(
        &mut self,
        site: &Site,
        direction: Direction,
        ranges: &[CopiedRange],
        ended: Duration,
    ) {
        let track = track_of(site);
        let Some(open) = self.open.get_mut(&track) else { return };
        let bytes: u64 = ranges.iter().map(|it| it.range.size as u64).sum();
        let (total, name) = match direction {
            Direction::Upload => (&mut open.cost.bytes_to, "to device"),
            Direction::Download => (&mut open.cost.bytes_from, "from device"),
            _ => (&mut open.cost.bytes_to, "device to device"),
        };
        *total += bytes;
        open.cost.copy_time += ended.saturating_sub(open.step_began);
        for &CopiedRange { range, name, hash } in ranges {
            let Some(hash) = hash else { continue };
            let previous = self.contents.replace(Extent::new(site.device, &range), hash);
            if previous == Some(hash) && direction == Direction::Upload {
                open.resent.push((Variable::new(name, range.size), range.size));
            }
        }
        let Some(trace) = &mut self.trace else { return };
        let names = ranges.iter().map(|it| it.name).filter(|name| !name.is_empty());
        let variables = Vec::from_iter(names.take(NAMES_SHOWN)).join(", ");
        let properties: &Properties = &[
            ("bytes", &bytes),
            ("items", &ranges.len()),
            ("device", &site.device),
            ("variables", &json(&variables)),
        ];
        trace.add(track, "copy", &name, open.step_began..ended, properties);
    }

    /// Notes that a construct has created a mapping.
    pub(super) fn mapped(&mut self, site: &Site, range: &Range, name: Interned) {
        let Some(open) = self.open.get_mut(&track_of(site)) else { return };
        let extent = Extent::new(site.device, range);
        let variable = Variable::new(name, range.size);
        self.totals.origins.insert(extent, (open.label, variable));
        if range.size > LARGEST_SCALAR {
            open.mapped.push((variable, extent));
        }
    }
}
