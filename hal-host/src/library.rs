//! Loads a shared object from memory, as a new instance with its own variables.

use std::ffi::{CStr, CString, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use offramp_core::image::Image;
use offramp_core::{Result, error};

const DT_FINI_ARRAY: u64 = 26;
const DT_FINI_ARRAYSZ: u64 = 28;

/// A loaded image. Dropping it runs the image's destructors and unloads it.
pub(crate) struct Library {
    handle: NonNull<c_void>,
    /// The address at which the image was loaded.
    base: usize,
    destructors: Destructors,
    _file: Option<KeptFile>,
}

/// An image's file, kept open so that a debugger that attaches later can read the symbols.
///
/// The loader does not need the file, and a process has few descriptors, so only a few images keep
/// theirs.
struct KeptFile {
    _file: File,
}

static KEPT_FILES: AtomicUsize = AtomicUsize::new(0);

impl KeptFile {
    const LIMIT: usize = 16;

    fn new(file: File) -> Option<Self> {
        let one_more = |kept| (kept < Self::LIMIT).then_some(kept + 1);
        let counted = KEPT_FILES.try_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        counted.ok().map(|_| Self { _file: file })
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        KEPT_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

// SAFETY: the dynamic loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: no method changes a `Library`, and only `drop` uses its handle.
unsafe impl Sync for Library {}

/// The image's `.fini_array`, which we hide from the loader and run when the `Library` is dropped.
///
/// The loader would run it at exit, when other libraries' destructors may still launch its kernels.
#[derive(Default)]
struct Destructors {
    address: usize,
    count: usize,
}

impl Destructors {
    /// Finds the array, and sets its size to zero in `file`, which is a copy of `image`.
    fn take(image: &Image<'_>, file: &File) -> io::Result<Self> {
        let (words, _) = image.section(".dynamic").unwrap_or_default().as_chunks::<8>();
        let (entries, _) = words.as_chunks::<2>();
        let find = |wanted| entries.iter().find(|[tag, _]| u64::from_le_bytes(*tag) == wanted);
        let (Some([_, address]), Some([_, size])) = (find(DT_FINI_ARRAY), find(DT_FINI_ARRAYSZ))
        else {
            return Ok(Self::default());
        };
        file.write_all_at(&[0; 8], (size.as_ptr().addr() - image.bytes().as_ptr().addr()) as u64)?;
        let count = usize::from_le_bytes(*size) / size_of::<usize>();
        Ok(Self { address: usize::from_le_bytes(*address), count })
    }
}

impl Library {
    /// Loads the image, which runs its constructors.
    ///
    /// # Safety
    /// The image is trusted, as for `Device::load`.
    pub(crate) unsafe fn open(image: &Image<'_>) -> Result<Self> {
        let prepare = || {
            let file = memory_file(image.bytes())?;
            io::Result::Ok((Destructors::take(image, &file)?, unique_path(&file)?, file))
        };
        let (destructors, path, file) = prepare()
            .map_err(|cause| error!(Driver, "cannot put the device image in a file: {cause}"))?;
        // SAFETY: the path ends in a NUL. The caller vouches for the image's constructors.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        let handle = NonNull::new(handle).ok_or_else(|| {
            let why = loader_error();
            let why = why.trim_start_matches(&*path.to_string_lossy()).trim_start_matches(": ");
            error!(
                InvalidImage,
                "the dynamic loader refuses the device image: {why}; check the program's \
                 libraries with ldd, or rebuild it"
            )
        })?;
        let mut link_map: *const usize = ptr::null();
        // SAFETY: every live handle has a link map, whose first field is the load address.
        let base = unsafe {
            libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            *link_map
        };
        Ok(Self { handle, base, destructors, _file: KeptFile::new(file) })
    }

    /// Translates an address in the image to its address in this process.
    pub(crate) fn runtime_address(&self, address: u64) -> usize {
        self.base.wrapping_add(address as usize)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        let Destructors { address, count } = self.destructors;
        let array = self.runtime_address(address as u64) as *const unsafe extern "C" fn();
        // SAFETY: we call the destructors last to first, as the loader would, and the caller of
        // `Device::load` vouched for them. The module and its kernels are gone, so nothing uses the
        // image.
        unsafe {
            (0..count).rev().for_each(|index| (*array.add(index))());
            libc::dlclose(self.handle.as_ptr());
        }
    }
}

/// An anonymous file in memory that holds `bytes`.
fn memory_file(bytes: &[u8]) -> io::Result<File> {
    // If `vm.memfd_noexec` is set, the file is executable only with `MFD_EXEC`. Older kernels
    // refuse that flag, so try without it too.
    let descriptor = [libc::MFD_CLOEXEC | libc::MFD_EXEC, libc::MFD_CLOEXEC]
        .into_iter()
        // SAFETY: the name ends in a NUL.
        .map(|flags| unsafe { libc::memfd_create(c"offramp-image".as_ptr(), flags) })
        .find(|&descriptor| descriptor >= 0)
        .ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the descriptor is new and nobody else has it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(bytes)?;
    Ok(file)
}

/// A path to `file` that no earlier load has used.
///
/// If the loader still holds an object with the same path, it returns that object, and it may hold
/// one even after `dlclose`. Descriptor numbers are reused, so the path also encodes a serial
/// number, with `./` for a one and `/` for a zero. Neither changes which file the path names.
fn unique_path(file: &File) -> io::Result<CString> {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    let steps: String =
        (0..=serial.ilog2()).map(|bit| if serial >> bit & 1 == 1 { "./" } else { "/" }).collect();
    // Use the process id, because a debugger would take `/proc/self` to mean itself.
    let process = fs::read_link("/proc/self").unwrap_or_else(|_| "self".into());
    Ok(CString::new(format!("/proc/{}/fd/{steps}{}", process.display(), file.as_raw_fd()))?)
}

fn loader_error() -> String {
    // SAFETY: the text ends in a NUL and lasts until this thread next calls the loader.
    let text = unsafe { NonNull::new(libc::dlerror()).map(|text| CStr::from_ptr(text.as_ptr())) };
    text.unwrap_or(c"it gives no reason").to_string_lossy().into_owned()
}
