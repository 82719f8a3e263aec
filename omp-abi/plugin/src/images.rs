//! Loads images, and finds their kernels and variables. An image is never unloaded.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use offramp_core::hal::{Address, check};
use offramp_core::image::Image;
use offramp_core::{Result, error};
use offramp_omp::{Device, Entry, EntryKind, LoadOptions, Program, Region};
use offramp_omp_abi::DeviceImage;

use crate::state::Plugin;

/// A kernel. LLVM is given the address of this structure as the kernel's address on the device.
pub(crate) struct Kernel {
    pub(crate) name: Box<str>,
    /// It is a constructor or destructor, which one thread runs whatever LLVM asks for.
    pub(crate) is_single_threaded: bool,
    /// The kernel is looked up when its image is loaded. Some drivers load a kernel on its first
    /// lookup, and wait for all running kernels when they do.
    pub(crate) region: Result<Region>,
}

/// An image on one device.
pub(crate) struct LoadedImage {
    program: Arc<Program>,
    entries: Vec<Entry>,
    kernels: BTreeMap<Box<str>, Kernel>,
}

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
pub(crate) struct Table {
    begin: *const TableEntry,
    end: *const TableEntry,
}

impl LoadedImage {
    /// Loads an image on a device.
    ///
    /// # Safety
    /// The image is the compiler's, and its library is loaded.
    pub(crate) unsafe fn new(
        plugin: &Plugin,
        device: &Device,
        image: &DeviceImage,
    ) -> Result<&'static Self> {
        // SAFETY: the image is the compiler's, and its library stays loaded during this call.
        let code = Image::parse(unsafe { image.bytes() })?;
        // SAFETY: the same holds for the image's table of entries.
        let (entries, _) = unsafe { image.entries() }?;
        let advice = "LLVM chose the wrong image; make only GPUs of one kind visible";
        check::image(device.info(), &code).map_err(|error| error.context(advice))?;
        // LLVM itself launches the constructors and destructors that the table lists. They are
        // loaded as plain kernels, so that they do not run twice.
        let is_constructor_or_destructor =
            |kind| matches!(kind, EntryKind::Constructor | EntryKind::Destructor);
        let mut listed = entries.clone();
        for entry in &mut listed {
            entry.takes_environment = plugin.is_llvm_18() && entry.kind == EntryKind::Kernel;
            if is_constructor_or_destructor(entry.kind) {
                entry.kind = EntryKind::Kernel;
            }
        }
        let device_count = plugin.first_number.get().unwrap_or(&0) + plugin.runtime.device_count();
        let mut options = LoadOptions::new(plugin.number_of(device), device_count);
        if plugin.shares_memory.load(Ordering::Relaxed) {
            // SAFETY: the library is loaded, so its variables are valid.
            unsafe { options.share_host_variables(&entries) };
        }
        let context = device.context()?;
        let settings = plugin.runtime.settings();
        // SAFETY: the image and its entries come from the same compiler run.
        let program = unsafe { Program::load(context, settings, &code, &listed, &options) }?;
        let mut kernels = BTreeMap::new();
        for Entry { name, kind, .. } in entries.iter().filter(|entry| entry.size == 0) {
            let is_single_threaded = is_constructor_or_destructor(*kind);
            let region = program.region(name);
            kernels.insert(name.clone(), Kernel { name: name.clone(), is_single_threaded, region });
        }
        plugin.programs.lock().push(Arc::clone(&program));
        Ok(Box::leak(Box::new(Self { program, entries, kernels })))
    }

    pub(crate) fn kernel(&self, name: &str) -> Result<Address> {
        let kernel = self.kernels.get(name).map(|kernel| ptr::from_ref(kernel) as Address);
        kernel.ok_or_else(|| error!(NotFound, "{name} is not among the image's kernels"))
    }

    pub(crate) fn variable(&self, name: &str, size: usize) -> Result<Address> {
        let address = self.program.variable(name, size)?;
        address.ok_or_else(|| error!(NotFound, "the device image has no variable {name}"))
    }

    /// The table that LLVM 16 and 17 expect: the device address of each of the host's entries, in
    /// the host's order.
    pub(crate) fn table(&self) -> Result<&'static Table> {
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
