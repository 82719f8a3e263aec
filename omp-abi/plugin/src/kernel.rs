//! A kernel of a loaded image.

use std::sync::Arc;

use offramp_core::{Error, Result};
use offramp_omp::{Program, Region, Request};
use offramp_omp_abi::KernelArgs;

/// A kernel. LLVM is given the address of this structure as the kernel's address on the device.
pub(crate) struct Kernel {
    pub(crate) name: Box<str>,
    /// It is a constructor or destructor, which one thread runs whatever LLVM asks for.
    is_single_threaded: bool,
    /// The kernel is looked up when its image is loaded. Some drivers load a kernel on its first
    /// lookup, and wait for all running kernels when they do.
    region: Result<Region>,
}

impl Kernel {
    pub(crate) fn new(program: &Arc<Program>, name: &str, is_single_threaded: bool) -> Self {
        Self { name: name.into(), is_single_threaded, region: program.region(name) }
    }

    pub(crate) fn region(&self) -> Result<&Region> {
        self.region.as_ref().map_err(Error::clone)
    }

    /// The teams and threads that a launch asks for.
    ///
    /// # Safety
    /// `arguments` is the structure that LLVM passed for the launch.
    pub(crate) unsafe fn request(&self, arguments: *const KernelArgs) -> Result<Request> {
        if self.is_single_threaded {
            let mut request = Request::default();
            request.teams = [1; 3];
            request.threads = [1; 3];
            return Ok(request);
        }
        // LLVM has put the teams and threads in the structure, so the other two arguments are zero.
        // SAFETY: the caller's promise.
        Ok(unsafe { KernelArgs::request(arguments, 0, 0) }?.0)
    }
}
