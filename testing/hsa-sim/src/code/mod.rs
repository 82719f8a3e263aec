//! Code objects, executables and their symbols.

mod loader;
mod metadata;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use loader::load;
pub(crate) use metadata::{HiddenArgument, Metadata};

use crate::isa::Program;
use crate::status::Error;

/// A kernel, as its descriptor and its metadata give it.
pub(crate) struct Kernel {
    pub(crate) name: String,
    pub(crate) gpu: usize,
    pub(crate) program: Arc<Program>,
    pub(crate) entry: u64,
    pub(crate) lds_bytes: u32,
    pub(crate) private_bytes: u32,
    /// `COMPUTE_PGM_RSRC2`, which asks for the system registers.
    pub(crate) resources: u32,
    /// The code properties, which ask for the user registers.
    pub(crate) properties: u16,
    /// Whether the runtime must add a stack to `private_bytes`.
    pub(crate) dynamic_stack: bool,
    pub(crate) metadata: Metadata,
}

pub(crate) struct Symbol {
    pub(crate) name: String,
    pub(crate) gpu: usize,
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) kernel: Option<Arc<Kernel>>,
}

#[derive(Default)]
pub(crate) struct Executable {
    pub(crate) frozen: bool,
    /// The base of each loaded code object.
    pub(crate) images: Vec<u64>,
    /// A symbol's handle is its executable's plus its position here.
    pub(crate) symbols: Vec<Symbol>,
}

/// A code object reader, or a deserialized code object.
pub(crate) struct Source {
    pub(crate) bytes: Vec<u8>,
    /// Where a reader's caller keeps the same bytes.
    pub(crate) borrowed_from: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Code {
    pub(crate) sources: BTreeMap<u64, Source>,
    pub(crate) executables: BTreeMap<u64, Executable>,
    /// The kernels of frozen executables, by kernel object.
    pub(crate) kernels: BTreeMap<u64, Arc<Kernel>>,
    handles: u64,
}

impl Code {
    pub(crate) fn new_handle(&mut self) -> u64 {
        self.handles += 1;
        0xC0DE_0000_0000_0000 + (self.handles << 24)
    }

    pub(crate) fn executable(&mut self, handle: u64) -> Result<&mut Executable, Error> {
        self.executables.get_mut(&handle).ok_or(Error::INVALID_EXECUTABLE)
    }

    pub(crate) fn symbol(&self, handle: u64) -> Result<&Symbol, Error> {
        let owner = self.executables.range(..=handle).next_back();
        owner
            .and_then(|(first, executable)| executable.symbols.get((handle - first) as usize))
            .ok_or(Error::INVALID_EXECUTABLE_SYMBOL)
    }
}
