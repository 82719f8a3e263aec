//! Loading images, and finding their kernels and variables. An image stays loaded for good.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};

use offramp_core::hal::Address;
use offramp_core::image::Image;
use offramp_core::sync::Mutex;
use offramp_core::{ErrorKind, Result, error};
use offramp_omp::{Device, Entry, EntryKind, LoadOptions, Program};
use offramp_omp_abi::{DeviceImage, export};

use crate::launch::Kernel;
use crate::state::{FAILURE, Plugin, SUCCESS, log_error, on_device, plugin};

/// An image on one device.
struct LoadedImage {
    program: Arc<Program>,
    entries: Vec<Entry>,
    kernels: BTreeMap<Box<str>, Kernel>,
}

static LOADED: Mutex<Vec<&LoadedImage>> = Mutex::new(Vec::new());

/// `__tgt_offload_entry`.
#[repr(C)]
struct TableEntry {
    address: Address,
    name: *const c_char,
    size: usize,
    flags: [u32; 2],
}

/// `__tgt_target_table`.
#[repr(C)]
struct Table {
    begin: *const TableEntry,
    end: *const TableEntry,
}

impl LoadedImage {
    /// # Safety
    /// The image is the compiler's, and its library is loaded.
    unsafe fn new(plugin: &Plugin, device: &Device, image: &DeviceImage) -> Result<&'static Self> {
        // SAFETY: the caller's promise.
        let (image, (entries, _)) = unsafe { (Image::parse(image.bytes())?, image.entries()?) };
        let info = device.info();
        if !info.target.runs(image.target()) {
            let (built, name, target) = (image.target(), &info.name, &info.target);
            return Err(error!(
                IncompatibleImage,
                "LLVM chose code for {built}, but {name} is {target}; make only GPUs of one kind \
                 visible"
            ));
        }
        // LLVM launches the constructors and destructors in the table itself, like any kernel.
        let is_constructor_or_destructor =
            |kind| matches!(kind, EntryKind::Constructor | EntryKind::Destructor);
        let mut listed = entries.clone();
        for entry in &mut listed {
            entry.takes_environment = plugin.is_llvm_18() && entry.kind == EntryKind::Kernel;
            if is_constructor_or_destructor(entry.kind) {
                entry.kind = EntryKind::Kernel;
            }
        }
        let first = plugin.number_of(device) - device.number();
        let mut options =
            LoadOptions::new(plugin.number_of(device), first + plugin.runtime.device_count());
        if plugin.shares_memory.load(Ordering::Relaxed) {
            // SAFETY: the library is loaded, so its variables are valid.
            unsafe { options.share_host_variables(&entries) };
        }
        let (context, settings) = (device.context()?, plugin.runtime.settings());
        // SAFETY: the caller's promise.
        let program = unsafe { Program::load(context, settings, &image, &listed, &options) }?;
        let mut kernels = BTreeMap::new();
        for entry in entries.iter().filter(|entry| entry.size == 0) {
            let kernel =
                Kernel::new(&program, &entry.name, is_constructor_or_destructor(entry.kind));
            kernels.insert(entry.name.clone(), kernel);
        }
        let loaded = Box::leak(Box::new(Self { program, entries, kernels }));
        LOADED.lock().push(loaded);
        Ok(loaded)
    }

    fn kernel(&self, name: &str) -> Result<Address> {
        let kernel = self.kernels.get(name).map(|kernel| ptr::from_ref(kernel) as Address);
        kernel.ok_or_else(|| error!(NotFound, "{name} is not among the image's kernels"))
    }

    fn variable(&self, name: &str, size: usize) -> Result<Address> {
        let address = self.program.variable(name, size)?;
        address.ok_or_else(|| error!(NotFound, "the device image has no variable {name}"))
    }

    /// The device's address for each of the host's entries, in their order.
    fn table(&self) -> Result<&'static Table> {
        let row = |&Entry { ref name, size, .. }: &Entry| {
            let address = if size == 0 { self.kernel(name) } else { self.variable(name, size) }?;
            let name = CString::new(&**name).unwrap_or_default().into_raw();
            Ok(TableEntry { address, name, size, flags: [0; 2] })
        };
        let rows = self.entries.iter().map(row).collect::<Result<Vec<_>>>()?;
        let rows = rows.leak().as_ptr_range();
        Ok(Box::leak(Box::new(Table { begin: rows.start, end: rows.end })))
    }
}

/// Runs the destructors that LLVM leaves to the plugin, which are those of clang 18.
pub(crate) extern "C" fn run_destructors() {
    let all = LOADED.lock().clone();
    let failures = all.iter().rev().filter_map(|loaded| loaded.program.run_destructors().err());
    // The driver may have gone first.
    for error in failures.filter(|error| error.kind() != ErrorKind::Unavailable) {
        log_error(format_args!("{error}"));
    }
}

/// # Safety
/// The image is the compiler's.
unsafe fn fits_a_device(image: &DeviceImage) -> bool {
    static TOLD: Once = Once::new();
    let Some(plugin) = plugin() else { return false };
    // SAFETY: the caller's promise.
    match Image::parse(unsafe { image.bytes() }) {
        Ok(image) => plugin.runtime.known_devices().any(|it| it.info().target.runs(image.target())),
        Err(error) => {
            TOLD.call_once(|| log_error(format_args!("{error}")));
            false
        }
    }
}

/// # Safety
/// `name` ends in a NUL.
unsafe fn look_up(
    name: *const c_char,
    found: &mut Address,
    find: impl FnOnce(&str) -> Result<Address>,
) -> c_int {
    // SAFETY: the caller's promise.
    let address = find(&unsafe { CStr::from_ptr(name) }.to_string_lossy());
    // LLVM goes on after a failure, and would take the host's address for the device's.
    *found = address.inspect_err(|error| log_error(format_args!("{error}"))).unwrap_or(0);
    if *found == 0 { FAILURE } else { SUCCESS }
}

export! {
    fn __tgt_rtl_is_valid_binary(image: &DeviceImage) -> c_int {
        // SAFETY: LLVM passes on the compiler's image.
        unsafe { fits_a_device(image) }.into()
    }

    /// The information is the architecture, which the image has too.
    fn __tgt_rtl_is_valid_binary_info(image: &DeviceImage, _information: *const c_void) -> c_int {
        // SAFETY: as above.
        unsafe { fits_a_device(image) }.into()
    }

    fn __tgt_rtl_supports_empty_images() -> c_int {
        0
    }

    /// For LLVM 18 this fills `handle` and returns a status. Earlier releases pass no such
    /// argument, and get a table or null.
    fn __tgt_rtl_load_binary(id: c_int, image: &DeviceImage, handle: *mut &LoadedImage) -> isize {
        let is_llvm_18 = plugin().is_some_and(Plugin::is_llvm_18);
        let result = on_device(id, |plugin, device| {
            // SAFETY: LLVM passes on the compiler's image, and release 18 a place for the handle.
            unsafe {
                let loaded = LoadedImage::new(plugin, device, image)?;
                if !is_llvm_18 {
                    return Ok(ptr::from_ref(loaded.table()?) as isize);
                }
                handle.write(loaded);
            }
            Ok(SUCCESS as isize)
        });
        result.unwrap_or(if is_llvm_18 { FAILURE as isize } else { 0 })
    }

    fn __tgt_rtl_get_global(loaded: &LoadedImage, size: usize, name: *const c_char, found: &mut Address) -> c_int {
        // SAFETY: the name is an entry's.
        unsafe { look_up(name, found, |name| loaded.variable(name, size)) }
    }

    fn __tgt_rtl_get_function(loaded: &LoadedImage, name: *const c_char, found: &mut Address) -> c_int {
        // SAFETY: the name is an entry's.
        unsafe { look_up(name, found, |name| loaded.kernel(name)) }
    }

    fn __tgt_rtl_register_lib(_descriptor: *const c_void) -> c_int {
        SUCCESS
    }

    fn __tgt_rtl_unregister_lib(_descriptor: *const c_void) -> c_int {
        SUCCESS
    }
}
