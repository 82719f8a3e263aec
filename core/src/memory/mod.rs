//! Bookkeeping for memory: the pool of device memory, and tables of address ranges.

mod pins;
pub(crate) mod pool;
mod ranges;

pub use pins::{Lock, PinTable};
pub use ranges::RangeMap;
