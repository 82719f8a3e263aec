//! One image loaded on one device.

mod environment;
mod host;
mod lifecycle;
mod region;
mod rpc;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, Global, Launch, Module};
use offramp_core::image::Image;
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, ErrorKind, Result, Settings, Stream, error};

use self::lifecycle::Routines;
pub use self::region::Region;
use self::rpc::Rpc;
#[cfg(feature = "std")]
pub use self::rpc::rpc_handlers;
pub use self::rpc::rpc_layout;
use crate::geometry::Traits;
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
    module: Box<dyn Module>,
    kernels: BTreeMap<Box<str>, Traits>,
    destructors: Mutex<Option<Routines>>,
    /// Clang 16 keeps one reduction buffer for a whole image, so its kernels take turns.
    turns: Option<Mutex<()>>,
    /// Present if the image calls the host.
    rpc: Option<Rpc>,
    /// What the device runtime was given: its heap and tables.
    memory: Mutex<Vec<Allocation>>,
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
        let shares_buffer = symbols.iter().any(|s| s.name.contains("teams_reductions_buffer"));
        let mut program = Self {
            module: context.device().load(image)?,
            kernels: BTreeMap::new(),
            destructors: Mutex::default(),
            turns: shares_buffer.then(Mutex::default),
            rpc: None,
            memory: Mutex::default(),
            context: Arc::clone(context),
        };
        for entry in entries.iter().filter(|entry| entry.kind == EntryKind::Kernel) {
            let traits = program.read_traits(image, &symbols, &entry.name)?;
            let takes_environment = entry.takes_environment;
            program.kernels.insert(entry.name.clone(), Traits { takes_environment, ..traits });
        }
        program.set_up_runtime(settings, entries, options)?;
        for &(name, host) in &options.references {
            program.write_global(name, &[host as u64])?;
        }
        program.rpc = Rpc::connect(&program, settings, image, &symbols)?;
        let [constructors, destructors] = Routines::find(image, &symbols, entries);
        // SAFETY: the caller's promise.
        unsafe { constructors.run(&program) }.map_err(|e| e.context("in a device constructor"))?;
        *program.destructors.get_mut() = Some(destructors);
        Ok(Arc::new(program))
    }

    /// Runs the image's destructors, the first time that it is called.
    pub fn finish(&self) -> Result<()> {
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
        unsafe {
            match &self.rpc {
                Some(rpc) => rpc.launch(stream, launch),
                None => stream.launch(launch),
            }
        }
    }

    fn read(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let mut stream = self.context.stream()?;
        // SAFETY: callers name the image's own variables, and `bytes` outlives the stream.
        unsafe { stream.download(&[Piece::new(bytes.as_mut_ptr(), from, bytes.len())]) }?;
        stream.synchronize()
    }

    /// Writes the first `size` bytes of `words`.
    fn write(&self, to: Address, words: &[u64], size: usize) -> Result<()> {
        let mut stream = self.context.stream()?;
        let piece = Piece::new(words.as_ptr().cast_mut().cast(), to, size.min(size_of_val(words)));
        // SAFETY: callers name the image's own memory, and `words` outlives the stream.
        unsafe { stream.upload(&[piece]) }?;
        stream.synchronize()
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

impl Drop for Program {
    fn drop(&mut self) {
        for memory in self.memory.get_mut().drain(..) {
            // SAFETY: a launch keeps its region, and so the program, until it has finished.
            unsafe { self.context.release(memory) };
        }
    }
}
