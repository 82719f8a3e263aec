//! Events. As with the real driver, only creating one needs a current context.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::handles::{Handle, Table};
use super::stream::{query, stream_of, synchronize};
use super::{Out, allocating, fallible, reliable, waiting};
use crate::context::Context;
use crate::status::{Result, Status, require};
use crate::stream::{Mark, Stream};
use crate::work::Work;
use crate::{counts, lock};

const DISABLE_TIMING: u32 = 2;

struct Event {
    context: Arc<Context>,
    is_timed: bool,
    latest: Mutex<Option<Record>>,
}

struct Record {
    mark: Mark,
    time: Arc<OnceLock<Instant>>,
}

static EVENTS: Table<Event> = Table::new("event", Some(&counts::LIVE_EVENTS));

impl Event {
    /// An event that was never recorded has no mark, and counts as complete.
    fn mark(&self) -> Option<Mark> {
        lock(&self.latest).as_ref().map(|record| record.mark.clone())
    }

    fn time(&self) -> Result<Instant> {
        self.context.check()?;
        let latest = lock(&self.latest);
        let untimed =
            || Status::INVALID_HANDLE.because("the event is not timed, or was never recorded");
        let record = latest.as_ref().filter(|_| self.is_timed).ok_or_else(untimed)?;
        Ok(*record.time.get().ok_or(Status::NOT_READY)?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status {
    allocating("cuEventCreate", || {
        require(flags < 8, "unknown flags")?;
        let is_timed = flags & DISABLE_TIMING == 0;
        EVENTS.create(
            event,
            Arc::new(Event { context: Context::current()?, is_timed, latest: None.into() }),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    reliable("cuEventDestroy", || EVENTS.remove(event)?.context.check())
}

/// The first form, which LLVM loads.
#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy(event: Handle) -> Status {
    cuEventDestroy_v2(event)
}

pub(super) fn record(event: Handle, stream: &Arc<Stream>) -> Result {
    let event = EVENTS.get(event)?;
    if !Arc::ptr_eq(&event.context, &stream.context) {
        return Err(
            Status::INVALID_HANDLE.because("the event and the stream belong to different contexts")
        );
    }
    stream.context.check()?;
    let time = Arc::new(OnceLock::new());
    *lock(&event.latest) = Some(Record { mark: stream.submit(Work::Stamp(time.clone())), time });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    fallible("cuEventRecord", || record(event, &stream_of(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    waiting("cuEventQuery", || {
        EVENTS.get(event).and_then(|event| query(&event.context, event.mark().as_slice()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    waiting("cuEventSynchronize", || {
        EVENTS.get(event).and_then(|event| synchronize(&event.context, event.mark().as_slice()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    fallible("cuEventElapsedTime", || {
        let (start, end) = (EVENTS.get(start)?.time()?, EVENTS.get(end)?.time()?);
        // Each difference stops at zero.
        milliseconds.put(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime_v2(milliseconds, start, end)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    fallible("cuStreamWaitEvent", || {
        require(flags == 0, "the flags must be 0")?;
        let stream = stream_of(stream)?;
        stream.context.check()?;
        if let Some(mark) = EVENTS.get(event)?.mark() {
            stream.submit(Work::Wait(mark));
        }
        Ok(())
    })
}
