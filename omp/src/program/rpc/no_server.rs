//! Without `std` there is no C library to serve calls from.

use core::ops::Range;

use offramp_core::hal::Address;
use offramp_core::{Result, Settings, Stream, error};

use super::Buffer;

pub(super) enum Server {}

impl Server {
    pub(super) unsafe fn start(_: &[Buffer], _: Range<Address>, _: &Settings) -> Result<Self> {
        Err(error!(Unsupported, "the image calls the host; build offramp-omp with `std`"))
    }

    pub(super) fn serve(
        &self,
        _: &mut dyn Stream,
        _: bool,
        _: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        match *self {}
    }
}
