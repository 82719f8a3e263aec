//! Loads cubins and PTX, and finds their kernels and variables.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering};

use offramp_core::hal::check::{self, LaunchLimits};
use offramp_core::hal::{Address, Global, Kernel, Launch, Module};
use offramp_core::image::Image;
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::context::PrimaryContext;
use crate::driver::{call, get};
use crate::graph::GraphCache;
use crate::sys::{self, Handle};

/// A CUDA module. It is unloaded once the `CudaModule` and all its kernels have been dropped.
struct LoadedModule {
    context: Arc<PrimaryContext>,
    handle: Handle,
    /// Whether its code may print, through `printf` or a failed `assert`.
    prints: bool,
    /// The addresses of the variables that we have added to the context's `OwnedMemory`.
    variables: Mutex<Vec<Address>>,
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        self.variables.get_mut().iter().for_each(|&start| self.context.memory.remove(start));
        // SAFETY: each kernel holds the module, and is dropped only after its work has finished.
        self.context.best_effort(|driver| unsafe { (driver.cuModuleUnload)(self.handle) });
    }
}

pub(crate) struct CudaModule(Arc<LoadedModule>);

impl CudaModule {
    pub(crate) fn load(context: &Arc<PrimaryContext>, image: &Image<'_>) -> Result<Self> {
        check::image(&context.info, image)?;
        // The driver needs an ELF image to be aligned and PTX to end in a NUL, so we pass it a copy
        // that is both. The driver does not need that copy after the call.
        let bytes = image.bytes();
        let mut copy = vec![0u64; bytes.len() / 8 + 1];
        let driver = context.enter()?;
        // SAFETY: `copy` is longer than the image. `Image::parse` has checked that the tables which
        // the driver reads lie inside the image.
        let handle = unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), copy.as_mut_ptr().cast(), bytes.len());
            get!(driver.cuModuleLoadData(_, copy.as_ptr().cast()))?
        };
        let names = image.section(".strtab").unwrap_or(bytes);
        let mentions = |name: &[u8]| names.windows(name.len()).any(|window| window == name);
        let prints = mentions(b"vprintf") || mentions(b"__assertfail");
        let context = Arc::clone(context);
        Ok(Self(Arc::new(LoadedModule { context, handle, prints, variables: <_>::default() })))
    }
}

/// Converts a symbol's name for the driver. A name that no symbol can have is `NotFound`.
fn c_name(name: &str) -> Result<CString> {
    let usable = CString::new(name).ok().filter(|name| !name.is_empty());
    usable.ok_or_else(|| error!(NotFound, "no symbol can be named {name:?}"))
}

// SAFETY: the driver looks the symbols up, and each kernel shares ownership of the module.
unsafe impl Module for CudaModule {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let LoadedModule { context, handle, prints, .. } = &*self.0;
        let driver = context.enter()?;
        let symbol = c_name(name)?;
        // SAFETY: the module is loaded, and the name ends in a NUL.
        let function = unsafe { get!(driver.cuModuleGetFunction(_, *handle, symbol.as_ptr())) }
            .map_err(|error| error.context(format_args!("kernel {name}")))?;
        // SAFETY: the function's module is loaded, and the driver writes only the result.
        let attribute = |which| unsafe { get!(driver.cuFuncGetAttribute(_, which, function)) };
        let static_shared = attribute(sys::FUNCTION_SHARED_BYTES).map(c_int::unsigned_abs)?;
        Ok(Box::new(CudaKernel {
            graph_cache: GraphCache::default(),
            module: Arc::clone(&self.0),
            function,
            prints: *prints,
            limits: LaunchLimits {
                groups: context.info.max_groups,
                threads: attribute(sys::FUNCTION_MAX_THREADS)?.unsigned_abs(),
                threads_by_dimension: context.max_threads,
                shared_bytes: context.info.max_shared_bytes.saturating_sub(static_shared),
            },
            allowed_shared: AtomicU32::new(DEFAULT_SHARED_LIMIT.saturating_sub(static_shared)),
            raising_shared: Mutex::new(()),
        }))
    }

    fn global(&self, name: &str) -> Result<Global> {
        let LoadedModule { context, handle, variables, .. } = &*self.0;
        let driver = context.enter()?;
        let symbol = c_name(name)?;
        let mut size = 0;
        // SAFETY: the module is loaded, the name ends in a NUL, and the driver writes only locals.
        let found =
            unsafe { get!(driver.cuModuleGetGlobal_v2(_, &mut size, *handle, symbol.as_ptr())) };
        let address = found.map_err(|error| error.context(format_args!("variable {name}")))?;
        let mut variables = variables.lock();
        if !context.memory.contains(address) && size > 0 {
            context.memory.add(address, size);
            variables.push(address);
        }
        Ok(Global { address, size })
    }
}

/// A kernel may use more shared memory than this only after it has opted in.
const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

pub(crate) struct CudaKernel {
    /// This field comes before `module`, so that the graphs are destroyed while their kernel
    /// exists.
    pub(crate) graph_cache: GraphCache,
    module: Arc<LoadedModule>,
    pub(crate) function: Handle,
    /// Whether any code of its module may print.
    pub(crate) prints: bool,
    limits: LaunchLimits,
    /// The dynamic shared memory that the driver currently allows this kernel.
    allowed_shared: AtomicU32,
    /// Held while that is raised, so that one thread cannot lower what another has just raised.
    raising_shared: Mutex<()>,
}

impl CudaKernel {
    /// Checks a launch's shape, and opts in to the shared memory that it needs. The driver would
    /// refuse a bad shape too, but only when the batch is issued, and with a vaguer message.
    pub(crate) fn prepare_launch(&self, launch: &Launch<'_>) -> Result<()> {
        check::launch(launch, &self.limits)?;
        self.allow_shared(launch.shared_bytes)
    }

    /// Opts in to `shared_bytes` of dynamic shared memory, unless the kernel may use that much
    /// already.
    #[inline]
    fn allow_shared(&self, shared_bytes: u32) -> Result<()> {
        if shared_bytes <= self.allowed_shared.load(Ordering::Acquire) {
            return Ok(());
        }
        let _one_at_a_time = self.raising_shared.lock();
        let driver = self.module.context.enter()?;
        let wanted = shared_bytes.max(self.allowed_shared.load(Ordering::Acquire));
        let attribute = sys::FUNCTION_MAX_DYNAMIC_SHARED_BYTES;
        // SAFETY: `self` keeps the function's module loaded.
        unsafe { call!(driver.cuFuncSetAttribute(self.function, attribute, wanted as c_int)) }?;
        self.allowed_shared.store(wanted, Ordering::Release);
        Ok(())
    }
}

// SAFETY: the limit is the driver's, and each launch is checked before it is issued.
unsafe impl Kernel for CudaKernel {
    fn max_threads(&self) -> u32 {
        self.limits.threads
    }

    fn registers(&self) -> Option<u32> {
        let driver = self.module.context.enter().ok()?;
        let which = sys::FUNCTION_REGISTERS;
        // SAFETY: `self` keeps the function's module loaded, and the driver writes only the result.
        let count = unsafe { get!(driver.cuFuncGetAttribute(_, which, self.function)) };
        count.map(c_int::unsigned_abs).ok()
    }

    fn resident_groups(&self, threads: u32, shared_bytes: u32) -> Option<u32> {
        let context = &self.module.context;
        let mut per_unit = 0;
        if shared_bytes > self.limits.shared_bytes {
            return None;
        }
        // Opt in first. Otherwise the driver answers that no group with this much memory fits.
        self.allow_shared(shared_bytes).ok()?;
        let driver = context.enter().ok()?;
        let occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor;
        // SAFETY: `self` keeps the function's module loaded, and the driver writes only `per_unit`.
        let status = unsafe {
            occupancy(&mut per_unit, self.function, threads as c_int, shared_bytes as usize)
        };
        (status == sys::SUCCESS && per_unit > 0)
            .then(|| per_unit.unsigned_abs() * context.info.compute_units)
    }
}
