//! What the device runtime of LLVM 16 to 22 expects of the host.

mod environment;
mod host;
mod launch;
mod lifecycle;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::image::{Image, Machine};

use super::abi::{DeviceAbi, Loading, SetUp};
use super::memory::ImageMemory;
use crate::geometry::KernelProperties;
use crate::{EntryKind, Geometry, Request, Scratch};

/// The variable that tells the device runtime's `malloc` on AMD where its heap is.
const HEAP_DESCRIPTOR: &str = "__omp_rtl_device_memory_pool";

/// These releases share one implementation, since an image's symbols show where they differ.
pub(super) struct Llvm16To22;

impl DeviceAbi for Llvm16To22 {
    fn patch(&self, image: &Image<'_>, device_number: usize) -> Option<Vec<u8>> {
        host::with_device_number(image, device_number)
    }

    fn kernel_properties(
        &self,
        loading: &Loading<'_>,
        memory: &ImageMemory,
    ) -> Result<BTreeMap<Box<str>, KernelProperties>> {
        // Clang 16 has one reduction buffer for a whole image. If it is not known which kernels use
        // that, any of them may.
        let is_buffer = |name: &str| name.contains("teams_reductions_buffer");
        let has_buffer = loading.symbols.iter().any(|symbol| is_buffer(symbol.name));
        let users = has_buffer.then(|| loading.image.users(is_buffer)).flatten();
        let mut kernels = BTreeMap::new();
        for entry in loading.entries.iter().filter(|entry| entry.kind == EntryKind::Kernel) {
            let mut kernel = environment::read_kernel_environment(loading, memory, &entry.name)?;
            kernel.takes_environment = entry.takes_environment;
            kernel.shares_reduction_buffer =
                has_buffer && users.as_ref().is_none_or(|users| users.contains(&*entry.name));
            kernels.insert(entry.name.clone(), kernel);
        }
        Ok(kernels)
    }

    fn set_up(&self, loading: &Loading<'_>, memory: &mut ImageMemory) -> Result<SetUp> {
        environment::write_device_environment(loading, memory)?;
        let needs_heap = loading.image.target().machine == Machine::Amdgcn
            && loading.symbols.get(HEAP_DESCRIPTOR).is_some()
            && may_use(loading, HEAP_DESCRIPTOR);
        Ok(SetUp {
            heap_descriptor: if needs_heap { memory.global(HEAP_DESCRIPTOR)? } else { None },
            constructors: lifecycle::prepare(loading, memory, EntryKind::Constructor)?,
            destructors: lifecycle::prepare(loading, memory, EntryKind::Destructor)?,
        })
    }

    #[inline]
    fn scratch(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        _: &Geometry,
    ) -> Option<Scratch> {
        launch::scratch(kernel, request)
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
        arguments.extend(launch::environment_argument(kernel, request, scratch_header));
        arguments.extend(parameters);
    }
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
