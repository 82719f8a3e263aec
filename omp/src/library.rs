//! What a program or shared library registers: its device images, and a list of what is in them.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use bitflags::bitflags;
use offramp_core::Error;
use offramp_core::image::{Image, Target};
use offramp_core::sync::Mutex;
use spin::Once;

bitflags! {
    /// The clauses of `requires` directives. The values are clang's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Requirements: u32 {
        /// `reverse_offload`.
        const REVERSE_OFFLOAD = 0x2;
        /// `unified_address`.
        const UNIFIED_ADDRESS = 0x4;
        /// `unified_shared_memory`.
        const UNIFIED_SHARED_MEMORY = 0x8;
        /// `dynamic_allocators`.
        const DYNAMIC_ALLOCATORS = 0x10;
    }
}

/// What an entry names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryKind {
    /// A target region.
    Kernel,
    /// A `declare target` variable.
    Variable,
    /// A pointer through which device code reaches a `link` or shared variable.
    Reference,
    /// A function, or a table of them, that device code may call through its host address.
    Indirect,
    /// A kernel to run once after loading.
    Constructor,
    /// A kernel to run once before unloading.
    Destructor,
}

/// A kernel, variable or function that the host knows by address and the device image by name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What it is.
    pub kind: EntryKind,
    /// Its symbol in the device image.
    pub name: Box<str>,
    /// Its host address. For a kernel, this identifies the target region.
    pub host: usize,
    /// Its size in bytes, or zero for a kernel.
    pub size: usize,
    /// The kernel has LLVM's launch environment as a hidden first parameter, as from clang 18 on.
    pub takes_environment: bool,
}

impl Entry {
    /// An entry with these fields, and no launch environment.
    pub fn new(kind: EntryKind, name: impl Into<Box<str>>, host: usize, size: usize) -> Self {
        Self { kind, name: name.into(), host, size, takes_environment: false }
    }
}

/// The device code of one program or shared library.
pub struct Library {
    pub(crate) identity: usize,
    pub(crate) entries: Vec<Entry>,
    /// This is `None` once the library is unregistered, when its memory may be gone. Unregistering
    /// takes the lock, so the images stay valid while it is held.
    pub(crate) images: Mutex<Option<Vec<&'static [u8]>>>,
    targets: Once<Targets>,
    /// Why the library could not be read, if it could not.
    pub(crate) refusal: Option<Error>,
    /// Where the library is in the host's memory, if that is known.
    pub(crate) addresses: Range<usize>,
    /// Its images may not show which form its strided sections have.
    pub(crate) is_between_releases: bool,
}

/// What a library's images were built for.
pub(crate) struct Targets {
    pub(crate) readable: Vec<Target>,
    /// Why the library, or else the first of its other images, cannot be read.
    pub(crate) problem: Option<Error>,
}

impl Library {
    /// The number that the library was made with.
    #[doc(hidden)]
    pub fn identity(&self) -> usize {
        self.identity
    }

    /// A library with one image for each target that it was built for. `identity` is any number by
    /// which the caller will name it to the [`Runtime`](crate::Runtime).
    ///
    /// # Safety
    /// - The images, and the host's variables among the entries, stay valid until the library is
    ///   unregistered.
    /// - The images are trusted code, and the entries describe them. Once the library is
    ///   registered, safe calls load an image and run its constructors and destructors.
    pub unsafe fn new(identity: usize, images: Vec<&'static [u8]>, entries: Vec<Entry>) -> Self {
        Self {
            identity,
            entries,
            images: Mutex::new(Some(images)),
            targets: Once::new(),
            refusal: None,
            addresses: 0..0,
            is_between_releases: false,
        }
    }

    /// Records where the library is in the host's memory.
    ///
    /// If one source file is built into two libraries, its regions have the same identity in both.
    /// Only the address that a region is launched from tells them apart.
    #[doc(hidden)]
    pub fn at(self, addresses: Range<usize>) -> Self {
        Self { addresses, ..self }
    }

    /// Records whether the library's compiler may lie between two releases whose calls differ.
    #[doc(hidden)]
    pub fn between_releases(self, is_between_releases: bool) -> Self {
        Self { is_between_releases, ..self }
    }

    /// A library that could not be read. `why` is reported when one of its regions is reached.
    #[doc(hidden)]
    pub fn refused(identity: usize, why: Error) -> Self {
        // SAFETY: the library has no images and no entries.
        Self { refusal: Some(why), ..unsafe { Self::new(identity, Vec::new(), Vec::new()) } }
    }

    /// The images are parsed for this only once.
    pub(crate) fn targets(&self) -> &Targets {
        self.targets.call_once(|| {
            let mut targets = Targets { readable: Vec::new(), problem: self.refusal.clone() };
            for bytes in self.images.lock().iter().flatten() {
                match Image::parse(bytes) {
                    Ok(image) => targets.readable.push(image.target().clone()),
                    Err(error) => _ = targets.problem.get_or_insert(error),
                }
            }
            targets
        })
    }
}
