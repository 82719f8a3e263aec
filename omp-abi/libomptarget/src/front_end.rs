//! Answers the process's questions about libomp, the back ends and the dynamic loader.

use std::ffi::c_int;
use std::ptr;

use offramp_omp::Discover;
use offramp_omp::observe::Observer;
use offramp_omp_abi::libomp::libomp;
use offramp_omp_abi::{KernelSymbol, discover};
use offramp_omp_process::{ExitStep, FrontEnd, OffloadPolicy};

use crate::state::{Libomptarget, PROCESS};
use crate::{exit_handlers, nowait, ompt};

impl FrontEnd for Libomptarget {
    const DISCOVER: Discover =
        |machine, settings| PROCESS.start_driver(machine, || discover(machine, settings));

    fn observers(&self) -> Vec<&'static dyn Observer> {
        vec![&ompt::Ompt]
    }

    fn has_tool(&self) -> bool {
        ompt::has_tool()
    }

    fn parse_kernel_symbol(symbol: &str) -> Option<(&str, u32)> {
        KernelSymbol::parse(symbol).map(|kernel| (kernel.function, kernel.line))
    }

    fn offload_policy(&self) -> Option<OffloadPolicy> {
        // The numbers are libomp's `kmp_target_offload_kind`.
        libomp().map(|libomp| match (libomp.target_offload)() {
            0 => OffloadPolicy::Disabled,
            2 => OffloadPolicy::Mandatory,
            _ => OffloadPolicy::Default,
        })
    }

    #[inline]
    fn default_device(&self) -> i64 {
        libomp().map_or(0, |libomp| (libomp.default_device)().into())
    }

    fn set_default_device(&self, device: usize) {
        libomp().inspect(|libomp| libomp.make_default_everywhere(device as c_int));
    }

    /// A library that is being opened is not yet in the program's own scope, so a lookup of one of
    /// our exports fails there.
    fn is_loading_with_program(&self) -> bool {
        // SAFETY: a null path gives the program's own handle, and the name ends in a NUL.
        unsafe {
            let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
            !libc::dlsym(program, c"__tgt_target_nowait_query".as_ptr()).is_null()
        }
    }

    fn intercepts_exit_handlers(&self) -> bool {
        exit_handlers::is_intercepting()
    }

    fn at_exit(&self, step: ExitStep) -> bool {
        exit_handlers::add_step(step)
    }

    fn finish_tasks(&self) {
        nowait::wait_for_suspended_tasks();
    }

    fn finish_observers(&self) {
        ompt::finalize_devices();
    }
}
