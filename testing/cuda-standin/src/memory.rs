//! The one address space that the devices share with the host.
//!
//! Device addresses lie in a range that the host cannot touch; their bytes live elsewhere.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use offramp_testing_support::start_up;

use crate::context::Context;
use crate::pages::{self, Charge};
use crate::status::{Result, Status, abort, require};
use crate::{counts, lock};

/// Every byte of fresh memory.
pub(crate) const POISON: u8 = 0xA5;
/// All that the driver promises, and the least gap between two allocations.
const ALIGNMENT: u64 = 256;
const DEVICE_RANGE_SIZE: u64 = 64 << 30;
const MAX_ALLOCATION: u64 = 8 << 30;
const REMEMBERED_FREES: usize = 4096;

static DEVICE_RANGE: LazyLock<Range<u64>> = LazyLock::new(|| {
    let start = map(DEVICE_RANGE_SIZE, libc::PROT_NONE)
        .unwrap_or_else(|| abort("cannot reserve 64 GiB of addresses; raise `ulimit -v`"));
    start as u64..start as u64 + DEVICE_RANGE_SIZE
});

fn map(len: u64, protection: i32) -> Option<*mut u8> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping disturbs no other.
    let start = unsafe { libc::mmap(null_mut(), len as usize, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start.cast())
}

pub(crate) fn is_device_address(address: u64) -> bool {
    DEVICE_RANGE.contains(&address)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Device,
    /// A module's variable.
    Global,
    /// All that kernels' `malloc` hands out.
    Heap,
    Pinned,
    /// Pinned memory that copies know by the host's address, and kernels do not.
    WriteCombined,
    Managed,
    Registered,
}

impl Kind {
    pub(crate) fn is_on_device(self) -> bool {
        matches!(self, Self::Device | Self::Global | Self::Heap)
    }

    pub(crate) fn is_pinned(self) -> bool {
        matches!(self, Self::Pinned | Self::WriteCombined | Self::Registered)
    }
}

/// One allocation. Its bytes last as long as this does, even past a free.
pub(crate) struct Region {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) kind: Kind,
    pub(crate) context: Arc<Context>,
    bytes: *mut u8,
    charge: Charge,
    freed: AtomicBool,
}

// SAFETY: `bytes` is plain memory, and ordering accesses to it is the tested program's job.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

struct Space {
    regions: BTreeMap<u64, Arc<Region>>,
    /// Where the next device allocation is tried. It moves on, so stale pointers stay invalid.
    cursor: u64,
    /// The latest frees, newest first, each with its value of [`frees_so_far`].
    freed: VecDeque<(Range<u64>, u64)>,
}

static SPACE: Mutex<Space> =
    Mutex::new(Space { regions: BTreeMap::new(), cursor: 0, freed: VecDeque::new() });
static FREES: AtomicU64 = AtomicU64::new(0);

impl Space {
    fn overlapping(&self, range: Range<u64>) -> Option<&Arc<Region>> {
        let (_, region) = self.regions.range(..range.end).next_back()?;
        (region.address + region.len > range.start).then_some(region)
    }

    fn place_on_device(&mut self, len: u64) -> Option<u64> {
        let (first, align) = (DEVICE_RANGE.start + ALIGNMENT, pages::alignment(len));
        for mut address in [self.cursor.max(first), first].map(|it| it.next_multiple_of(align)) {
            while address + len + ALIGNMENT <= DEVICE_RANGE.end {
                let Some(taken) = self.overlapping(address..address + len + ALIGNMENT) else {
                    self.cursor = (address + len).next_multiple_of(ALIGNMENT) + ALIGNMENT;
                    return Some(address);
                };
                address = (taken.address + taken.len + ALIGNMENT).next_multiple_of(align);
            }
        }
        None
    }

    fn insert(&mut self, region: Region) -> Arc<Region> {
        match region.kind {
            Kind::Device | Kind::Pinned | Kind::WriteCombined | Kind::Managed => {
                counts::ALLOCATIONS.add(1);
                counts::LIVE_ALLOCATIONS.add(1);
                counts::LIVE_BYTES.add(region.len);
            }
            Kind::Registered => _ = counts::LIVE_REGISTRATIONS.add(1),
            Kind::Global | Kind::Heap => {}
        }
        if matches!(region.kind, Kind::Pinned | Kind::WriteCombined) {
            start_up::log(format_args!("pin {}", region.len));
        }
        let region = Arc::new(region);
        self.regions.insert(region.address, region.clone());
        region
    }
}

/// Pages of its own make the host crash if it touches pinned memory after a free, and let another
/// process share device memory.
fn has_own_pages(kind: Kind, len: u64) -> bool {
    match kind {
        Kind::Device => len >= 4096,
        Kind::Pinned | Kind::WriteCombined | Kind::Managed => true,
        Kind::Global | Kind::Heap | Kind::Registered => false,
    }
}

impl Region {
    /// Poisoned memory of any kind but `Registered`. `len` is not zero.
    pub(crate) fn allocate(context: &Arc<Context>, kind: Kind, len: u64) -> Result<Arc<Self>> {
        let charged = if kind.is_on_device() { len } else { 0 };
        let charge = (len <= MAX_ALLOCATION).then(|| lock(&context.pages).take(charged)).flatten();
        let charge = charge.ok_or(Status::OUT_OF_MEMORY)?;
        Self::create(context, kind, len, charge).ok_or_else(|| {
            lock(&context.pages).give_back(charge);
            Status::OUT_OF_MEMORY.into()
        })
    }

    fn create(context: &Arc<Context>, kind: Kind, len: u64, charge: Charge) -> Option<Arc<Self>> {
        let bytes = if has_own_pages(kind, len) {
            map(len, libc::PROT_READ | libc::PROT_WRITE)
        } else {
            // SAFETY: `malloc` has no precondition. It aligns to 16, enough for any access.
            Some(unsafe { libc::malloc(len as usize) }.cast::<u8>())
                .filter(|bytes| !bytes.is_null())
        }?;
        // SAFETY: just allocated with this length.
        unsafe { bytes.write_bytes(POISON, len as usize) };
        let mut region = Self::over(context, kind, bytes, len);
        region.charge = charge;
        let mut space = lock(&SPACE);
        if kind.is_on_device() {
            region.address = space.place_on_device(len)?;
        }
        Some(space.insert(region))
    }

    fn over(context: &Arc<Context>, kind: Kind, bytes: *mut u8, len: u64) -> Self {
        let context = context.clone();
        Self {
            address: bytes as u64,
            len,
            kind,
            context,
            bytes,
            charge: Charge::Whole(0),
            freed: false.into(),
        }
    }

    /// Has the allocation's bytes live in `file` from now on, with the contents of the file.
    pub(crate) fn map_file(&self, file: &File) -> Result {
        let simulated = "IPC is simulated only for device memory of 4 KiB or more";
        require(self.kind == Kind::Device && has_own_pages(self.kind, self.len), simulated)?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: the pages that are replaced are this region's own.
        let mapped = unsafe {
            libc::mmap(self.bytes.cast(), self.len as usize, access, flags, file.as_raw_fd(), 0)
        };
        require(mapped != libc::MAP_FAILED, "the allocation cannot be shared")
    }

    /// Makes the caller's own memory visible to the devices.
    pub(crate) fn register(context: &Arc<Context>, address: u64, len: u64) -> Result {
        let end = address.checked_add(len).ok_or(Status::INVALID_VALUE)?;
        let mut space = lock(&SPACE);
        space.regions.retain(|_, old| old.kind != Kind::Registered || !old.context.is_destroyed());
        match space.overlapping(address..end).map(|other| other.kind) {
            Some(Kind::Registered) => Err(Status::HOST_MEMORY_ALREADY_REGISTERED.into()),
            Some(_) => Err(Status::INVALID_VALUE.into()),
            None => {
                space.insert(Self::over(context, Kind::Registered, address as *mut u8, len));
                Ok(())
            }
        }
    }

    pub(crate) fn containing(address: u64) -> Option<Arc<Self>> {
        let space = lock(&SPACE);
        let region = space.overlapping(address..address.checked_add(1)?)?;
        (!region.context.is_destroyed()).then(|| region.clone())
    }

    /// What kernels would call `address`. Access through a second address is not simulated.
    pub(crate) fn on_device(&self, address: u64) -> u64 {
        if self.kind == Kind::WriteCombined { address | 1 << 56 } else { address }
    }

    /// Where the `len` bytes at `address` really are, if they all lie in this region.
    #[inline]
    pub(crate) fn locate(&self, address: u64, len: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.address);
        (offset < self.len && len <= self.len - offset)
            .then(|| self.bytes.wrapping_add(offset as usize))
    }

    #[inline]
    pub(crate) fn is_freed(&self) -> bool {
        self.freed.load(Relaxed)
    }

    pub(crate) fn free(&self) {
        if self.freed.swap(true, Relaxed) {
            abort(format_args!("the memory at {:#x} is freed twice", self.address));
        }
        match self.kind {
            Kind::Device | Kind::Pinned | Kind::WriteCombined | Kind::Managed => {
                counts::LIVE_ALLOCATIONS.subtract(1);
                counts::LIVE_BYTES.subtract(self.len);
            }
            Kind::Registered => counts::LIVE_REGISTRATIONS.subtract(1),
            Kind::Global | Kind::Heap => {}
        }
        if self.kind.is_on_device() {
            lock(&self.context.pages).give_back(self.charge);
        }
        let mut space = lock(&SPACE);
        space.regions.remove(&self.address);
        space.freed.truncate(REMEMBERED_FREES);
        let range = self.address..self.address + self.len;
        space.freed.push_front((range, FREES.fetch_add(1, Relaxed)));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if has_own_pages(self.kind, self.len) {
            // SAFETY: `create` mapped exactly this range.
            unsafe { libc::munmap(self.bytes.cast(), self.len as usize) };
        } else if self.kind != Kind::Registered {
            // SAFETY: `create` got these bytes from `malloc`, and nothing refers to them now.
            unsafe { libc::free(self.bytes.cast()) };
        }
    }
}

/// A clock that each free advances.
pub(crate) fn frees_so_far() -> u64 {
    FREES.load(Relaxed)
}

/// What [`frees_so_far`] was just before `address` was freed, if that was recent.
pub(crate) fn when_freed(address: u64) -> Option<u64> {
    lock(&SPACE).freed.iter().find(|(range, _)| range.contains(&address)).map(|&(_, when)| when)
}
