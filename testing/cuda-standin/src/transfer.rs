//! The checked ends of a copy or a fill.

use std::sync::Arc;

use crate::memory::{self, Kind, Region};
use crate::status::{Result, Status, require};

/// Bytes in a row, rows in a slice, and slices. None is zero.
pub(crate) type Extent = [usize; 3];
/// Bytes from one row to the next, and from one slice to the next.
pub(crate) type Pitch = [usize; 2];

/// Memory that was found to hold an extent. Its methods take that same extent.
#[derive(Clone)]
pub(crate) struct Side {
    start: *mut u8,
    pitch: Pitch,
    owner: Owner,
}

#[derive(Clone)]
enum Owner {
    Region(Arc<Region>),
    /// Ordinary host memory, which the caller vouches for until its call returns.
    Caller,
    Staged {
        _bytes: Arc<Vec<u8>>,
    },
}

// SAFETY: `owner` keeps the memory alive, or the caller does while it waits.
unsafe impl Send for Side {}

impl Side {
    /// Memory of any kind.
    ///
    /// # Safety
    /// If `address` is ordinary host memory, it must hold the extent while this is in use.
    pub(crate) unsafe fn anywhere(address: u64, pitch: Pitch, extent: Extent) -> Result<Self> {
        if memory::is_device_address(address) || Region::containing(address).is_some() {
            return Self::on_device(address, pitch, extent);
        }
        require(address != 0, "the host pointer is null")?;
        Ok(Self { start: address as *mut u8, pitch, owner: Owner::Caller })
    }

    /// Memory that the host can touch.
    ///
    /// # Safety
    /// As for [`Self::anywhere`].
    pub(crate) unsafe fn on_host(address: u64, pitch: Pitch, extent: Extent) -> Result<Self> {
        let complaint = format_args!("{address:#x} is a device address, not a host pointer");
        require(!memory::is_device_address(address), complaint)?;
        // SAFETY: the caller's promise.
        unsafe { Self::anywhere(address, pitch, extent) }
    }

    /// Memory that a device can touch.
    pub(crate) fn on_device(address: u64, pitch: Pitch, extent: Extent) -> Result<Self> {
        let Some(region) = Region::containing(address) else {
            let why = memory::when_freed(address).map_or("is not allocated", |_| "was freed");
            return Err(Status::INVALID_VALUE.because(format_args!("{address:#x} {why}")));
        };
        require(
            region.kind != Kind::Heap,
            "the driver cannot reach memory from a kernel's malloc",
        )?;
        let [width, rows, slices] = extent.map(|count| count as u128);
        let span = (slices - 1)
            .saturating_mul(pitch[1] as u128)
            .saturating_add((rows - 1) * pitch[0] as u128 + width);
        let start = u64::try_from(span).ok().and_then(|span| region.locate(address, span));
        let start = start.ok_or_else(|| {
            Status::INVALID_VALUE.because(format_args!(
                "{span} bytes at {address:#x} overrun the {} bytes at {:#x}",
                region.len, region.address
            ))
        })?;
        Ok(Self { start, pitch, owner: Owner::Region(region) })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn is_in(&self, region: &Arc<Region>) -> bool {
        matches!(&self.owner, Owner::Region(own) if Arc::ptr_eq(own, region))
    }

    pub(crate) fn is_freed(&self) -> bool {
        matches!(&self.owner, Owner::Region(region) if region.is_freed())
    }

    pub(crate) fn is_pageable(&self) -> bool {
        matches!(self.owner, Owner::Caller)
    }

    /// Whether this is pageable or pinned memory.
    pub(crate) fn is_host_memory(&self) -> bool {
        match &self.owner {
            Owner::Region(region) => region.kind.is_pinned(),
            Owner::Caller | Owner::Staged { .. } => true,
        }
    }

    /// A copy of the present contents, as the driver takes of pageable memory.
    pub(crate) fn staged(&self, extent: Extent) -> Self {
        let [width, rows, slices] = extent;
        let mut bytes = vec![0; width * rows * slices];
        let start = bytes.as_mut_ptr();
        let copy = Self {
            start,
            pitch: [width, width * rows],
            owner: Owner::Staged { _bytes: bytes.into() },
        };
        copy.copy_from(self, extent);
        copy
    }

    pub(crate) fn copy_from(&self, source: &Self, extent: Extent) {
        for (to, from) in self.rows(extent).zip(source.rows(extent)) {
            // SAFETY: both sides hold the extent.
            unsafe { to.copy_from(from, extent[0]) };
        }
    }

    pub(crate) fn fill(&self, pattern: &[u8], extent: Extent) {
        let row = pattern.repeat(extent[0] / pattern.len());
        for to in self.rows(extent) {
            // SAFETY: this side holds the extent, and `row` is no longer than its width.
            unsafe { to.copy_from(row.as_ptr(), row.len()) };
        }
    }

    fn rows(&self, [_, rows, slices]: Extent) -> impl Iterator<Item = *mut u8> {
        let offset = move |index| index % rows * self.pitch[0] + index / rows * self.pitch[1];
        (0..rows * slices).map(move |index| self.start.wrapping_add(offset(index)))
    }
}
