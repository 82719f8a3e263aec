//! Entry points of LLVM's that offramp does not implement. Each stops the program with a message.

use std::ffi::c_int;

use crate::state::PROCESS;

macro_rules! unsupported {
    ($($name:ident),*: $message:literal) => {$(export! {
        fn $name() -> c_int {
            PROCESS.fatal(format_args!($message))
        }
    })*};
}

unsupported!(__tgt_activate_record_replay, __tgt_target_kernel_replay:
    "offramp cannot record or replay kernels; use LLVM's runtime for that");
unsupported!(__llvmPushCallConfiguration, __llvmPopCallConfiguration, llvmLaunchKernel:
    "offramp does not launch CUDA-language kernels; build without -foffload-via-llvm, or use \
     LLVM's runtime");
