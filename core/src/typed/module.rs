//! Loaded code, and the shape of a launch.

use alloc::boxed::Box;

use crate::image::Image;
use crate::{Context, Result, error, hal};

/// An image that is loaded on a device.
pub struct Module<'context> {
    context: &'context Context,
    raw: Box<dyn hal::Module>,
}

impl<'context> Module<'context> {
    /// Loads the first of `images` that the device runs. Each is an ELF file or PTX text.
    ///
    /// An image is trusted as a linked library is: on the CPU, loading runs its constructors.
    pub fn load(context: &'context Context, images: &[&[u8]]) -> Result<Self> {
        let target = &context.info().target;
        for bytes in images {
            let image = Image::parse(bytes)?;
            if target.runs(image.target()) {
                return Ok(Self { context, raw: context.device().load(&image)? });
            }
        }
        Err(error!(IncompatibleImage, "no image fits the device; add one built for {target}"))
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
    /// A one-dimensional grid with a thread for each of `count` items, as far as the device
    /// allows. It may have more threads or fewer, and a CPU calls a kernel just once, so the kernel
    /// should stride over its items.
    pub fn grid_for(&self, count: usize) -> Grid {
        let info = self.context.info();
        let threads = info.default_threads.min(self.raw.max_threads()).max(1);
        let groups = u32::try_from(count.div_ceil(threads as usize)).unwrap_or(u32::MAX);
        Grid::new(groups.min(self.max_groups([threads, 1, 1])[0]).max(1), threads)
    }

    fn max_groups(&self, threads: [u32; 3]) -> [u32; 3] {
        self.raw.max_groups(threads).unwrap_or(self.context.info().max_groups)
    }

    /// Refuses a grid that is empty or too large.
    pub(super) fn check(&self, grid: Grid) -> Result<()> {
        let Grid { groups, threads, shared_bytes } = grid;
        let (info, most) = (self.context.info(), self.raw.max_threads());
        let max_groups = self.max_groups(threads);
        let in_group = threads.into_iter().try_fold(1, u32::checked_mul);
        if in_group.is_some_and(|count| (1..=most).contains(&count))
            && groups.iter().zip(max_groups).all(|(count, most)| (1..=most).contains(count))
            && shared_bytes <= info.max_shared_bytes
        {
            return Ok(());
        }
        Err(error!(
            InvalidArgument,
            "{grid:?} does not fit; give 1 to {max_groups:?} groups of 1 to {most} threads, with at \
             most {} shared bytes",
            info.max_shared_bytes
        ))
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
    /// One dimension, and no dynamic shared memory. Set the fields for more.
    pub fn new(groups: u32, threads: u32) -> Self {
        Self { groups: [groups, 1, 1], threads: [threads, 1, 1], shared_bytes: 0 }
    }
}
