//! A kernel's hidden parameter, the *launch environment*.
//!
//! In LLVM 18 to 22 it is the first parameter. It points to two 32-bit counters, which start at
//! zero, and the address of a buffer. A reduction across teams keeps its partial results in that
//! buffer. No other kernel reads the environment.
//!
//! In LLVM 23 it is the last parameter, and also describes the dynamic shared memory:
//!
//! | Offset | Field |
//! | --- | --- |
//! | 0 | The address of the reduction's buffer, which has one partial result for each team |
//! | 8 | The address of the device memory that stands in for dynamic shared memory |
//! | 16 | A 32-bit count of the teams that have finished, which starts at zero |
//! | 20 | The 32-bit size of each team's dynamic shared memory |
//! | 24 | A byte for the fallback that was taken: 0 for none, 1 for null, 2 for device memory |
//!
//! With 1, the device runtime keeps its null as a pointer to shared memory, which an NVIDIA GPU
//! turns into the address of the kernel's own shared variables. So a kernel that gets no memory is
//! told 2, with a null address and a size of zero.

use alloc::vec::Vec;

use offramp_core::hal::Address;

use crate::geometry::KernelProperties;
use crate::scratch::HeaderWord::{InBuffer, Value};
use crate::{Geometry, Mode, Request, Scratch, SharedFallback};

/// What a kernel that does not read its launch environment gets for the address.
const NO_ENVIRONMENT: Address = !0;
/// The memory that stands in for shared memory starts at a multiple of this in the buffer.
const FALLBACK_ALIGNMENT: usize = 256;
/// Sizes are cut to this, so that their sums cannot overflow. No device can allocate so much.
const TOO_LARGE: usize = usize::MAX >> 4;

fn takes_environment_first(kernel: &KernelProperties, request: &Request) -> bool {
    !request.environment_is_last && request.takes_environment.unwrap_or(kernel.takes_environment)
}

/// The launch environment and the memory that it points to, if the kernel will read it.
#[inline]
pub(super) fn environment(
    kernel: &KernelProperties,
    request: &Request,
    geometry: &Geometry,
) -> Option<Scratch> {
    if request.environment_is_last {
        let is_read = kernel.reduction_bytes > 0 || request.shared_bytes > 0;
        return (is_read && kernel.mode != Mode::Host)
            .then(|| environment_23(kernel, request, geometry));
    }
    let header = [Some(Value(0)), Some(InBuffer(0)), None, None];
    (kernel.reduction_bytes > 0 && takes_environment_first(kernel, request))
        .then_some(Scratch { header, buffer_size: kernel.reduction_bytes })
}

fn environment_23(kernel: &KernelProperties, request: &Request, geometry: &Geometry) -> Scratch {
    let for_all_teams = |bytes: usize| {
        let teams = geometry.teams.iter();
        teams.fold(bytes, |all, &teams| all.saturating_mul(teams as usize)).min(TOO_LARGE)
    };
    let wanted = request.shared_bytes;
    let offset = for_all_teams(kernel.reduction_bytes).next_multiple_of(FALLBACK_ALIGNMENT);
    let (address, size, fallback, fallback_bytes) = match request.shared_fallback {
        _ if (1..=geometry.shared_bytes).contains(&wanted) => (Value(0), wanted, 0, 0),
        SharedFallback::DeviceMemory if wanted > 0 => {
            (InBuffer(offset as u64), wanted, 2, for_all_teams(wanted as usize))
        }
        _ => (Value(0), 0, 2, 0),
    };
    let header = [InBuffer(0), address, Value(u64::from(size) << 32), Value(fallback)];
    Scratch { header: header.map(Some), buffer_size: (offset + fallback_bytes).max(1) }
}

/// Replaces `arguments` with the `parameters` and the address of the launch environment.
#[inline]
pub(super) fn build_arguments(
    kernel: &KernelProperties,
    request: &Request,
    environment: Option<Address>,
    parameters: impl Iterator<Item = u64>,
    arguments: &mut Vec<u64>,
) {
    let environment = environment.unwrap_or(NO_ENVIRONMENT);
    arguments.clear();
    if takes_environment_first(kernel, request) {
        arguments.push(environment);
    }
    arguments.extend(parameters);
    if request.environment_is_last {
        arguments.push(environment);
        if kernel.mode == Mode::Host {
            pass_by_address(arguments);
        }
    }
}

/// A host kernel of LLVM 23 has one parameter: the address of a table, which has the address of
/// each argument. The arguments and the table are kept after it in the list, where the kernel
/// ignores them.
fn pass_by_address(arguments: &mut Vec<u64>) {
    let count = arguments.len();
    arguments.insert(0, 0);
    arguments.resize(1 + 2 * count, 0);
    let start = arguments.as_ptr() as usize;
    let address = |index: usize| (start + index * size_of::<u64>()) as u64;
    arguments[0] = address(1 + count);
    for index in 1..=count {
        arguments[count + index] = address(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header's words and the buffer's size, for 10 teams and a buffer at 0x1000.
    fn read(
        reduction_bytes: usize,
        wanted: u32,
        given: u32,
        fallback: SharedFallback,
    ) -> Option<(Vec<u64>, usize)> {
        let kernel = KernelProperties { mode: Mode::Spmd, reduction_bytes, ..Default::default() };
        let request = Request { shared_bytes: wanted, shared_fallback: fallback, ..llvm_23() };
        let geometry = Geometry { teams: [10, 1, 1], threads: [32, 1, 1], shared_bytes: given };
        let scratch = environment(&kernel, &request, &geometry)?;
        Some((scratch.header(0x1000).collect(), scratch.buffer_size))
    }

    fn llvm_23() -> Request {
        Request { environment_is_last: true, ..Request::default() }
    }

    fn arguments(mode: Mode, request: Request) -> Vec<u64> {
        let kernel = KernelProperties { mode, takes_environment: true, ..Default::default() };
        let mut arguments = Vec::new();
        build_arguments(&kernel, &request, Some(9), [1, 2].into_iter(), &mut arguments);
        arguments
    }

    #[test]
    fn llvm_23_gets_room_for_each_team_and_is_told_of_a_fallback() {
        use SharedFallback::{Abort, DeviceMemory, Null};
        let with = |words: [u64; 4], size| Some((words.into(), size));
        assert_eq!(read(0, 0, 0, Abort), None);
        assert_eq!(read(48, 0, 0, Abort), with([0x1000, 0, 0, 2], 0x200));
        assert_eq!(read(0, 64, 64, DeviceMemory), with([0x1000, 0, 64 << 32, 0], 1));
        assert_eq!(read(0, 64, 0, Null), with([0x1000, 0, 0, 2], 1));
        assert_eq!(read(8, 64, 0, DeviceMemory), with([0x1000, 0x1100, 64 << 32, 2], 0x100 + 640));
    }

    #[test]
    fn the_call_decides_where_the_environment_goes() {
        assert_eq!(arguments(Mode::Spmd, Request::default()), [9, 1, 2]);
        assert_eq!(arguments(Mode::Host, Request::default()), [9, 1, 2]);
        assert_eq!(arguments(Mode::Spmd, llvm_23()), [1, 2, 9]);
    }

    #[test]
    fn a_host_kernel_of_llvm_23_finds_its_arguments_through_a_table() {
        let list = arguments(Mode::Host, llvm_23());
        let at = |address: u64| list[(address as usize - list.as_ptr() as usize) / 8];
        assert_eq!([0, 8, 16].map(|offset| at(at(list[0] + offset))), [1, 2, 9]);
    }
}
