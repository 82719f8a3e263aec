//! The mapping rules. Everything here works on the table and a plan, and calls no driver.
//!
//! Two ideas keep the rules short. A construct moves each mapping's count once, however many items
//! name it, and decides what to copy only after all counts have moved, so the order of clauses and
//! the nesting of structures and mappers cannot matter. And every copy goes around attached
//! pointers, so none can disturb one.

mod bind;
mod claim;
mod copies;
mod enter;
mod exit;
mod layout;
mod list;
mod plan;
mod pointer_counts;
mod pointers;
mod section_text;
mod strided;
mod table;
mod update;
mod zero_copy;

use claim::Claim;
pub(crate) use claim::Stop;
pub use list::MapList;
pub(crate) use plan::{Lifetime, Plan, Rules};
pub(crate) use table::{Exposure, Origin, Table};

/// The size of a pointer, on the host and on every device.
const POINTER_SIZE: usize = 8;
/// Stands for no index.
const NONE: u32 = u32::MAX;
