//! The *launch environment*, a hidden first parameter that kernels have from clang 18 on.
//!
//! It points to two 32-bit counters, which start at zero, and the address of a buffer. A reduction
//! across teams keeps its partial results in that buffer. No other kernel reads the environment.

use alloc::vec::Vec;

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
pub(in crate::program) fn scratch(kernel: &KernelProperties, request: &Request) -> Option<Scratch> {
    let header = [Some(HeaderWord::Value(0)), Some(HeaderWord::InBuffer(0)), None, None];
    (kernel.reduction_bytes > 0 && takes_environment(kernel, request))
        .then_some(Scratch { header, buffer_size: kernel.reduction_bytes })
}

/// Fills `arguments` with the launch environment, if the kernel takes one, and then `parameters`.
#[inline]
pub(in crate::program) fn build_arguments(
    kernel: &KernelProperties,
    request: &Request,
    environment: Option<Address>,
    parameters: impl Iterator<Item = u64>,
    arguments: &mut Vec<u64>,
) {
    arguments.clear();
    if takes_environment(kernel, request) {
        arguments.push(environment.unwrap_or(NO_ENVIRONMENT));
    }
    arguments.extend(parameters);
}
