//! One image loaded on one device.

mod environment;
mod heap;
mod host;
mod lifecycle;
mod llvm;
mod region;
mod rpc;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, DeviceInfo, Global, Launch, Module};
use offramp_core::image::{Image, Machine};
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, ErrorKind, Result, Settings, Stream, Watch, error};

use self::heap::LeasedHeap;
use self::lifecycle::Routines;
pub use self::region::Region;
use self::rpc::Rpc;
#[cfg(feature = "std")]
pub use self::rpc::rpc_handlers;
pub use self::rpc::rpc_layout;
use crate::geometry::KernelProperties;
use crate::{Entry, EntryKind};

/// What a [`Program`] is told of its surroundings.
#[derive(Clone, Debug)]
pub struct LoadOptions<'a> {
    device_number: usize,
    device_count: usize,
    /// The pointers through which device code reaches the host's own variables, with their values.
    references: Vec<(&'a str, usize)>,
}

impl<'a> LoadOptions<'a> {
    /// For the OpenMP device with this number, out of `device_count`.
    pub fn new(device_number: usize, device_count: usize) -> Self {
        Self { device_number, device_count, references: Vec::new() }
    }

    /// Has device code use the host's own variables, as under unified shared memory.
    ///
    /// # Safety
    /// The host's variables among `entries` are valid.
    pub unsafe fn share_host_variables(&mut self, entries: &'a [Entry]) {
        let is_pointer =
            |it: &&Entry| it.kind == EntryKind::Reference && it.size == size_of::<usize>();
        // SAFETY: the caller's promise.
        let value = |it: &'a Entry| (&*it.name, unsafe { (it.host as *const usize).read() });
        self.references = entries.iter().filter(is_pointer).map(value).collect();
    }
}

/// A loaded image whose device runtime is set up and whose constructors have run.
pub struct Program {
    /// Present if the device runtime can allocate. It goes first, as it names one of the variables.
    leased_heap: Option<LeasedHeap>,
    module: Box<dyn Module>,
    kernels: BTreeMap<Box<str>, KernelProperties>,
    destructors: Mutex<Option<Routines>>,
    /// Clang 16 keeps one reduction buffer for a whole image. These kernels can use it.
    reducing: BTreeSet<Box<str>>,
    /// Held while one of those runs.
    reduction_buffer_lock: Mutex<()>,
    /// Present if the image calls the host.
    rpc: Option<Rpc>,
    /// Follows the kernels of an image that has a tenant or calls the host.
    watch: Arc<Watch>,
    /// The tables that the device runtime was given.
    memory: Mutex<Vec<Allocation>>,
    /// The device's properties, with the wave size that the image was built for.
    info: DeviceInfo,
    context: Arc<Context>,
}

impl Program {
    /// Loads `image`, sets up its device runtime and runs its constructors.
    ///
    /// # Safety
    /// The image's constructors and destructors are sound to run, and `entries` describe it.
    pub unsafe fn load(
        context: &Arc<Context>,
        settings: &Settings,
        image: &Image<'_>,
        entries: &[Entry],
        options: &LoadOptions<'_>,
    ) -> Result<Arc<Self>> {
        let numbered = host::with_device_number(image, options.device_number);
        let image = &numbered.as_deref().map_or_else(|| Ok(image.clone()), Image::parse)?;
        let symbols = image.symbols()?;
        let is_reduction_buffer = |name: &str| name.contains("teams_reductions_buffer");
        let shares_buffer = symbols.iter().any(|s| is_reduction_buffer(s.name));
        let reducing = shares_buffer.then(|| image.users(is_reduction_buffer));
        let mut info = context.info().clone();
        if image.target().machine == Machine::Amdgcn {
            info.wave_size = symbols.amd_wave_size().unwrap_or(info.wave_size);
        }
        let mut program = Self {
            leased_heap: None,
            // SAFETY: the image is the program's own code, which is trusted as the rest of it is.
            module: unsafe { context.device().load(image) }?,
            kernels: BTreeMap::new(),
            destructors: Mutex::default(),
            reducing: BTreeSet::new(),
            reduction_buffer_lock: Mutex::default(),
            rpc: None,
            watch: Arc::default(),
            memory: Mutex::default(),
            info,
            context: Arc::clone(context),
        };
        for entry in entries.iter().filter(|entry| entry.kind == EntryKind::Kernel) {
            let properties = program.read_properties(image, &symbols, &entry.name)?;
            let takes_environment = entry.takes_environment;
            program
                .kernels
                .insert(entry.name.clone(), KernelProperties { takes_environment, ..properties });
            let may_be_among = |users: &Option<BTreeSet<&str>>| {
                users.as_ref().is_none_or(|users| users.contains(&*entry.name))
            };
            if reducing.as_ref().is_some_and(may_be_among) {
                program.reducing.insert(entry.name.clone());
            }
        }
        program.set_up_runtime(settings, entries, options)?;
        for &(name, host) in &options.references {
            program.write_global(name, &[host as u64])?;
        }
        program.leased_heap = program.share_heap(settings, image, &symbols, entries)?;
        program.rpc = Rpc::connect(&program, settings, image, &symbols, entries)?;
        let [constructors, destructors] = Routines::find(image, &symbols, entries);
        // SAFETY: the caller's promise.
        unsafe { constructors.run(&program) }.map_err(|e| e.context("in a device constructor"))?;
        *program.destructors.get_mut() = Some(destructors);
        Ok(Arc::new(program))
    }

    /// Runs the image's destructors, the first time that it is called.
    pub fn run_destructors(&self) -> Result<()> {
        let Some(destructors) = self.destructors.lock().take() else { return Ok(()) };
        // SAFETY: `load` was promised that they are sound.
        unsafe { destructors.run(self) }.map_err(|error| error.context("in a device destructor"))
    }

    /// The address of the variable that has `size` bytes on the host, if the image has it.
    pub fn variable(&self, name: &str, size: usize) -> Result<Option<Address>> {
        match self.global(name)? {
            Some(global) if global.size < size => Err(error!(
                InvalidImage,
                "variable {name} has {size} bytes on the host but {} on the device; declare it the \
                 same way for both",
                global.size
            )),
            found => Ok(found.map(|global| global.address)),
        }
    }

    fn global(&self, name: &str) -> Result<Option<Global>> {
        match self.module.global(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    /// # Safety
    /// As [`Stream::launch`].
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

    fn read(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        read(&self.context, from, bytes)
    }

    fn write(&self, to: Address, words: &[u64], size: usize) -> Result<()> {
        write(&self.context, to, words, size)
    }

    /// The pointer that a variable holds.
    pub(crate) fn read_pointer(&self, name: &str) -> Result<Address> {
        let (global, mut bytes) = (self.module.global(name)?, [0; 8]);
        self.read(global.address, &mut bytes[..global.size.min(8)])?;
        Ok(Address::from_le_bytes(bytes))
    }

    /// Writes as much of `words` as fits into a variable, if the image has it.
    fn write_global(&self, name: &str, words: &[u64]) -> Result<()> {
        self.global(name)?.map_or(Ok(()), |global| self.write(global.address, words, global.size))
    }

    /// Device memory that lasts as long as the program.
    fn allocate(&self, size: usize) -> Result<Address> {
        let memory = self.context.allocate(size, 16)?;
        let address = memory.address();
        self.memory.lock().push(memory);
        Ok(address)
    }

    /// Puts an array on the device.
    fn store(&self, words: &[u64]) -> Result<Address> {
        let address = self.allocate(size_of_val(words))?;
        self.write(address, words, usize::MAX).map(|()| address)
    }
}

fn read(context: &Context, from: Address, bytes: &mut [u8]) -> Result<()> {
    let mut stream = context.stream()?;
    // SAFETY: callers name an image's own variables, and `bytes` outlives the stream.
    unsafe { stream.download(&[Piece::new(bytes.as_mut_ptr(), from, bytes.len())]) }?;
    stream.synchronize()
}

/// Writes the first `size` bytes of `words`.
fn write(context: &Context, to: Address, words: &[u64], size: usize) -> Result<()> {
    let mut stream = context.stream()?;
    let piece = Piece::new(words.as_ptr().cast_mut().cast(), to, size.min(size_of_val(words)));
    // SAFETY: callers name an image's own memory, and `words` outlives the stream.
    unsafe { stream.upload(&[piece]) }?;
    stream.synchronize()
}

/// Whether any kernel may use the variable `name`. An unoptimised build keeps variables and
/// functions that no kernel reaches.
fn may_use(image: &Image<'_>, entries: &[Entry], name: &str) -> bool {
    let Some(mut users) = image.users(|symbol| symbol == name) else { return true };
    // The host can hand a kernel the address of any variable among the entries.
    users.insert(name);
    entries.iter().any(|entry| users.contains(&*entry.name))
        || users.into_iter().any(Routines::is_started_by)
}

impl Drop for Program {
    fn drop(&mut self) {
        for memory in self.memory.get_mut().drain(..) {
            // SAFETY: a launch keeps its region, and so the program, until it has finished.
            unsafe { self.context.release(memory) };
        }
    }
}
