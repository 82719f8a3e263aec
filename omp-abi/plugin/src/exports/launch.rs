//! Launching a kernel, and waiting for a construct's work.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use offramp_core::platform::{self, Level};
use offramp_core::{Error, error};
use offramp_omp::Request;
use offramp_omp_abi::{KernelArgs, export};

use super::status;
use crate::images::Kernel;
use crate::queue::AsyncInfo;

export! {
    fn __tgt_rtl_launch_kernel(
        id: c_int, kernel: Option<&'static Kernel>, addresses: *const u64, offsets: *const i64,
        arguments: *const KernelArgs, info: Option<&mut AsyncInfo>,
    ) -> c_int {
        status(id, |plugin, device| {
            let kernel = kernel.ok_or_else(|| error!(NotFound, "the image lacks this kernel"))?;
            let mut request = Request::default();
            if kernel.is_single_threaded {
                request.teams = [1; 3];
                request.threads = [1; 3];
            } else {
                // LLVM has put the teams and threads in the structure, so we pass zeros.
                // SAFETY: `arguments` is the structure that LLVM passed for this launch.
                (request, _) = unsafe { KernelArgs::request(arguments, 0, 0) }?;
            }
            // SAFETY: `arguments` is a valid `KernelArgs`, and every version has a map list.
            let (_, count) = unsafe { KernelArgs::maps(arguments) };
            let region = kernel.region.as_ref().map_err(Error::clone)?;
            let geometry = region.geometry(&request, plugin.runtime.settings());
            if plugin.shows_launches.load(Ordering::Relaxed) {
                let number = plugin.number_of(device);
                let mode = region.mode();
                let line = format_args!("device {number}: launching kernel {} with {geometry} in {mode} mode", kernel.name);
                platform::current().log(Level::Info, line);
            }
            plugin.queues(device).issue(device, info, |queue, work| {
                let scratch = region.scratch(&request, &geometry);
                let header = scratch.map(|it| work.add_scratch(device.context()?, it)).transpose()?;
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

    fn __tgt_rtl_synchronize(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.queues(device).return_if_idle(device.context()?, info, true))
    }

    fn __tgt_rtl_query_async(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.queues(device).return_if_idle(device.context()?, info, false))
    }
}
