//! The checker of mapping mistakes, for `OFFRAMP_CHECK`.
//!
//! It keeps a [shadow] of each mapping, from which it can tell which side has changed which bytes.
//! Each construct gets an [examination], which compares the two sides around its copies and its
//! kernel. What it finds goes to the [report].
//!
//! A finding is an error only if the program is certainly wrong. Right programs also keep stale
//! data, drop results and carry unused pointers, so those are warnings.

mod blocks;
mod copies;
mod examination;
mod finding;
mod guards;
mod heap;
mod host;
mod items;
mod pace;
mod pattern;
mod pointers;
mod probe;
mod region;
mod report;
mod shadow;
mod traps;
mod variables;
mod wording;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::{process, ptr};

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Error, ErrorKind, Settings, platform};
use offramp_omp::demangle::short_name;
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Device, Source, check};

use self::examination::{Depth, Examination};
use self::finding::{Finding, Key, Kind, Place};
use self::pace::Allowance;
use self::pointers::{Addresses, Allocations};
use self::probe::Probe;
use self::report::{Report, Run};
use self::shadow::Shadows;
use crate::caller;
use crate::identity::Identity;
use crate::imports::Imports;
use crate::names::{self, ParseKernel};
use crate::output::{Destination, Output, OutputFile};

/// What tells constructs apart: the source, the kernel, and without either the call's address.
type SiteKey = (Source, Activity, usize);

/// The findings of a process, and the file that has them as JSON.
#[derive(Default)]
struct Results {
    report: Report,
    file: Option<OutputFile>,
}

pub(crate) struct Checker {
    parse_kernel: ParseKernel,
    /// Where the text of the findings goes.
    print: fn(&str),
    identity: Identity,
    json: Option<Destination>,
    threads: usize,
    is_sampling: bool,
    /// The program can reach a driver itself, and so may make an IPC handle.
    may_share_memory: bool,
    /// The time for checking constructs that have been checked before.
    repeats: Allowance,
    /// The time for comparing all of a large array.
    comparisons: Allowance,
    /// The id of the process that the results describe. After a fork it is still the parent's,
    /// until the child offloads.
    owner: AtomicU32,
    constructs: AtomicU64,
    constructs_checked: AtomicU64,
    samples: AtomicU64,
    has_checked_devices: AtomicBool,
    /// An examination has failed its construct, to keep it from doing damage.
    has_refused: AtomicBool,
    /// Each construct's place, and how often it has run.
    sites: Mutex<BTreeMap<SiteKey, (Place, u64)>>,
    devices: Mutex<BTreeMap<usize, &'static Mutex<Shadows>>>,
    allocations: Mutex<Allocations>,
    /// The regions whose kernels may be running, each with the findings that would explain a fault.
    running: Mutex<BTreeMap<u64, (Site, Vec<Finding>)>>,
    results: Mutex<Results>,
}

fn place(text: &str, source: &Source, line: u32) -> Place {
    let file = names::intern(source.file().unwrap_or_default());
    let extension = file.rsplit_once('.').unwrap_or_default().1;
    // flang 22 gives a line with no file.
    let is_fortran =
        extension.starts_with(['f', 'F']) || file.is_empty() && source.line().is_some();
    Place { text: names::intern(text), file, line, is_fortran }
}

/// The place of a construct whose call may no longer be on the stack.
fn line_of(source: &Source) -> Place {
    let text = source.line().map_or("an unknown line".into(), |_| source.to_string());
    place(&text, source, source.line().unwrap_or_default())
}

impl Checker {
    pub(crate) fn new(settings: &Settings, parse_kernel: ParseKernel, print: fn(&str)) -> Self {
        const NOBODY: u32 = 0;
        let identity = Identity::new(settings.trace_run.as_deref());
        let json = settings
            .check_json
            .as_deref()
            .map(|path| Destination::new(Output::Check, path, &identity));
        // Claim the file now, before a child process can. If another process has it, this may be
        // such a child. It then gets a file of its own, but only if it offloads.
        let file = json.as_ref().and_then(Destination::reserve);
        let owner = if json.is_some() && file.is_none() { NOBODY } else { process::id() };
        let checker = Self {
            parse_kernel,
            print,
            identity,
            json,
            threads: settings.copy_threads as usize,
            is_sampling: settings.check_sampling,
            may_share_memory: Imports::of_process().finds_code,
            repeats: Allowance::new(pace::FOR_REPEATS, settings.check_sampling),
            comparisons: Allowance::new(pace::FOR_COMPARISONS, settings.check_sampling),
            owner: owner.into(),
            constructs: AtomicU64::new(0),
            constructs_checked: AtomicU64::new(0),
            samples: AtomicU64::new(0),
            has_checked_devices: AtomicBool::new(false),
            has_refused: AtomicBool::new(false),
            sites: Mutex::default(),
            devices: Mutex::default(),
            allocations: Mutex::default(),
            running: Mutex::default(),
            results: Results { file, ..Results::default() }.into(),
        };
        checker.write_json(&mut checker.results.lock(), &checker.run(false, None));
        checker
    }

    /// A library with the address `identity` has registered.
    pub(crate) fn on_register(&self, identity: usize) {
        heap::follow(identity);
    }

    /// A library is being closed, and the next may get its addresses.
    pub(crate) fn forget_addresses(&self) {
        names::forget_addresses();
        self.sites.lock().clear();
    }

    fn is_owner(&self) -> bool {
        self.owner.load(Relaxed) == process::id()
    }

    fn shadows_of(&self, device: usize) -> &'static Mutex<Shadows> {
        self.devices.lock().entry(device).or_insert_with(|| Box::leak(Box::default()))
    }

    fn addresses<'a>(&'a self, device: &'a Device) -> Addresses<'a> {
        Addresses { device, allocations: &self.allocations }
    }

    /// Counts a comparison that only takes a sample, and returns how many there have been.
    fn count_sample(&self) -> u64 {
        self.samples.fetch_add(1, Relaxed)
    }

    /// Counts a run of a construct. Returns its place, and the number of this run.
    fn visit(&self, site: &Site, kernel: Option<&str>) -> (Place, u64) {
        let source = site.source;
        let count =
            |key| self.sites.lock().get_mut(&key).map(|(place, runs)| (*place, *runs += 1, *runs));
        let mut key = (source, site.activity, site.region);
        let mut known = count(key);
        if known.is_none() && kernel.is_none() && source.line().is_none() {
            key.2 = caller::return_address();
            known = count(key);
        }
        if let Some((place, (), runs)) = known {
            return (place, runs);
        }
        let (text, line) = match (source.line(), kernel.and_then(self.parse_kernel)) {
            (Some(line), _) => (source.to_string(), line),
            (None, Some((function, line))) => {
                (format!("line {line} of {}", short_name(function)), line)
            }
            // A return address may belong to the next line. The byte before it is in the call.
            (None, None) => (
                kernel.map_or_else(|| names::describe_code(key.2.saturating_sub(1)), short_name),
                0,
            ),
        };
        *self.sites.lock().entry(key).or_insert((place(&text, &source, line), 1))
    }

    fn run<'a>(&'a self, complete: bool, stopped: Option<&'a str>) -> Run<'a> {
        let constructs_checked = self.constructs_checked.load(Relaxed);
        Run {
            program: &self.identity.program,
            rank: self.identity.rank,
            process: process::id(),
            constructs: self.constructs.load(Relaxed).max(constructs_checked),
            constructs_checked,
            arrays_sampled: self.samples.load(Relaxed),
            complete,
            stopped,
        }
    }

    fn write_json(&self, results: &mut Results, run: &Run<'_>) {
        let Results { report, file } = results;
        file.take_if(|file| !file.rewrite(&report.json(run)));
    }

    /// Prints the new findings at once, since the program may not live to its summary.
    fn report(&self, findings: Vec<Finding>, repeats: &[Key]) {
        if findings.is_empty() && repeats.is_empty() {
            return;
        }
        // A signal handler may call `exit`, and the summary then needs the lock.
        platform::without_signals(|| {
            let mut results = self.results.lock();
            let text = results.report.add(findings, repeats);
            if !text.is_empty() {
                (self.print)(&text);
                self.write_json(&mut results, &self.run(false, None));
            }
        });
    }

    /// The construct at `site` has failed, and the program is about to stop.
    pub(crate) fn on_failure(&self, site: &Site, error: &Error) {
        match error.kind() {
            ErrorKind::DeviceFault => self.on_fault(Some(site)),
            // If the checker itself has failed the construct, it has said why.
            ErrorKind::InvalidArgument if !self.has_refused.load(Relaxed) => {
                self.report(vec![Finding::refused(line_of(&site.source), &error.to_string())], &[]);
            }
            _ => {}
        }
    }

    /// A kernel has faulted, and the construct at `site` has noticed. With no site, the fault was
    /// on the host device, and any running region may have made it.
    fn on_fault(&self, site: Option<&Site>) {
        let running = std::mem::take(&mut *self.running.lock());
        let is_alone = running.len() == 1;
        let is_it = |other: &Site| {
            site.map_or(is_alone, |it| (it.source, it.activity) == (other.source, other.activity))
        };
        let mut findings = Vec::new();
        let mut is_explained = false;
        for (other, suspects) in running.into_values() {
            let has_faulted = is_it(&other);
            is_explained |= has_faulted && !suspects.is_empty();
            findings.extend(suspects.into_iter().filter_map(|it| match it.kind {
                Kind::Fault => has_faulted.then_some(it),
                // On the host device, a pointer to host memory is no cause of a fault.
                _ if has_faulted && site.is_some() => Some(it.with_fault()),
                _ => Some(it),
            }));
        }
        if let Some(site) = site.filter(|_| !is_explained) {
            findings.push(Finding::unexplained_fault(line_of(&site.source)));
        }
        self.report(findings, &[]);
    }

    /// Reports what is wrong with the data that is still on the devices. It is called while their
    /// drivers are running, once the program's destructors have had their chance to copy it back.
    pub(crate) fn check_devices<'a>(&self, devices: impl Iterator<Item = &'a Device>) {
        if !self.is_owner() || self.has_checked_devices.swap(true, Relaxed) {
            return;
        }
        for device in devices {
            let Some(shadows) = self.devices.lock().get(&device.number()).copied() else {
                continue;
            };
            let Some(Ok(mut stream)) = device.started_context().map(|it| it.stream()) else {
                continue;
            };
            let mut shadows = shadows.lock();
            let mut probe = Probe::new(device, &mut *stream, self.threads, Place::default());
            items::find_freed(&mut probe, &mut shadows);
            let live =
                shadows.by_host.values_mut().filter(|it| it.ending.is_none() && it.running == 0);
            // A device that fails now has nothing more to tell.
            _ = live
                .filter(|it| it.mapping(device).is_some())
                .try_for_each(|it| copies::at_exit(&mut probe, it));
            let (_, findings, repeats) = probe.finish();
            self.report(findings, &repeats);
        }
    }

    /// Completes the JSON, and returns the summary. `stopped` is the message with which the runtime
    /// is stopping the program. There is no summary in a child that has not offloaded.
    pub(crate) fn summary(&self, stopped: Option<&str>) -> Option<String> {
        let mut results = self.is_owner().then(|| self.results.lock())?;
        let run = self.run(true, stopped);
        self.write_json(&mut results, &run);
        Some(results.report.summary(&run))
    }

    /// Prints the summary. Returns whether there have been errors.
    pub(crate) fn finish(&self) -> bool {
        let Some(summary) = self.summary(None) else { return false };
        // Flush C's streams, so that the program's own output comes first.
        // SAFETY: `fflush` takes null to mean all streams.
        unsafe { libc::fflush(ptr::null_mut()) };
        (self.print)(&(summary + "\n"));
        self.results.lock().report.total(true) > 0
    }
}

impl traps::CrashReporter for Checker {
    fn on_crash(&self) {
        if self.is_owner() {
            self.report(traps::hits(), &[]);
            self.on_fault(None);
            self.summary(Some("the program has crashed"))
                .inspect(|it| (self.print)(&format!("{it}\n")));
        }
    }
}

/// Makes an exit with the status 0 into one with 1. It must be called during that exit.
pub(crate) fn fail_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
    }
    extern "C" fn change_status(status: c_int, _: *mut c_void) {
        if status as u8 == 0 {
            // SAFETY: glibc lets a handler call `exit`. It goes on with the remaining handlers, and
            // then uses the new status.
            unsafe { libc::exit(1) }
        }
    }
    // SAFETY: the handler is in this library, which is never unloaded. glibc also runs handlers
    // that are added during the exit.
    unsafe { on_exit(change_status, ptr::null_mut()) };
}

impl check::Checker for Checker {
    fn begin(&'static self, site: &Site, kernel: Option<&str>) -> Box<dyn check::Examination> {
        let process = process::id();
        if self.owner.swap(process, Relaxed) != process {
            for count in [&self.constructs, &self.constructs_checked, &self.samples] {
                count.store(0, Relaxed);
            }
            let file = self.json.as_ref().and_then(Destination::open);
            *self.results.lock() = Results { file, ..Results::default() };
        }
        let (at, run) = self.visit(site, kernel);
        let depth = match () {
            () if pace::is_due(run) => Depth::Due,
            () if self.repeats.has_time() => Depth::Optional,
            () => Depth::Skipped,
        };
        let number = self.constructs.fetch_add(1, Relaxed);
        self.constructs_checked.fetch_add((depth != Depth::Skipped).into(), Relaxed);
        Box::new(Examination::new(self, site, (number, at, depth)))
    }

    fn allocated(&self, bytes: Range<Address>) {
        self.allocations.lock().add(bytes);
    }

    fn freeing(&self, bytes: Range<Address>) {
        self.allocations.lock().remove(bytes);
    }
}
