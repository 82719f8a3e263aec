//! Constructors and destructors of device globals.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Launch;
use offramp_core::image::{Image, Machine, Symbols};

use super::Program;
use crate::{Entry, EntryKind};

/// All constructors of an image, or all its destructors.
pub(super) struct Routines {
    /// "init" or "fini".
    phase: &'static str,
    /// On NVIDIA, variables that each hold one function's address. No linker gathers them there.
    scattered: Vec<Box<str>>,
    kernels: Vec<Box<str>>,
}

impl Routines {
    /// Whether routines are run through the symbol `name`, which no entry lists.
    pub(super) fn is_started_by(name: &str) -> bool {
        let prefixes = ["__init_array_", "__fini_array_", "nvptx$device$", "amdgcn.device."];
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// The constructors and the destructors.
    pub(super) fn find(image: &Image<'_>, symbols: &Symbols<'_>, entries: &[Entry]) -> [Self; 2] {
        [("init", EntryKind::Constructor), ("fini", EntryKind::Destructor)].map(|(phase, kind)| {
            // Clang 16 lists a kernel for each global.
            let listed = entries.iter().filter(|entry| entry.kind == kind);
            let mut kernels: Vec<Box<str>> = listed.map(|entry| entry.name.clone()).collect();
            if kind == EntryKind::Destructor {
                kernels.reverse();
            }
            let prefix = format!("__{phase}_array_object_");
            let mut scattered: Vec<_> =
                symbols.iter().filter(|s| s.name.starts_with(&prefix)).collect();
            scattered.sort_by_key(|symbol| {
                let priority = symbol.name.rsplit('_').next().and_then(|n| n.parse::<u32>().ok());
                (priority, symbol.value)
            });
            let runner = match image.target().machine {
                Machine::Nvptx if !scattered.is_empty() => Some(format!("nvptx$device${phase}")),
                Machine::Amdgcn => Some(format!("amdgcn.device.{phase}")),
                _ => None,
            };
            kernels.extend(runner.filter(|name| symbols.get(name).is_some()).map(Box::from));
            Self { phase, scattered: scattered.iter().map(|s| s.name.into()).collect(), kernels }
        })
    }

    /// # Safety
    /// The routines are the program's, and are sound to run.
    pub(super) unsafe fn run(&self, program: &Program) -> Result<()> {
        if !self.scattered.is_empty() {
            let pointers = self.scattered.iter().map(|name| program.read_pointer(name));
            let pointers = pointers.collect::<Result<Vec<u64>>>()?;
            let start = program.store(&pointers)?;
            let end = start + size_of_val(&*pointers) as u64;
            // LLVM's loop over destructors runs backwards, and is skipped unless the last lies
            // above the start, which a lone one does not. A start one byte lower lets it in.
            let start = start - u64::from(self.phase == "fini" && pointers.len() == 1);
            program.write_global(&format!("__{}_array_start", self.phase), &[start])?;
            program.write_global(&format!("__{}_array_end", self.phase), &[end])?;
        }
        for name in &self.kernels {
            let kernel = program.module.kernel(name)?;
            let mut stream = program.context.stream()?;
            // SAFETY: the caller's promise; the stream goes before the kernel does.
            unsafe { program.launch(&mut *stream, &Launch::new(&*kernel, &[], 1, 1)) }?;
            stream.synchronize()?;
        }
        Ok(())
    }
}
