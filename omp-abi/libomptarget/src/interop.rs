//! Interop objects: a device's native context, and a stream that foreign libraries can work on.

use std::ffi::{CStr, c_int};
use std::ptr;

use offramp_core::hal::NativeHandles;
use offramp_core::image::Machine;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Stream};
use offramp_omp::Device;
use offramp_omp::observe::Site;
use offramp_omp_process::Caller;

use crate::state::PROCESS;

/// A completion callback. It is given the object, and the word that was registered with it.
pub(crate) type Callback = unsafe extern "C" fn(*const Interop, usize);

/// The values of `omp_interop_fr_t` for the CUDA runtime API and the CUDA driver API. The two have
/// the same handles.
pub(crate) const CUDA: c_int = 1;
pub(crate) const CUDA_DRIVER: c_int = 2;

/// What an `omp_interop_t` points to.
pub(crate) struct Interop {
    device: &'static Device,
    /// The program asked for the CUDA driver API. That changes only the reported id and name.
    prefers_driver: bool,
    /// For an implicit object, libomp's number for the thread that it belongs to.
    thread: Option<c_int>,
    /// The value of each of [`PROPERTIES`].
    values: [Value; 9],
    /// Every object has a stream, because clang passes only `target` for
    /// `init(target, targetsync)`.
    stream: Mutex<Box<dyn Stream>>,
    callbacks: Mutex<Vec<(Callback, usize)>>,
}

/// The implicit objects. The runtime creates them for `dispatch` constructs, one for each thread
/// and device, and never frees them.
static IMPLICIT: Mutex<Vec<&Interop>> = Mutex::new(Vec::new());

/// The value of an interop property.
#[derive(Clone, Copy)]
pub(crate) enum Value {
    Int(isize),
    Pointer(usize),
    Text(&'static CStr),
    Absent,
}

/// The name and the C type of each property. Their numbers are -1, -2 and so on.
pub(crate) const PROPERTIES: [(&CStr, &CStr); 9] = [
    (c"fr_id", c"omp_interop_fr_t"),
    (c"fr_name", c"const char *"),
    (c"vendor", c"int"),
    (c"vendor_name", c"const char *"),
    (c"device_num", c"int"),
    (c"platform", c"void *"),
    (c"device", c"void *"),
    (c"device_context", c"void *"),
    (c"targetsync", c"void *"),
];

/// `omp_interop_rc_t`.
#[derive(Clone, Copy)]
pub(crate) enum Code {
    NoValue = 1,
    Success = 0,
    Empty = -1,
    OutOfRange = -2,
    IsInt = -3,
    IsPointer = -4,
    IsText = -5,
    Other = -6,
}

/// The index in [`PROPERTIES`] of the property with this number: 0 for -1, 1 for -2, and so on.
pub(crate) fn index_of(property: c_int) -> Option<usize> {
    usize::try_from(!property).ok().filter(|&index| index < PROPERTIES.len())
}

/// The value of each of [`PROPERTIES`]. `stream` is the vendor's handle. The ids of runtimes and
/// vendors come from OpenMP's "Additional Definitions" document.
fn values(
    device: &Device,
    native: NativeHandles,
    stream: usize,
    prefers_driver: bool,
) -> [Value; 9] {
    use Value::{Absent, Int, Pointer, Text};
    let handle = |handle: usize| if handle == 0 { Absent } else { Pointer(handle) };
    let number = Int(device.number() as isize);
    let [id, name, vendor, vendor_name, device] = match device.info().target.machine {
        Machine::Nvptx => {
            let id = if prefers_driver { CUDA_DRIVER } else { CUDA };
            let name = if prefers_driver { c"cuda_driver" } else { c"cuda" };
            [Int(id as isize), Text(name), Int(11), Text(c"nvidia"), Pointer(native.device)]
        }
        Machine::Amdgcn => [Int(7), Text(c"hsa"), Int(1), Text(c"amd"), handle(native.device)],
        _ => [Absent, Absent, Int(0), Text(c"unknown"), Absent],
    };
    [id, name, vendor, vendor_name, number, Absent, device, handle(native.context), handle(stream)]
}

impl Interop {
    fn new(device: &'static Device, prefers_driver: bool, thread: Option<c_int>) -> Result<Self> {
        let context = device.context()?;
        let mut stream = context.stream()?;
        let values = values(device, context.device().native(), stream.native(), prefers_driver);
        let stream = Mutex::new(stream);
        Ok(Self { device, prefers_driver, thread, values, stream, callbacks: Mutex::default() })
    }

    /// A new object for the device with this number. Given a `thread`, it is that thread's implicit
    /// object instead, which is created on first use. The result is null for the host, and after a
    /// failure, which prints a warning.
    pub(crate) fn get(device: i64, prefers_driver: bool, thread: Option<c_int>) -> *const Self {
        let _call = PROCESS.enter(Caller::Program);
        let device = PROCESS.construct_device(device, &Site::default());
        let Some(device) = device else { return ptr::null() };
        let is_wanted = |it: &&Self| {
            it.thread == thread && it.prefers_driver == prefers_driver && ptr::eq(it.device, device)
        };
        if let Some(known) = thread.and_then(|_| IMPLICIT.lock().iter().copied().find(is_wanted)) {
            return known;
        }
        let created = Self::new(device, prefers_driver, thread).map(Box::new).map(Box::leak);
        let Some(object) = PROCESS.check_routine("interop init", created) else {
            return ptr::null();
        };
        if thread.is_none() {
            return ptr::from_mut(object);
        }
        IMPLICIT.lock().push(object);
        &*object
    }

    /// [Completes](Self::complete) each of a thread's implicit objects.
    pub(crate) fn complete_implicit(thread: c_int) {
        let is_owned = |it: &&Self| it.thread == Some(thread);
        // The list is copied, since its lock must not be held while the streams are waited for.
        let owned = Vec::from_iter(IMPLICIT.lock().iter().copied().filter(is_owned));
        owned.into_iter().for_each(Self::complete);
    }

    /// Completes an object, and frees it unless it is implicit. Returns false for null.
    ///
    /// # Safety
    /// `object` is null or a live object. Unless it is implicit, it is not used again.
    pub(crate) unsafe fn destroy(object: *const Self) -> bool {
        let _call = PROCESS.enter(Caller::Program);
        // SAFETY: the caller passes null or a live object.
        let Some(live) = (unsafe { object.as_ref() }) else { return false };
        live.complete();
        if live.thread.is_none() {
            // SAFETY: the object came from a `Box`, and only an implicit one has another user.
            drop(unsafe { Box::from_raw(object.cast_mut()) });
        }
        true
    }

    /// Has the next [`complete`](Self::complete) call `callback` with `data`.
    ///
    /// # Safety
    /// That call is sound.
    pub(crate) unsafe fn add_callback(&self, callback: Callback, data: usize) {
        self.callbacks.lock().push((callback, data));
    }

    /// Waits for the foreign work on the stream, and then runs the callbacks.
    pub(crate) fn complete(&self) {
        let _call = PROCESS.enter(Caller::Program);
        if let Err(error) = self.stream.lock().synchronize() {
            let work = format_args!("work on an interop stream of device {}", self.device.number());
            PROCESS.fatal(format_args!("{work} failed: {error}"));
        }
        let callbacks = std::mem::take(&mut *self.callbacks.lock());
        // SAFETY: `add_callback` was promised that each of these calls is sound.
        callbacks.into_iter().for_each(|(callback, data)| unsafe { callback(self, data) });
    }
}

/// The value of a property, if `pick` accepts its type, and otherwise zero or null. The outcome is
/// written to `code`.
pub(crate) fn property<T: Default>(
    object: Option<&Interop>,
    property: c_int,
    code: Option<&mut c_int>,
    pick: impl FnOnce(Value) -> Option<T>,
) -> T {
    let value = object.ok_or(Code::Empty).and_then(|object| {
        let value = object.values[index_of(property).ok_or(Code::OutOfRange)?];
        pick(value).ok_or(match value {
            Value::Int(_) => Code::IsInt,
            Value::Pointer(_) => Code::IsPointer,
            Value::Text(_) => Code::IsText,
            Value::Absent => Code::NoValue,
        })
    });
    if let Some(code) = code {
        *code = value.as_ref().err().copied().unwrap_or(Code::Success) as c_int;
    }
    value.unwrap_or_default()
}
