//! What the device runtime of LLVM 16 to 23 expects of the host.

mod amd;
mod environment;
mod host;
mod launch;
mod lifecycle;

use alloc::vec::Vec;

use offramp_core::hal::Address;
use offramp_core::image::{Image, Machine};
use offramp_core::{Result, error};

use super::abi::{DeviceAbi, Loading, PropertiesByName, SetUp};
use crate::geometry::KernelProperties;
use crate::{EntryKind, Geometry, Request, Scratch};

/// The variable that tells the device runtime's `malloc` on AMD where its heap is.
const HEAP_DESCRIPTOR: &str = "__omp_rtl_device_memory_pool";

/// These releases share one implementation, since an image's symbols and each call show where they
/// differ.
pub(super) struct Llvm;

impl DeviceAbi for Llvm {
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
        amd::check_image(loading)?;
        let mut kernels = PropertiesByName::new();
        for entry in loading.entries.iter().filter(|entry| entry.kind == EntryKind::Kernel) {
            let mut kernel = match amd::read_kernel(loading, &entry.name)? {
                Some(kernel) => kernel,
                None => environment::read_kernel(loading, &entry.name)?,
            };
            kernel.takes_environment = entry.takes_environment;
            kernel.shares_reduction_buffer =
                has_buffer && users.as_ref().is_none_or(|users| users.contains(&*entry.name));
            kernel.static_shared_bytes =
                environment::static_shared_bytes(loading, &entry.name).unwrap_or(0);
            kernel.has_fixed_chunk = kernel.max_threads > 0;
            kernel.may_allocate =
                has_malloc && allocators.as_ref().is_none_or(|users| users.contains(&*entry.name));
            kernels.insert(entry.name.clone(), kernel);
        }
        // An image has one device runtime, which can read only one layout of the environments.
        let first =
            |is_23| kernels.iter().find(|(_, kernel)| kernel.environment_is_last == Some(is_23));
        if let (Some((newer, _)), Some((older, _))) = (first(true), first(false)) {
            return Err(error!(
                Unsupported,
                "kernel {newer} is from LLVM 23 and kernel {older} from an earlier release, but \
                 they are linked into one image; build them with one release, or put them in \
                 separate shared libraries"
            ));
        }
        Ok(kernels)
    }

    fn passes_byte_offsets(&self, image: &Image<'_>, kernels: &PropertiesByName) -> Option<bool> {
        let by_kernel = kernels.values().find_map(|kernel| kernel.environment_is_last);
        has_byte_offsets(by_kernel, image.section(".comment").unwrap_or_default())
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
    fn check(&self, name: &str, kernel: &KernelProperties, request: &Request) -> Result<()> {
        if kernel.environment_is_last.is_none_or(|it| it == request.environment_is_last) {
            return Ok(());
        }
        Err(error!(
            Unsupported,
            "only one of kernel {name} and the call that launches it is from LLVM 23; build the \
             host and device code with one release"
        ))
    }

    #[inline]
    fn scratch(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        geometry: &Geometry,
    ) -> Option<Scratch> {
        launch::environment(kernel, request, geometry)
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
        launch::build_arguments(kernel, request, scratch_header, parameters, arguments);
    }
}

/// Whether an image's compiler passes byte offsets, judged by whether its kernels are LLVM 23's, or
/// else by the releases of clang that its `.comment` section names.
fn has_byte_offsets(by_kernel: Option<bool>, comment: &[u8]) -> Option<bool> {
    let versions = comment.split(|&byte| byte == 0).filter_map(|text| {
        let (_, version) = str::from_utf8(text).ok()?.split_once("clang version ")?;
        let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
        Some((numbers.next()??, numbers.next()??))
    });
    // Builds from the main branch between 22 and 23 have either form, whatever their kernels are.
    if versions.clone().any(|version| version == (23, 0)) {
        return None;
    }
    let mut answers = versions.map(|(major, _)| major >= 23);
    by_kernel.or_else(|| answers.next().filter(|&first| answers.all(|answer| answer == first)))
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

#[cfg(test)]
mod tests {
    use super::has_byte_offsets;

    #[test]
    fn a_comment_decides_only_if_its_compilers_agree() {
        let read = |comment: &str| has_byte_offsets(None, comment.as_bytes());
        assert_eq!(read("GCC: 12.2.0\0Debian clang version 23.1.4 (2)\0"), Some(true));
        assert_eq!(read("Linker: LLD 23.1.4\0clang version 22.1.8\0"), Some(false));
        assert_eq!(read("clang version 23.1.4\0clang version 22.1.8\0"), None);
        assert_eq!(read("GCC: 12.2.0\0"), None);
    }

    #[test]
    fn kernels_outrank_the_comment_unless_the_compiler_is_between_releases() {
        let with_old_libraries = b"clang version 23.1.4\0clang version 19.0.0git\0";
        assert_eq!(has_byte_offsets(Some(true), with_old_libraries), Some(true));
        assert_eq!(has_byte_offsets(Some(false), b"clang version 23.0.0git\0"), None);
    }
}
