//! The profiler: a report at exit for `OFFRAMP_PROFILE`, and a timeline for `LIBOMPTARGET_PROFILE`.
//!
//! It must not slow down what it measures. So this file only turns each event into a record, and
//! asks for the device's times of some steps. The [`recorder`] has the records analysed later.

mod bounded_map;
mod costs;
mod hashing;
mod labels;
mod log;
mod owned_lock;
mod record;
mod recorder;
mod recording;
mod report;
mod sampling;
mod session;
mod summary;
mod termination;
mod trace;
mod wall_time;
mod waste;

use std::cell::Cell;
use std::io::{self, Write};
use std::time::Duration;
use std::{mem, ptr, slice};

use offramp_core::Settings;
use offramp_core::hal::{DeviceInfo, Direction, MemoryKind, QueueModel};
use offramp_core::platform::without_signals;
use offramp_core::stream::{TimeReceiver, TimeRequest, Timing};
use offramp_core::sync::Mutex;
use offramp_omp::observe::{Activity, Edge, Event, Launched, Observer, Overhead, Range, Site};
use offramp_omp::{Item, MapType};

use self::labels::{ConstructLabel, ParseKernel};
use self::log::{Open, Place};
use self::record::{Class, ClassId, ConstructId, KernelFacts, Record, Shape, Step, Ticket, Work};
use self::recorder::{OncePerProcess, Recorder, now, thread_id};
use self::session::{Ending, Session};
use self::termination::Terminable;
use crate::caller;

/// Copies that are issued together are known by this many of their variables.
const NAMES_SHOWN: usize = 8;
/// The timeline is written when a construct ends, if this long has passed since the last time.
const FLUSH_TIME: Duration = Duration::from_millis(100);
/// The time to hash a range is measured from this size on.
const TIMED_HASH_BYTES: usize = 16 << 10;

thread_local! {
    /// The construct or the routine's copy that this thread began last.
    static LATEST: Cell<Open> = Cell::default();
    /// This thread starts the GPU while the program goes on.
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Says that the program does not wait for what this thread does.
pub(crate) fn note_background_thread() {
    IS_BACKGROUND.set(true);
}

/// The observer that records every construct.
pub(crate) struct Profiler {
    parse_kernel: ParseKernel,
    /// Short steps that are frequent need not all be timed.
    may_sample: bool,
    hashing_threads: usize,
    /// The devices that have started, with their numbers. Signals are blocked while it is locked.
    devices: Mutex<Vec<(usize, DeviceInfo)>>,
    watching_signals: OncePerProcess,
    recorder: Recorder,
}

impl Profiler {
    pub(crate) fn new(settings: &Settings, parse_kernel: ParseKernel) -> Self {
        Self {
            parse_kernel,
            may_sample: settings.profile_sampling && settings.trace.is_none(),
            hashing_threads: settings.copy_threads as usize,
            devices: Mutex::default(),
            watching_signals: OncePerProcess::default(),
            recorder: Recorder::new(settings),
        }
    }

    /// Calls `wait`, which waits for the GPU to start, and records its time.
    pub(crate) fn time_start_up(&self, wait: impl FnOnce()) {
        let began = now();
        wait();
        self.recorder.note(Record::StartUp(Timing::new(began..now())));
    }

    /// Reads the names in the records so far, and forgets all addresses. A library is being closed,
    /// and the next may get the same ones.
    pub(crate) fn forget_addresses(&self) {
        self.recorder.with_session(&mut |_| {
            labels::forget_addresses();
            self.recorder.log.with(|log| log.places.clear());
        });
    }

    /// Completes the timeline and writes the report, as the process exits. `is_interrupted` says
    /// that this thread is inside a construct.
    pub(crate) fn finish(&self, is_interrupted: bool, out: &mut dyn Write) {
        if self.recorder.outputs.has_report {
            // Flush C's streams, so that the program's own output comes first.
            // SAFETY: `fflush` takes null to mean all streams.
            unsafe { libc::fflush(ptr::null_mut()) };
        }
        self.end(if is_interrupted { Ending::Interrupted } else { Ending::Exit }, out);
    }

    fn end(&self, ending: Ending, out: &mut dyn Write) {
        without_signals(|| {
            let devices = self.devices.lock().clone();
            self.recorder.end(&devices, ending, out);
        });
    }

    /// Identifies the construct or the call that the program is making now. `routine` is what to
    /// call it if it is no directive.
    fn identify(&self, site: &Site, routine: &'static str) -> ConstructId {
        self.recorder.activate();
        let Site { device, activity, source, region, .. } = *site;
        let log = &self.recorder.log;
        let mut place = Place { device, activity, source, address: region };
        let known = log.with(|log| log.places.get(&place).copied());
        if let Some(Some(construct)) = known {
            return construct;
        }
        // A region gets its line from its kernel's symbol, if need be.
        if known.is_some() || (activity != Activity::Target && source.line().is_none()) {
            if known.is_none() {
                without_signals(|| log.with(|log| log.places.insert(place, None)));
            }
            // The unwinder may take a lock, which it needs again if a handler's `exit` offloads.
            place.address = without_signals(caller::return_address);
            if let Some(construct) = log.with(|log| log.places.get(&place).copied().flatten()) {
                return construct;
            }
        }
        without_signals(|| {
            let label = ConstructLabel::of(site, routine, place.address);
            log.with(|log| log.add_construct(place, label))
        })
    }

    /// The construct that an event of `site` belongs to.
    fn current(&self, site: &Site, routine: &'static str) -> ConstructId {
        match site.activity {
            Activity::Routine => self.identify(site, routine),
            _ => self.recorder.log.with(|log| log.open_at(site).construct),
        }
    }

    /// Records the beginning of a construct, or of a routine's copy.
    fn begin(&self, site: &Site, items: &[Item]) {
        let construct = self.identify(site, "memcpy");
        let thread = thread_id();
        LATEST.set(self.recorder.with_room(|log| {
            let time = now();
            let open = Open { construct, thread, began: time, issued: time };
            log.push(Record::Begin { construct, time, is_chained: site.is_chained });
            if site.activity != Activity::Routine {
                log.set_open(site, open);
            }
            open
        }));
        if site.activity == Activity::Target && self.recorder.outputs.has_report {
            let is_value = |it: &Item| {
                it.map_type.contains(MapType::LITERAL)
                    && !it.map_type.contains(MapType::POINTER_AND_OBJECT)
            };
            let data = items.iter().filter(|it| !is_value(it));
            self.recorder.note_all(&mut data.map(|it| Record::Reachable(site.device, it.begin)));
        }
    }

    /// Records the end of a construct, or of a routine's copy.
    fn finish_construct(&self, site: &Site, items: &[Item]) {
        let outputs = &self.recorder.outputs;
        if site.activity == Activity::Enter && outputs.has_report {
            self.recorder
                .note_all(&mut items.iter().filter_map(|it| indirect_use(site.device, it)));
        }
        let latest = LATEST.get();
        let is_flush_due = self.recorder.with_room(|log| {
            let time = now();
            let open = if site.activity == Activity::Routine { latest } else { log.open_at(site) };
            let Open { construct, thread, began, issued } = open;
            let kept_thread = (latest.thread, latest.began) == (thread, began);
            let on_thread = began..if kept_thread { time } else { issued };
            log.push(Record::End { construct, time, on_thread, thread, stream: site.stream });
            let is_due = outputs.has_trace && time >= log.flushed_at + FLUSH_TIME;
            is_due && mem::replace(&mut log.flushed_at, time) < time
        });
        if is_flush_due {
            self.recorder.with_session(&mut Session::flush_trace);
        }
    }

    /// Notes how long a `nowait` construct has kept its first thread, which it may give up next.
    fn issued(&self, site: &Site) {
        let latest = LATEST.get();
        self.recorder.log.with(|log| {
            let open = log.open_at(site);
            if (latest.thread, latest.began) == (open.thread, open.began) {
                log.set_open(site, Open { issued: now(), ..open });
            }
        });
    }

    fn hash(&self, site: &Site, direction: Direction, range: Range) {
        let began = (range.size >= TIMED_HASH_BYTES).then(now);
        // SAFETY: the event says that these host bytes can be read now.
        let bytes = unsafe { slice::from_raw_parts(range.host as *const u8, range.size) };
        let hash = hashing::hash(bytes, self.hashing_threads);
        let contents = Record::Contents(self.current(site, ""), direction, range, hash);
        let time = began.map(|began| Record::Hashed(now() - began));
        self.recorder.note_all(&mut [contents].into_iter().chain(time));
    }

    /// Numbers a class that has not been seen before.
    #[cold]
    fn add_class(
        &'static self,
        site: &Site,
        class: Class,
        kernel: Option<&Launched<'_>>,
    ) -> ClassId {
        if self.watching_signals.mark_done() {
            termination::watch(self);
        }
        let info = self.devices.lock().iter().find(|it| it.0 == site.device).map(|it| it.1.clone());
        let is_gpu = info.as_ref().is_some_and(|it| it.queues != QueueModel::Immediate);
        let kernel = kernel.map(|kernel| {
            let shape = Shape::of(&kernel.geometry);
            let occupancy = info.as_ref().zip(kernel.resident_teams()).map(|(info, teams)| {
                let waves = u64::from(teams) * shape.threads.div_ceil(info.wave_size.into());
                waves as f64 / info.resident_waves() as f64
            });
            let symbol = labels::intern(kernel.name);
            let registers = kernel.registers();
            let label = ConstructLabel::of(site, "", 0).with_kernel(symbol, self.parse_kernel);
            let shape = is_gpu.then_some(shape);
            (label, KernelFacts { symbol, mode: kernel.mode, shape, registers, occupancy })
        });
        // The host device is timed by two readings of the clock, which cost next to nothing.
        let is_sampled = self.may_sample && is_gpu;
        self.recorder.log.with(|log| log.add_class(class, kernel, is_sampled))
    }
}

/// How the mapping for an item of a data directive may be used without a region naming its bytes.
fn indirect_use(device: usize, item: &Item) -> Option<Record> {
    if item.map_type.contains(MapType::RETURN) {
        return Some(Record::Exposed(device, item.begin));
    }
    // A section that begins after its array does is also found by the array's own address.
    let is_attached = item.map_type.contains(MapType::POINTER_AND_OBJECT)
        || item.map_type.contains(MapType::ATTACH);
    (is_attached || item.base != item.begin).then_some(Record::Reachable(device, item.begin))
}

impl Observer for Profiler {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        let Recorder { outputs, .. } = &self.recorder;
        let note = |record| self.recorder.note(record);
        match *event {
            Event::Started(info) => {
                without_signals(|| self.devices.lock().push((site.device, info.clone())));
            }
            Event::Construct(Edge::Begin, items) => self.begin(site, items),
            Event::Construct(Edge::End, items) => self.finish_construct(site, items),
            Event::Copy(edge, ..) | Event::CopyFromDevice(edge, ..) | Event::Launch(edge, _) => {
                match (site.activity, edge) {
                    (Activity::Routine, Edge::Begin) => self.begin(site, &[]),
                    (Activity::Routine, Edge::End) => self.finish_construct(site, &[]),
                    (_, Edge::End) if site.nowait && outputs.has_trace => self.issued(site),
                    _ => {}
                }
            }
            _ if !outputs.has_report => {}
            Event::Contents(direction, range) if waste::may_be_waste(&range) => {
                self.hash(site, direction, range);
            }
            // Pinned and managed memory are of use to the host too, and need take no device memory.
            Event::Allocated(range) if site.memory.is_none_or(|it| it == MemoryKind::Device) => {
                note(Record::Allocated(self.current(site, "alloc"), range));
            }
            Event::Released(range) => note(Record::Released(self.current(site, "free"), range)),
            Event::Exposed(host) => note(Record::Exposed(site.device, host)),
            Event::Spent(Overhead::Allocation, timing) => {
                note(Record::Allocation(self.current(site, "alloc"), timing));
            }
            Event::Spent(Overhead::StartUp, timing) if IS_BACKGROUND.get() => {
                note(Record::BackgroundStartUp(timing.busy));
            }
            Event::Spent(Overhead::StartUp, timing) => note(Record::StartUp(timing)),
            _ => {}
        }
    }

    fn time_step(&'static self, site: &Site, event: &Event<'_>) -> Option<TimeRequest> {
        let (work, kernel, ranges) = match event {
            Event::Launch(_, kernel) => (Work::Kernel, Some(kernel), &[][..]),
            &Event::Copy(_, direction, ranges) => (Work::of_copy(direction), None, ranges),
            Event::CopyFromDevice(.., range) => {
                (Work::BetweenDevices, None, slice::from_ref(range))
            }
            Event::ReadAhead(_) => (Work::ReadAhead, None, &[][..]),
            _ => return None,
        };
        let bytes = match *event {
            Event::ReadAhead(size) => size as u64,
            _ => ranges.iter().map(|it| it.size as u64).sum(),
        };
        let size_bits = kernel.map_or(bytes, |it| it.trip_count).checked_ilog2().unwrap_or(0);
        let stream = (site.activity != Activity::Routine).then_some(site.stream);
        let latest = LATEST.get();
        let (class, known) = self.recorder.log.with(|log| {
            let Open { construct, .. } = if stream.is_some() { log.open_at(site) } else { latest };
            let class = Class { construct, work, size_bits };
            (class, log.classes.get(&class).copied())
        });
        let class =
            known.unwrap_or_else(|| without_signals(|| self.add_class(site, class, kernel)));
        let units = if kernel.is_some() { 1 } else { bytes };
        let shape = kernel.map(|it| Shape::of(&it.geometry)).unwrap_or_default();
        let (items, thread) = (ranges.len(), latest.thread);
        let step = Step { class, ticket: None, units, items, shape, stream, thread };
        let ticket = self.recorder.with_room(|log| log.push_step(step))?;
        let named = ranges.iter().filter(|it| !it.name.is_descriptor()).take(NAMES_SHOWN);
        let named = named.chain(ranges.iter().find(|it| it.name.is_descriptor()));
        self.recorder.note_all(&mut named.map(|&range| Record::Copied(ticket, range)));
        Some(TimeRequest::new(self, u64::from(class) << Ticket::BITS | u64::from(ticket)))
    }

    fn allows_chains(&self) -> bool {
        true
    }
}

impl TimeReceiver for Profiler {
    fn receive(&self, tag: u64, timing: Timing) {
        self.recorder.with_room(|log| {
            log.note_time((tag >> Ticket::BITS) as ClassId, timing.busy);
            log.push(Record::Timed(tag as Ticket, timing));
        });
    }
}

impl Terminable for Profiler {
    fn abandon_thread(&self) {
        self.recorder.log.abandon();
    }

    fn terminate(&self, signal: &'static str) {
        self.end(Ending::Signal(signal), &mut io::stderr());
    }
}
