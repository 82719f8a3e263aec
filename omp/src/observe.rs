//! Watching the runtime work. `LIBOMPTARGET_INFO`, OMPT and the profiler are each an [`Observer`].

use core::fmt;

use offramp_core::hal::{Address, DeviceInfo, Direction};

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
    /// [wants timing](Observer::wants_timing). A construct always ends after it has finished.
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
    /// Device memory was given to a mapping, a private copy or the program.
    Allocated(Range),
    /// Such memory was freed.
    Released(Range),
    /// `omp_target_associate_ptr`.
    Associated(Range),
    /// `omp_target_disassociate_ptr`.
    Disassociated(Range),
    /// Copies that are issued together. A strided one is given as its first byte and total size.
    Copy(Edge, Direction, &'a [Range]),
    /// A copy to this device from the device with this number. The range's `host` is the source.
    CopyFromDevice(Edge, usize, Range),
    /// The launch of a kernel.
    Launch(Edge, Launched<'a>),
    /// The whole table, for an observer that [wants it](Observer::wants_table).
    Table(&'a [Mapping]),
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
}

/// Receives an event for everything that the runtime does, on the thread that does it.
///
/// The mapping table is not locked during a call. An observer must not start a construct itself.
pub trait Observer: Sync {
    /// Receives one event.
    fn observe(&self, site: &Site, event: &Event<'_>);

    /// Whether the observer wants any more events. It is asked after each [`Event::Started`], which
    /// comes before every other event. Once no observer is listening, nothing more is reported, and
    /// constructs cost no more than with no observer at all.
    fn is_listening(&self) -> bool {
        true
    }

    /// Whether each copy and kernel should be waited for before its end is reported.
    fn wants_timing(&self) -> bool {
        false
    }

    /// Whether to send [`Event::Table`] before each kernel, and after a failure.
    fn wants_table(&self) -> bool {
        false
    }
}
