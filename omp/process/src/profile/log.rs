//! The state that every construct touches: the records that have yet to be analysed, and what is
//! needed to make them.
//!
//! A signal may stop a thread anywhere in here, except in the methods whose callers block signals.
//! The others change single words and append to a list that has room.

use std::mem;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::Duration;

use offramp_core::platform::without_signals;
use offramp_omp::Source;
use offramp_omp::observe::{Activity, Site};
use rustc_hash::FxHashMap;

use super::labels::ConstructLabel;
use super::record::{Class, ClassId, ConstructId, KernelFacts, Record, Step, Ticket};
use super::sampling::Sampler;

/// The records are analysed when there are this many.
const CAPACITY: usize = 512;
/// A program that keeps loading libraries has no end of constructs. Beyond this many, they all
/// count as the last.
const MOST_CONSTRUCTS: ConstructId = 1 << 16;

/// Tells constructs apart, until a library is unregistered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) device: usize,
    pub(super) activity: Activity,
    pub(super) source: Source,
    /// A region's identity, or the address of a call that has no line. Otherwise zero.
    pub(super) address: usize,
}

/// A construct that has begun.
#[derive(Clone, Copy, Default)]
pub(super) struct Open {
    pub(super) construct: ConstructId,
    pub(super) thread: u32,
    pub(super) began: Duration,
    /// When its first thread last issued a step. This is kept only for a `nowait` construct.
    pub(super) issued: Duration,
}

#[derive(Default)]
pub(super) struct Log {
    records: Vec<Record>,
    /// When the timeline was last written.
    pub(super) flushed_at: Duration,
    /// The construct at each place. It is `None` if the place needs the call's address too.
    pub(super) places: FxHashMap<Place, Option<ConstructId>>,
    constructs: ConstructId,
    /// The latest construct of each device and stream.
    open: FxHashMap<(usize, u32), Open>,
    pub(super) classes: FxHashMap<Class, ClassId>,
    /// For each class, its sampler if not all of its steps are timed.
    samplers: Vec<Option<Sampler>>,
    steps: u64,
}

impl Log {
    /// A log with room for records. The first may come while the program's `malloc` is locked.
    pub(super) fn new() -> Self {
        Self { records: Vec::with_capacity(CAPACITY), ..Self::default() }
    }

    /// Whether another record can be added without allocating.
    pub(super) fn has_room(&self) -> bool {
        self.records.len() < self.records.capacity().min(CAPACITY)
    }

    /// Adds a record, for which there is room.
    pub(super) fn push(&mut self, record: Record) {
        self.records.spare_capacity_mut()[0].write(record);
        compiler_fence(Ordering::Release);
        // SAFETY: the next element has just been written.
        unsafe { self.records.set_len(self.records.len() + 1) };
    }

    /// Adds a step, for which there is room. Returns a ticket if it is to be timed.
    pub(super) fn push_step(&mut self, step: Step) -> Option<Ticket> {
        self.steps += 1;
        let sampler = self.samplers.get(step.class as usize)?;
        let ticket = sampler.is_none_or(|it| it.wants(self.steps)).then_some(self.steps as Ticket);
        self.push(Record::Step(Step { ticket, ..step }));
        ticket
    }

    pub(super) fn note_time(&mut self, class: ClassId, time: Duration) {
        if let Some(Some(sampler)) = self.samplers.get_mut(class as usize) {
            sampler.add(time);
        }
    }

    /// The latest construct on the stream of `site`.
    pub(super) fn open_at(&self, site: &Site) -> Open {
        self.open.get(&(site.device, site.stream)).copied().unwrap_or_default()
    }

    pub(super) fn set_open(&mut self, site: &Site, open: Open) {
        let key = (site.device, site.stream);
        match self.open.get_mut(&key) {
            Some(latest) => *latest = open,
            None => _ = without_signals(|| self.open.insert(key, open)),
        }
    }

    /// Swaps the records for the empty list `spare`. The caller blocks signals.
    pub(super) fn take(&mut self, spare: &mut Vec<Record>) {
        spare.reserve(CAPACITY);
        mem::swap(&mut self.records, spare);
    }

    /// The number of the construct at `place`, which may be new. The caller blocks signals.
    pub(super) fn add_construct(&mut self, place: Place, label: ConstructLabel) -> ConstructId {
        if let Some(&Some(known)) = self.places.get(&place) {
            return known;
        }
        if self.constructs < MOST_CONSTRUCTS {
            self.constructs += 1;
            let Place { device, activity, .. } = place;
            let label =
                if self.constructs < MOST_CONSTRUCTS { label } else { ConstructLabel::OTHERS };
            self.records.push(Record::NewConstruct { device, activity, label });
        }
        self.places.insert(place, Some(self.constructs - 1));
        self.constructs - 1
    }

    /// The number of `class`, which may be new. The caller blocks signals.
    pub(super) fn add_class(
        &mut self,
        class: Class,
        kernel: Option<(ConstructLabel, KernelFacts)>,
        is_sampled: bool,
    ) -> ClassId {
        *self.classes.entry(class).or_insert_with(|| {
            let kernel = kernel.filter(|_| class.construct + 1 < MOST_CONSTRUCTS);
            self.records.push(Record::NewClass(class, kernel.map(Box::new)));
            self.samplers.push(is_sampled.then(Sampler::default));
            self.samplers.len() as ClassId - 1
        })
    }
}
