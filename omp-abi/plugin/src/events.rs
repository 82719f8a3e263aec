//! Events, by which LLVM orders the copies of constructs that share a mapping.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering;

use offramp_core::sync::Mutex;
use offramp_core::{Event, Result};
use offramp_omp_abi::export;

use crate::queue::{AsyncInfo, AsyncQueue, Download};
use crate::state::{SUCCESS, status};

/// A point in a lane's work. LLVM marks one after every new mapping and seldom needs it, so while
/// a device serves one construct at a time, the driver is asked for an event only by who waits.
#[derive(Clone)]
pub(crate) struct Mark {
    queue: &'static AsyncQueue,
    times_finished: u64,
    event: Option<Event>,
}

/// What LLVM holds as an event. Empty is complete.
type EventCell = Mutex<Option<Mark>>;

impl Mark {
    fn new(queue: &'static AsyncQueue, at_once: bool) -> Result<Option<Self>> {
        let mut work = queue.work.lock();
        if let Some(download) = work.last_download.take() {
            drop(work);
            return complete_copy_back(queue, download).map(|()| None);
        }
        let event = at_once.then(|| work.stream.record()).transpose()?;
        if at_once {
            work.stream.flush()?;
        }
        Ok(Some(Self { event, ..Self::end_of(queue) }))
    }

    /// The end of the lane's present work.
    pub(crate) fn end_of(queue: &'static AsyncQueue) -> Self {
        Self { queue, times_finished: queue.times_finished.load(Ordering::Relaxed), event: None }
    }

    fn is_passed(&self) -> bool {
        self.queue.times_finished.load(Ordering::Acquire) != self.times_finished
    }

    /// An event that completes no earlier than the point.
    fn into_event(self) -> Result<Event> {
        if let Some(event) = self.event {
            return Ok(event);
        }
        let mut work = self.queue.work.lock();
        if self.is_passed() {
            return Ok(Event::default());
        }
        let event = work.stream.record()?;
        work.stream.flush().map(|()| event)
    }
}

/// LLVM marks an event after a download only when that ends a mapping. The event promises that the
/// host has the data, for another construct may then upload it again, so this waits.
///
/// LLVM gives up a reference as soon as a kernel is issued, so another thread's kernel may still have
/// been at work on the data. Then it is copied once more, after that kernel.
fn complete_copy_back(
    queue: &AsyncQueue,
    Download { piece, unfinished_kernels }: Download,
) -> Result<()> {
    let is_stale = !unfinished_kernels.is_empty();
    unfinished_kernels.into_iter().try_for_each(|kernel| kernel.into_event()?.wait())?;
    let mut work = queue.work.lock();
    if is_stale {
        // SAFETY: LLVM keeps both sides until it has waited for the lane.
        unsafe { work.stream.download(&[piece]) }?;
    }
    work.advance(true).map(drop)
}

/// The mark in `slot`, unless it is known to be passed.
fn pending(cell: &EventCell) -> Option<Mark> {
    let mut mark = cell.lock();
    mark.take_if(|mark| mark.is_passed());
    mark.clone()
}

export! {
    fn __tgt_rtl_create_event(_id: c_int, cell: *mut Box<EventCell>) -> c_int {
        // SAFETY: LLVM passes a place for a pointer.
        unsafe { cell.write(Box::default()) };
        SUCCESS
    }

    fn __tgt_rtl_record_event(id: c_int, cell: &EventCell, info: &AsyncInfo) -> c_int {
        status(id, |plugin, device| {
            let at_once = plugin.queues(device).has_had_concurrent_use();
            let mark = info.queue.map_or(Ok(None), |queue| Mark::new(queue, at_once))?;
            *cell.lock() = mark;
            Ok(())
        })
    }

    fn __tgt_rtl_wait_event(id: c_int, cell: &EventCell, info: &mut AsyncInfo) -> c_int {
        let is_ours = |mark: &Mark| info.queue.is_some_and(|queue| ptr::eq(queue, mark.queue));
        let Some(mark) = pending(cell).filter(|mark| !is_ours(mark)) else { return SUCCESS };
        status(id, |plugin, device| {
            let event = mark.into_event()?;
            plugin.issue(device, Some(info), |_, work| work.stream.wait_for(&event))
        })
    }

    fn __tgt_rtl_sync_event(id: c_int, cell: &EventCell) -> c_int {
        status(id, |_, _| pending(cell).map_or(Ok(()), |mark| mark.into_event()?.wait()))
    }

    fn __tgt_rtl_destroy_event(_id: c_int, _slot: Option<Box<EventCell>>) -> c_int {
        SUCCESS
    }
}
