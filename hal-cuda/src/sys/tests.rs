//! Checks our constants and layouts against bindings generated from NVIDIA's header.

use core::mem::offset_of;

use cuda_driver_sys as nv;
use nv::CUdevice_attribute::*;
use nv::CUfunction_attribute::*;
use nv::CUpointer_attribute::*;
use nv::CUresult::*;

use super::*;

macro_rules! same {
    ($($ours:expr => $theirs:expr,)*) => {
        $(assert_eq!($ours as i64, $theirs as i64, stringify!($ours));)*
    };
}

#[test]
fn constants_match() {
    same! {
        SUCCESS => CUDA_SUCCESS,
        OUT_OF_MEMORY => CUDA_ERROR_OUT_OF_MEMORY,
        NOT_READY => CUDA_ERROR_NOT_READY,
        MAX_BLOCK_DIM[0] => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        MAX_BLOCK_DIM[1] => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        MAX_BLOCK_DIM[2] => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        COMPUTE_MODE => CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
        MODE_PROHIBITED => nv::CUcomputemode::CU_COMPUTEMODE_PROHIBITED,
        MODE_EXCLUSIVE_PROCESS => nv::CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
        MAX_THREADS_PER_BLOCK => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        MAX_GRID_DIM[0] => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        MAX_GRID_DIM[1] => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        MAX_GRID_DIM[2] => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        MAX_SHARED_MEMORY_PER_BLOCK => CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        WARP_SIZE => CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        MAX_PITCH => CU_DEVICE_ATTRIBUTE_MAX_PITCH,
        MULTIPROCESSOR_COUNT => CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        MAX_THREADS_PER_MULTIPROCESSOR => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        COMPUTE_CAPABILITY_MAJOR => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        COMPUTE_CAPABILITY_MINOR => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        PAGEABLE_MEMORY_ACCESS => CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        FUNCTION_MAX_THREADS => CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        FUNCTION_SHARED_BYTES => CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        FUNCTION_REGISTERS => CU_FUNC_ATTRIBUTE_NUM_REGS,
        FUNCTION_MAX_DYNAMIC_SHARED_BYTES => CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        POINTER_MEMORY_TYPE => CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        POINTER_ON_DEVICE => CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        POINTER_RANGE_START => CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        POINTER_RANGE_SIZE => CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        MEMORY_HOST => nv::CUmemorytype::CU_MEMORYTYPE_HOST,
        MEMORY_DEVICE => nv::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        LIMIT_STACK_SIZE => nv::CUlimit::CU_LIMIT_STACK_SIZE,
        LIMIT_HEAP_SIZE => nv::CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
        ATTACH_GLOBAL => nv::CUmemAttach_flags_enum::CU_MEM_ATTACH_GLOBAL,
        STREAM_NON_BLOCKING => nv::CUstream_flags_enum::CU_STREAM_NON_BLOCKING,
        CAPTURE_RELAXED => nv::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        EVENT_BLOCKING_SYNC => nv::CUevent_flags_enum::CU_EVENT_BLOCKING_SYNC,
        EVENT_DISABLE_TIMING => nv::CUevent_flags_enum::CU_EVENT_DISABLE_TIMING,
        WAIT_VALUE_AT_LEAST => nv::CUstreamWaitValue_flags_enum::CU_STREAM_WAIT_VALUE_GEQ,
    }
}

#[test]
fn layouts_match() {
    same! {
        size_of::<Copy2d>() => size_of::<nv::CUDA_MEMCPY2D>(),
        offset_of!(Copy2d, from.memory) => offset_of!(nv::CUDA_MEMCPY2D, srcMemoryType),
        offset_of!(Copy2d, from.host) => offset_of!(nv::CUDA_MEMCPY2D, srcHost),
        offset_of!(Copy2d, to.device) => offset_of!(nv::CUDA_MEMCPY2D, dstDevice),
        offset_of!(Copy2d, to.pitch) => offset_of!(nv::CUDA_MEMCPY2D, dstPitch),
        offset_of!(Copy2d, width) => offset_of!(nv::CUDA_MEMCPY2D, WidthInBytes),
        size_of::<Copy3d>() => size_of::<nv::CUDA_MEMCPY3D>(),
        offset_of!(Copy3d, from.memory) => offset_of!(nv::CUDA_MEMCPY3D, srcMemoryType),
        offset_of!(Copy3d, from.host) => offset_of!(nv::CUDA_MEMCPY3D, srcHost),
        offset_of!(Copy3d, to.device) => offset_of!(nv::CUDA_MEMCPY3D, dstDevice),
        offset_of!(Copy3d, to.pitch) => offset_of!(nv::CUDA_MEMCPY3D, dstPitch),
        offset_of!(Copy3d, extent) => offset_of!(nv::CUDA_MEMCPY3D, WidthInBytes),
        size_of::<KernelNode>() => size_of::<nv::CUDA_KERNEL_NODE_PARAMS>(),
        offset_of!(KernelNode, shape.threads) => offset_of!(nv::CUDA_KERNEL_NODE_PARAMS, blockDimX),
        offset_of!(KernelNode, parameters) => offset_of!(nv::CUDA_KERNEL_NODE_PARAMS, kernelParams),
    }
}
