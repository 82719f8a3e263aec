//! Watching the runtime work. `LIBOMPTARGET_INFO`, OMPT and the profiler are each an [`Observer`].

use core::fmt;

use offramp_core::hal::{Address, DeviceInfo, Direction, Kernel, MemoryKind};
use offramp_core::stream::{TimeRequest, Timing};

use crate::{Geometry, Item, Mode, Name, Source};

/// What the program asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// `target`.
    Target,
    /// `target enter data`, or the start of `target data`.
    Enter,
    /// `target exit data`, or the end of `target data`.
    Exit,
    /// `target update`.
    Update,
    /// A routine such as `omp_target_memcpy`, or the runtime's own work.
    #[default]
    Routine,
}

/// Which construct or routine an event belongs to, and where it was called from.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Site {
    /// What it is.
    pub activity: Activity,
    /// The OpenMP device number. The runtime fills this in.
    pub device: usize,
    /// The stream that carries it, numbered from 0 on each device. The runtime fills this in.
    pub stream: u32,
    /// Where it is in the source.
    pub source: Source,
    /// Whether it has a `nowait` clause.
    pub nowait: bool,
    /// For a target region, the [`host`](crate::Entry::host) address of its kernel's entry. The
    /// runtime fills this in.
    pub region: usize,
    /// It is queued behind a region whose construct has ended while its kernel was still running.
    /// The runtime fills this in.
    pub is_chained: bool,
    /// For a routine that allocates, the kind of memory. The runtime fills this in.
    pub memory: Option<MemoryKind>,
}

impl Site {
    /// A site with no `nowait`.
    pub fn new(activity: Activity, source: Source) -> Self {
        Self { activity, source, ..Self::default() }
    }
}

/// Bytes that exist on the host and on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Range {
    /// The host address, or zero for device memory that is not a copy of anything.
    pub host: usize,
    /// The device address.
    pub device: Address,
    /// How many bytes.
    pub size: usize,
    /// What the program calls them.
    pub name: Name,
}

impl Range {
    pub(crate) fn unnamed(host: usize, device: Address, size: usize) -> Self {
        Self { host, device, size, name: Name::default() }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, device, size, name } = self;
        write!(f, "{name}, {size} bytes, host {host:#x}, device {device:#x}")
    }
}

/// One row of a mapping table.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Mapping {
    /// What is mapped.
    pub range: Range,
    /// The reference count; `None` is infinite.
    pub references: Option<u32>,
    /// The count of `ompx_hold` references.
    pub holds: u32,
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let references: &dyn fmt::Display = self.references.as_ref().map_or(&"infinite", |n| n);
        write!(f, "{}, references {references}, holds {}", self.range, self.holds)
    }
}

/// Which end of something that takes time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// Just before it.
    Begin,
    /// Just after it was issued, or after it finished if an observer
    /// [wants timing](Observer::wants_timing). A construct ends after it has finished, unless every
    /// observer [allows chains](Observer::allows_chains).
    End,
}

/// Something that happened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A device was started.
    Started(&'a DeviceInfo),
    /// An image of the library with this identity was loaded.
    Loaded(usize, &'a [u8]),
    /// The image of the library with this identity was unloaded.
    Unloaded(usize),
    /// A construct, with its items. A `nowait` one may end on another thread.
    Construct(Edge, &'a [Item]),
    /// An item was mapped already.
    Found(Range),
    /// Device memory was given to a mapping or to the program.
    Allocated(Range),
    /// Such memory was freed.
    Released(Range),
    /// A region's private copy of these host bytes got its device memory, or gave it up.
    Private(Edge, Range),
    /// `omp_target_associate_ptr`.
    Associated(Range),
    /// `omp_target_disassociate_ptr`.
    Disassociated(Range),
    /// A pointer is about to be given its device value, along with the construct's uploads. It is
    /// not among their ranges.
    Attached(Range),
    /// Copies that are issued together. A strided one is given as its first byte and total size.
    Copy(Edge, Direction, &'a [Range]),
    /// A copy to this device from the device with this number. The range's `host` is the source.
    CopyFromDevice(Edge, usize, Range),
    /// The launch of a kernel.
    Launch(Edge, Launched<'a>),
    /// This many bytes of a region's results are fetched right behind its kernel. It is given only
    /// to [`Observer::time_step`]. The [`Event::Copy`] for those bytes comes later, and takes no time.
    ReadAhead(usize),
    /// A copy's host bytes can now be read, and are the same as the device's. This follows the issue
    /// of an upload and the end of a download, for each contiguous range of host memory that a
    /// construct copies.
    Contents(Direction, Range),
    /// The program has asked for the device address of this mapped host byte.
    Exposed(usize),
    /// The host has spent this time on work other than copies and launches.
    Spent(Overhead, Timing),
    /// The whole table, for an observer that [wants it](Observer::wants_table).
    Table(&'a [Mapping]),
}

/// Work of the runtime's that the program waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overhead {
    /// Starting a driver or a device, loading images, or waiting for another thread to do so.
    StartUp,
    /// Allocating or freeing device memory.
    Allocation,
}

/// A kernel and its shape.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launched<'a> {
    /// The kernel's symbol.
    pub name: &'a str,
    /// How it was compiled.
    pub mode: Mode,
    /// The number of teams that the program asked for, or zero if it left that to the runtime.
    pub requested_teams: u32,
    /// The teams and threads that the kernel got.
    pub geometry: Geometry,
    /// The iterations of its distributed loop, or zero if it has none.
    pub trip_count: u64,
    pub(crate) kernel: LoadedKernel<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct LoadedKernel<'a>(pub(crate) &'a dyn Kernel);

impl fmt::Debug for LoadedKernel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Launched<'_> {
    /// The registers that each thread uses, if that is known. This may call the driver.
    pub fn registers(&self) -> Option<u32> {
        self.kernel.0.registers()
    }

    /// How many such teams the device can run at once, if that is known. This may call the driver.
    pub fn resident_teams(&self) -> Option<u32> {
        let Geometry { threads, shared_bytes, .. } = self.geometry;
        self.kernel.0.estimated_resident_groups(threads.iter().product(), shared_bytes)
    }
}

/// Receives an event for everything that the runtime does, on the thread that does it.
///
/// The mapping table is not locked during a call. An observer must not start a construct itself.
pub trait Observer: Sync {
    /// Receives one event.
    fn observe(&self, site: &Site, event: &Event<'_>);

    /// Whether the observer wants any more events. It is asked after each [`Event::Started`], which
    /// comes before every event but [`Event::Spent`]. Once no observer is listening, nothing more is
    /// reported, and constructs cost no more than with no observer at all.
    fn is_listening(&self) -> bool {
        true
    }

    /// Whether each copy and kernel should be waited for before its end is reported.
    fn wants_timing(&self) -> bool {
        false
    }

    /// Asks for the device's times of a launch or a copy, whose [`Edge::Begin`] the observer has
    /// just been given. Nothing waits for the work because of this. The answer comes on the thread
    /// that sees the work finish, and before the construct's end unless that is part of a chain.
    fn time_step(&'static self, _site: &Site, _event: &Event<'_>) -> Option<TimeRequest> {
        None
    }

    /// Whether a `nowait` region may end while its kernel is still running, so that the next can
    /// be [queued behind it](Site::is_chained).
    fn allows_chains(&self) -> bool {
        false
    }

    /// Whether to send [`Event::Table`] before each kernel, and after a failure.
    fn wants_table(&self) -> bool {
        false
    }
}
