//! Kernels.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use offramp_core::hal::Address;
use offramp_core::platform::{self, Level};
use offramp_core::stream::Piece;
use offramp_core::{Context, Error, Result, error};
use offramp_omp::{Program, Region, Request, Scratch};
use offramp_omp_abi::{KernelArgs, export};

use crate::queue::{AsyncInfo, Work};
use crate::state::status;

/// What LLVM holds as a kernel's address on the device.
pub(crate) struct Kernel {
    name: Box<str>,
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

    fn region(&self) -> Result<&Region> {
        self.region.as_ref().map_err(Error::clone)
    }

    /// # Safety
    /// The arguments are LLVM's.
    unsafe fn request(&self, arguments: *const KernelArgs) -> Result<Request> {
        if self.is_constructor_or_destructor {
            let mut request = Request::default();
            (request.teams, request.threads) = ([1; 3], [1; 3]);
            return Ok(request);
        }
        // SAFETY: the caller's promise. LLVM has put the teams and threads in the structure.
        Ok(unsafe { KernelArgs::request(arguments, 0, 0) }?.0)
    }
}

/// Allocates a launch's scratch memory, uploads its header, and returns the header's address.
fn add_scratch(context: &Context, work: &mut Work, scratch: Scratch) -> Result<Address> {
    const ALIGNMENT: usize = 256;
    let buffer_offset = scratch.header_size().next_multiple_of(ALIGNMENT);
    let memory = context.allocate(buffer_offset + scratch.buffer_size, ALIGNMENT)?;
    let address = memory.address();
    let mut words: Vec<u64> = scratch.header(address + buffer_offset as u64).collect();
    let piece = Piece::new(words.as_mut_ptr().cast(), address, size_of_val(&*words));
    work.environments.push((memory, words));
    // SAFETY: the queue keeps both sides until its work has finished.
    unsafe { work.stream.upload(&[piece]) }.map(|()| address)
}

export! {
    fn __tgt_rtl_launch_kernel(
        id: c_int, kernel: Option<&'static Kernel>, addresses: *const u64, offsets: *const i64,
        arguments: *const KernelArgs, info: Option<&mut AsyncInfo>,
    ) -> c_int {
        status(id, |plugin, device| {
            let kernel = kernel.ok_or_else(|| error!(NotFound, "the image lacks this kernel"))?;
            // SAFETY: the arguments are LLVM's.
            let (request, (_, count)) = unsafe { (kernel.request(arguments)?, KernelArgs::maps(arguments)) };
            let region = kernel.region()?;
            let geometry = region.geometry(&request, plugin.runtime.settings());
            if plugin.shows_launches.load(Ordering::Relaxed) {
                let (number, name, mode) = (plugin.number_of(device), &kernel.name, region.mode());
                let line = format_args!("device {number}: launching kernel {name} with {geometry} in {mode} mode");
                platform::current().log(Level::Info, line);
            }
            plugin.issue(device, info, |queue, work| {
                let scratch = region.scratch(&request, &geometry);
                let header = scratch.map(|it| add_scratch(device.context()?, work, it)).transpose()?;
                work.kernel = Some(region);
                // SAFETY: both arrays have an element for each of the kernel's other parameters,
                // and its image is never unloaded.
                unsafe {
                    let word = |index| (*addresses.add(index)).wrapping_add_signed(*offsets.add(index));
                    region.build_arguments(&request, header, (0..count).map(word), &mut work.arguments);
                    queue.kernel_addresses.lock().extend((0..count).map(|index| *addresses.add(index)));
                    region.launch(&mut *work.stream, &geometry, &work.arguments)
                }
            })
        })
    }
}
