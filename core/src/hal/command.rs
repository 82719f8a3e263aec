//! The verbs that a queue understands.

use super::{Address, Device, Kernel};

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(all(feature = "defmt", target_os = "none"), derive(defmt::Format))]
pub enum Direction {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
    /// Within the device.
    Within,
}

/// Rows of equal length, evenly spaced on each side of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// How many there are.
    pub count: usize,
    /// Bytes from one row's start to the next at the destination.
    pub to_pitch: usize,
    /// The same at the source.
    pub from_pitch: usize,
}

/// One run of a kernel.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: &'a dyn Kernel,
    /// One 64-bit word for each parameter. They are read before the launch call returns.
    pub arguments: &'a [u64],
    /// Groups (blocks, teams) in each dimension, none of them zero.
    pub groups: [u32; 3],
    /// Threads of a group in each dimension, none of them zero.
    pub threads: [u32; 3],
    /// Dynamic shared memory for each group.
    pub shared_bytes: u32,
}

impl<'a> Launch<'a> {
    /// A one-dimensional launch with no dynamic shared memory.
    pub fn new(kernel: &'a dyn Kernel, arguments: &'a [u64], groups: u32, threads: u32) -> Self {
        let (groups, threads) = ([groups, 1, 1], [threads, 1, 1]);
        Self { kernel, arguments, groups, threads, shared_bytes: 0 }
    }
}

/// One step of work. Sizes are never zero, and the two sides of a copy do not overlap.
///
/// A back end answers a command that it does not know with
/// [`Unsupported`](crate::ErrorKind::Unsupported). New commands are sent only to devices whose
/// [`DeviceInfo`](super::DeviceInfo) asks for them.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Does nothing, to carry signals.
    Marker,
    /// Runs a kernel.
    Launch(&'a Launch<'a>),
    /// Copies bytes.
    Copy {
        /// Which side is the host's.
        direction: Direction,
        /// The destination.
        to: Address,
        /// The source.
        from: Address,
        /// How many bytes.
        size: usize,
    },
    /// Copies rows. Sent if the pitches are within
    /// [`max_pitch`](super::DeviceInfo::max_pitch).
    CopyRows {
        /// Which side is the host's.
        direction: Direction,
        /// The first row's destination.
        to: Address,
        /// The first row's source.
        from: Address,
        /// Bytes in a row, at most either pitch.
        size: usize,
        /// The rows.
        rows: Rows,
    },
    /// Copies bytes from a device that this one [reaches](Device::reaches).
    CopyFromPeer {
        /// The destination, on this device.
        to: Address,
        /// The other device.
        peer: &'a dyn Device,
        /// The source, on `peer`.
        from: Address,
        /// How many bytes.
        size: usize,
    },
    /// Sets bytes of device memory. Sent if the device [`fills`](super::DeviceInfo::fills).
    Fill {
        /// The first byte.
        to: Address,
        /// What each becomes.
        value: u8,
        /// How many bytes.
        size: usize,
    },
}
