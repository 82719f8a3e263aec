//! One image loaded on one device: setting it up, launching its kernels, and unloading it.

mod abi;
mod heap;
mod llvm;
mod memory;
mod region;
mod rpc;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, DeviceInfo, Launch};
use offramp_core::image::{Image, Machine};
use offramp_core::sync::Mutex;
use offramp_core::{Context, Result, Settings, Stream, Watch, error};

use self::abi::{DeviceAbi, Loading, PropertiesByName};
use self::heap::LeasedHeap;
use self::llvm::Llvm;
use self::memory::ImageMemory;
pub(crate) use self::memory::{read, write};
pub use self::region::Region;
use self::rpc::Rpc;
pub use self::rpc::rpc_layout;
#[cfg(feature = "std")]
pub use self::rpc::{add_rpc_callback, rpc_handlers};
use crate::{Entry, EntryKind};

/// What a [`Program`] needs to know about the runtime that loads it.
#[derive(Clone, Debug)]
pub struct LoadOptions<'a> {
    device_number: usize,
    device_count: usize,
    /// The names of the pointers through which device code reaches the host's own variables, each
    /// with the host address to put in it.
    references: Vec<(&'a str, usize)>,
}

impl<'a> LoadOptions<'a> {
    /// For the OpenMP device with this number, out of `device_count`.
    pub fn new(device_number: usize, device_count: usize) -> Self {
        Self { device_number, device_count, references: Vec::new() }
    }

    /// Makes device code use the host's own variables, as under unified shared memory.
    ///
    /// # Safety
    /// The host's variables among `entries` are valid.
    pub unsafe fn share_host_variables(&mut self, entries: &'a [Entry]) {
        let is_pointer =
            |it: &&Entry| it.kind == EntryKind::Reference && it.size == size_of::<usize>();
        // SAFETY: the entry is a pointer variable of the host's, which the caller guarantees to be
        // valid.
        let value = |it: &'a Entry| (&*it.name, unsafe { (it.host as *const usize).read() });
        self.references = entries.iter().filter(is_pointer).map(value).collect();
    }
}

/// A loaded image whose device runtime is set up and whose constructors have run.
pub struct Program {
    /// The image's share of the heap, if its device runtime can allocate. It refers to one of the
    /// image's variables, so it is dropped before `memory`.
    leased_heap: Option<LeasedHeap>,
    memory: ImageMemory,
    /// This is not a `dyn DeviceAbi`, which would add dynamic calls to every launch. With a second
    /// implementation it becomes an enum, chosen by looking at the image.
    abi: Llvm,
    kernels: PropertiesByName,
    /// See [`DeviceAbi::passes_byte_offsets`].
    pub(crate) passes_byte_offsets: Option<bool>,
    /// The destructor kernels, until they have run.
    destructors: Mutex<Vec<Box<str>>>,
    /// Held while a kernel runs that uses the image's one reduction buffer.
    reduction_buffer_lock: Mutex<()>,
    /// The server for the image's calls to the host, if it makes any.
    rpc: Option<Rpc>,
    /// Tells the leased heap and the RPC server whether any of the image's kernels is running.
    watch: Arc<Watch>,
    /// The device's properties, but with the wave size that the image was built for.
    info: DeviceInfo,
}

impl Program {
    /// Loads `image`, sets up its device runtime and runs its constructors.
    ///
    /// # Safety
    /// The image is trusted code: it is sound to load, and so are its constructors and destructors
    /// and the calls that it makes to the host. `entries` describe it.
    pub unsafe fn load(
        context: &Arc<Context>,
        settings: &Settings,
        image: &Image<'_>,
        entries: &[Entry],
        options: &LoadOptions<'_>,
    ) -> Result<Arc<Self>> {
        let abi = Llvm;
        let patched = abi.patch(image, options.device_number);
        let image = &patched.as_deref().map_or_else(|| Ok(image.clone()), Image::parse)?;
        let symbols = image.symbols()?;
        let mut info = context.info().clone();
        if image.target().machine == Machine::Amdgcn {
            info.wave_size = symbols.amd_wave_size().unwrap_or(info.wave_size);
        }
        // SAFETY: the caller trusts the image, and the patch only binds one of its imports.
        let memory = ImageMemory::new(context, unsafe { context.device().load(image) }?);
        let watch = Arc::default();
        let mut loading =
            Loading { image, symbols, entries, options, settings, info, watch, memory };
        let kernels = abi.kernel_properties(&loading)?;
        let set_up = abi.set_up(&mut loading)?;
        for &(name, host) in &options.references {
            loading.memory.write_global(name, &[host as u64])?;
        }
        let lease_heap = |descriptor| LeasedHeap::new(&loading, descriptor);
        let program = Self {
            leased_heap: set_up.heap_descriptor.map(lease_heap).transpose()?,
            // SAFETY: the caller trusts the image's calls to the host.
            rpc: unsafe { Rpc::connect(&mut loading) }?,
            memory: loading.memory,
            passes_byte_offsets: abi.passes_byte_offsets(image, &kernels),
            abi,
            kernels,
            destructors: Mutex::new(set_up.destructors),
            reduction_buffer_lock: Mutex::default(),
            watch: loading.watch,
            info: loading.info,
        };
        // SAFETY: the caller trusts the image's constructors.
        unsafe { program.run_each(&set_up.constructors) }
            .map_err(|error| error.context("in a device constructor"))?;
        Ok(Arc::new(program))
    }

    /// Runs the image's destructors. Later calls do nothing.
    pub fn run_destructors(&self) -> Result<()> {
        let destructors = core::mem::take(&mut *self.destructors.lock());
        // SAFETY: the caller of `load` trusted the image's destructors.
        unsafe { self.run_each(&destructors) }
            .map_err(|error| error.context("in a device destructor"))
    }

    /// Runs each of these kernels on one thread, and waits for it.
    ///
    /// # Safety
    /// The kernels are sound to run with no arguments.
    unsafe fn run_each(&self, kernels: &[Box<str>]) -> Result<()> {
        for name in kernels {
            let kernel = self.memory.module.kernel(name)?;
            let mut stream = self.memory.context.stream()?;
            // SAFETY: the kernel needs no arguments, and it outlives the stream.
            unsafe { self.launch(&mut *stream, &Launch::new(&*kernel, &[], 1, 1)) }?;
            stream.synchronize()?;
        }
        Ok(())
    }

    /// The device address of a variable, if the image has it. Fails if it is smaller than `size`,
    /// its size on the host.
    pub fn variable(&self, name: &str, size: usize) -> Result<Option<Address>> {
        match self.memory.global(name)? {
            Some(global) if global.size < size => Err(error!(
                InvalidImage,
                "variable {name} has {size} bytes on the host but {} on the device; declare it the \
                 same way for both",
                global.size
            )),
            found => Ok(found.map(|global| global.address)),
        }
    }

    /// Adds a kernel to `stream`. If the image needs them, this first gets it the lease on the
    /// heap, and has its calls to the host served.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    #[inline]
    unsafe fn launch(&self, stream: &mut dyn Stream, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let issue = |stream: &mut dyn Stream| unsafe { stream.launch(launch) };
        let followed = |stream: &mut dyn Stream| match &self.rpc {
            Some(rpc) => rpc.launch(stream, launch, issue),
            None => self.watch.follow(stream, issue),
        };
        match &self.leased_heap {
            Some(leased_heap) => leased_heap.with_lease(|| followed(stream)),
            None if self.rpc.is_some() => followed(stream),
            None => issue(stream),
        }
    }

    /// The pointer that a variable holds.
    pub(crate) fn read_pointer(&self, name: &str) -> Result<Address> {
        self.memory.read_pointer(name)
    }
}
