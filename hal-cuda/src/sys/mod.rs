//! The driver's types and constants, as `cuda.h` defines them.
//!
//! A status is a plain number and not an enum, because each release of CUDA adds more.

use core::ffi::{c_int, c_uint, c_void};

pub(crate) type Status = c_int;
pub(crate) type Device = c_int;
pub(crate) type DevicePointer = u64;

/// One of the driver's opaque objects: a context, module, function, stream, event, graph or node.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

pub(crate) const SUCCESS: Status = 0;
pub(crate) const INVALID_VALUE: Status = 1;
pub(crate) const OUT_OF_MEMORY: Status = 2;
pub(crate) const NOT_INITIALIZED: Status = 3;
pub(crate) const DEINITIALIZED: Status = 4;
pub(crate) const STUB_LIBRARY: Status = 34;
pub(crate) const DEVICE_UNAVAILABLE: Status = 46;
pub(crate) const NO_DEVICE: Status = 100;
pub(crate) const DEVICE_NOT_LICENSED: Status = 102;
pub(crate) const INVALID_IMAGE: Status = 200;
pub(crate) const NO_BINARY_FOR_GPU: Status = 209;
pub(crate) const ECC_UNCORRECTABLE: Status = 214;
pub(crate) const INVALID_PTX: Status = 218;
pub(crate) const NVLINK_UNCORRECTABLE: Status = 220;
pub(crate) const JIT_COMPILER_NOT_FOUND: Status = 221;
pub(crate) const UNSUPPORTED_PTX_VERSION: Status = 222;
pub(crate) const JIT_COMPILATION_DISABLED: Status = 223;
pub(crate) const CONTAINED: Status = 226;
pub(crate) const INVALID_SOURCE: Status = 300;
pub(crate) const SHARED_OBJECT_SYMBOL_NOT_FOUND: Status = 302;
pub(crate) const NOT_FOUND: Status = 500;
pub(crate) const NOT_READY: Status = 600;
pub(crate) const ILLEGAL_ADDRESS: Status = 700;
pub(crate) const LAUNCH_OUT_OF_RESOURCES: Status = 701;
pub(crate) const LAUNCH_TIMEOUT: Status = 702;
pub(crate) const CONTEXT_IS_DESTROYED: Status = 709;
pub(crate) const ASSERT: Status = 710;
pub(crate) const HOST_MEMORY_ALREADY_REGISTERED: Status = 712;
pub(crate) const HARDWARE_STACK_ERROR: Status = 714;
pub(crate) const ILLEGAL_INSTRUCTION: Status = 715;
pub(crate) const MISALIGNED_ADDRESS: Status = 716;
pub(crate) const INVALID_ADDRESS_SPACE: Status = 717;
pub(crate) const INVALID_PC: Status = 718;
pub(crate) const LAUNCH_FAILED: Status = 719;
pub(crate) const TENSOR_MEMORY_LEAK: Status = 721;
pub(crate) const NOT_PERMITTED: Status = 800;
pub(crate) const NOT_SUPPORTED: Status = 801;
pub(crate) const SYSTEM_NOT_READY: Status = 802;
pub(crate) const SYSTEM_DRIVER_MISMATCH: Status = 803;
pub(crate) const COMPAT_NOT_SUPPORTED_ON_DEVICE: Status = 804;
pub(crate) const MPS_CONNECTION_FAILED: Status = 805;
pub(crate) const MPS_MAX_CONNECTIONS_REACHED: Status = 809;
pub(crate) const MPS_CLIENT_TERMINATED: Status = 810;
pub(crate) const EXTERNAL_DEVICE: Status = 911;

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

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) function: Handle,
    pub(crate) groups: [c_uint; 3],
    pub(crate) threads: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) parameters: *mut *mut c_void,
    pub(crate) extra: *mut *mut c_void,
}

#[cfg(test)]
mod tests;
