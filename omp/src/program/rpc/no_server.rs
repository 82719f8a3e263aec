//! The server's stand-in without `std`. There is no C library to serve calls, so it never starts.

use offramp_core::{Result, Stream, error};

use super::Buffer;
use crate::program::abi::Loading;

pub(super) enum Server {}

impl Server {
    pub(super) unsafe fn start(_: &[Buffer], _: &Loading<'_>) -> Result<Self> {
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

    pub(super) fn stop(&self) -> bool {
        match *self {}
    }
}
