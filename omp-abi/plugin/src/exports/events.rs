//! Events, by which LLVM orders the copies of constructs that share a mapping.

use std::ffi::c_int;
use std::ptr;

use offramp_core::sync::Mutex;
use offramp_omp_abi::export;

use super::{SUCCESS, status};
use crate::queue::{AsyncInfo, Mark};

/// What LLVM is given as an event. An empty cell counts as complete.
type EventCell = Mutex<Option<Mark>>;

/// The mark in `cell`, unless its queue is known to have passed it.
fn pending(cell: &EventCell) -> Option<Mark> {
    let mut mark = cell.lock();
    mark.take_if(|mark| mark.is_passed());
    mark.clone()
}

export! {
    fn __tgt_rtl_create_event(_id: c_int, cell: *mut Box<EventCell>) -> c_int {
        // SAFETY: LLVM passes the address of a pointer, for this call to fill in.
        unsafe { cell.write(Box::default()) };
        SUCCESS
    }

    fn __tgt_rtl_record_event(id: c_int, cell: &EventCell, info: &AsyncInfo) -> c_int {
        status(id, |plugin, device| {
            let record_now = plugin.queues(device).has_had_concurrent_use();
            let mark = info.queue.map_or(Ok(None), |queue| Mark::new(queue, record_now))?;
            *cell.lock() = mark;
            Ok(())
        })
    }

    fn __tgt_rtl_wait_event(id: c_int, cell: &EventCell, info: &mut AsyncInfo) -> c_int {
        // A queue runs its work in order, so it need not wait for a mark of its own.
        let is_ours = |mark: &Mark| info.queue.is_some_and(|queue| ptr::eq(queue, mark.queue));
        let Some(mark) = pending(cell).filter(|mark| !is_ours(mark)) else { return SUCCESS };
        status(id, |plugin, device| {
            let event = mark.into_event()?;
            plugin.queues(device).issue(device, Some(info), |_, work| work.stream.wait_for(&event))
        })
    }

    fn __tgt_rtl_sync_event(id: c_int, cell: &EventCell) -> c_int {
        status(id, |_, _| pending(cell).map_or(Ok(()), |mark| mark.into_event()?.wait()))
    }

    fn __tgt_rtl_destroy_event(_id: c_int, _cell: Option<Box<EventCell>>) -> c_int {
        SUCCESS
    }
}
