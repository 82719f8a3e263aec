//! The points at which a checker of mapping mistakes can examine a construct.
//!
//! An [`Observer`](crate::observe::Observer) only hears what has happened. A [`Checker`] is also
//! lent the construct's stream, so that it can read and write device memory between the steps.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops;

use offramp_core::hal::{Address, Direction};
use offramp_core::{Result, Stream};

use super::Device;
use crate::map::Plan;
pub use crate::map::{Copied, Guards, Mapped, Use, UseKind};
use crate::observe::{Range, Site};
use crate::{Item, MapList};

/// Examines every construct of a runtime.
pub trait Checker: Sync {
    /// Begins the examination of one construct. `kernel` is the symbol of a region's kernel.
    fn begin(&'static self, site: &Site, kernel: Option<&str>) -> Box<dyn Examination>;

    /// The program has called `omp_target_alloc`, or a routine like it.
    fn allocated(&self, bytes: ops::Range<Address>);

    /// The program is freeing what it has [allocated](Self::allocated).
    fn freeing(&self, bytes: ops::Range<Address>);
}

/// The examination of one construct. It is dropped with the construct, even one that has failed.
pub trait Examination: Send {
    /// Examines the construct at one moment. An error fails the construct.
    ///
    /// # Safety
    /// The host memory that the construct copies is valid, as it has to be for the copies.
    unsafe fn at(&mut self, moment: Moment, step: &mut Step<'_>) -> Result<()>;

    /// The guards that the construct's new mappings get. It is asked after [`Moment::Begun`].
    fn guards(&self) -> Option<Guards>;
}

/// A point in a construct. The table is unlocked at each.
///
/// | Construct | Its moments after `Begun` |
/// | --- | --- |
/// | `enter data` | The two of its uploads |
/// | `exit data` | The two of its downloads |
/// | `update` | Those of its uploads, and then those of its downloads |
/// | A region | Those of its uploads, `KernelEnded`, and those of its downloads |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// The items are known, and the table has not been changed.
    Begun,
    /// The copies in this direction are planned. There may be none.
    BeforeCopies(Direction),
    /// They have been issued, and may not have finished.
    AfterCopies(Direction),
    /// The kernel has finished, and the region still has its references.
    KernelEnded,
}

/// A construct, as an [`Examination`] sees it.
pub struct Step<'a> {
    /// The construct's device.
    pub device: &'a Device,
    /// The construct's stream.
    pub stream: &'a mut dyn Stream,
    pub(crate) plan: &'a Plan,
    pub(crate) list: &'a MapList,
}

impl Step<'_> {
    /// What each item is for, and the mapping that it refers to now.
    pub fn uses(&self) -> Vec<Use> {
        self.device.table.lock().uses(&self.list.items)
    }

    /// The strided sections of an update of which nothing is mapped.
    pub fn absent_sections(&self) -> Vec<Item> {
        self.device.table.lock().absent_sections(self.list)
    }

    /// The mappings that the construct has made, each with the sizes of the guards before and after
    /// its device copy. It is valid around the uploads.
    pub fn created(&self) -> Vec<(Mapped, [usize; 2])> {
        self.plan.created_mappings(&self.device.table.lock())
    }

    /// The mappings that end with the construct. It is valid around the downloads.
    pub fn ending(&self) -> Vec<Mapped> {
        self.plan.ending_mappings(&self.device.table.lock())
    }

    /// The device bytes that are copied in this direction.
    pub fn copied(&self, direction: Direction) -> Copied {
        self.plan.copied_bytes(direction)
    }

    /// Whether the device uses host memory in place, so that data needs no mapping.
    pub fn is_zero_copy(&self) -> bool {
        self.plan.rules.zero_copy
    }
}

/// What a checker can ask of a device at any time.
#[doc(hidden)]
impl Device {
    /// The mapping that a host pointer matches by OpenMP's rules.
    pub fn mapping_of(&self, pointer: usize) -> Option<Mapped> {
        self.table.lock().view_matching(pointer)
    }

    /// Whether an address lies in the device copy of a mapping, or just past one. This is slow.
    pub fn has_copy_at(&self, address: Address) -> bool {
        self.table.lock().has_copy_at(address)
    }

    /// How many of these host bytes are mapped.
    pub fn mapped_bytes(&self, bytes: ops::Range<usize>) -> usize {
        self.table.lock().mapped_bytes(bytes)
    }

    /// The host address and the device value of each attached pointer in these host bytes.
    pub fn attached_pointers(&self, bytes: ops::Range<usize>) -> Vec<(usize, Address)> {
        self.table.lock().attached_in(bytes)
    }

    /// The `declare target` variables with their symbols, unless they are the same as when this
    /// last set `version`. There are none while several images have a copy of any.
    pub fn variables_since(&self, version: &mut u64) -> Option<Vec<(Range, String)>> {
        let variables = self.variables_if_changed(version)?;
        Some(if self.replicas.any() { Vec::new() } else { variables })
    }
}
