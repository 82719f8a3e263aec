//! The entry points of OMPT's tracing interface, which a tool looks up when a device starts.
//!
//! A device's handle is only ever compared, because Score-P passes a pointer of its own as one.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use offramp_core::sync::Mutex;
use offramp_omp_abi::loader::function;

use super::record::{Cursor, DeviceTime, NO_RECORD, Record, Subject, cursor_at, now};
use super::trace::{Complete, Request, Trace};

/// `ompt_device_t *`.
type Handle = *const Trace;

/// `ompt_set_result_t`.
#[repr(C)]
enum SetResult {
    Error = 0,
    Never = 1,
    Sometimes = 3,
    Always = 5,
}

/// `ompt_record_t`.
#[repr(C)]
enum Format {
    Ompt = 1,
    Invalid = 3,
}

/// `ompt_function_lookup_t`. There are no native records, so it finds no functions for those.
///
/// # Safety
/// `name` is null or a C string.
pub(super) unsafe extern "C" fn lookup(name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    match name.to_bytes() {
        b"ompt_get_device_num_procs" => get_device_num_procs as _,
        b"ompt_get_device_time" => get_device_time as _,
        b"ompt_translate_time" => translate_time as _,
        b"ompt_set_trace_ompt" => set_trace_ompt as _,
        b"ompt_start_trace" => start_trace as _,
        b"ompt_pause_trace" => pause_trace as _,
        b"ompt_flush_trace" => flush_trace as _,
        b"ompt_stop_trace" => stop_trace as _,
        b"ompt_advance_buffer_cursor" => advance_buffer_cursor as _,
        b"ompt_get_record_type" => get_record_type as _,
        b"ompt_get_record_ompt" => get_record_ompt as _,
        _ => ptr::null_mut(),
    }
}

fn trace_of(device: Handle) -> Option<&'static Trace> {
    Trace::find(|trace| ptr::eq(trace, device))
}

/// Calls `action` with the device's trace. Returns 1, or 0 if there is no such device.
fn control(device: Handle, action: impl FnOnce(&Trace)) -> c_int {
    trace_of(device).map(action).is_some().into()
}

extern "C" fn get_device_num_procs(device: Handle) -> c_int {
    trace_of(device).map_or(0, |trace| trace.processors as c_int)
}

extern "C" fn get_device_time(_device: Handle) -> DeviceTime {
    now()
}

/// Converts a device's time to that of `omp_get_wtime`.
///
/// That reads another clock, which depends on libomp's release and may drift from ours. Measuring
/// their offset afresh would add noise that could swap two close times. So the known offset is only
/// corrected as far as a new reading contradicts it.
extern "C" fn translate_time(_device: Handle, time: DeviceTime) -> f64 {
    /// Some releases of libomp count whole microseconds.
    const RESOLUTION: f64 = 1e-6;
    type Clock = extern "C" fn() -> f64;
    static KNOWN: Mutex<Option<(Clock, f64)>> = Mutex::new(None);
    let seconds = |time: DeviceTime| time as f64 * 1e-9;
    let known = *KNOWN.lock();
    // SAFETY: OpenMP gives the function this type.
    let find = || unsafe { function(libc::RTLD_DEFAULT, c"omp_get_wtime") }.zip(Some(0.0));
    let Some((host_clock, mut offset)) = known.or_else(find) else { return seconds(time) };
    // The second reading makes up for a first that was interrupted.
    for _ in 0..2 {
        let before = seconds(now());
        let host = host_clock();
        let after = seconds(now());
        offset = f64::max(offset, host - after - RESOLUTION).min(host - before + RESOLUTION);
    }
    *KNOWN.lock() = Some((host_clock, offset));
    seconds(time) + offset
}

/// `event` is a callback's number, or zero for all.
extern "C" fn set_trace_ompt(device: Handle, enable: c_uint, event: c_uint) -> SetResult {
    let Some(trace) = trace_of(device) else { return SetResult::Error };
    let select = |subject, event| trace.select(subject, (enable != 0).then_some(event));
    if event == 0 {
        Subject::ALL.into_iter().for_each(|subject| select(subject, subject.events()[0]));
        // "All" includes the events within a kernel, which are not recorded.
        return SetResult::Sometimes;
    }
    let subject = Subject::ALL.into_iter().find(|subject| subject.events().contains(&event));
    subject.map(|subject| select(subject, event)).map_or(SetResult::Never, |()| SetResult::Always)
}

extern "C" fn start_trace(
    device: Handle,
    request: Option<Request>,
    complete: Option<Complete>,
) -> c_int {
    let (Some(request), Some(complete)) = (request, complete) else { return 0 };
    control(device, |trace| trace.start(request, complete))
}

extern "C" fn pause_trace(device: Handle, begin_pause: c_int) -> c_int {
    control(device, |trace| trace.pause(begin_pause != 0))
}

extern "C" fn flush_trace(device: Handle) -> c_int {
    control(device, Trace::flush)
}

extern "C" fn stop_trace(device: Handle) -> c_int {
    control(device, Trace::stop)
}

/// `size` is the number of bytes that the buffer was handed back with.
extern "C" fn advance_buffer_cursor(
    _device: Handle,
    buffer: usize,
    size: usize,
    current: Cursor,
    next: Option<&mut Cursor>,
) -> c_int {
    let Some(next) = next else { return 0 };
    let following = current.saturating_add(size_of::<Record>());
    let found = cursor_at(following, buffer.saturating_add(size)).filter(|_| current >= buffer);
    *next = found.unwrap_or(NO_RECORD);
    found.is_some().into()
}

extern "C" fn get_record_type(_buffer: usize, current: Cursor) -> Format {
    if current == NO_RECORD { Format::Invalid } else { Format::Ompt }
}

extern "C" fn get_record_ompt(_buffer: usize, current: Cursor) -> *mut Record {
    current as *mut Record
}
