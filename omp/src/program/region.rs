//! The kernel of one target region: choosing its shape, building its arguments and launching it.

use alloc::boxed::Box;
use alloc::string::ToString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use offramp_core::hal::{Address, Kernel, Launch};
use offramp_core::image::Machine;
use offramp_core::{Error, Result, Settings, Stream, error};

use super::Program;
use super::abi::DeviceAbi;
use crate::geometry::{self, Geometry, KernelProperties, Mode, Request, SharedFallback};
use crate::scratch::Scratch;

impl Program {
    /// Looks up a kernel among the entries that the image was loaded with.
    pub fn region(self: &Arc<Self>, name: &str) -> Result<Region> {
        let Some(&properties) = self.kernels.get(name) else {
            return Err(error!(NotFound, "{name} is not among the image's entries"));
        };
        let kernel = self.memory.module.kernel(name)?;
        let max_threads = geometry::lower_limit(kernel.max_threads(), properties.max_threads);
        Ok(Region {
            name: name.into(),
            properties: KernelProperties { max_threads, ..properties },
            kernel,
            occupancy_cache: AtomicU64::new(0),
            shared_bytes_that_fit: AtomicU32::new(0),
            program: Arc::clone(self),
        })
    }
}

/// A target region's kernel. It keeps its program loaded.
pub struct Region {
    name: Box<str>,
    properties: KernelProperties,
    kernel: Box<dyn Kernel>,
    /// The back end's last answer to how many teams run at once. From the top, 12 bits hold the
    /// threads and 20 bits the shared bytes that were asked about, and 32 bits hold the answer.
    occupancy_cache: AtomicU64,
    /// The most dynamic shared memory that has been found to fit.
    shared_bytes_that_fit: AtomicU32,
    program: Arc<Program>,
}

impl Region {
    /// The kernel's symbol.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn kernel(&self) -> &dyn Kernel {
        &*self.kernel
    }

    /// How the kernel was compiled.
    pub fn mode(&self) -> Mode {
        self.properties.mode
    }

    /// Adds the kernel's name to an error that came while it was running, unless the back end has.
    #[cold]
    pub fn add_kernel_name(&self, error: Error) -> Error {
        if error.to_string().contains(self.name()) {
            return error;
        }
        error.context(format_args!("kernel {}", self.name))
    }

    /// Fails if the call and the kernel come from releases that pass arguments differently.
    #[inline]
    pub(crate) fn check(&self, request: &Request) -> Result<()> {
        self.program.abi.check(&self.name, &self.properties, request)
    }

    /// Whether each team can have this much dynamic shared memory beside the kernel's own.
    fn has_room_for(&self, shared_bytes: u32) -> bool {
        if shared_bytes <= self.shared_bytes_that_fit.load(Ordering::Relaxed) {
            return true;
        }
        let info = &self.program.info;
        let room = info.max_shared_bytes.saturating_sub(self.properties.static_shared_bytes);
        // On NVIDIA only the driver knows the kernel's own share. No team runs if the sum is too large.
        let runs = || self.kernel.resident_groups(1, shared_bytes).is_some_and(|teams| teams > 0);
        let fits = shared_bytes <= room && (info.target.machine != Machine::Nvptx || runs());
        if fits {
            self.shared_bytes_that_fit.fetch_max(shared_bytes, Ordering::Relaxed);
        }
        fits
    }

    /// The scratch memory that a launch of this shape needs, if any.
    #[inline]
    pub fn scratch(&self, request: &Request, geometry: &Geometry) -> Option<Scratch> {
        self.program.abi.scratch(&self.properties, request, geometry)
    }

    /// Fills `arguments` with the list that [`launch`](Self::launch) takes: the region's own
    /// `parameters`, and whatever hidden ones the compiler has added. `scratch_header` is the
    /// device address of the header of the launch's [scratch memory](Self::scratch), if it has any.
    ///
    /// The list may point into itself, so it must not be copied or changed until the kernel ends.
    #[inline]
    pub fn build_arguments(
        &self,
        request: &Request,
        scratch_header: Option<Address>,
        parameters: impl Iterator<Item = u64>,
        arguments: &mut Vec<u64>,
    ) {
        let abi = &self.program.abi;
        abi.build_arguments(&self.properties, request, scratch_header, parameters, arguments);
    }

    /// The teams and threads that `request` gets. It gets none of its dynamic shared memory if that
    /// does not fit and it has a fallback.
    pub fn geometry(&self, request: &Request, settings: &Settings) -> Geometry {
        let Program { info, rpc, .. } = &*self.program;
        let without_shared;
        let has_fallback = request.shared_fallback != SharedFallback::Abort;
        let request = if has_fallback && !self.has_room_for(request.shared_bytes) {
            without_shared = Request { shared_bytes: 0, ..*request };
            &without_shared
        } else {
            request
        };
        let resident = |threads: u32, shared_bytes: u32| {
            let key = (u64::from(threads) << 20 | u64::from(shared_bytes.min(0xf_ffff))) << 32;
            let cached = self.occupancy_cache.load(Ordering::Relaxed);
            let teams = if cached >> 32 == key >> 32 {
                cached as u32
            } else {
                let teams = self.kernel.resident_groups(threads, shared_bytes).unwrap_or(0);
                self.occupancy_cache.store(key | u64::from(teams), Ordering::Relaxed);
                teams
            };
            (teams > 0).then_some(teams)
        };
        let mut chosen = geometry::choose(request, &self.properties, info, settings, resident);
        let is_fixed = request.teams[0] > 0 || matches!(self.mode(), Mode::Bare | Mode::SpmdNoLoop);
        if !is_fixed && let Some(rpc) = rpc {
            rpc.limit_teams(&mut chosen);
        }
        chosen
    }

    /// Adds the kernel to `stream`. A kernel that shares its image's reduction buffer is also
    /// waited for, so that no other uses the buffer meanwhile.
    ///
    /// # Safety
    /// The kernel is sound with these arguments, and `self` outlives the launch.
    pub unsafe fn launch(
        &self,
        stream: &mut dyn Stream,
        geometry: &Geometry,
        arguments: &[u64],
    ) -> Result<()> {
        let mut launch = Launch::new(&*self.kernel, arguments, 1, 1);
        launch.groups = geometry.teams;
        launch.threads = geometry.threads;
        launch.shared_bytes = geometry.shared_bytes;
        let lock = &self.program.reduction_buffer_lock;
        let guard = self.properties.shares_reduction_buffer.then(|| lock.lock());
        // SAFETY: the caller vouches for the arguments, and keeps the kernel until it has finished.
        unsafe { self.program.launch(stream, &launch) }?;
        if guard.is_some() { stream.synchronize() } else { Ok(()) }
    }
}
