//! Images are shared objects, and kernels are their C functions.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;

use offramp_core::hal::{Address, Global, Kernel, Module};
use offramp_core::image::{Image, SymbolKind};
use offramp_core::{Result, error};

struct Library {
    handle: usize,
    /// The loader knows a library by its path, which must not be reused while it is loaded.
    _file: File,
}

impl Library {
    /// Loads a shared object from memory, through an anonymous file.
    ///
    /// # Safety
    /// Its constructors and destructors are sound.
    unsafe fn open(bytes: &[u8]) -> io::Result<Self> {
        // SAFETY: the name ends in a NUL, and a new descriptor has no other owner.
        let mut file = match unsafe { libc::memfd_create(c"image".as_ptr(), libc::MFD_CLOEXEC) } {
            ..0 => return Err(io::Error::last_os_error()),
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
        file.write_all(bytes)?;
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        // SAFETY: the path ends in a NUL, and the caller trusts the code.
        match unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) } as usize {
            0 => Err(io::Error::other("the dynamic loader refused it")),
            handle => Ok(Self { handle, _file: file }),
        }
    }

    fn address(&self, name: &str) -> Option<Address> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open and the name ends in a NUL.
        let address = unsafe { libc::dlsym(self.handle as _, name.as_ptr()) };
        (!address.is_null()).then_some(address as Address)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the module and its kernels are gone, and so their work has finished.
        unsafe { libc::dlclose(self.handle as _) };
    }
}

pub(crate) struct SharedObject {
    library: Arc<Library>,
    /// The symbols that the image defines, with their sizes. `dlsym` alone would also find those of
    /// the C library.
    symbols: HashMap<String, (SymbolKind, usize)>,
}

impl SharedObject {
    /// # Safety
    /// The image's constructors and destructors are sound.
    pub(crate) unsafe fn load(image: &Image<'_>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let library = unsafe { Library::open(image.bytes()) }
            .map_err(|cause| error!(InvalidImage, "cannot load the image: {cause}"))?;
        let symbols = image.symbols()?;
        let symbols = symbols.iter().map(|it| (it.name.into(), (it.kind, it.size as usize)));
        Ok(Self { library: Arc::new(library), symbols: symbols.collect() })
    }

    fn find(&self, name: &str, is_function: bool) -> Result<Global> {
        let symbol = self.symbols.get(name);
        symbol
            .filter(|(kind, _)| (*kind == SymbolKind::Function) == is_function)
            .and_then(|&(_, size)| Some(Global { address: self.library.address(name)?, size }))
            .ok_or_else(|| error!(NotFound, "the image has no such symbol as {name}"))
    }
}

// SAFETY: the addresses are those of the loaded image, and each kernel keeps it loaded.
unsafe impl Module for SharedObject {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let entry = self.find(name, true)?.address;
        Ok(Box::new(Function { entry, _library: Arc::clone(&self.library) }))
    }

    fn global(&self, name: &str) -> Result<Global> {
        self.find(name, false)
    }
}

pub(crate) struct Function {
    pub(crate) entry: Address,
    _library: Arc<Library>,
}

// SAFETY: on the CPU, a launch of any shape is one call of the function.
unsafe impl Kernel for Function {
    fn max_threads(&self) -> u32 {
        1024
    }
}
