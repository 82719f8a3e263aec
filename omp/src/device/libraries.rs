//! Loading libraries on a device, unloading them, and finding their regions.

use alloc::collections::BTreeMap;
use alloc::ffi::CString;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use offramp_core::hal::check;
use offramp_core::image::{Image, Target};
use offramp_core::platform::{self, Access, Level};
use offramp_core::{Context, Error, ErrorKind, Result, error};

use super::Device;
use super::replicas::Global;
use crate::map::Origin;
use crate::observe::{Event, Range, Site};
use crate::{Entry, EntryKind, Library, LoadOptions, Program, Region, Source};

/// A library that one device has loaded, or has tried to.
struct LoadedLibrary {
    library: Arc<Library>,
    /// A failure is not reported until one of the library's regions is reached, since other
    /// libraries may work.
    program: Result<Arc<Program>>,
    /// The kernel of each region, by the region's identity.
    kernels: BTreeMap<usize, Result<Arc<Kernel>>>,
}

/// A target region's kernel, and the identity of the library that it is from.
pub(crate) struct Kernel {
    pub(crate) region: Region,
    pub(crate) library: usize,
    /// Text for the [`Source`] of a Fortran region, since flang often passes none.
    pub(crate) source: Option<CString>,
}

/// The libraries of one device.
#[derive(Default)]
pub(super) struct Libraries {
    loaded: Vec<LoadedLibrary>,
    /// A cache of the kernels that have been launched, by their region's identity and by the
    /// address of the construct's source text.
    launched: BTreeMap<(usize, usize), Arc<Kernel>>,
    /// The copy of each `declare target` variable that the table points to, by host address.
    globals: BTreeMap<usize, Global>,
    /// How often a library has been loaded or unloaded.
    changes: u64,
}

impl Device {
    /// Loads the library's best image, looks up its kernels and maps its variables. A failure is
    /// kept for when one of its regions is reached.
    pub(super) fn load(&self, context: &Arc<Context>, library: &Arc<Library>, generation: u64) {
        // Loading may call the dynamic loader, and another thread may be inside the loader to
        // unregister this very library. To avoid a deadlock, copy the image and load it with this
        // lock released.
        let images = library.images.lock();
        let Some(bytes) = images.as_deref() else { return };
        let bytes = match &library.refusal {
            Some(why) => Err(why.clone()),
            None => check::best_image(self.info(), bytes.iter().copied())
                .map(|image| image.bytes().to_vec()),
        };
        let settings = &self.shared.settings;
        let device_count = self.shared.device_count.load(Ordering::Relaxed);
        let mut options = LoadOptions::new(self.number, device_count);
        if self.is_zero_copy() {
            // SAFETY: the library is registered, so its variables are valid.
            unsafe { options.share_host_variables(&library.entries) };
        }
        drop(images);

        let mut variables = Vec::new();
        let program = bytes.and_then(|bytes| {
            let image = Image::parse(&bytes)?;
            let entries = &library.entries;
            // SAFETY: the caller of `Library::new` guaranteed a trusted image that the entries
            // describe.
            let load = || unsafe { Program::load(context, settings, &image, entries, &options) };
            let program = context.retrying(load)?;
            variables = variables_of(&program, library, generation)?;
            self.notify(&Site::default(), &Event::Loaded(library.identity, &bytes));
            Ok(program)
        });
        // Look up every kernel now. A driver may load a kernel when it is first looked up, and
        // would then wait for the kernels that are running.
        let kernel = |name: &str| {
            let region = program.as_ref().map_err(Error::clone)?.region(name)?;
            Ok(Arc::new(Kernel {
                region,
                library: library.identity,
                source: Source::text_for_kernel(name),
            }))
        };
        let entries = library.entries.iter().filter(|entry| entry.kind == EntryKind::Kernel);
        let mut kernels: BTreeMap<_, _> =
            entries.map(|entry| (entry.host, kernel(&entry.name))).collect();
        let images = library.images.lock();
        // The library may have been unregistered in the meantime.
        if images.is_none() {
            return;
        }
        for variable in variables {
            if let Err(error) = self.add_global(context, variable) {
                // The image stays loaded, since the table may have its other variables by now.
                kernels.values_mut().for_each(|kernel| *kernel = Err(error.clone()));
            }
        }
        let library = Arc::clone(library);
        let mut libraries = self.libraries.lock();
        libraries.loaded.push(LoadedLibrary { library, program, kernels });
        libraries.changes += 1;
    }

    /// The mapped `declare target` variables with their symbols, if a library has been loaded or
    /// unloaded since this last set `version`.
    pub(crate) fn variables_if_changed(&self, version: &mut u64) -> Option<Vec<(Range, String)>> {
        let libraries = self.libraries.lock();
        if core::mem::replace(version, libraries.changes) == libraries.changes {
            return None;
        }
        let entries = libraries.loaded.iter().flat_map(|it| &it.library.entries);
        let describe = |entry: &Entry| {
            let &Global { host, device, size, .. } = libraries.globals.get(&entry.host)?;
            Some((Range::unnamed(host, device, size), String::from(&*entry.name)))
        };
        Some(entries.filter(|it| it.kind == EntryKind::Variable).filter_map(describe).collect())
    }

    /// Maps one of a library's variables. If another library has mapped it already, this library's
    /// copy becomes a [replica](super::replicas) of that one.
    fn add_global(&self, context: &Context, variable: Global) -> Result<()> {
        let Global { host, device, size, .. } = variable;
        let first = self.libraries.lock().globals.get(&host).copied();
        let Some(first) = first else {
            let range = Range::unnamed(host, device, size);
            let added = self.with_table(|table| table.associate(range, Origin::Global));
            if added.is_ok_and(|(added, _)| added) {
                self.libraries.lock().globals.insert(host, variable);
            }
            return Ok(());
        };
        // A constant or a function never changes, so its copies cannot come to differ.
        if platform::current().access(host) != Access::Write || first.device == device {
            return Ok(());
        }
        if first.size != size {
            return Err(error!(
                InvalidArgument,
                "a declare target variable at {host:#x} has {} bytes in one library and {size} in \
                 another; declare it the same way in both, or make each static",
                first.size
            ));
        }
        self.replicas.add(context, first, variable)
    }

    /// Runs a library's device destructors, and warns if they fail.
    pub(crate) fn run_destructors(&self, identity: usize) {
        let libraries = self.libraries.lock();
        let loaded = libraries.loaded.iter().find(|it| it.library.identity == identity);
        let Some(Ok(program)) = loaded.map(|it| it.program.clone()) else { return };
        drop(libraries);
        // At the end of a process the driver may have shut down already, which needs no warning.
        if let Err(error) = program.run_destructors()
            && error.kind() != ErrorKind::Unavailable
        {
            let message = format_args!("device {}: {error}", self.number);
            platform::current().log(Level::Warning, message);
        }
    }

    /// Runs a library's destructors, unmaps its variables and unloads its image. A variable that
    /// another library also defines moves to that library's copy.
    pub(crate) fn unload(&self, identity: usize) {
        self.run_destructors(identity);
        self.table.lock().forget_names();
        let context = self.started_context().filter(|_| self.replicas.any());
        let successors = context.map_or(Vec::new(), |it| self.replicas.remove(it, identity));
        let mut libraries = self.libraries.lock();
        let removed = libraries.loaded.extract_if(.., |it| it.library.identity == identity).next();
        // Dropping this unloads the image, which may call the dynamic loader. So it must outlive
        // the lock.
        let Some(loaded_library) = removed else { return };
        libraries.changes += 1;
        libraries.launched.retain(|_, kernel| kernel.library != identity);
        for next in &successors {
            let hand_over = |it: &mut Global| *it = Global { loaded_in: it.loaded_in, ..*next };
            libraries.globals.entry(next.host).and_modify(hand_over);
        }
        let gone = libraries.globals.extract_if(.., |_, global| global.library == identity);
        let gone: Vec<usize> = gone.map(|(host, _)| host).collect();
        drop(libraries);
        for next in &successors {
            self.table.lock().move_global(next.host, next.device);
        }
        for host in gone {
            drop(self.with_table(|table| table.disassociate(host, Origin::Global)));
        }
        if loaded_library.program.is_ok() {
            self.notify(&Site::default(), &Event::Unloaded(identity));
        }
    }

    /// Whether the library that has the construct at `source` gives the lower bounds of strided
    /// sections in bytes, as from clang 23 on. It is `None` if its image does not show that.
    #[doc(hidden)]
    pub fn passes_byte_offsets(&self, source: Source) -> Option<bool> {
        let libraries = self.libraries.lock();
        let has_construct = |it: &&LoadedLibrary| it.library.addresses.contains(&source.address());
        let loaded = libraries.loaded.iter().find(has_construct)?;
        loaded
            .program
            .as_ref()
            .ok()?
            .passes_byte_offsets
            .filter(|_| !loaded.library.is_between_releases)
    }

    /// The kernel of the target region with this identity, for the construct at `source`.
    #[inline]
    pub(crate) fn kernel(&self, identity: usize, source: Source) -> Result<Arc<Kernel>> {
        let mut libraries = self.libraries.lock();
        let key = (identity, source.address());
        if let Some(kernel) = libraries.launched.get(&key) {
            return Ok(Arc::clone(kernel));
        }
        let kernel = libraries.find(key, &self.info().target)?;
        libraries.launched.insert(key, Arc::clone(&kernel));
        Ok(kernel)
    }
}

impl Libraries {
    /// Finds a region's kernel. Several libraries may have it: the one that contains the address
    /// `caller` is preferred, and then the oldest.
    #[cold]
    fn find(&self, (identity, caller): (usize, usize), device: &Target) -> Result<Arc<Kernel>> {
        let candidates = self.loaded.iter().filter(|it| it.kernels.contains_key(&identity));
        if let Some(best) = candidates.min_by_key(|it| !it.library.addresses.contains(&caller)) {
            return best.kernels[&identity].clone();
        }
        let refusal = self.loaded.iter().find_map(|it| it.library.refusal.clone());
        Err(refusal.unwrap_or_else(|| {
            error!(
                IncompatibleImage,
                "no device image has this target region; link the program or library with \
                 -fopenmp {}",
                device.build_flag()
            )
        }))
    }
}

/// The library's variables and indirect functions. Any that the image lacks are left out.
fn variables_of(program: &Program, library: &Library, loaded_in: u64) -> Result<Vec<Global>> {
    let mut variables = Vec::new();
    for &Entry { kind, ref name, host, size, .. } in &library.entries {
        let library = library.identity;
        // An indirect function is mapped as one byte, so that a pointer to it is translated like
        // any other when a region uses it.
        let is_function = kind == EntryKind::Indirect && size == size_of::<usize>();
        if is_function && program.variable(name, 0)?.is_some() {
            let device = program.read_pointer(name)?;
            variables.push(Global { host, device, size: 1, library, loaded_in });
        } else if matches!(kind, EntryKind::Variable | EntryKind::Reference)
            && let Some(device) = program.variable(name, size)?
        {
            variables.push(Global { host, device, size, library, loaded_in });
        }
    }
    Ok(variables)
}
