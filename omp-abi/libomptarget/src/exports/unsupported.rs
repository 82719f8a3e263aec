//! Entry points of LLVM's that offramp does not implement. Each stops the program with a message.

use std::ffi::c_int;

use crate::state::PROCESS;

fn no_replay() -> ! {
    PROCESS
        .fatal(format_args!("offramp cannot record or replay kernels; use LLVM's runtime for that"))
}

fn no_cuda_language() -> ! {
    PROCESS.fatal(format_args!(
        "offramp does not launch CUDA-language kernels; build without -foffload-via-llvm, or use \
         LLVM's runtime"
    ))
}

export! {
    fn __tgt_activate_record_replay() -> c_int {
        no_replay()
    }

    fn __tgt_target_kernel_replay() -> c_int {
        no_replay()
    }

    fn __llvmPushCallConfiguration() -> c_int {
        no_cuda_language()
    }

    fn __llvmPopCallConfiguration() -> c_int {
        no_cuda_language()
    }

    fn llvmLaunchKernel() -> c_int {
        no_cuda_language()
    }
}
