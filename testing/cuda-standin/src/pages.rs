//! How much of a device's memory its allocations take.
//!
//! An H100 hands out pages of 2 MiB. Allocations of up to half a page share one, in steps of 512
//! bytes. The default GPU counts bytes, so that a test can fill it exactly.

use crate::settings::SETTINGS;

const PAGE: u64 = 2 << 20;
const STEP: u64 = 512;

/// What one allocation takes.
#[derive(Clone, Copy)]
pub(crate) enum Charge {
    Whole(u64),
    Shared { page: usize, bytes: u64 },
}

#[derive(Default)]
pub(crate) struct Pages {
    pub(crate) used: u64,
    /// The bytes in use of each shared page. A page with none has gone back to the device.
    shared: Vec<u64>,
}

/// The alignment of an allocation of `len` bytes.
pub(crate) fn alignment(len: u64) -> u64 {
    match SETTINGS.is_h100 {
        true if len > PAGE / 2 => PAGE,
        true => STEP,
        false => 256,
    }
}

impl Pages {
    /// `None` if the device is full.
    pub(crate) fn take(&mut self, len: u64) -> Option<Charge> {
        if !SETTINGS.is_h100 || len == 0 || len > PAGE / 2 {
            let bytes = if SETTINGS.is_h100 { len.next_multiple_of(PAGE) } else { len };
            return self.charge(bytes).map(|()| Charge::Whole(bytes));
        }
        let bytes = len.next_multiple_of(STEP);
        let page = match self.shared.iter().rposition(|&used| used > 0 && used + bytes <= PAGE) {
            Some(page) => page,
            None => {
                self.charge(PAGE)?;
                self.shared.iter().position(|&used| used == 0).unwrap_or_else(|| {
                    self.shared.push(0);
                    self.shared.len() - 1
                })
            }
        };
        self.shared[page] += bytes;
        Some(Charge::Shared { page, bytes })
    }

    fn charge(&mut self, bytes: u64) -> Option<()> {
        self.used = self.used.checked_add(bytes).filter(|&sum| sum <= SETTINGS.memory)?;
        Some(())
    }

    pub(crate) fn give_back(&mut self, charge: Charge) {
        self.used -= match charge {
            Charge::Whole(bytes) => bytes,
            Charge::Shared { page, bytes } => {
                self.shared[page] -= bytes;
                if self.shared[page] == 0 { PAGE } else { 0 }
            }
        };
    }
}
