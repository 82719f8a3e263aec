//! Entry points of LLVM's and AMD's that offramp does not implement. Each stops the program with a message.

use crate::state::PROCESS;

export! {
    fn __tgt_activate_record_replay | __tgt_target_kernel_replay() {
        PROCESS.fatal(format_args!("offramp cannot record or replay kernels; use LLVM's runtime for that"))
    }

    fn printf_allocate | printf_execute | global_allocate | global_free() {
        PROCESS.fatal(format_args!(
            "offramp does not provide AMD's hostexec services (printf_allocate, printf_execute, \
             global_allocate and global_free); use ROCm's own runtime"
        ))
    }

    fn __llvmPushCallConfiguration | __llvmPopCallConfiguration | llvmLaunchKernel() {
        PROCESS.fatal(format_args!(
            "offramp does not launch CUDA-language kernels; build without -foffload-via-llvm, or use \
             LLVM's runtime"
        ))
    }
}
