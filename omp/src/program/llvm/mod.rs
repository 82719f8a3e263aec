//! What the device runtime of LLVM 16 to 22 expects of the host.
//!
//! From clang 18 on, a kernel has a hidden first parameter, the *launch environment*. It points to
//! two 32-bit counters, which start at zero, and the address of a buffer. A reduction across teams
//! keeps its partial results in that buffer. No other kernel reads the environment.

mod environment;
mod host;
mod lifecycle;

use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::image::{Image, Machine};

use super::abi::{DeviceAbi, Loading, PropertiesByName, SetUp};
use crate::geometry::KernelProperties;
use crate::scratch::HeaderWord;
use crate::{EntryKind, Geometry, Request, Scratch};

/// The variable that tells the device runtime's `malloc` on AMD where its heap is.
const HEAP_DESCRIPTOR: &str = "__omp_rtl_device_memory_pool";
/// What a kernel that does not read its launch environment gets for the address.
const NO_ENVIRONMENT: Address = !0;

/// These releases share one implementation, since an image's symbols show where they differ.
pub(super) struct Llvm16To22;

impl DeviceAbi for Llvm16To22 {
    fn patch(&self, image: &Image<'_>, device_number: usize) -> Option<Vec<u8>> {
        host::with_device_number(image, device_number)
    }

    fn kernel_properties(&self, loading: &Loading<'_>) -> Result<PropertiesByName> {
        // Clang 16 has one reduction buffer for a whole image. If it is not known which kernels use
        // that, any of them may.
        let is_buffer = |name: &str| name.contains("teams_reductions_buffer");
        let has_buffer = loading.symbols.iter().any(|symbol| is_buffer(symbol.name));
        let users = has_buffer.then(|| loading.image.users(is_buffer)).flatten();
        let has_malloc = loading.image.bytes().windows(6).any(|bytes| bytes == b"malloc");
        let allocators = has_malloc.then(|| loading.image.users(|name| name == "malloc")).flatten();
        let mut kernels = PropertiesByName::new();
        for entry in loading.entries.iter().filter(|entry| entry.kind == EntryKind::Kernel) {
            let mut kernel = environment::read_kernel(loading, &entry.name)?;
            kernel.takes_environment = entry.takes_environment;
            kernel.shares_reduction_buffer =
                has_buffer && users.as_ref().is_none_or(|users| users.contains(&*entry.name));
            kernel.has_fixed_chunk = kernel.max_threads > 0;
            kernel.may_allocate =
                has_malloc && allocators.as_ref().is_none_or(|users| users.contains(&*entry.name));
            kernels.insert(entry.name.clone(), kernel);
        }
        Ok(kernels)
    }

    fn set_up(&self, loading: &mut Loading<'_>) -> Result<SetUp> {
        environment::write_device_environment(loading)?;
        let uses_heap = loading.image.target().machine == Machine::Amdgcn
            && loading.symbols.get(HEAP_DESCRIPTOR).is_some()
            && may_use(loading, HEAP_DESCRIPTOR);
        Ok(SetUp {
            heap_descriptor: if uses_heap { loading.memory.global(HEAP_DESCRIPTOR)? } else { None },
            constructors: lifecycle::prepare(loading, EntryKind::Constructor)?,
            destructors: lifecycle::prepare(loading, EntryKind::Destructor)?,
        })
    }

    #[inline]
    fn scratch(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        _: &Geometry,
    ) -> Option<Scratch> {
        let header = [Some(HeaderWord::Value(0)), Some(HeaderWord::InBuffer(0)), None, None];
        (kernel.reduction_bytes > 0 && takes_environment(kernel, request))
            .then_some(Scratch { header, buffer_size: kernel.reduction_bytes })
    }

    #[inline]
    fn build_arguments(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        scratch_header: Option<Address>,
        parameters: impl Iterator<Item = u64>,
        arguments: &mut Vec<u64>,
    ) {
        arguments.clear();
        if takes_environment(kernel, request) {
            arguments.push(scratch_header.unwrap_or(NO_ENVIRONMENT));
        }
        arguments.extend(parameters);
    }
}

fn takes_environment(kernel: &KernelProperties, request: &Request) -> bool {
    request.takes_environment.unwrap_or(kernel.takes_environment)
}

/// Whether any of the image's code that can run may use the variable `name`. The symbol alone does
/// not show that, since an unoptimised build keeps variables and functions that no kernel reaches.
pub(super) fn may_use(loading: &Loading<'_>, name: &str) -> bool {
    let Some(mut users) = loading.image.users(|symbol| symbol == name) else { return true };
    // The host can hand a kernel the address of any variable among the entries.
    users.insert(name);
    loading.entries.iter().any(|entry| users.contains(&*entry.name))
        || users.into_iter().any(lifecycle::is_entry_point)
}
