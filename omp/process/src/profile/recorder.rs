//! Takes records from the program's threads, and has them analysed in batches.
//!
//! Adding a record takes no system call and no allocation. A signal handler may call `exit`, and the
//! report then needs the heap and the session's lock. So signals are blocked around all that takes
//! either.

use std::cell::Cell;
use std::io::Write;
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use offramp_core::Settings;
use offramp_core::hal::DeviceInfo;
use offramp_core::platform::{self, without_signals};
use offramp_core::sync::Mutex;

use super::log::Log;
use super::owned_lock::OwnedLock;
use super::record::Record;
use super::session::{Ending, Outputs, Session};
use crate::thread;

/// Counts the forks that have led to this process, from 1.
static GENERATION: AtomicU32 = AtomicU32::new(1);

pub(super) fn now() -> Duration {
    platform::current().now()
}

/// This thread's id, without a system call each time.
pub(super) fn thread_id() -> u32 {
    thread_local! {
        /// The id, and the generation in which it was read.
        static KNOWN: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    }
    let generation = GENERATION.load(Ordering::Relaxed);
    if KNOWN.get().1 != generation {
        KNOWN.set((thread::current_id(), generation));
    }
    KNOWN.get().0
}

/// Something that is to be done once in each process, a forked child included.
#[derive(Default)]
pub(super) struct OncePerProcess(AtomicU32);

impl OncePerProcess {
    pub(super) fn is_due(&self) -> bool {
        self.0.load(Ordering::Acquire) != GENERATION.load(Ordering::Relaxed)
    }

    /// Returns whether it was due.
    pub(super) fn mark_done(&self) -> bool {
        let generation = GENERATION.load(Ordering::Relaxed);
        self.0.swap(generation, Ordering::AcqRel) != generation
    }
}

pub(super) struct Recorder {
    pub(super) outputs: Outputs,
    first_offload: OncePerProcess,
    /// Its lock comes before the log's.
    session: Mutex<Session>,
    pub(super) log: OwnedLock<Log>,
}

impl Recorder {
    pub(super) fn new(settings: &Settings) -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        // Without the handler, a child that offloads writes no profile.
        _ = platform::current().on_fork(in_child);
        let outputs = Outputs::new(settings);
        let session = Mutex::new(Session::new(&outputs, now()));
        let log = OwnedLock::new(Log::new());
        Self { outputs, first_offload: OncePerProcess::default(), session, log }
    }

    /// Notes that this process offloads, and so needs a session and files of its own.
    pub(super) fn activate(&self) {
        if !self.first_offload.is_due() {
            return;
        }
        without_signals(|| {
            let mut session = self.session.lock();
            if !self.first_offload.is_due() {
                return;
            }
            if session.process != process::id() {
                *session = Session::new(&self.outputs, now());
                self.log.with(|log| *log = Log::new());
            }
            session.open_files(&self.outputs);
            self.first_offload.mark_done();
        });
    }

    /// Calls `work` with the log, which then has room for a record.
    #[inline]
    pub(super) fn with_room<T>(&self, mut work: impl FnMut(&mut Log) -> T) -> T {
        loop {
            match self.log.with(|log| log.has_room().then(|| work(log))) {
                Some(result) => return result,
                None => self.with_session(&mut |_| {}),
            }
        }
    }

    pub(super) fn note(&self, record: Record) {
        self.note_all(&mut [record].into_iter());
    }

    pub(super) fn note_all(&self, records: &mut dyn Iterator<Item = Record>) {
        let mut next = records.next();
        while next.is_some() {
            self.with_room(|log| {
                while let Some(record) = next.take_if(|_| log.has_room()) {
                    log.push(record);
                    next = records.next();
                }
            });
        }
    }

    /// Analyses the records so far, and then calls `work`. A forked child that has not offloaded
    /// still has its parent's session, and only drops the records.
    #[cold]
    pub(super) fn with_session(&self, work: &mut dyn FnMut(&mut Session)) {
        without_signals(|| {
            let mut session = self.session.lock();
            self.log.with(|log| log.take(&mut session.spare));
            if session.process != process::id() {
                return session.spare.clear();
            }
            session.analyse();
            work(&mut session);
        });
    }

    /// Completes the timeline and writes the report.
    pub(super) fn end(&self, devices: &[(usize, DeviceInfo)], ending: Ending, out: &mut dyn Write) {
        self.with_session(&mut |session| session.end(&self.outputs, devices, (now(), ending), out));
    }
}
