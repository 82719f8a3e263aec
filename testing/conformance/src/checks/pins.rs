//! Pins that repeat or overlap. Every back end counts them by the same rule.

use std::ops::Range;

use offramp_core::hal::{Address, Device};
use offramp_core::{ErrorKind, Result};

use crate::fixture::Fixture;
use crate::memory::{OnHost, Random, Span, WORD, to_bytes, transformed};
use crate::report::{CheckResult, Stop, ensure, ensure_equal, ensure_error, optional};

/// Positions in these checks count pages, so that no result depends on how a driver rounds a range.
const PAGE: usize = 4096;
const PAGES: usize = 8;

/// Pageable memory, and a device that pins parts of it.
struct Pinner<'a> {
    device: &'a dyn Device,
    memory: Span<'a, OnHost>,
}

impl<'a> Pinner<'a> {
    fn new(fixture: &'a Fixture<'_>) -> Self {
        Self { device: fixture.context.device(), memory: fixture.pageable(&[0; PAGES * PAGE]) }
    }

    fn host(&self, page: usize) -> *mut u8 {
        self.memory.part(page * PAGE, PAGE).address as *mut u8
    }

    fn pin(&self, pages: Range<usize>) -> Result<Address> {
        // SAFETY: the fixture frees the memory only after `drop` has undone every pin.
        unsafe { self.device.pin(self.host(pages.start), pages.len() * PAGE) }
    }

    /// The first pin of a check, which is skipped if the device cannot pin at all.
    fn first_pin(&self, pages: Range<usize>) -> CheckResult<Address> {
        optional(self.pin(pages), "it cannot pin host memory")
    }

    fn unpin(&self, page: usize) -> Result<()> {
        // SAFETY: `ensure_usable` starts the only work on this memory, and waits for it.
        unsafe { self.device.unpin(self.host(page)) }
    }

    /// Checks that a kernel reaches the ends of the pinned `pages` through their device `address`.
    fn ensure_usable(
        &self,
        fixture: &Fixture<'_>,
        pages: Range<usize>,
        address: Address,
    ) -> CheckResult {
        let host = self.memory.part(pages.start * PAGE, pages.len() * PAGE);
        // SAFETY: the check has these pages pinned at `address` until this function returns.
        let device = unsafe { Span::new(address, host.size) };
        let mut random = Random(address);
        let mut stream = fixture.stream()?;
        for first in [0, host.size / WORD - 4] {
            let words = random.words(4);
            host.words(first, 4).write(&to_bytes(&words));
            stream.transform(device.words(first, 4), device.words(first, 4), 1)?;
            stream.inner.synchronize()?;
            let expected: Vec<_> = words.iter().map(|&word| transformed(word, 1)).collect();
            ensure_equal(
                format_args!("pages {pages:?}"),
                &host.words(first, 4).read_words(),
                &expected,
            )?;
        }
        Ok(())
    }

    /// Checks that no pin is left, in the back end's count or in the driver.
    fn ensure_unpinned(&self, fixture: &Fixture<'_>) -> CheckResult {
        for page in 0..PAGES {
            ensure_error("one unpin too many", self.unpin(page), ErrorKind::InvalidArgument)?;
            let is_pinned = self.device.pinned_address(self.host(page), PAGE).is_some();
            ensure!(fixture.is_cpu() || !is_pinned, "page {page} is still pinned");
        }
        Ok(())
    }
}

impl Drop for Pinner<'_> {
    /// Undoes the pins that a failed check has left, since the memory is about to be freed.
    fn drop(&mut self) {
        for page in 0..PAGES {
            // The bound is for a back end that accepts any unpin.
            (0..8).take_while(|_| self.unpin(page).is_ok()).for_each(drop);
        }
    }
}

/// A range that is pinned twice stays pinned until it has been unpinned twice.
pub(super) fn repeated(fixture: &Fixture<'_>) -> CheckResult {
    let pinner = Pinner::new(fixture);
    for _ in 0..2 {
        let address = pinner.first_pin(1..4)?;
        ensure!(pinner.pin(1..4)? == address, "a second pin has another address");
        pinner.unpin(1)?;
        pinner.ensure_usable(fixture, 1..4, address)?;
        // Any address in the range will do.
        pinner.unpin(3)?;
        pinner.ensure_unpinned(fixture)?;
    }
    Ok(())
}

pub(super) fn overlapping(fixture: &Fixture<'_>) -> CheckResult {
    let pinner = Pinner::new(fixture);

    // A pin inside another shares its lock, and may outlive it.
    let outer = pinner.first_pin(2..6)?;
    let inner = pinner.pin(3..5)?;
    ensure!(inner == outer + PAGE as u64, "a pin inside another does not share its address");
    pinner.unpin(2)?;
    pinner.ensure_usable(fixture, 3..5, inner)?;
    pinner.unpin(3)?;
    pinner.ensure_unpinned(fixture)?;

    // A range that starts inside a pin and runs past its end is refused.
    let address = pinner.pin(2..6)?;
    for pages in [2..7, 5..8] {
        let what = format!("pinning pages {pages:?} beside 2..6");
        ensure_error(&what, pinner.pin(pages), ErrorKind::InvalidArgument)?;
    }
    // A range that starts before the pin is for the driver to accept or refuse.
    for pages in [0..3, 1..8] {
        match pinner.pin(pages.clone()) {
            Ok(second) => {
                pinner.ensure_usable(fixture, pages.clone(), second)?;
                pinner.unpin(pages.start)?;
            }
            refused => ensure_error("an overlapping pin", refused, ErrorKind::InvalidArgument)?,
        }
    }
    // A range that only touches the pin is no overlap.
    pinner.ensure_usable(fixture, 6..8, pinner.pin(6..8)?)?;
    pinner.unpin(6)?;

    // None of this has disturbed the first pin or changed its count.
    pinner.ensure_usable(fixture, 2..6, address)?;
    pinner.unpin(2)?;
    pinner.ensure_unpinned(fixture)
}

/// A driver locks memory once for all its devices, but each device has its own pins.
pub(super) fn two_devices(fixture: &Fixture<'_>) -> CheckResult {
    let count = fixture.backend.devices().len();
    if count < 2 {
        return Err(Stop::Skip("there is no other device"));
    }
    let other_device = fixture.backend.open((fixture.index + 1) % count)?;
    let pinner = Pinner::new(fixture);
    let other = Pinner { device: &*other_device, memory: pinner.memory };
    other.first_pin(1..6)?;
    ensure_error("undoing another device's pin", pinner.unpin(1), ErrorKind::InvalidArgument)?;
    let address = pinner.pin(2..4)?;
    other.unpin(1)?;
    pinner.ensure_usable(fixture, 2..4, address)?;
    pinner.unpin(2)?;
    pinner.ensure_unpinned(fixture)
}
