//! The profiler: a report at exit for `OFFRAMP_PROFILE`, and a timeline for `LIBOMPTARGET_PROFILE`.
//!
//! Labels and hashes are worked out here, outside the recording's lock and the times that it takes.

mod bounded_map;
mod identity;
mod labels;
mod recording;
mod report;
mod totals;
mod trace;
mod trace_file;

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, process, slice};

use offramp_core::hal::Direction;
use offramp_core::{Settings, platform};
use offramp_omp::observe::{Activity, Edge, Event, Observer, Range, Site};
use offramp_omp::{Device, Item};
use xxhash_rust::xxh3::xxh3_64;

use self::identity::Identity;
pub(crate) use self::labels::forget_addresses;
use self::labels::{ConstructLabel, ParseKernel};
use self::recording::{CopiedRange, Recording, now};
use self::report::{Printable, Report, live_mappings};
use self::totals::LARGEST_SCALAR;
use self::trace::{Destination, Trace};

pub(crate) struct Profiler {
    parse_kernel: ParseKernel,
    prints_report: bool,
    destination: Option<Destination>,
    identity: Identity,
    /// The process that `recording` is of. After a fork that is the parent, until the child offloads.
    owner: AtomicU32,
    recording: Mutex<Recording>,
}

impl Profiler {
    pub(crate) fn new(settings: &Settings, parse_kernel: ParseKernel) -> Self {
        const NOBODY: u32 = 0;
        let identity = Identity::new(settings.trace_run.as_deref());
        let path = settings.trace.as_deref();
        let destination = path.map(|path| Destination::new(path, settings.trace_limit, &identity));
        // The name is taken now, before any child can. If it is another's, this process may be such
        // a child, and gets a file only if it offloads.
        let reserve = |to: &Destination| Trace::open(to, Some(to.reserve()?), &identity);
        let trace = destination.as_ref().and_then(reserve);
        let owner = if destination.is_some() && trace.is_none() { NOBODY } else { process::id() };
        let recording = Recording::new(trace).into();
        Self {
            parse_kernel,
            prints_report: settings.profile,
            destination,
            identity,
            owner: owner.into(),
            recording,
        }
    }

    fn recording(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin(&self, site: &Site, items: &[Item]) {
        let construct = ConstructLabel::of(site);
        let process = process::id();
        let mut recording = self.recording();
        if self.owner.swap(process, Ordering::Relaxed) != process {
            let trace =
                self.destination.as_ref().and_then(|to| Trace::open(to, None, &self.identity));
            *recording = Recording::new(trace);
        }
        recording.begin(site, construct, items);
    }

    /// A routine is a construct with nothing but its copy.
    fn copy(&self, site: &Site, edge: Edge, direction: Direction, ranges: &[Range]) {
        let is_routine = site.activity == Activity::Routine;
        match edge {
            Edge::Begin if is_routine => return self.begin(site, &[]),
            Edge::Begin => return self.recording().begin_step(site, None),
            Edge::End => {}
        }
        let ended = now();
        // A strided copy comes alone, and its range is not the bytes that it moves.
        let can_hash = self.prints_report
            && !is_routine
            && (ranges.len() > 1
                || ranges.iter().all(|it| self.recording().is_contiguous(site, it)));
        let describe = |&range: &Range| {
            let hash = (can_hash && range.size > LARGEST_SCALAR).then(|| {
                // SAFETY: the construct has just copied these bytes, and still holds them.
                xxh3_64(unsafe { slice::from_raw_parts(range.host as *const u8, range.size) })
            });
            CopiedRange { range, name: labels::variable(range.name), hash }
        };
        let copied = Vec::from_iter(ranges.iter().map(describe));
        let mut recording = self.recording();
        recording.copied(site, direction, &copied, ended);
        if is_routine {
            recording.end(site, ended);
        }
    }

    pub(crate) fn finish<'a>(&self, devices: impl Iterator<Item = &'a Device>) {
        if self.owner.load(Ordering::Relaxed) != process::id() {
            return;
        }
        let Recording { totals, trace, .. } = &mut *self.recording();
        trace.iter_mut().for_each(Trace::flush);
        if self.prints_report {
            let title = format!("offramp: profile of {}", Printable(&self.identity));
            let live = live_mappings(totals, devices);
            let mut text = Report { title, totals, live }.to_string();
            if let Some(trace) = trace {
                text += &format!("\nThe timeline is in {}\n", Printable(trace.path().display()));
            }
            // SAFETY: a null stream flushes them all, so that the program's own output comes first.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            // One write, so that the prints_report of several ranks stay whole.
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }

    fn record(&self, site: &Site, event: &Event<'_>) {
        match *event {
            Event::Construct(Edge::Begin, items) => self.begin(site, items),
            Event::Construct(Edge::End, _) => self.recording().end(site, now()),
            Event::Launch(Edge::Begin, kernel) => {
                let construct = self.recording().label(site);
                let construct = construct.with_kernel(kernel.name, self.parse_kernel);
                self.recording().begin_step(site, Some(construct));
            }
            Event::Launch(Edge::End, kernel) => {
                let ended = now();
                self.recording().kernel_ran(site, &kernel, ended);
            }
            Event::Copy(edge, direction, ranges) => self.copy(site, edge, direction, ranges),
            Event::CopyFromDevice(edge, _, range) => {
                self.copy(site, edge, Direction::Within, &[range])
            }
            Event::Allocated(range) if range.host != 0 && self.prints_report => {
                let name = labels::variable(range.name);
                self.recording().mapped(site, &range, name);
            }
            Event::Released(range) if self.prints_report => self.recording().unmapped(site, &range),
            _ => {}
        }
    }
}

impl Observer for Profiler {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        // A signal handler may call `exit`, whose report needs the recording's lock and the heap.
        platform::without_signals(|| self.record(site, event));
    }

    fn wants_timing(&self) -> bool {
        true
    }
}
