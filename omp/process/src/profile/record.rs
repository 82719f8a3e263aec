//! What the program's threads note down for later analysis.

use std::ops;
use std::time::Duration;

use offramp_core::hal::Direction;
use offramp_core::stream::Timing;
use offramp_omp::observe::{Activity, Range};
use offramp_omp::{Geometry, Mode};

use super::labels::{ConstructLabel, Interned};

/// Items up to this size never count as waste. Reduction variables and flags have to be mapped and
/// sent again and again.
pub(super) const LARGEST_SCALAR: usize = 16;

/// Numbers a directive or a call of a routine in the source, on one device.
pub(super) type ConstructId = u32;
/// Numbers a [`Class`].
pub(super) type ClassId = u32;
/// Numbers a request for a step's time.
pub(super) type Ticket = u32;

/// What a step of a construct does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Work {
    Kernel,
    Upload,
    Download,
    /// The device's part of a small download, which is done before the download is planned.
    ReadAhead,
    BetweenDevices,
}

impl Work {
    pub(super) fn of_copy(direction: Direction) -> Self {
        match direction {
            Direction::Upload => Self::Upload,
            Direction::Download => Self::Download,
            Direction::Within => Self::BetweenDevices,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Upload => "to device",
            Self::Download | Self::ReadAhead => "from device",
            Self::BetweenDevices => "device to device",
        }
    }
}

/// Steps that should take about the same time: one construct's launches, or its copies in one
/// direction, whose trip counts or sizes are within a factor of two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Class {
    pub(super) construct: ConstructId,
    pub(super) work: Work,
    pub(super) size_bits: u32,
}

/// A kernel, as it was first launched in its class.
#[derive(Clone, Copy)]
pub(super) struct KernelFacts {
    pub(super) symbol: Interned,
    pub(super) mode: Mode,
    /// It is `None` on the host device, where the host's OpenMP runtime makes the teams.
    pub(super) shape: Option<Shape>,
    pub(super) registers: Option<u32>,
    /// The share of the device's warps that such teams can keep resident.
    pub(super) occupancy: Option<f64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    pub(super) teams: u64,
    pub(super) threads: u64,
}

impl Shape {
    pub(super) fn of(geometry: &Geometry) -> Self {
        let count = |shape: [u32; 3]| shape.into_iter().map(u64::from).product();
        Self { teams: count(geometry.teams), threads: count(geometry.threads) }
    }
}

/// One launch, or copies that are issued together.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    pub(super) class: ClassId,
    /// Present if the step is being timed.
    pub(super) ticket: Option<Ticket>,
    /// The bytes of a copy. For a launch it is 1.
    pub(super) units: u64,
    /// The ranges of a copy.
    pub(super) items: usize,
    pub(super) shape: Shape,
    /// The stream that carries it, unless it is a routine's.
    pub(super) stream: Option<u32>,
    pub(super) thread: u32,
}

/// One note. The names in it are valid until a library is unregistered.
pub(super) enum Record {
    /// Defines the next [`ConstructId`].
    NewConstruct {
        device: usize,
        activity: Activity,
        label: ConstructLabel,
    },
    /// Defines the next [`ClassId`]. A kernel brings a better label for its construct.
    NewClass(Class, Option<Box<(ConstructLabel, KernelFacts)>>),
    Begin {
        construct: ConstructId,
        time: Duration,
        is_chained: bool,
    },
    /// `on_thread` is the part of the construct during which its first thread did nothing else.
    End {
        construct: ConstructId,
        time: Duration,
        on_thread: ops::Range<Duration>,
        thread: u32,
        stream: u32,
    },
    Step(Step),
    /// One of the first ranges of a timed copy.
    Copied(Ticket, Range),
    Timed(Ticket, Timing),
    /// The hash of a range that has been copied.
    Contents(ConstructId, Direction, Range, u64),
    Allocated(ConstructId, Range),
    Released(ConstructId, Range),
    /// Kernels of this device may use the mapping that has this host address.
    Reachable(usize, usize),
    /// The program has the device address of that mapping, and so its own code may use it.
    Exposed(usize, usize),
    /// A construct or a routine has spent this time allocating or freeing.
    Allocation(ConstructId, Timing),
    /// A thread of the program's has started a driver or a device, or has waited for that.
    StartUp(Timing),
    BackgroundStartUp(Duration),
    /// The profiler has taken this long to hash data.
    Hashed(Duration),
}
