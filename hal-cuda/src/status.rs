//! Translates the driver's statuses into kinds of error, and into messages that a user can act on.

use offramp_core::ErrorKind::{self, *};

use crate::sys::{self, Status};

/// Returns the kind of a failure, and a message with its cause and remedy.
pub(crate) fn explain(status: Status) -> (ErrorKind, &'static str) {
    if let Some(cause) = fault_cause(status) {
        return (DeviceFault, cause);
    }
    if let Some(cause) = unusable_gpu_cause(status) {
        return (Driver, cause);
    }
    match status {
        sys::NO_DEVICE => (Unavailable, "the CUDA driver sees no GPU; check CUDA_VISIBLE_DEVICES"),
        sys::STUB_LIBRARY => (Unavailable, "libcuda.so.1 is the toolkit's stub, not a driver"),
        sys::DEINITIALIZED => (Unavailable, "the CUDA driver has already shut down"),
        sys::OUT_OF_MEMORY => (OutOfMemory, "out of memory"),
        sys::INVALID_VALUE => (InvalidArgument, "the driver refused an address, size or shape"),
        sys::HOST_MEMORY_ALREADY_REGISTERED => {
            (InvalidArgument, "part of that host memory is pinned already")
        }
        sys::LAUNCH_OUT_OF_RESOURCES => {
            (InvalidArgument, "a team needs more registers than there are; use fewer threads")
        }
        sys::NOT_FOUND => (NotFound, "the image has no such symbol"),
        sys::NOT_SUPPORTED => (Unsupported, "this GPU or driver cannot do that"),
        sys::INVALID_IMAGE | sys::INVALID_PTX | sys::INVALID_SOURCE => {
            (InvalidImage, "the device image is damaged, or too new for the driver; rebuild it")
        }
        sys::SHARED_OBJECT_SYMBOL_NOT_FOUND => {
            (InvalidImage, "the device image needs a symbol that it lacks; link it again")
        }
        sys::NO_BINARY_FOR_GPU => (
            IncompatibleImage,
            "the driver cannot run this image; rebuild it for this GPU, or update the driver",
        ),
        sys::UNSUPPORTED_PTX_VERSION => (
            IncompatibleImage,
            "the image's PTX is newer than the driver; update the driver, or build a cubin",
        ),
        sys::JIT_COMPILER_NOT_FOUND | sys::JIT_COMPILATION_DISABLED => (
            IncompatibleImage,
            "the driver's PTX compiler is missing or turned off; restore it, or build a cubin",
        ),
        _ => (Driver, "the CUDA driver failed"),
    }
}

/// The message for a status after which the context's memory is lost or cannot be trusted.
fn fault_cause(status: Status) -> Option<&'static str> {
    Some(match status {
        sys::ILLEGAL_ADDRESS => {
            "illegal address on the device; likely a pointer to data that is not mapped, an index \
             out of bounds, or a stack overflow (see LIBOMPTARGET_STACK_SIZE)"
        }
        sys::MISALIGNED_ADDRESS | sys::INVALID_ADDRESS_SPACE => {
            "misaligned or invalid address on the device; likely a bad pointer cast"
        }
        sys::ASSERT => "an assertion failed on the device",
        sys::HARDWARE_STACK_ERROR => "the device's stack overflowed; raise LIBOMPTARGET_STACK_SIZE",
        sys::LAUNCH_FAILED | sys::ILLEGAL_INSTRUCTION | sys::INVALID_PC => {
            "the kernel hit a trap; likely abort, a failed assertion or a bad function pointer"
        }
        sys::TENSOR_MEMORY_LEAK => "a kernel ended without freeing its tensor memory",
        sys::LAUNCH_TIMEOUT => "the display's watchdog stopped a long kernel",
        sys::ECC_UNCORRECTABLE => "the GPU's memory has an uncorrectable error",
        sys::NVLINK_UNCORRECTABLE => "an NVLink connection has an uncorrectable error",
        sys::CONTAINED => "a bad access to another GPU's memory, or a hardware error",
        sys::EXTERNAL_DEVICE => "a device that the GPU waited for has failed",
        sys::MPS_CLIENT_TERMINATED => "the MPS server has ended this process's use of the GPU",
        sys::CONTEXT_IS_DESTROYED => {
            "the GPU's context is gone, with all its memory; do not call cudaDeviceReset"
        }
        _ => return None,
    })
}

/// The message for a status which means that a GPU is present but cannot be used. The user is
/// warned of such a GPU, but not of an absent one.
fn unusable_gpu_cause(status: Status) -> Option<&'static str> {
    Some(match status {
        sys::NOT_INITIALIZED => {
            "the CUDA driver cannot start here; a forked child cannot use its parent's GPU"
        }
        sys::DEVICE_UNAVAILABLE => "the GPU is busy or unavailable",
        sys::DEVICE_NOT_LICENSED => "the virtual GPU has no licence",
        sys::NOT_PERMITTED => "the driver does not permit that, as inside a stream's host function",
        sys::SYSTEM_NOT_READY => {
            "the system is not ready for CUDA; check NVIDIA's daemons, such as the fabric manager"
        }
        sys::SYSTEM_DRIVER_MISMATCH => {
            "libcuda.so.1 does not match the kernel's driver; check LD_LIBRARY_PATH, or reboot \
             after an update"
        }
        sys::COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "this GPU cannot use the forward-compatibility libcuda.so.1; take it off the library path"
        }
        sys::MPS_CONNECTION_FAILED..=sys::MPS_MAX_CONNECTIONS_REACHED => {
            "the MPS server is unreachable, not ready or full; check its log"
        }
        _ => return None,
    })
}
