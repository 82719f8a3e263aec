//! The *launch environment*, a hidden first parameter that kernels have from clang 18 on.
//!
//! It points to two 32-bit counters, which start at zero, and the address of a buffer. A reduction
//! across teams keeps its partial results in that buffer. No other kernel reads the environment.

use offramp_core::hal::Address;

use crate::geometry::{KernelProperties, Request};
use crate::scratch::{HeaderWord, Scratch};

/// What a kernel that does not read its launch environment gets for the address.
const NO_ENVIRONMENT: Address = !0;

fn takes_environment(kernel: &KernelProperties, request: &Request) -> bool {
    request.takes_environment.unwrap_or(kernel.takes_environment)
}

/// The launch environment and the reduction buffer, if the kernel needs them.
#[inline]
pub(super) fn scratch(kernel: &KernelProperties, request: &Request) -> Option<Scratch> {
    let header = [Some(HeaderWord::Value(0)), Some(HeaderWord::InBuffer(0)), None, None];
    (kernel.reduction_bytes > 0 && takes_environment(kernel, request))
        .then_some(Scratch { header, buffer_size: kernel.reduction_bytes })
}

/// The kernel's hidden first argument, if it takes one. `environment` is where [`scratch`]'s header
/// was put.
#[inline]
pub(super) fn environment_argument(
    kernel: &KernelProperties,
    request: &Request,
    environment: Option<Address>,
) -> Option<u64> {
    takes_environment(kernel, request).then(|| environment.unwrap_or(NO_ENVIRONMENT))
}
