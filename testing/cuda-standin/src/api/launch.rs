//! Kernels: their attributes, their occupancy, and launching them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use super::handles::{Handle, Table};
use super::stream::stream_of;
use super::{Out, fallible};
use crate::machine::{Launch, Scratch};
use crate::ptx::{Function, Program};
use crate::settings::{self, SETTINGS};
use crate::status::{Result, Status, require};
use crate::work::Work;
use crate::{counts, lock, memory};

const MAX_DYNAMIC_SHARED: u32 = 8;
const SHARED_CARVEOUT: u32 = 9;
const EXTRA_END: usize = 0;
const EXTRA_BUFFER: usize = 1;
const EXTRA_BUFFER_SIZE: usize = 2;

pub(super) struct Kernel {
    program: Arc<Program>,
    code: Arc<Function>,
    static_shared: u32,
    max_dynamic_shared: AtomicU32,
    uses_heap: bool,
    pub(super) is_loaded: AtomicBool,
}

pub(super) static KERNELS: Table<Kernel> = Table::new("function", None);

impl Kernel {
    pub(super) fn new(program: &Arc<Program>, code: &Arc<Function>) -> Arc<Self> {
        let (static_shared, uses_heap) = program.needs_of(code);
        let max_dynamic_shared = settings::SHARED_PER_BLOCK.saturating_sub(static_shared).into();
        Arc::new(Self {
            program: program.clone(),
            code: code.clone(),
            static_shared,
            max_dynamic_shared,
            uses_heap,
            is_loaded: false.into(),
        })
    }

    fn max_threads(&self) -> u32 {
        self.code.max_threads.unwrap_or(u32::MAX).min(settings::MAX_BLOCK_THREADS)
    }

    fn resident_blocks(&self, threads: u32, dynamic_shared: usize) -> u32 {
        if threads > self.max_threads()
            || dynamic_shared > self.max_dynamic_shared.load(Relaxed) as usize
        {
            return 0;
        }
        let shared = (self.static_shared + dynamic_shared as u32).max(1);
        settings::resident_blocks(threads).min(settings::SHARED_PER_BLOCK_OPT_IN / shared)
    }

    fn check_shape(&self, grid: [u32; 3], block: [u32; 3], dynamic_shared: u32) -> Result {
        let fits = |shape: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&shape[axis]))
        };
        require(fits(grid, settings::MAX_GRID), format_args!("a grid cannot be {grid:?}"))?;
        require(fits(block, settings::MAX_BLOCK), format_args!("a block cannot be {block:?}"))?;
        let (name, threads, most) =
            (&self.code.name, block.iter().product::<u32>(), self.max_threads());
        require(
            threads <= most,
            format_args!("{name} takes at most {most} threads, not {threads}"),
        )?;
        let required = self.code.required_block.unwrap_or(block);
        require(block == required, format_args!("{name} needs blocks of {required:?}"))?;
        let most = self.max_dynamic_shared.load(Relaxed);
        require(
            dynamic_shared <= most,
            format_args!("{name} takes at most {most} bytes of dynamic shared memory"),
        )
    }

    /// Copies the arguments, from whichever of the two forms was used.
    ///
    /// # Safety
    /// Both are null or as `cuLaunchKernel` describes them.
    unsafe fn arguments(&self, pointers: *const *const u8, extra: *const usize) -> Result<Vec<u8>> {
        let slots = &self.code.parameters;
        let mut bytes = vec![0; slots.last().map_or(0, |last| last.offset + last.size)];
        require(pointers.is_null() || extra.is_null(), "both kernelParams and extra are given")?;
        if !extra.is_null() {
            // SAFETY: the caller's promise.
            let given = unsafe { argument_buffer(extra) }?;
            if given.len() != bytes.len() {
                let (name, needed, given) = (&self.code.name, bytes.len(), given.len());
                let status = if given > needed {
                    Status::LAUNCH_OUT_OF_RESOURCES
                } else {
                    Status::INVALID_VALUE
                };
                return Err(status.because(format_args!(
                    "{name} takes {needed} bytes of arguments, not {given}"
                )));
            }
            return Ok(given.into());
        }
        require(
            slots.is_empty() || !pointers.is_null(),
            "the kernel has parameters, but no arguments",
        )?;
        for (index, slot) in slots.iter().enumerate() {
            // SAFETY: there is a pointer for each parameter.
            let argument = unsafe { *pointers.add(index) };
            require(!argument.is_null(), format_args!("the pointer to argument {index} is null"))?;
            // SAFETY: it points to a value of the parameter's size, for which `bytes` has room.
            unsafe { argument.copy_to(bytes.as_mut_ptr().add(slot.offset), slot.size) };
        }
        Ok(bytes)
    }
}

/// The first form of `CUDA_KERNEL_NODE_PARAMS`, which is also what `cuLaunchKernel` takes.
#[repr(C)]
pub(super) struct KernelCall {
    pub(super) kernel: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u32,
    pointers: *const *const u8,
    extra: *const usize,
}

impl KernelCall {
    /// # Safety
    /// As for [`Kernel::arguments`].
    pub(super) unsafe fn prepare(&self) -> Result<Launch> {
        let Self { kernel, grid, block, dynamic_shared, pointers, extra } = *self;
        let kernel = KERNELS.get(kernel)?;
        let context = &kernel.program.context;
        context.check()?;
        kernel.check_shape(grid, block, dynamic_shared)?;
        // SAFETY: the caller's promise.
        let parameters = Scratch::holding(&unsafe { kernel.arguments(pointers, extra) }?).into();
        if kernel.uses_heap {
            lock(&context.heap).reserve(context)?;
        }
        let (program, kernel, queued_at) =
            (kernel.program.clone(), kernel.code.clone(), memory::frees_so_far());
        Ok(Launch { program, kernel, grid, block, dynamic_shared, parameters, queued_at })
    }
}

/// # Safety
/// `extra` is a list of keys and values that ends in [`EXTRA_END`].
unsafe fn argument_buffer<'a>(mut extra: *const usize) -> Result<&'a [u8]> {
    let (mut start, mut len) = (std::ptr::null(), None);
    // SAFETY: each key but the last has a value, which points to what the key names.
    unsafe {
        while *extra != EXTRA_END {
            match *extra {
                EXTRA_BUFFER => start = *extra.add(1) as *const u8,
                EXTRA_BUFFER_SIZE => len = (*extra.add(1) as *const usize).as_ref().copied(),
                _ => return Err(Status::INVALID_VALUE.because("`extra` holds an unknown key")),
            }
            extra = extra.add(2);
        }
        match len {
            Some(0) => Ok(&[]),
            Some(len) if !start.is_null() => Ok(std::slice::from_raw_parts(start, len)),
            _ => Err(Status::INVALID_VALUE.because("`extra` lacks the buffer or its size")),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    kernel: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    pointers: *const *const u8,
    extra: *const usize,
) -> Status {
    fallible("cuLaunchKernel", || {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // SAFETY: the caller passes arguments that suit the kernel.
        let launch = unsafe {
            KernelCall { kernel, grid, block, dynamic_shared, pointers, extra }.prepare()
        }?;
        // The stream supplies the context: on hardware, none has to be current for a launch.
        let stream = stream_of(stream)?;
        if !Arc::ptr_eq(&launch.program.context, &stream.context) {
            return Err(Status::INVALID_HANDLE
                .because("the kernel and the stream belong to different contexts"));
        }
        stream.context.flush_output();
        counts::LAUNCHES.add(1);
        stream.submit(Work::Launch(launch));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<u32>, attribute: u32, kernel: Handle) -> Status {
    fallible("cuFuncGetAttribute", || {
        let kernel = KERNELS.get(kernel)?;
        value.put(match attribute {
            0 => kernel.max_threads(),
            1 => kernel.static_shared,
            3 => kernel.code.frame_size as u32,
            4 => 32,                // registers: few enough never to limit occupancy
            5 | 6 => SETTINGS.arch, // the PTX and binary versions
            MAX_DYNAMIC_SHARED => kernel.max_dynamic_shared.load(Relaxed),
            2 | 7 | SHARED_CARVEOUT..=15 => 0,
            _ => return Err(Status::INVALID_VALUE.into()),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(kernel: Handle, attribute: u32, value: u32) -> Status {
    fallible("cuFuncSetAttribute", || {
        let kernel = KERNELS.get(kernel)?;
        match attribute {
            MAX_DYNAMIC_SHARED
                if value.saturating_add(kernel.static_shared)
                    <= settings::SHARED_PER_BLOCK_OPT_IN =>
            {
                kernel.max_dynamic_shared.store(value, Relaxed);
                Ok(())
            }
            SHARED_CARVEOUT => Ok(()),
            _ => Err(Status::INVALID_VALUE.into()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetParamInfo(
    kernel: Handle,
    index: usize,
    offset: Out<usize>,
    size: Out<usize>,
) -> Status {
    fallible("cuFuncGetParamInfo", || {
        let slot = *KERNELS.get(kernel)?.code.parameters.get(index).ok_or(Status::INVALID_VALUE)?;
        size.offer(slot.size);
        offset.put(slot.offset)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<u32>,
    kernel: Handle,
    threads: i32,
    dynamic_shared: usize,
) -> Status {
    fallible("cuOccupancyMaxActiveBlocksPerMultiprocessor", || {
        let kernel = KERNELS.get(kernel)?;
        kernel.program.context.check_current("function")?;
        require(threads > 0, "a block needs threads")?;
        blocks.put(kernel.resident_blocks(threads as u32, dynamic_shared))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxPotentialBlockSize(
    blocks: Out<u32>,
    threads: Out<u32>,
    kernel: Handle,
    shared_for: Option<extern "C" fn(u32) -> usize>,
    dynamic_shared: usize,
    thread_limit: u32,
) -> Status {
    fallible("cuOccupancyMaxPotentialBlockSize", || {
        let kernel = KERNELS.get(kernel)?;
        let best =
            kernel.max_threads().min(if thread_limit == 0 { u32::MAX } else { thread_limit });
        let dynamic_shared = shared_for.map_or(dynamic_shared, |shared_for| shared_for(best));
        blocks.put(settings::multiprocessors() * kernel.resident_blocks(best, dynamic_shared))?;
        threads.put(best)
    })
}
