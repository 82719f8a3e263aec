//! The entry points that AMD's build of libomptarget adds, and that offramp implements.

use std::ffi::{c_int, c_void};
use std::ptr;

use offramp_core::hal::MemoryKind;
use offramp_omp_process::Memory;

use super::memory::allocate;
use crate::state::PROCESS;

export! {
    /// The device's compute units. AMD's compilers call this to size the buffer of a reduction, even
    /// if the region then runs on the host.
    fn ompx_get_team_procs(number: c_int) -> c_int {
        match PROCESS.routine_device("ompx_get_team_procs", number) {
            Some(Memory::Device(device)) => device.info().compute_units as c_int,
            _ => 1,
        }
    }

    /// Memory that the host and all of these devices can use.
    fn llvm_omp_target_alloc_multi_devices(size: usize, count: c_int, numbers: *const c_int) -> *mut c_void {
        // SAFETY: the program passes an array of `count` device numbers.
        let first = if count > 0 { unsafe { numbers.as_ref() } } else { None };
        let routine = "llvm_omp_target_alloc_multi_devices";
        first.map_or(ptr::null_mut(), |&number| allocate(routine, MemoryKind::Managed, size, number))
    }

    /// Only device code has dynamic shared memory.
    fn llvm_omp_get_dynamic_shared() -> *mut c_void {
        ptr::null_mut()
    }

    /// AMD's runtime can make mapped host memory coarse-grained, and this tells it of memory that is
    /// so already. offramp never changes host memory in that way, so it need not know.
    fn omp_register_coarse_grain_mem() {}

    fn omp_is_coarse_grain_mem_region() -> c_int {
        0
    }
}
