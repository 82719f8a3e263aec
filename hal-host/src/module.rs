//! A loaded image, and its kernels and variables.

use std::collections::HashMap;
use std::sync::Arc;

use offramp_core::hal::{Address, Global, Kernel, Module};
use offramp_core::image::{Image, SymbolKind};
use offramp_core::{Result, error};

use crate::call_graph::CallGraph;
use crate::library::Library;

/// The limit on a launch's groups and on its threads. A launch ignores both numbers, so the only
/// limit is that OpenMP counts them in an `int`.
pub(crate) const MAX_LAUNCH_SIZE: u32 = i32::MAX as u32;

/// A loaded image.
///
/// We look names up in the image's own symbol tables. `dlsym` would also find the symbols of the
/// libraries that the image needs, and it would wait for the loader's lock.
pub(crate) struct HostModule {
    library: Arc<Library>,
    functions: HashMap<Box<str>, u64>,
    variables: HashMap<Box<str>, Global>,
    call_graph: CallGraph,
}

impl HostModule {
    /// # Safety
    /// The image is trusted, as for `Device::load`.
    pub(crate) unsafe fn load(image: &Image<'_>) -> Result<Self> {
        let symbols = image.symbols()?;
        // SAFETY: the caller trusts the image.
        let library = Arc::new(unsafe { Library::open(image) }?);
        let mut functions = HashMap::new();
        let mut variables = HashMap::new();
        for symbol in symbols.iter() {
            if symbol.kind == SymbolKind::Function {
                functions.insert(symbol.name.into(), symbol.value);
            } else {
                let address = library.runtime_address(symbol.value) as Address;
                let size = symbol.size as usize;
                variables.insert(symbol.name.into(), Global { address, size });
            }
        }
        Ok(Self { library, functions, variables, call_graph: CallGraph::new(image, &symbols) })
    }
}

// SAFETY: the addresses are those of the loaded image, and each kernel keeps it loaded.
unsafe impl Module for HostModule {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let &start = self
            .functions
            .get(name)
            .ok_or_else(|| error!(NotFound, "the device image has no kernel {name}"))?;
        Ok(Box::new(HostKernel {
            entry: self.library.runtime_address(start),
            self_contained: self.call_graph.is_self_contained(start),
            _library: Arc::clone(&self.library),
        }))
    }

    fn global(&self, name: &str) -> Result<Global> {
        let global = self.variables.get(name).copied();
        global.ok_or_else(|| error!(NotFound, "the device image has no variable {name}"))
    }
}

pub(crate) struct HostKernel {
    pub(crate) entry: usize,
    /// Whether the kernel runs no code outside its image, so that it can run on any thread.
    pub(crate) self_contained: bool,
    _library: Arc<Library>,
}

// SAFETY: on a CPU, a launch of any shape is one call of the function, which the queue makes.
unsafe impl Kernel for HostKernel {
    fn max_threads(&self) -> u32 {
        MAX_LAUNCH_SIZE
    }
}
