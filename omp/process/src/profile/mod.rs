//! The profiler: a report at exit for `OFFRAMP_PROFILE`, and a timeline for `LIBOMPTARGET_PROFILE`.
//!
//! This file does the slow work, such as reading names and hashing data. That keeps it outside the
//! recording's lock, and out of the times that are measured.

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
use std::{process, slice};

use offramp_core::hal::Direction;
use offramp_core::sync::Mutex;
use offramp_core::{Settings, platform};
use offramp_omp::observe::{Activity, Edge, Event, Observer, Range, Site};
use offramp_omp::{Device, Item};
use xxhash_rust::xxh3::xxh3_64;

use self::identity::Identity;
pub(crate) use self::labels::forget_addresses;
use self::labels::{ConstructLabel, ParseKernel};
use self::recording::{CopiedRange, Recording, now};
use self::report::{live_mappings, printable, write_report};
use self::totals::{Extent, LARGEST_SCALAR};
use self::trace::{Destination, Trace};

/// The observer that records every construct.
pub(crate) struct Profiler {
    parse_kernel: ParseKernel,
    prints_report: bool,
    /// Where the timeline goes, if one was asked for.
    destination: Option<Destination>,
    identity: Identity,
    /// The id of the process that `recording` describes. After a fork it is still the parent's,
    /// until the child offloads and starts a recording of its own.
    owner: AtomicU32,
    recording: Mutex<Recording>,
}

impl Profiler {
    pub(crate) fn new(settings: &Settings, parse_kernel: ParseKernel) -> Self {
        const NOBODY: u32 = 0;
        let identity = Identity::new(settings.trace_run.as_deref());
        let path = settings.trace.as_deref();
        let destination = path.map(|path| Destination::new(path, settings.trace_limit, &identity));
        // Claim the timeline's file now, before a child process can. If another process has it,
        // this may be such a child. It then gets a file of its own, but only if it offloads.
        let trace = destination.as_ref().and_then(|to| to.reserve(&identity));
        let owner = if destination.is_some() && trace.is_none() { NOBODY } else { process::id() };
        let recording = Recording::new(trace).into();
        let prints_report = settings.profile;
        Self { parse_kernel, prints_report, destination, identity, owner: owner.into(), recording }
    }

    /// Records the beginning of a construct or routine.
    fn begin(&self, site: &Site, items: &[Item]) {
        let label = ConstructLabel::of(site);
        let process = process::id();
        let mut recording = self.recording.lock();
        if self.owner.swap(process, Ordering::Relaxed) != process {
            let trace = self.destination.as_ref().and_then(|to| to.open(&self.identity));
            *recording = Recording::new(trace);
        }
        recording.begin(site, label, items);
    }

    /// Records one edge of a copy. A routine such as `omp_target_memcpy` is recorded as a construct
    /// that begins and ends with its copy.
    fn copy(&self, site: &Site, edge: Edge, direction: Direction, ranges: &[Range]) {
        let is_routine = site.activity == Activity::Routine;
        match edge {
            Edge::Begin if is_routine => return self.begin(site, &[]),
            Edge::Begin => return self.recording.lock().begin_step(site, None),
            Edge::End => {}
        }
        let ended = now();
        // A strided copy must not be hashed, because its range is not the bytes that it moves. Such
        // a copy is always reported alone.
        let can_hash = self.prints_report
            && !is_routine
            && (ranges.len() > 1
                || ranges.iter().all(|it| self.recording.lock().is_contiguous(site, it)));
        let describe = |&range: &Range| {
            let hash = (can_hash && range.size > LARGEST_SCALAR).then(|| {
                // SAFETY: the construct has just copied these host bytes, and they stay valid until
                // it has finished.
                xxh3_64(unsafe { slice::from_raw_parts(range.host as *const u8, range.size) })
            });
            CopiedRange { range, name: labels::variable(range.name), hash }
        };
        let copied = Vec::from_iter(ranges.iter().map(describe));
        let mut recording = self.recording.lock();
        recording.copied(site, direction, &copied, ended);
        if is_routine {
            recording.end(site, ended);
        }
    }

    /// Completes the timeline, and writes the report with what `devices` still have mapped.
    pub(crate) fn finish<'a>(
        &self,
        devices: impl Iterator<Item = &'a Device>,
        out: &mut dyn Write,
    ) {
        if self.owner.load(Ordering::Relaxed) != process::id() {
            return;
        }
        let Recording { totals, trace, .. } = &mut *self.recording.lock();
        trace.iter_mut().for_each(Trace::flush);
        if self.prints_report {
            let mut text = format!("offramp: profile of {}", printable(&self.identity));
            // Writing to a string cannot fail.
            let _ = write_report(&mut text, totals, &live_mappings(totals, devices));
            if let Some(Trace { file, .. }) = trace {
                text += &format!("\nThe timeline is in {}\n", printable(&file.path.display()));
            }
            // Flush C's streams, so that the program's own output comes first.
            // SAFETY: `fflush` takes null to mean all streams.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            // Use a single write, so that the reports of several ranks do not interleave.
            let _ = out.write_all(text.as_bytes());
        }
    }

    fn record(&self, site: &Site, event: &Event<'_>) {
        match *event {
            Event::Construct(Edge::Begin, items) => self.begin(site, items),
            Event::Construct(Edge::End, _) => self.recording.lock().end(site, now()),
            Event::Launch(Edge::Begin, kernel) => {
                let label = self.recording.lock().label(site);
                let label = label.with_kernel(kernel.name, self.parse_kernel);
                self.recording.lock().begin_step(site, Some(label));
            }
            Event::Launch(Edge::End, kernel) => {
                let ended = now();
                self.recording.lock().kernel_ran(site, &kernel, ended);
            }
            Event::Copy(edge, direction, ranges) => self.copy(site, edge, direction, ranges),
            Event::CopyFromDevice(edge, _, range) => {
                self.copy(site, edge, Direction::Within, &[range])
            }
            Event::Allocated(range) if range.host != 0 && self.prints_report => {
                let name = labels::variable(range.name);
                self.recording.lock().mapped(site, &range, name);
            }
            Event::Released(range) if self.prints_report => {
                self.recording.lock().totals.origins.remove(&Extent::new(site.device, &range));
            }
            _ => {}
        }
    }
}

impl Observer for Profiler {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        // A signal handler may call `exit`, and the report then needs the recording's lock and the
        // heap. So no signal may arrive while this thread holds either.
        platform::without_signals(|| self.record(site, event));
    }

    fn wants_timing(&self) -> bool {
        true
    }
}
