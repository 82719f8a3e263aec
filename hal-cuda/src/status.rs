//! Translates the driver's statuses into kinds of error, and into messages that a user can act on.

use offramp_core::ErrorKind::{self, *};

use crate::sys::{self, Status};

// `cuda.h` gives these names the prefix `CUDA_ERROR_`.
const INVALID_VALUE: Status = 1;
const NOT_INITIALIZED: Status = 3;
const DEINITIALIZED: Status = 4;
const STUB_LIBRARY: Status = 34;
const DEVICE_UNAVAILABLE: Status = 46;
const NO_DEVICE: Status = 100;
const DEVICE_NOT_LICENSED: Status = 102;
const INVALID_IMAGE: Status = 200;
const NO_BINARY_FOR_GPU: Status = 209;
const ECC_UNCORRECTABLE: Status = 214;
const INVALID_PTX: Status = 218;
const NVLINK_UNCORRECTABLE: Status = 220;
const JIT_COMPILER_NOT_FOUND: Status = 221;
const UNSUPPORTED_PTX_VERSION: Status = 222;
const JIT_COMPILATION_DISABLED: Status = 223;
const CONTAINED: Status = 226;
const INVALID_SOURCE: Status = 300;
const SHARED_OBJECT_SYMBOL_NOT_FOUND: Status = 302;
const NOT_FOUND: Status = 500;
const ILLEGAL_ADDRESS: Status = 700;
const LAUNCH_OUT_OF_RESOURCES: Status = 701;
const LAUNCH_TIMEOUT: Status = 702;
const CONTEXT_IS_DESTROYED: Status = 709;
const ASSERT: Status = 710;
const HOST_MEMORY_ALREADY_REGISTERED: Status = 712;
const HARDWARE_STACK_ERROR: Status = 714;
const ILLEGAL_INSTRUCTION: Status = 715;
const MISALIGNED_ADDRESS: Status = 716;
const INVALID_ADDRESS_SPACE: Status = 717;
const INVALID_PC: Status = 718;
const LAUNCH_FAILED: Status = 719;
const TENSOR_MEMORY_LEAK: Status = 721;
const NOT_PERMITTED: Status = 800;
const NOT_SUPPORTED: Status = 801;
const SYSTEM_NOT_READY: Status = 802;
const SYSTEM_DRIVER_MISMATCH: Status = 803;
const COMPAT_NOT_SUPPORTED_ON_DEVICE: Status = 804;
const MPS_CONNECTION_FAILED: Status = 805;
const MPS_MAX_CONNECTIONS_REACHED: Status = 809;
const MPS_CLIENT_TERMINATED: Status = 810;
const EXTERNAL_DEVICE: Status = 911;

/// Returns the kind of a failure, and a message with its cause and remedy.
pub(crate) fn explain(status: Status) -> (ErrorKind, &'static str) {
    if let Some(cause) = fault_cause(status) {
        return (DeviceFault, cause);
    }
    if let Some(cause) = unusable_gpu_cause(status) {
        return (Driver, cause);
    }
    match status {
        NO_DEVICE => (Unavailable, "the CUDA driver sees no GPU; check CUDA_VISIBLE_DEVICES"),
        STUB_LIBRARY => (Unavailable, "libcuda.so.1 is the toolkit's stub, not a driver"),
        DEINITIALIZED => (Unavailable, "the CUDA driver has already shut down"),
        sys::OUT_OF_MEMORY => (OutOfMemory, "out of memory"),
        INVALID_VALUE => (InvalidArgument, "the driver refused an address, size or shape"),
        HOST_MEMORY_ALREADY_REGISTERED => {
            (InvalidArgument, "part of that host memory is pinned already")
        }
        LAUNCH_OUT_OF_RESOURCES => {
            (InvalidArgument, "a team needs more registers than there are; use fewer threads")
        }
        NOT_FOUND => (NotFound, "the image has no such symbol"),
        NOT_SUPPORTED => (Unsupported, "this GPU or driver cannot do that"),
        INVALID_IMAGE | INVALID_PTX | INVALID_SOURCE => {
            (InvalidImage, "the device image is damaged, or too new for the driver; rebuild it")
        }
        SHARED_OBJECT_SYMBOL_NOT_FOUND => {
            (InvalidImage, "the device image needs a symbol that it lacks; link it again")
        }
        NO_BINARY_FOR_GPU => (
            IncompatibleImage,
            "the driver cannot run this image; rebuild it for this GPU, or update the driver",
        ),
        UNSUPPORTED_PTX_VERSION => (
            IncompatibleImage,
            "the image's PTX is newer than the driver; update the driver, or build a cubin",
        ),
        JIT_COMPILER_NOT_FOUND | JIT_COMPILATION_DISABLED => (
            IncompatibleImage,
            "the driver's PTX compiler is missing or turned off; restore it, or build a cubin",
        ),
        _ => (Driver, "the CUDA driver failed"),
    }
}

/// The message for a status after which the context's memory is lost or cannot be trusted.
fn fault_cause(status: Status) -> Option<&'static str> {
    Some(match status {
        ILLEGAL_ADDRESS => {
            "illegal address on the device; likely a pointer to data that is not mapped, an index \
             out of bounds, or a stack overflow (see LIBOMPTARGET_STACK_SIZE)"
        }
        MISALIGNED_ADDRESS | INVALID_ADDRESS_SPACE => {
            "misaligned or invalid address on the device; likely a bad pointer cast"
        }
        ASSERT => "an assertion failed on the device",
        HARDWARE_STACK_ERROR => "the device's stack overflowed; raise LIBOMPTARGET_STACK_SIZE",
        LAUNCH_FAILED | ILLEGAL_INSTRUCTION | INVALID_PC => {
            "the kernel hit a trap; likely abort, a failed assertion or a bad function pointer"
        }
        TENSOR_MEMORY_LEAK => "a kernel ended without freeing its tensor memory",
        LAUNCH_TIMEOUT => "the display's watchdog stopped a long kernel",
        ECC_UNCORRECTABLE => "the GPU's memory has an uncorrectable error",
        NVLINK_UNCORRECTABLE => "an NVLink connection has an uncorrectable error",
        CONTAINED => "a bad access to another GPU's memory, or a hardware error",
        EXTERNAL_DEVICE => "a device that the GPU waited for has failed",
        MPS_CLIENT_TERMINATED => "the MPS server has ended this process's use of the GPU",
        CONTEXT_IS_DESTROYED => {
            "the GPU's context is gone, with all its memory; do not call cudaDeviceReset"
        }
        _ => return None,
    })
}

/// The message for a status which means that a GPU is present but cannot be used. The user is
/// warned of such a GPU, but not of an absent one.
fn unusable_gpu_cause(status: Status) -> Option<&'static str> {
    Some(match status {
        NOT_INITIALIZED => {
            "the CUDA driver cannot start here; a forked child cannot use its parent's GPU"
        }
        DEVICE_UNAVAILABLE => "the GPU is busy or unavailable",
        DEVICE_NOT_LICENSED => "the virtual GPU has no licence",
        NOT_PERMITTED => "the driver does not permit that, as inside a stream's host function",
        SYSTEM_NOT_READY => {
            "the system is not ready for CUDA; check NVIDIA's daemons, such as the fabric manager"
        }
        SYSTEM_DRIVER_MISMATCH => {
            "libcuda.so.1 does not match the kernel's driver; check LD_LIBRARY_PATH, or reboot \
             after an update"
        }
        COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "this GPU cannot use the forward-compatibility libcuda.so.1; take it off the library path"
        }
        MPS_CONNECTION_FAILED..=MPS_MAX_CONNECTIONS_REACHED => {
            "the MPS server is unreachable, not ready or full; check its log"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use cuda_driver_sys::CUresult::*;

    use super::*;

    /// The bindings are from CUDA 10.2, so they lack the later statuses.
    #[test]
    fn statuses_match_those_of_nvidias_header() {
        for (ours, theirs) in [
            (INVALID_VALUE, CUDA_ERROR_INVALID_VALUE),
            (NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED),
            (DEINITIALIZED, CUDA_ERROR_DEINITIALIZED),
            (NO_DEVICE, CUDA_ERROR_NO_DEVICE),
            (INVALID_IMAGE, CUDA_ERROR_INVALID_IMAGE),
            (NO_BINARY_FOR_GPU, CUDA_ERROR_NO_BINARY_FOR_GPU),
            (ECC_UNCORRECTABLE, CUDA_ERROR_ECC_UNCORRECTABLE),
            (INVALID_PTX, CUDA_ERROR_INVALID_PTX),
            (NVLINK_UNCORRECTABLE, CUDA_ERROR_NVLINK_UNCORRECTABLE),
            (JIT_COMPILER_NOT_FOUND, CUDA_ERROR_JIT_COMPILER_NOT_FOUND),
            (INVALID_SOURCE, CUDA_ERROR_INVALID_SOURCE),
            (SHARED_OBJECT_SYMBOL_NOT_FOUND, CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND),
            (NOT_FOUND, CUDA_ERROR_NOT_FOUND),
            (ILLEGAL_ADDRESS, CUDA_ERROR_ILLEGAL_ADDRESS),
            (LAUNCH_OUT_OF_RESOURCES, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES),
            (LAUNCH_TIMEOUT, CUDA_ERROR_LAUNCH_TIMEOUT),
            (CONTEXT_IS_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED),
            (ASSERT, CUDA_ERROR_ASSERT),
            (HOST_MEMORY_ALREADY_REGISTERED, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
            (HARDWARE_STACK_ERROR, CUDA_ERROR_HARDWARE_STACK_ERROR),
            (ILLEGAL_INSTRUCTION, CUDA_ERROR_ILLEGAL_INSTRUCTION),
            (MISALIGNED_ADDRESS, CUDA_ERROR_MISALIGNED_ADDRESS),
            (INVALID_ADDRESS_SPACE, CUDA_ERROR_INVALID_ADDRESS_SPACE),
            (INVALID_PC, CUDA_ERROR_INVALID_PC),
            (LAUNCH_FAILED, CUDA_ERROR_LAUNCH_FAILED),
            (NOT_PERMITTED, CUDA_ERROR_NOT_PERMITTED),
            (NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED),
            (SYSTEM_NOT_READY, CUDA_ERROR_SYSTEM_NOT_READY),
            (SYSTEM_DRIVER_MISMATCH, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH),
            (COMPAT_NOT_SUPPORTED_ON_DEVICE, CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE),
        ] {
            assert_eq!(ours, theirs as Status, "{theirs:?}");
        }
    }
}
