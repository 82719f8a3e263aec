//! OpenMP's rules for mapping data. Nothing here calls a driver.
//!
//! Each device has a [`Table`] with one *entry* for each range of host memory that is mapped. A
//! construct goes over its items with the table locked, changes reference counts, and writes down
//! in a [`Plan`] what has to be allocated and copied. The [`Construct`](crate::Construct) then
//! carries that plan out with the table unlocked.
//!
//! A target region takes these steps. `enter data` takes the first three, and `exit data` the last
//! two.
//!
//! 1. [`Plan::enter`] finds or creates an entry for each item, takes references, and lays the new
//!    entries out in *blocks* of device memory.
//! 2. The construct allocates those blocks.
//! 3. [`Plan::bind`] gives the new entries their addresses, attaches pointers, and lists the
//!    uploads and the kernel's arguments.
//! 4. After the kernel, [`Plan::end_region`] gives the references up and lists the downloads. For
//!    `exit data`, [`Plan::exit`] does that.
//! 5. After the downloads, [`Plan::remove_unreferenced`] removes the entries that nothing refers
//!    to.
//!
//! A region that [`repeat`]s may take a saved plan in place of steps 1 to 3.
//!
//! Each trip over the items is a *pass*, and has a number. An entry records the pass that last
//! visited it, so a pass can keep notes in the entries without ever clearing them. While a copy is
//! under way, a [`Claim`] keeps other threads from the entries that it concerns.
//!
//! Two ideas keep the rules short:
//!
//! - A construct changes each entry's count once, however many items name it, and decides what to
//!   copy only after all counts have changed. So the order of clauses, and the nesting of
//!   structures and mappers, cannot matter.
//! - An *attached* pointer is one whose device copy points to device data. Every copy treats those
//!   specially: an upload sends the device's value in place of the host's, and a download skips
//!   them. So no copy can break one.
//!
//! On a first reading, skip [`pointers`] and every name with `llvm` in it. They exist for programs
//! that rely on how LLVM's runtime differs from the specification.

mod bind;
mod claim;
mod copies;
mod enter;
mod exit;
mod freed;
mod layout;
mod list;
mod plan;
mod pointers;
mod repeat;
mod running;
mod section_text;
mod strided;
mod suspects;
mod table;
mod update;
mod view;
mod zero_copy;

use claim::Claim;
pub(crate) use claim::{Outcome, Stop};
pub use layout::Guards;
pub(crate) use layout::{Lifetime, NewBlock};
pub use list::MapList;
pub(crate) use plan::{Plan, Rules};
pub(crate) use repeat::SavedPlans;
pub(crate) use table::{Block, Exposure, Origin, Table};
pub use view::{Copied, Mapped, Use, UseKind};

/// The size of a pointer, on the host and on every device.
const POINTER_SIZE: usize = 8;
/// Stands for "none" in a field that holds an index. An `Option` would make each entry larger.
const NONE: u32 = u32::MAX;
