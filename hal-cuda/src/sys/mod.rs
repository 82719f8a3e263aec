//! The driver's types and constants, as `cuda.h` defines them.
//!
//! A status is a plain number and not an enum, because each release of CUDA adds more.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr::null_mut;

pub(crate) type Status = c_int;
pub(crate) type Device = c_int;
pub(crate) type DevicePointer = u64;

/// One of the driver's opaque objects: a context, module, function, stream, event, graph or node.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

// The statuses that callers branch on. Those that only need a message are in `status.rs`.
pub(crate) const SUCCESS: Status = 0;
pub(crate) const OUT_OF_MEMORY: Status = 2;
pub(crate) const NOT_READY: Status = 600;

pub(crate) const MAX_THREADS_PER_BLOCK: c_int = 1;
pub(crate) const MAX_BLOCK_DIM: [c_int; 3] = [2, 3, 4];
pub(crate) const MAX_GRID_DIM: [c_int; 3] = [5, 6, 7];
pub(crate) const MAX_SHARED_MEMORY_PER_BLOCK: c_int = 8;
pub(crate) const WARP_SIZE: c_int = 10;
pub(crate) const MAX_PITCH: c_int = 11;
pub(crate) const MULTIPROCESSOR_COUNT: c_int = 16;
pub(crate) const COMPUTE_MODE: c_int = 20;
pub(crate) const MAX_THREADS_PER_MULTIPROCESSOR: c_int = 39;
pub(crate) const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub(crate) const COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub(crate) const PAGEABLE_MEMORY_ACCESS: c_int = 88;
pub(crate) const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;

pub(crate) const MODE_PROHIBITED: u32 = 2;
pub(crate) const MODE_EXCLUSIVE_PROCESS: u32 = 3;

pub(crate) const FUNCTION_MAX_THREADS: c_int = 0;
pub(crate) const FUNCTION_SHARED_BYTES: c_int = 1;
pub(crate) const FUNCTION_REGISTERS: c_int = 4;
pub(crate) const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_int = 8;

pub(crate) const POINTER_MEMORY_TYPE: c_int = 2;
pub(crate) const POINTER_ON_DEVICE: c_int = 3;
pub(crate) const POINTER_RANGE_START: c_int = 11;
pub(crate) const POINTER_RANGE_SIZE: c_int = 12;

pub(crate) const MEMORY_HOST: c_uint = 1;
pub(crate) const MEMORY_DEVICE: c_uint = 2;

pub(crate) const LIMIT_STACK_SIZE: c_int = 0;
pub(crate) const LIMIT_HEAP_SIZE: c_int = 2;

/// Flags that pin memory for every context and map it into the devices. `cuMemHostAlloc` and
/// `cuMemHostRegister` use the same values.
pub(crate) const HOST_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub(crate) const ATTACH_GLOBAL: c_uint = 1;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const CAPTURE_RELAXED: c_int = 2;
pub(crate) const EVENT_BLOCKING_SYNC: c_uint = 1;
pub(crate) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(crate) const WAIT_VALUE_AT_LEAST: c_uint = 0;

/// One side of a `CUDA_MEMCPY2D`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Side2d {
    pub(crate) x: usize,
    pub(crate) y: usize,
    pub(crate) memory: c_uint,
    pub(crate) host: u64,
    pub(crate) device: DevicePointer,
    pub(crate) array: Handle,
    pub(crate) pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Copy2d {
    pub(crate) from: Side2d,
    pub(crate) to: Side2d,
    pub(crate) width: usize,
    pub(crate) height: usize,
}

/// One side of a `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Side3d {
    pub(crate) origin: [usize; 4],
    pub(crate) memory: c_uint,
    pub(crate) host: u64,
    pub(crate) device: DevicePointer,
    pub(crate) array: Handle,
    pub(crate) reserved: usize,
    pub(crate) pitch: usize,
    pub(crate) height: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub(crate) struct Copy3d {
    pub(crate) from: Side3d,
    pub(crate) to: Side3d,
    pub(crate) extent: [usize; 3],
}

/// The fields of a [`KernelNode`] that give the launch's shape.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Shape {
    pub(crate) groups: [c_uint; 3],
    pub(crate) threads: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) function: Handle,
    pub(crate) shape: Shape,
    pub(crate) parameters: *mut *mut c_void,
    pub(crate) extra: *mut *mut c_void,
}

impl KernelNode {
    /// `pointers` has the address of each argument, and must outlive the node.
    pub(crate) fn new(function: Handle, shape: Shape, pointers: &mut [*mut c_void]) -> Self {
        // For a kernel with no arguments, pass null. The driver checks the pointer even though it
        // reads nothing, and an empty slice's pointer is dangling.
        let parameters = if pointers.is_empty() { null_mut() } else { pointers.as_mut_ptr() };
        Self { function, shape, parameters, extra: null_mut() }
    }
}

#[cfg(test)]
mod tests;
