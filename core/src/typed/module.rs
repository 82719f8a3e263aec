//! Loaded code, and the shape of a launch.

use alloc::boxed::Box;

use crate::hal::check::{self, LaunchLimits};
use crate::{Context, Result, hal};

/// An image that is loaded on a device.
pub struct Module<'context> {
    context: &'context Context,
    raw: Box<dyn hal::Module>,
}

impl<'context> Module<'context> {
    /// Loads whichever of `images` [suits the device best](check::best_image). Each is an ELF file
    /// or PTX text.
    ///
    /// # Safety
    /// Each image is trusted as a linked library is. A driver or the dynamic loader reads it, and
    /// its constructors and destructors may run, so all of that must be sound.
    pub unsafe fn load(context: &'context Context, images: &[&[u8]]) -> Result<Self> {
        let image = check::best_image(context.info(), images.iter().copied())?;
        // SAFETY: the caller trusts each of the images.
        Ok(Self { context, raw: unsafe { context.device().load(&image) }? })
    }

    /// Finds a kernel, which keeps the module loaded.
    pub fn kernel(&self, name: &str) -> Result<Kernel<'context>> {
        Ok(Kernel { context: self.context, raw: self.raw.kernel(name)? })
    }
}

/// A function that a [`Stream`](super::Stream) can launch.
pub struct Kernel<'context> {
    pub(super) context: &'context Context,
    pub(super) raw: Box<dyn hal::Kernel>,
}

impl Kernel<'_> {
    /// A one-dimensional grid with a thread for each of `count` items, as far as the device allows.
    ///
    /// The grid may have more threads than items or fewer, and the CPU device calls a kernel just
    /// once. So the kernel should loop over its items, in steps of the grid's size.
    pub fn grid_for(&self, count: usize) -> Grid {
        let info = self.context.info();
        let threads = info.default_threads.min(self.raw.max_threads()).max(1);
        let groups = u32::try_from(count.div_ceil(threads as usize)).unwrap_or(u32::MAX);
        Grid::new(groups.min(self.max_groups([threads, 1, 1])[0]).max(1), threads)
    }

    fn max_groups(&self, threads: [u32; 3]) -> [u32; 3] {
        self.raw.max_groups(threads).unwrap_or(self.context.info().max_groups)
    }

    /// The largest launch of this kernel whose groups have the shape `threads`, as far as the HAL
    /// tells. The back end may know of tighter limits.
    pub(super) fn limits(&self, threads: [u32; 3]) -> LaunchLimits {
        LaunchLimits {
            groups: self.max_groups(threads),
            threads: self.raw.max_threads(),
            threads_by_dimension: [u32::MAX; 3],
            shared_bytes: self.context.info().max_shared_bytes,
        }
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// Groups (blocks, teams) in each dimension.
    pub groups: [u32; 3],
    /// Threads of a group in each dimension.
    pub threads: [u32; 3],
    /// Dynamic shared memory for each group.
    pub shared_bytes: u32,
}

impl Grid {
    /// A one-dimensional grid with no dynamic shared memory. Set the fields afterwards for anything
    /// else.
    pub fn new(groups: u32, threads: u32) -> Self {
        Self { groups: [groups, 1, 1], threads: [threads, 1, 1], shared_bytes: 0 }
    }
}
