//! A device's trace: which records the tool wants, and the buffer that they go into.
//!
//! There is no thread for this. The thread that makes a record also asks the tool for a buffer, and
//! hands it back when it is full.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::Once;

use offramp_core::platform::linux::thread_id;
use offramp_core::platform::{self, Level};
use offramp_core::sync::Mutex;

use super::record::{Buffer, Cursor, Details, DeviceTime, Record, Subject};

/// `ompt_callback_buffer_request_t`.
pub(super) type Request = extern "C" fn(c_int, &mut usize, &mut usize);
/// `ompt_callback_buffer_complete_t`.
pub(super) type Complete = extern "C" fn(c_int, usize, usize, Cursor, c_int);

/// The trace of one device. Its address is the `ompt_device_t *` that the tool is given.
pub(super) struct Trace {
    pub(super) device: c_int,
    pub(super) processors: u32,
    /// This is never locked during a callback, since the tool may call us from there.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each [`Subject`], the event that the tool has enabled it by.
    events: [Option<c_uint>; 3],
    /// The tool's callbacks, from the trace's start until its stop.
    callbacks: Option<(Request, Complete)>,
    is_paused: bool,
    /// A buffer that has records and room for more, and the callback that it goes back to.
    buffer: Option<(Buffer, Complete)>,
}

impl State {
    /// The event that a record of this subject gets, and the callbacks, if such records are wanted.
    fn wanted(&self, subject: Subject) -> Option<(c_uint, (Request, Complete))> {
        self.events[subject as usize].zip(self.callbacks).filter(|_| !self.is_paused)
    }
}

/// Traces are never freed, because tools use them after their devices have been finalized.
static TRACES: Mutex<Vec<&Trace>> = Mutex::new(Vec::new());

/// Runs `work` while no other thread uses a buffer. Tools rely on getting the buffers one at a time
/// and in order. A tool that flushes or stops a trace from its own callback comes here twice.
fn one_at_a_time(work: impl FnOnce()) {
    static TURN: Mutex<()> = Mutex::new(());
    thread_local!(static HAS_TURN: Cell<bool> = const { Cell::new(false) });
    let had_turn = HAS_TURN.replace(true);
    let _turn = (!had_turn).then(|| TURN.lock());
    work();
    HAS_TURN.set(had_turn);
}

/// Devices are finalized after the tool's static objects have been destroyed, and a tool may need
/// those to read a buffer. An exit handler that is added now runs before their destructors.
fn flush_early_in_exit() {
    static ADDED: Once = Once::new();
    extern "C" fn flush_all() {
        let traces = TRACES.lock().clone();
        traces.into_iter().for_each(Trace::flush);
    }
    // SAFETY: this library is never unloaded, so the handler stays callable.
    ADDED.call_once(|| _ = unsafe { libc::atexit(flush_all) });
}

impl Trace {
    /// Makes the trace of a device that has just started.
    pub(super) fn add(device: c_int, processors: u32) -> &'static Self {
        let trace = Box::leak(Box::new(Self { device, processors, state: Mutex::default() }));
        TRACES.lock().push(trace);
        trace
    }

    pub(super) fn find(is_wanted: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        TRACES.lock().iter().copied().find(|trace| is_wanted(trace))
    }

    /// The trace of this device, if the tool wants records of `subject` from it now.
    pub(super) fn recording(device: c_int, subject: Subject) -> Option<&'static Self> {
        Self::find(|it| it.device == device).filter(|it| it.state.lock().wanted(subject).is_some())
    }

    /// Turns a subject's records on, with `event` as their type, or else off.
    pub(super) fn select(&self, subject: Subject, event: Option<c_uint>) {
        self.state.lock().events[subject as usize] = event;
    }

    /// The first buffer is not asked for yet, because a tool may still be setting itself up.
    pub(super) fn start(&self, request: Request, complete: Complete) {
        let mut state = self.state.lock();
        state.callbacks = Some((request, complete));
        state.is_paused = false;
    }

    pub(super) fn pause(&self, is_paused: bool) {
        self.state.lock().is_paused = is_paused;
    }

    /// Gives the tool every record that has been made.
    pub(super) fn flush(&self) {
        one_at_a_time(|| {
            let buffer = self.state.lock().buffer.take();
            buffer.inspect(|(buffer, complete)| self.hand_back(buffer, *complete));
        });
    }

    pub(super) fn stop(&self) {
        self.state.lock().callbacks = None;
        self.flush();
    }

    fn hand_back(&self, buffer: &Buffer, complete: Complete) {
        const OWNED_BY_TOOL: c_int = 1;
        complete(self.device, buffer.start, buffer.used, buffer.first(), OWNED_BY_TOOL);
    }

    /// Asks the tool for a buffer. If it has none to give, the trace stops, as OpenMP specifies.
    fn request(&self, (request, complete): (Request, Complete)) -> Option<(Buffer, Complete)> {
        let (mut start, mut size) = (0, 0);
        request(self.device, &mut start, &mut size);
        flush_early_in_exit();
        // SAFETY: the tool leaves these bytes to us until we hand them back.
        let buffer = (start != 0 && size != 0).then(|| unsafe { Buffer::new(start, size) });
        if buffer.as_ref().is_some_and(|buffer| !buffer.is_full()) {
            return buffer.zip(Some(complete));
        }
        self.state.lock().callbacks = None;
        if let Some(buffer) = buffer {
            let message = format_args!(
                "the trace of device {} has stopped, because the OMPT tool's buffer of {size} \
                 bytes cannot hold a record of {}; give the tool larger buffers",
                self.device,
                size_of::<Record>()
            );
            platform::current().log(Level::Warning, message);
            self.hand_back(&buffer, complete);
        }
        None
    }

    /// Adds a record, if the tool still wants it. `details` is the member for `subject`.
    pub(super) fn record(&self, subject: Subject, time: DeviceTime, target: u64, details: Details) {
        let thread = thread_id().into();
        one_at_a_time(|| {
            let mut state = self.state.lock();
            let Some((event, callbacks)) = state.wanted(subject) else { return };
            let buffer = state.buffer.take();
            drop(state);
            let Some((mut buffer, complete)) = buffer.or_else(|| self.request(callbacks)) else {
                return;
            };
            buffer.push(Record { event, time, thread, target, details });
            let mut state = self.state.lock();
            if buffer.is_full() || state.callbacks.is_none() {
                drop(state);
                self.hand_back(&buffer, complete);
            } else {
                state.buffer = Some((buffer, complete));
            }
        });
    }
}
