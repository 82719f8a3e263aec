//! The `interop` construct, and the routines that read an interop object's properties.

use std::ffi::{c_char, c_int};
use std::ptr;

use offramp_omp_abi::Ident;
use offramp_omp_abi::libomp::{Dependence, libomp};

use super::{FAILURE, SUCCESS};
use crate::interop::{
    CUDA, CUDA_DRIVER, Callback, Code, Interop, PROPERTIES, Value, index_of, property,
};

/// `interop_spec_t`: one item of a `prefer_type` clause.
#[repr(C)]
struct Preference {
    runtime: c_int,
    attributes: u32,
    vendor_attributes: i64,
}

/// Whether a `prefer_type` clause names the CUDA driver API before the CUDA runtime API.
///
/// # Safety
/// `list` is null or has `count` items.
unsafe fn prefers_driver(count: c_int, list: *const Preference) -> bool {
    let count = if list.is_null() { 0 } else { count.max(0) as usize };
    // SAFETY: the list has `count` items, and `index` is below that.
    let mut runtimes = (0..count).map(|index| unsafe { (*list.add(index)).runtime });
    runtimes.find(|&runtime| matches!(runtime, CUDA | CUDA_DRIVER)) == Some(CUDA_DRIVER)
}

/// `interop_ctx_t`.
#[repr(C)]
struct Request {
    version: u32,
    flags: u32,
    thread: c_int,
}

/// The flag in [`Request`] that asks for the thread's implicit object.
const IMPLICIT_OBJECT: u32 = 1;

/// `dep_pack_t`.
#[repr(C)]
struct DependencePack {
    counts: [c_int; 2],
    lists: [*mut Dependence; 2],
}

/// Waits for the tasks that a `depend` clause names.
///
/// # Safety
/// `list` has `count` dependences.
unsafe fn wait_for(count: c_int, list: *mut Dependence) {
    if let Some(libomp) = libomp().filter(|_| count > 0) {
        // SAFETY: the caller's promise.
        unsafe { libomp.wait_for(count, list) };
    }
}

/// Waits for the tasks that both lists of a pack name.
///
/// # Safety
/// Each list has as many dependences as its count says.
unsafe fn wait_for_pack(pack: Option<&DependencePack>) {
    for (&count, &list) in pack.into_iter().flat_map(|pack| pack.counts.iter().zip(&pack.lists)) {
        // SAFETY: the caller's promise.
        unsafe { wait_for(count, list) };
    }
}

export! {
    fn __tgt_interop_init(
        _at: *const Ident, _thread: c_int, object: &mut *const Interop, _kind: c_int, device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler passes a list of `count` dependences.
        unsafe { wait_for(count, dependences) };
        *object = Interop::get(device.into(), false, None);
    }

    fn __tgt_interop_use(
        _at: *const Ident, _thread: c_int, object: &Option<&Interop>, _device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler passes a list of `count` dependences.
        unsafe { wait_for(count, dependences) };
        object.inspect(|object| object.complete());
    }

    fn __tgt_interop_destroy(
        _at: *const Ident, _thread: c_int, object: &mut *const Interop, _device: c_int,
        count: c_int, dependences: *mut Dependence,
    ) {
        // SAFETY: the compiler passes a list of `count` dependences.
        unsafe { wait_for(count, dependences) };
        // SAFETY: the program's object is null or live, and its variable is set to null here.
        unsafe { Interop::destroy(std::mem::take(object)) };
    }

    fn __tgt_interop_get(
        _at: *const Ident, _kind: c_int, device: i64, preference_count: c_int,
        preferences: *const Preference, request: &Request, dependences: Option<&DependencePack>,
    ) -> *const Interop {
        // SAFETY: the compiler passes each list in the pack with its true length.
        unsafe { wait_for_pack(dependences) };
        // SAFETY: the compiler passes `preference_count` preferences.
        let driver = unsafe { prefers_driver(preference_count, preferences) };
        Interop::get(device, driver, (request.flags & IMPLICIT_OBJECT != 0).then_some(request.thread))
    }

    fn __tgt_interop_use60(
        _at: *const Ident, object: Option<&Interop>, _request: *const Request,
        dependences: Option<&DependencePack>,
    ) -> c_int {
        // SAFETY: the compiler passes each list in the pack with its true length.
        unsafe { wait_for_pack(dependences) };
        object.inspect(|object| object.complete()).map_or(FAILURE, |_| SUCCESS)
    }

    fn __tgt_interop_release(
        _at: *const Ident, object: *const Interop, _request: *const Request,
        dependences: Option<&DependencePack>,
    ) -> c_int {
        // SAFETY: the compiler passes each list in the pack with its true length.
        unsafe { wait_for_pack(dependences) };
        // SAFETY: the program's object is null or live, and OpenMP forbids its use after this.
        if unsafe { Interop::destroy(object) } { SUCCESS } else { FAILURE }
    }

    /// libomp calls this at a thread's barriers and task waits.
    fn __tgt_target_sync(_at: *const Ident, thread: c_int) {
        Interop::complete_implicit(thread);
    }

    fn ompx_interop_add_completion_callback(
        object: Option<&Interop>, callback: Option<Callback>, data: usize,
    ) -> c_int {
        let Some((object, callback)) = object.zip(callback) else { return Code::Other as c_int };
        // SAFETY: the program passes a callback together with the argument that it expects.
        unsafe { object.add_callback(callback, data) };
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
