//! Loads code objects, which are AMD's device images, and finds their kernels and variables.

mod layout;
mod metadata;
mod msgpack;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::ptr::{self, null, null_mut};

use hsa_sys::{CodeObjectReader, Profile, Rounding, Status, SymbolInfo};
use offramp_core::hal::{Global, Kernel, Module};
use offramp_core::image::{Image, SymbolKind};
use offramp_core::{Error, ErrorKind, Result, error};

use self::layout::KernelLayout;
use self::metadata::KernelMetadata;
use crate::device::AmdDevice;
use crate::fault;
use crate::hsa::{explain, query, status_of};
use crate::topology::Gpu;
use crate::tracker::Tracker;

/// The oldest version of the code object format whose metadata we can read.
const OLDEST_VERSION: u32 = 4;
/// The newest version that every supported runtime loads.
const COMMON_VERSION: u32 = 5;

/// A loaded code object. If loading fails part of the way, the handles not yet made stay zero.
struct Executable {
    tracker: Arc<Tracker>,
    handle: hsa_sys::Executable,
    /// HSA needs the reader to outlive the executable, and the bytes to outlive the reader.
    reader: CodeObjectReader,
    bytes: Vec<u64>,
}

impl Executable {
    fn load(device: &AmdDevice, image: &[u8]) -> Result<Self> {
        let size = image.len();
        let mut bytes = alloc::vec![0u64; size.div_ceil(8)];
        let Tracker { hsa, gpu: &Gpu { agent, .. }, .. } = *device.tracker;
        let start = bytes.as_mut_ptr();
        let tracker = Arc::clone(&device.tracker);
        let mut this = Self { tracker, handle: <_>::default(), reader: <_>::default(), bytes };
        let Self { handle, reader, .. } = &mut this;
        // SAFETY: `bytes` is at least as long as the image, and its buffer stays in place until the
        // reader is destroyed. Each later call takes handles that the calls before it made.
        unsafe {
            start.cast::<u8>().copy_from_nonoverlapping(image.as_ptr(), size);
            call!(hsa, hsa_code_object_reader_create_from_memory(start.cast(), size, reader))?;
            call!(
                hsa,
                hsa_executable_create_alt(Profile::FULL, Rounding::DEFAULT, null(), handle)
            )?;
            call!(
                hsa,
                hsa_executable_load_agent_code_object(*handle, agent, *reader, null(), null_mut())
            )?;
            let freeze = || call!(hsa, hsa_executable_freeze(*handle, null()));
            device.state.engines.while_loading(&device.tracker, freeze)?;
        }
        Ok(this)
    }

    /// Looks up the symbol `name`, and returns the address that its attribute `what` holds.
    fn address(&self, name: &str, what: SymbolInfo) -> Result<u64> {
        fault::check_not_forked()?;
        let hsa = self.tracker.hsa;
        let agent = &self.tracker.gpu.agent;
        let c_name = CString::new(name).map_err(|_| not_found("symbol", name))?;
        let mut symbol = hsa_sys::Symbol::default();
        // SAFETY: the executable is loaded and frozen, the name ends in a NUL, and `query` supplies
        // a buffer that is large enough for the attribute.
        let address = unsafe {
            let name = c_name.as_ptr();
            call!(hsa, hsa_executable_get_symbol_by_name(self.handle, name, agent, &mut symbol))
                .and_then(|()| {
                    query(|buffer| call!(hsa, hsa_executable_symbol_get_info(symbol, what, buffer)))
                })
        };
        address.map_err(|cause| match status_of(&cause) {
            Some(Status::ERROR_INVALID_SYMBOL_NAME) => {
                let why = format_args!("the device image does not export {name}");
                explain(&cause, ErrorKind::NotFound, why)
            }
            _ => cause,
        })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // After a fault we give nothing back to the runtime, so its reader still needs the bytes.
        if self.tracker.has_failed() {
            core::mem::forget(core::mem::take(&mut self.bytes));
            return;
        }
        let api = &self.tracker.hsa.api;
        // SAFETY: the module and its kernels hold the executable, and their owner drops them only
        // after their work has finished.
        unsafe {
            if self.handle.handle != 0 {
                (api.hsa_executable_destroy)(self.handle);
            }
            if self.reader.handle != 0 {
                (api.hsa_code_object_reader_destroy)(self.reader);
            }
        }
    }
}

fn not_found(what: &str, name: &str) -> Error {
    error!(NotFound, "the device image has no {what} {name}")
}

/// Explains why the runtime refused an image, and what the user can do about it.
fn explain_load_error(cause: Error, version: u32) -> Error {
    let (kind, why) = match status_of(&cause) {
        Some(Status::ERROR_INVALID_CODE_OBJECT) if version > COMMON_VERSION => (
            ErrorKind::IncompatibleImage,
            &*format!(
                "this HSA runtime does not load code objects of version {version}; update ROCm or \
                 rebuild with -mcode-object-version={COMMON_VERSION}"
            ),
        ),
        Some(Status::ERROR_INVALID_CODE_OBJECT) => {
            (ErrorKind::InvalidImage, "the HSA runtime finds the device image damaged; rebuild it")
        }
        Some(
            Status::ERROR_INCOMPATIBLE_ARGUMENTS
            | Status::ERROR_INVALID_ISA
            | Status::ERROR_INVALID_ISA_NAME,
        ) => (
            ErrorKind::IncompatibleImage,
            "this HSA runtime does not run the image's target on this GPU; update ROCm or rebuild \
             for the GPU's own processor",
        ),
        Some(Status::ERROR_VARIABLE_UNDEFINED) => (
            ErrorKind::InvalidImage,
            "the device image uses a symbol that it does not define; link what defines it",
        ),
        Some(Status::ERROR_OUT_OF_RESOURCES) => {
            (ErrorKind::OutOfMemory, "there is no device memory left for the device image")
        }
        _ => return cause.context("cannot load the device image"),
    };
    explain(&cause, kind, why)
}

pub(crate) struct AmdModule {
    executable: Arc<Executable>,
    kernels: BTreeMap<String, KernelMetadata>,
    /// The size of each variable, from the image's own symbols. The runtime would cut it to 32
    /// bits.
    variables: BTreeMap<String, usize>,
    stack_size: Option<usize>,
}

impl AmdModule {
    pub(crate) fn load(device: &AmdDevice, image: &Image<'_>) -> Result<Self> {
        // The ELF header's ABI version is 0 for code object version 2.
        let version = u32::from(image.abi_version()) + 2;
        if version < OLDEST_VERSION {
            return Err(error!(
                Unsupported,
                "the device image is a code object of version {version}; rebuild with \
                 -mcode-object-version={COMMON_VERSION}"
            ));
        }
        let kernels = metadata::read(image.section(".note"), version)?;
        let variables = (image.symbols()?.iter())
            .filter(|symbol| symbol.kind == SymbolKind::Data && !symbol.name.ends_with(".kd"))
            .map(|symbol| (symbol.name.into(), symbol.size as usize))
            .collect();
        let executable = Executable::load(device, image.bytes())
            .map_err(|cause| explain_load_error(cause, version))?;
        let executable = Arc::new(executable);
        Ok(Self { executable, kernels, variables, stack_size: device.stack_size })
    }
}

// SAFETY: the runtime looks the symbols up, and each kernel shares ownership of the executable.
unsafe impl Module for AmdModule {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let metadata = self.kernels.get(name).ok_or_else(|| not_found("kernel", name))?;
        let limits = self.executable.tracker.gpu.limits;
        Ok(Box::new(AmdKernel {
            layout: KernelLayout::new(name, metadata, limits, self.stack_size)?,
            object: self.executable.address(&metadata.symbol, SymbolInfo::KERNEL_OBJECT)?,
            executable: Arc::clone(&self.executable),
        }))
    }

    fn global(&self, name: &str) -> Result<Global> {
        let size = *self.variables.get(name).ok_or_else(|| not_found("variable", name))?;
        Ok(Global { address: self.executable.address(name, SymbolInfo::VARIABLE_ADDRESS)?, size })
    }
}

pub(crate) struct AmdKernel {
    /// The address of the kernel's descriptor, which is how a packet names the kernel.
    pub(crate) object: u64,
    pub(crate) layout: KernelLayout,
    executable: Arc<Executable>,
}

impl AmdKernel {
    /// Recovers the concrete type of a kernel, and checks that it was loaded on `gpu`.
    pub(crate) fn of<'a>(kernel: &'a dyn Kernel, gpu: &Gpu) -> Result<&'a Self> {
        let ours = (kernel as &dyn Any).downcast_ref::<Self>();
        ours.filter(|kernel| ptr::eq(kernel.executable.tracker.gpu, gpu))
            .ok_or_else(|| error!(InvalidArgument, "the kernel was loaded on another device"))
    }
}

/// `resident_groups` is left out on purpose, so that the default number of teams follows
/// `LIBOMPTARGET_AMDGPU_TEAMS_PER_CU`.
// SAFETY: the limits are the code object's and the GPU's, and each launch is checked against them.
unsafe impl Kernel for AmdKernel {
    fn max_threads(&self) -> u32 {
        self.layout.limits.threads
    }

    fn max_groups(&self, threads: [u32; 3]) -> Option<[u32; 3]> {
        Some(self.layout.limits.max_groups(threads))
    }

    fn registers(&self) -> Option<u32> {
        self.layout.metadata.registers
    }

    fn estimated_resident_groups(&self, threads: u32, shared_bytes: u32) -> Option<u32> {
        self.layout.resident_groups(&self.executable.tracker.gpu.info, threads, shared_bytes)
    }
}
