//! A kernel's checked view of memory.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::Launch;
use crate::memory::{self, Kind, POISON, Region};
use crate::ptx::{DYNAMIC_SHARED, Space};
use crate::status::{Error, Result, Status, abort};

/// Checked memory, whose start is aligned for the access that it was looked up for.
#[derive(Clone, Copy)]
pub(super) struct Place<'a>(*mut u8, PhantomData<&'a ()>);

/// Evaluates `$body` with `$cell` as the atomic integer of `$size` bytes at `$place`.
macro_rules! with_cell {
    ($place:expr, $size:expr, |$cell:ident| $body:expr) => {
        with_cell!($place, $size, $cell, $body, 1 => AtomicU8, 2 => AtomicU16, 4 => AtomicU32, _ => AtomicU64)
    };
    ($place:expr, $size:expr, $cell:ident, $body:expr, $($bytes:pat => $atomic:ty),*) => {
        match $size {
            $($bytes => {
                // SAFETY: the lookup checked bounds and alignment for the elements accessed.
                let $cell = unsafe { <$atomic>::from_ptr($place.0.cast()) };
                $body
            })*
        }
    };
}

// The casts are needless only for the widest cell.
#[allow(clippy::unnecessary_cast)]
impl Place<'_> {
    #[inline]
    pub(super) fn element(self, index: usize, size: usize) -> Self {
        Self(self.0.wrapping_add(index * size), PhantomData)
    }

    #[inline]
    pub(super) fn load(self, size: usize) -> u64 {
        with_cell!(self, size, |cell| cell.load(Acquire) as u64)
    }

    #[inline]
    pub(super) fn store(self, size: usize, value: u64) {
        with_cell!(self, size, |cell| cell.store(value as _, Release))
    }

    /// Returns the old value.
    pub(super) fn update(self, size: usize, change: impl Fn(u64) -> u64) -> u64 {
        with_cell!(self, size, |cell| cell.update(SeqCst, SeqCst, |old| change(old as u64) as _)
            as u64)
    }
}

/// Aligned memory that belongs to one launch, block or thread.
#[derive(Default)]
pub(crate) struct Scratch {
    words: Vec<AtomicU64>,
    len: usize,
}

impl Scratch {
    pub(crate) fn holding(bytes: &[u8]) -> Self {
        let mut scratch = Self::default();
        scratch.resize(bytes.len());
        scratch.bytes().copy_from_slice(bytes);
        scratch
    }

    /// New bytes are poisoned.
    pub(super) fn resize(&mut self, len: usize) {
        self.words.resize_with(len.div_ceil(8), || u64::from_ne_bytes([POISON; 8]).into());
        self.len = len;
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the words cover `len` bytes, and are borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), self.len) }
    }

    #[inline]
    fn place(&self, offset: u64, len: u64) -> Option<Place<'_>> {
        let start = self.words.as_ptr().cast_mut().cast::<u8>().wrapping_add(offset as usize);
        (offset.checked_add(len)? <= self.len as u64).then_some(Place(start, PhantomData))
    }
}

/// The allocations that a launch has touched lately.
pub(super) struct Globals<'l> {
    launch: &'l Launch,
    recent: Vec<Arc<Region>>,
}

impl<'l> Globals<'l> {
    const REMEMBERED: usize = 16;

    pub(super) fn new(launch: &'l Launch) -> Self {
        Self { launch, recent: Vec::new() }
    }

    #[inline]
    fn place(&mut self, address: u64, len: u64) -> Option<Place<'_>> {
        let locate =
            |region: &Arc<Region>| region.locate(address, len).filter(|_| !region.is_freed());
        let start =
            self.recent.first().and_then(locate).or_else(|| self.look_up(address).and_then(locate));
        start.map(|start| Place(start, PhantomData))
    }

    /// Moves the region that holds `address` to the front.
    fn look_up(&mut self, address: u64) -> Option<&Arc<Region>> {
        let holds =
            |region: &Arc<Region>| region.locate(address, 1).is_some() && !region.is_freed();
        if let Some(index) = self.recent.iter().position(holds) {
            self.recent.swap(0, index);
        } else {
            let region = Region::containing(address).filter(|region| self.can_reach(region))?;
            self.recent.truncate(Self::REMEMBERED - 1);
            self.recent.insert(0, region);
        }
        self.recent.first()
    }

    fn can_reach(&self, region: &Region) -> bool {
        let own = &self.launch.program.context;
        let reachable = own.peers.load(Relaxed) | 1 << own.device;
        match region.kind {
            Kind::WriteCombined => false,
            kind => !kind.is_on_device() || reachable & 1 << region.context.device != 0,
        }
    }

    fn diagnose(&self, address: u64) -> String {
        match (Region::containing(address), memory::when_freed(address)) {
            (Some(region), _) if self.can_reach(&region) => {
                format!("overruns the {} bytes at {:#x}", region.len, region.address)
            }
            (Some(region), _) if region.kind == Kind::WriteCombined => {
                "is the host's address of write-combined memory".into()
            }
            (Some(region), _) => {
                format!("is on device {}, with no peer access", region.context.device)
            }
            (None, Some(when)) if when >= self.launch.queued_at => abort(format_args!(
                "{address:#x} was freed while kernel {}, which uses it, was queued or running",
                self.launch.kernel.name
            )),
            (None, Some(_)) => "is in memory that was freed or unregistered".into(),
            (None, None) if memory::is_device_address(address) => {
                "is outside every allocation".into()
            }
            (None, None) => "is not in device or pinned memory".into(),
        }
    }
}

/// All that a block's threads can see, apart from their own registers and stacks.
pub(super) struct Surroundings<'a, 'l> {
    pub(super) launch: &'l Launch,
    pub(super) block_index: u64,
    /// The static variables, and the dynamic part.
    pub(super) shared: &'a [Scratch; 2],
    pub(super) globals: &'a mut Globals<'l>,
}

impl Surroundings<'_, '_> {
    /// The `len` bytes at `address`, for a thread with this `stack`. `len` is a power of two.
    #[inline]
    pub(super) fn place<'s>(
        &'s mut self,
        stack: &'s Scratch,
        space: Space,
        address: u64,
        len: u64,
    ) -> Result<Place<'s>> {
        let (space, address) = match space {
            Space::Generic => (Space::of(address), address - Space::of(address).window()),
            Space::Global => (space, address),
            // These spaces' pointers may have come from registers of 32 bits.
            _ => (space, u64::from(address as u32)),
        };
        if address & (len - 1) != 0 {
            let complaint = format_args!("an access to {len} bytes at {address:#x} is misaligned");
            return Err(Status::MISALIGNED_ADDRESS.because(complaint));
        }
        let start = match space {
            Space::Generic | Space::Global => self.globals.place(address, len),
            Space::Shared if address < DYNAMIC_SHARED => self.shared[0].place(address, len),
            Space::Shared => self.shared[1].place(address - DYNAMIC_SHARED, len),
            Space::Local | Space::Frame => stack.place(address, len),
            Space::Parameter => self.launch.parameters.place(address, len),
        }
        .map(|place| place.0);
        start
            .map(|start| Place(start, PhantomData))
            .ok_or_else(|| self.illegal(space, address, len))
    }

    #[cold]
    fn illegal(&self, space: Space, address: u64, len: u64) -> Error {
        let reason = match space {
            Space::Generic | Space::Global => self.globals.diagnose(address),
            Space::Shared => "is outside the block's shared memory".into(),
            Space::Local | Space::Frame => "is outside the thread's stack".into(),
            Space::Parameter => "is outside the kernel's parameters".into(),
        };
        Status::ILLEGAL_ADDRESS
            .because(format_args!("an access to {len} bytes at {address:#x} {reason}"))
    }
}
