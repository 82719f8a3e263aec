//! A kernel of a loaded image.

use std::sync::Arc;

use offramp_core::{Error, Result};
use offramp_omp::{Program, Region, Request};
use offramp_omp_abi::KernelArgs;

/// What LLVM holds as a kernel's address on the device.
pub(crate) struct Kernel {
    pub(crate) name: Box<str>,
    /// A constructor or destructor, which one thread runs.
    is_constructor_or_destructor: bool,
    /// Found at once: a driver that loads a kernel when it is first asked for waits for running ones.
    region: Result<Region>,
}

impl Kernel {
    pub(crate) fn new(
        program: &Arc<Program>,
        name: &str,
        is_constructor_or_destructor: bool,
    ) -> Self {
        Self { name: name.into(), is_constructor_or_destructor, region: program.region(name) }
    }

    pub(crate) fn region(&self) -> Result<&Region> {
        self.region.as_ref().map_err(Error::clone)
    }

    /// # Safety
    /// The arguments are LLVM's.
    pub(crate) unsafe fn request(&self, arguments: *const KernelArgs) -> Result<Request> {
        if self.is_constructor_or_destructor {
            let mut request = Request::default();
            request.teams = [1; 3];
            request.threads = [1; 3];
            return Ok(request);
        }
        // SAFETY: the caller's promise. LLVM has put the teams and threads in the structure.
        Ok(unsafe { KernelArgs::request(arguments, 0, 0) }?.0)
    }
}
