//! The commands that a queue runs.

use super::{Address, Device, Kernel, Scatter};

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
    /// The number of rows.
    pub count: usize,
    /// Bytes from one row's start to the next at the destination.
    pub to_pitch: usize,
    /// Bytes from one row's start to the next at the source.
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
        let groups = [groups, 1, 1];
        let threads = [threads, 1, 1];
        Self { kernel, arguments, groups, threads, shared_bytes: 0 }
    }
}

/// One step of work. Sizes are never zero, and the two sides of a copy do not overlap.
///
/// A back end answers a command that it does not know with
/// [`Unsupported`](crate::ErrorKind::Unsupported). A command that a later release adds is sent only
/// to devices whose [`DeviceInfo`](super::DeviceInfo) says that they take it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Does nothing. It is submitted only to wait for signals, or to complete one.
    Marker,
    /// Runs a kernel.
    Launch(&'a Launch<'a>),
    /// Copies bytes.
    Copy {
        /// Which way the bytes go.
        direction: Direction,
        /// The destination.
        to: Address,
        /// The source.
        from: Address,
        /// The number of bytes.
        size: usize,
    },
    /// Copies rows. It is sent only if both pitches are at most
    /// [`max_pitch`](super::DeviceInfo::max_pitch).
    CopyRows {
        /// Which way the bytes go.
        direction: Direction,
        /// The first row's destination.
        to: Address,
        /// The first row's source.
        from: Address,
        /// Bytes in a row, at most either pitch.
        size: usize,
        /// How many rows there are, and how far apart.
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
        /// The number of bytes.
        size: usize,
    },
    /// Sets bytes of device memory. It is sent only if [`fills`](super::DeviceInfo::fills) is true.
    Fill {
        /// The first byte.
        to: Address,
        /// The value that each byte is set to.
        value: u8,
        /// The number of bytes.
        size: usize,
    },
    /// Makes several small uploads, in any order. Their table is written before the command is
    /// submitted, and does not change until it has finished. It is sent only if
    /// [`scatters`](super::DeviceInfo::scatters) is true.
    Scatter(Scatter),
}
