//! Loading libraries on a device, unloading them, and finding their regions.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use offramp_core::image::{Image, Target};
use offramp_core::platform::{self, Level};
use offramp_core::{Context, ErrorKind, Result, error};

use super::Device;
use crate::discovery::mismatch;
use crate::map::Origin;
use crate::observe::{Event, Range, Site};
use crate::{EntryKind, Library, LoadOptions, Program, Region};

/// A library as one device has it.
struct Resident {
    library: Arc<Library>,
    /// A failure is kept until one of the library's regions is reached: others may still run.
    program: Result<Arc<Program>>,
    /// The host addresses of the variables that it put in the table.
    globals: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Libraries {
    residents: Vec<Resident>,
    /// The regions that have been launched, by identity.
    regions: BTreeMap<usize, Arc<Region>>,
}

/// The image that suits `device` best: the one for its very processor, or else the newest.
fn choose<'a>(images: &[&'a [u8]], device: &Target, device_name: &str) -> Result<Image<'a>> {
    let (mut targets, mut unreadable, mut fitting) = (Vec::new(), None, Vec::new());
    for bytes in images {
        match Image::parse(bytes) {
            Ok(image) if device.runs(image.target()) => fitting.push(image),
            Ok(image) => targets.push(image.target().clone()),
            Err(error) => unreadable = Some(error),
        }
    }
    let rank = |image: &Image<'_>| {
        let processor = image.target().processor.clone();
        (processor == device.processor, processor)
    };
    let best = fitting.into_iter().max_by_key(rank);
    best.ok_or_else(|| unreadable.unwrap_or_else(|| mismatch(&targets, device, device_name)))
}

impl Device {
    pub(super) fn load(&self, context: &Arc<Context>, library: Arc<Library>) {
        // Loading may call the dynamic loader, which another thread may be in to close this very
        // library. So what is needed of it is copied out, and no lock is held meanwhile.
        let images = library.images.lock();
        let Some(bytes) = images.as_deref() else { return };
        let info = self.info();
        let bytes = match &library.refusal {
            Some(why) => Err(why.clone()),
            None => choose(bytes, &info.target, &info.name).map(|image| image.bytes().to_vec()),
        };
        let (settings, count) = (&self.shared.settings, &self.shared.device_count);
        let mut options = LoadOptions::new(self.number, count.load(Ordering::Relaxed));
        if self.is_zero_copy() {
            // SAFETY: the library is registered, so its variables are valid.
            unsafe { options.share_host_variables(&library.entries) };
        }
        drop(images);

        let loaded = bytes.and_then(|bytes| {
            let (image, entries) = (Image::parse(&bytes)?, &library.entries);
            // SAFETY: `Library::new` was promised that the image is sound and the entries its own.
            let program = unsafe { Program::load(context, settings, &image, entries, &options) }?;
            let variables = variables_of(&program, &library)?;
            self.tell(&Site::default(), &Event::Loaded(library.identity, &bytes));
            Ok((program, variables))
        });
        let (program, variables) = match loaded {
            Ok((program, variables)) => (Ok(program), variables),
            Err(error) => (Err(error), Vec::new()),
        };
        let images = library.images.lock();
        if images.is_none() {
            return drop(images);
        }
        // A variable that several libraries define, as inline ones are, stays with the first.
        let add = |range: &Range| self.settled(|table| table.associate(*range, Origin::Global));
        let added = variables.into_iter().filter(|range| matches!(add(range), Ok((true, _))));
        let globals = added.map(|range| range.host).collect();
        let library = Arc::clone(&library);
        self.libraries.lock().residents.push(Resident { library, program, globals });
    }

    pub(crate) fn finish(&self, identity: usize) {
        let libraries = self.libraries.lock();
        let resident = libraries.residents.iter().find(|it| it.library.identity == identity);
        let Some(Ok(program)) = resident.map(|resident| resident.program.clone()) else { return };
        drop(libraries);
        // At the end of a process the driver may have gone first.
        if let Err(error) = program.finish()
            && error.kind() != ErrorKind::Unavailable
        {
            let message = format_args!("device {}: {error}", self.number);
            platform::current().log(Level::Warning, message);
        }
    }

    pub(crate) fn unload(&self, identity: usize) {
        self.finish(identity);
        self.table.lock().forget_names();
        let mut libraries = self.libraries.lock();
        let position = libraries.residents.iter().position(|it| it.library.identity == identity);
        let Some(resident) = position.map(|at| libraries.residents.remove(at)) else { return };
        // Dropped only once the lock is, since unloading may call the dynamic loader.
        let regions = resident.library.entries.iter().map(|e| libraries.regions.remove(&e.host));
        let _regions: Vec<Arc<Region>> = regions.flatten().collect();
        drop(libraries);
        for &host in &resident.globals {
            drop(self.settled(|table| table.disassociate(host, Origin::Global)));
        }
        if resident.program.is_ok() {
            self.tell(&Site::default(), &Event::Unloaded(identity));
        }
    }

    /// The kernel of the target region with this identity.
    #[inline]
    pub(crate) fn region(&self, identity: usize) -> Result<Arc<Region>> {
        let known = self.libraries.lock().regions.get(&identity).cloned();
        known.map_or_else(|| self.find_region(identity), Ok)
    }

    #[cold]
    fn find_region(&self, identity: usize) -> Result<Arc<Region>> {
        let libraries = self.libraries.lock();
        let found = libraries.residents.iter().find_map(|resident| {
            let mut entries = resident.library.entries.iter();
            let entry = entries.find(|e| e.host == identity && e.kind == EntryKind::Kernel)?;
            Some((resident.program.clone(), entry.name.clone()))
        });
        let Some((program, name)) = found else {
            let refusal = libraries.residents.iter().find_map(|it| it.library.refusal.clone());
            return Err(refusal.unwrap_or_else(|| {
                error!(
                    IncompatibleImage,
                    "no device image has this target region; link the program or library with \
                     -fopenmp {}",
                    self.info().target.build_flag()
                )
            }));
        };
        drop(libraries);
        let region = Arc::new(program?.region(&name)?);
        let known = Arc::clone(self.libraries.lock().regions.entry(identity).or_insert(region));
        Ok(known)
    }
}

/// The library's variables and indirect functions that the image has too.
fn variables_of(program: &Program, library: &Library) -> Result<Vec<Range>> {
    let mut variables = Vec::new();
    for entry in &library.entries {
        // A pointer to an indirect function is translated on its way into a region, as any other.
        if entry.kind == EntryKind::Indirect
            && entry.size == size_of::<usize>()
            && program.variable(&entry.name, 0)?.is_some()
        {
            variables.push(Range::unnamed(entry.host, program.read_pointer(&entry.name)?, 1));
        }
        if matches!(entry.kind, EntryKind::Variable | EntryKind::Reference)
            && let Some(address) = program.variable(&entry.name, entry.size)?
        {
            variables.push(Range::unnamed(entry.host, address, entry.size));
        }
    }
    Ok(variables)
}
