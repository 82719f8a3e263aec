//! Interop objects: a device's native context, and a stream that foreign libraries can work on.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use offramp_core::hal::NativeHandles;
use offramp_core::image::Machine;
use offramp_core::{Result, Stream};
use offramp_omp::Device;
use offramp_omp::observe::Site;
use offramp_omp_abi::Ident;
use offramp_omp_abi::libomp::{Dependence, libomp};

use crate::exit::ActiveCall;
use crate::memory::{FAILURE, SUCCESS};
use crate::policy::{construct_device, fatal, routine_failed};

type Callback = unsafe extern "C" fn(*const Interop, usize);

/// The values of `omp_interop_fr_t` for NVIDIA's two interfaces, whose handles are the same.
const CUDA: c_int = 1;
const CUDA_DRIVER: c_int = 2;

/// `interop_spec_t`: one item of a `prefer_type` clause.
#[repr(C)]
struct Preference {
    runtime: c_int,
    attributes: u32,
    vendor_attributes: i64,
}

/// Whether the driver API comes before the CUDA runtime among a program's preferences.
///
/// # Safety
/// `list` is null or has `count` items.
unsafe fn prefers_driver(count: c_int, list: *const Preference) -> bool {
    let count = if list.is_null() { 0 } else { count.max(0) as usize };
    // SAFETY: the caller's promise.
    let mut runtimes = (0..count).map(|index| unsafe { (*list.add(index)).runtime });
    runtimes.find(|&runtime| matches!(runtime, CUDA | CUDA_DRIVER)) == Some(CUDA_DRIVER)
}

struct Interop {
    device: &'static Device,
    prefers_driver: bool,
    handles: NativeHandles,
    /// Every object has a stream, since clang passes only `target` for `init(target, targetsync)`.
    native_stream: usize,
    stream: Mutex<Box<dyn Stream>>,
    callbacks: Mutex<Vec<(Callback, usize)>>,
}

/// Objects that belong to the runtime, for `dispatch` constructs: one for each thread and device.
static IMPLICIT: Mutex<Vec<(c_int, &Interop)>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
enum Value {
    Int(isize),
    Pointer(usize),
    Text(&'static CStr),
    Absent,
}

/// The name and C type of the properties from -1 down.
const PROPERTIES: [(&CStr, &CStr); 9] = [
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
enum Code {
    NoValue = 1,
    Success = 0,
    Empty = -1,
    OutOfRange = -2,
    IsInt = -3,
    IsPointer = -4,
    IsText = -5,
    Other = -6,
}

fn index_of(property: c_int) -> Option<usize> {
    usize::try_from(!property).ok().filter(|&index| index < PROPERTIES.len())
}

impl Interop {
    fn new(device: &'static Device, prefers_driver: bool) -> Result<Box<Self>> {
        let context = device.context()?;
        let mut stream = context.stream()?;
        let (handles, native_stream) = (context.device().native(), stream.native());
        let (stream, callbacks) = (Mutex::new(stream), Mutex::default());
        Ok(Box::new(Self { device, prefers_driver, handles, native_stream, stream, callbacks }))
    }

    fn create(device: Option<&'static Device>, prefers_driver: bool) -> Option<Box<Self>> {
        Self::new(device?, prefers_driver)
            .inspect_err(|error| routine_failed("interop init", error))
            .ok()
    }

    /// The values of [`PROPERTIES`]. The numbers are from OpenMP's additional definitions.
    fn values(&self) -> [Value; 9] {
        use Value::{Absent, Int, Pointer, Text};
        let handle = |handle: usize| if handle == 0 { Absent } else { Pointer(handle) };
        let NativeHandles { device, context, .. } = self.handles;
        let [id, name, vendor, vendor_name, device] = match self.device.info().target.machine {
            Machine::Nvptx => {
                let (id, name) = if self.prefers_driver {
                    (CUDA_DRIVER, c"cuda_driver")
                } else {
                    (CUDA, c"cuda")
                };
                [Int(id as isize), Text(name), Int(11), Text(c"nvidia"), Pointer(device)]
            }
            Machine::Amdgcn => [Int(7), Text(c"hsa"), Int(1), Text(c"amd"), handle(device)],
            _ => [Absent, Absent, Int(0), Text(c"unknown"), Absent],
        };
        let number = Int(self.device.number() as isize);
        [
            id,
            name,
            vendor,
            vendor_name,
            number,
            Absent,
            device,
            handle(context),
            handle(self.native_stream),
        ]
    }

    /// Waits for the foreign work on the stream, and then runs the callbacks.
    fn complete(&self) {
        let _call = ActiveCall::begin(false);
        if let Err(error) = lock(&self.stream).synchronize() {
            fatal(format_args!(
                "work on an interop stream of device {} failed: {error}",
                self.device.number()
            ));
        }
        let callbacks = std::mem::take(&mut *lock(&self.callbacks));
        // SAFETY: the program registered each with its argument.
        callbacks.into_iter().for_each(|(callback, data)| unsafe { callback(self, data) });
    }
}

/// A property, if `pick` accepts its type. `code` is told how it went.
fn property<T: Default>(
    object: Option<&Interop>,
    property: c_int,
    code: Option<&mut c_int>,
    pick: impl FnOnce(Value) -> Option<T>,
) -> T {
    let value = object.ok_or(Code::Empty).and_then(|object| {
        let value = object.values()[index_of(property).ok_or(Code::OutOfRange)?];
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

/// `interop_ctx_t`.
#[repr(C)]
struct Request {
    version: u32,
    flags: u32,
    thread: c_int,
}

const IMPLICIT_OBJECT: u32 = 1;

/// `dep_pack_t`.
#[repr(C)]
struct DependencePack {
    counts: [c_int; 2],
    lists: [*mut Dependence; 2],
}

/// # Safety
/// `list` has `count` dependences.
unsafe fn wait_for(count: c_int, list: *mut Dependence) {
    if let Some(libomp) = libomp().filter(|_| count > 0) {
        // SAFETY: the caller's promise.
        unsafe { libomp.wait_for(count, list) };
    }
}

/// # Safety
/// The pack is the compiler's.
unsafe fn wait_for_pack(pack: Option<&DependencePack>) {
    for (&count, &list) in pack.into_iter().flat_map(|pack| pack.counts.iter().zip(&pack.lists)) {
        // SAFETY: the caller's promise.
        unsafe { wait_for(count, list) };
    }
}

/// # Safety
/// `object` is null or a live object, which is not used again unless it is implicit.
unsafe fn destroy(object: *mut Interop) -> c_int {
    let _call = ActiveCall::begin(false);
    // SAFETY: the caller's promise.
    unsafe {
        let Some(live) = object.as_ref() else { return FAILURE };
        live.complete();
        if !lock(&IMPLICIT).iter().any(|(_, implicit)| ptr::eq(*implicit, object)) {
            drop(Box::from_raw(object));
        }
    }
    SUCCESS
}

export! {
    fn __tgt_interop_init(
        _at: *const Ident, _thread: c_int, object: &mut *mut Interop, _kind: c_int, device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler's list.
        unsafe { wait_for(count, dependences) };
        let _call = ActiveCall::begin(false);
        let device = construct_device(device.into(), &Site::default());
        *object = Interop::create(device, false).map_or(ptr::null_mut(), Box::into_raw);
    }

    fn __tgt_interop_use(
        _at: *const Ident, _thread: c_int, object: &Option<&Interop>, _device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler's list.
        unsafe { wait_for(count, dependences) };
        object.inspect(|object| object.complete());
    }

    fn __tgt_interop_destroy(
        _at: *const Ident, _thread: c_int, object: &mut *mut Interop, _device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler's list and the program's object.
        unsafe {
            wait_for(count, dependences);
            destroy(std::mem::take(object));
        }
    }

    fn __tgt_interop_get(
        _at: *const Ident, _kind: c_int, device: i64, preference_count: c_int,
        preferences: *const Preference, request: &Request, dependences: Option<&DependencePack>,
    ) -> *const Interop {
        // SAFETY: the compiler's pack and list.
        let driver = unsafe {
            wait_for_pack(dependences);
            prefers_driver(preference_count, preferences)
        };
        let _call = ActiveCall::begin(false);
        let device = construct_device(device, &Site::default());
        if request.flags & IMPLICIT_OBJECT == 0 {
            return Interop::create(device, driver).map_or(ptr::null(), |object| Box::leak(object));
        }
        let known = lock(&IMPLICIT).iter().copied().find(|(thread, object)| {
            (*thread, object.prefers_driver) == (request.thread, driver)
                && device.is_some_and(|device| ptr::eq(device, object.device))
        });
        let made = || {
            let entry = (request.thread, &*Box::leak(Interop::create(device, driver)?));
            lock(&IMPLICIT).push(entry);
            Some(entry)
        };
        known.or_else(made).map_or(ptr::null(), |(_, object)| object)
    }

    fn __tgt_interop_use60(
        _at: *const Ident, object: Option<&Interop>, _request: *const Request,
        dependences: Option<&DependencePack>,
    ) -> c_int {
        // SAFETY: the compiler's pack.
        unsafe { wait_for_pack(dependences) };
        object.inspect(|object| object.complete()).map_or(FAILURE, |_| SUCCESS)
    }

    fn __tgt_interop_release(
        _at: *const Ident, object: *mut Interop, _request: *const Request,
        dependences: Option<&DependencePack>,
    ) -> c_int {
        // SAFETY: the compiler's pack and the program's object.
        unsafe {
            wait_for_pack(dependences);
            destroy(object)
        }
    }

    /// libomp calls this at a thread's barriers and task waits.
    fn __tgt_target_sync(_at: *const Ident, thread: c_int) {
        let owned: Vec<_> = lock(&IMPLICIT).iter().copied().filter(|(owner, _)| *owner == thread).collect();
        owned.into_iter().for_each(|(_, object)| object.complete());
    }

    fn ompx_interop_add_completion_callback(
        object: Option<&Interop>, callback: Option<Callback>, data: usize,
    ) -> c_int {
        let Some((object, callback)) = object.zip(callback) else { return Code::Other as c_int };
        lock(&object.callbacks).push((callback, data));
        Code::Success as c_int
    }

    fn omp_get_interop_int(object: Option<&Interop>, id: c_int, code: Option<&mut c_int>) -> isize {
        property(object, id, code, |value| if let Value::Int(int) = value { Some(int) } else { None })
    }

    fn omp_get_interop_ptr(object: Option<&Interop>, id: c_int, code: Option<&mut c_int>) -> usize {
        property(object, id, code, |value| if let Value::Pointer(it) = value { Some(it) } else { None })
    }

    fn omp_get_interop_str(object: Option<&Interop>, id: c_int, code: Option<&mut c_int>) -> *const c_char {
        property(object, id, code, |value| if let Value::Text(it) = value { Some(it.as_ptr()) } else { None })
    }

    fn omp_get_interop_name(object: Option<&Interop>, id: c_int) -> *const c_char {
        object.and(index_of(id)).map_or(ptr::null(), |index| PROPERTIES[index].0.as_ptr())
    }

    fn omp_get_interop_type_desc(object: Option<&Interop>, id: c_int) -> *const c_char {
        object.and(index_of(id)).map_or(ptr::null(), |index| PROPERTIES[index].1.as_ptr())
    }
}
