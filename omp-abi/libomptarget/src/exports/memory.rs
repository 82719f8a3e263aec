//! Routines that allocate, pin, associate and look up memory.

use std::ffi::{c_int, c_void};
use std::ptr;

use offramp_core::Result;
use offramp_core::hal::MemoryKind;
use offramp_omp::Device;
use offramp_omp::observe::Site;
use offramp_omp_process::{Caller, Memory};

use super::{FAILURE, SUCCESS};
use crate::state::PROCESS;

/// Calls `on_host` or `on_device`, whichever the device number means. After a failure it prints a
/// warning and returns `None`.
fn on_host_or_device<T>(
    routine: &str,
    number: c_int,
    on_host: impl FnOnce() -> T,
    on_device: impl FnOnce(&Device) -> Result<T>,
) -> Option<T> {
    let _call = PROCESS.enter(Caller::Program);
    match PROCESS.routine_device(routine, number)? {
        Memory::Host => Some(on_host()),
        Memory::Device(device) => PROCESS.check_routine(routine, on_device(device)),
    }
}

pub(super) fn allocate(routine: &str, kind: MemoryKind, size: usize, number: c_int) -> *mut c_void {
    if size == 0 {
        return ptr::null_mut();
    }
    // SAFETY: `malloc` has no preconditions.
    let on_host = || unsafe { libc::malloc(size) };
    let memory = on_host_or_device(routine, number, on_host, |device| {
        let address = device.allocate(&Site::default(), kind, size);
        Ok(address.map_err(|e| e.context(format_args!("cannot allocate {size} bytes")))? as _)
    });
    memory.unwrap_or(ptr::null_mut())
}

/// Frees memory on the device that owns it.
///
/// # Safety
/// `pointer` is null or came from [`allocate`], and no unfinished work uses it.
unsafe fn free(routine: &str, pointer: *mut c_void, number: c_int) {
    if pointer.is_null() {
        return;
    }
    let _call = PROCESS.enter(Caller::Program);
    // libomp's allocators pass the current default device, which may not be the one that allocated.
    // So every device is asked whether it owns the pointer.
    let owner = PROCESS.runtime().known_devices().find(|device| device.owns(pointer as u64));
    // SAFETY: nothing uses the memory any more. It came from a device, or else from `malloc`.
    unsafe {
        let free = |device: &Device| device.free(&Site::default(), pointer as u64);
        match owner.map(free) {
            Some(freed) => PROCESS.check_routine(routine, freed),
            None => on_host_or_device(routine, number, || libc::free(pointer), free),
        };
    }
}

/// Defines the routines that allocate and free each kind of memory.
macro_rules! allocators {
    ($($kind:ident: $allocate:ident, $free:ident;)*) => {$(export! {
        fn $allocate(size: usize, device: c_int) -> *mut c_void {
            allocate(stringify!($allocate), MemoryKind::$kind, size, device)
        }

        fn $free(pointer: *mut c_void, device: c_int) {
            // SAFETY: OpenMP requires null, or an allocation that is no longer in use.
            unsafe { free(stringify!($free), pointer, device) }
        }
    })*};
}

allocators! {
    Device: omp_target_alloc, omp_target_free;
    Device: llvm_omp_target_alloc_device, llvm_omp_target_free_device;
    Pinned: llvm_omp_target_alloc_host, llvm_omp_target_free_host;
    Managed: llvm_omp_target_alloc_shared, llvm_omp_target_free_shared;
}

/// `omp_pause_resource_all` passes this in place of a device number.
const ALL_DEVICES: c_int = -11;

export! {
    /// Only device code has dynamic shared memory.
    fn llvm_omp_target_dynamic_shared_alloc() -> *mut c_void {
        ptr::null_mut()
    }

    fn llvm_omp_target_lock_mem(host: usize, size: usize, device: c_int) -> u64 {
        // SAFETY: the program keeps the range valid until it unlocks it.
        let pin = |device: &Device| unsafe { device.pin(host, size) };
        let wanted = host != 0 && size > 0;
        wanted.then(|| on_host_or_device("llvm_omp_target_lock_mem", device, || host as u64, pin)).flatten().unwrap_or(0)
    }

    fn llvm_omp_target_unlock_mem(host: usize, device: c_int) {
        // SAFETY: the program has waited for all work that uses the range.
        let unpin = |device: &Device| unsafe { device.unpin(host) };
        // A disabled device's number means the host, but it may have pinned the range earlier.
        let on_host = || drop(PROCESS.runtime().known_devices().nth(device as usize).map(unpin));
        on_host_or_device("llvm_omp_target_unlock_mem", device, on_host, unpin);
    }

    fn omp_target_is_present(host: usize, device: c_int) -> c_int {
        let ask = |device: &Device| device.is_present(host);
        (host != 0 && on_host_or_device("omp_target_is_present", device, || true, ask) == Some(true)).into()
    }

    fn omp_get_mapped_ptr(host: usize, device: c_int) -> u64 {
        let ask = |device: &Device| Ok(device.mapped_address(host)?.unwrap_or(0));
        (host != 0).then(|| on_host_or_device("omp_get_mapped_ptr", device, || host as u64, ask)).flatten().unwrap_or(0)
    }

    /// libomp calls this for `omp_pause_resource` on a device. It frees the pool's unused memory.
    /// Mapped data stays, even for a hard pause.
    fn tgt_pause_resource(_kind: c_int, number: c_int) -> c_int {
        let _call = PROCESS.enter(Caller::Program);
        let is_meant = |device: &&Device| number == ALL_DEVICES || number as usize == device.number();
        let devices = PROCESS.runtime().known_devices().filter(is_meant);
        devices.filter_map(Device::started_context).for_each(|context| _ = context.trim());
        let exists = number == ALL_DEVICES || usize::try_from(number).is_ok_and(|it| it < PROCESS.device_count());
        (!exists).into()
    }

    fn omp_target_is_accessible(host: usize, size: usize, device: c_int) -> c_int {
        let ask = |device: &Device| device.can_access(host, size);
        (host != 0 && on_host_or_device("omp_target_is_accessible", device, || true, ask) == Some(true)).into()
    }

    fn omp_target_associate_ptr(host: usize, copy: u64, size: usize, offset: usize, device: c_int) -> c_int {
        if host == 0 || copy == 0 || size == 0 {
            return FAILURE;
        }
        let copy = copy.wrapping_add(offset as u64);
        on_host_or_device("omp_target_associate_ptr", device, || FAILURE, |device| {
            // SAFETY: OpenMP requires both ranges to stay valid until they are disassociated.
            unsafe { device.associate(&Site::default(), host, copy, size) }.map(|()| SUCCESS)
        })
        .unwrap_or(FAILURE)
    }

    fn omp_target_disassociate_ptr(host: usize, device: c_int) -> c_int {
        on_host_or_device("omp_target_disassociate_ptr", device, || FAILURE, |device| {
            device.disassociate(&Site::default(), host).map(|()| SUCCESS)
        })
        .unwrap_or(FAILURE)
    }
}
