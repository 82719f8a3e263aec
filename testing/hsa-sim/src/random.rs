//! The seeded choices among the orders that HSA allows.

use std::time::{Duration, Instant};

use crate::config::CONFIG;

/// SplitMix64. Seed 0 makes every choice the plain one: first, at once, never early.
pub(crate) struct Random(Option<u64>);

impl Random {
    /// One of the independent sequences of the configured seed.
    pub(crate) fn new(sequence: u64) -> Self {
        Self((CONFIG.seed != 0).then_some(CONFIG.seed ^ sequence.rotate_right(8)))
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        let Some(state) = &mut self.0 else { return 0 };
        *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ (mixed >> 31)) as usize % bound
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 1
    }

    /// Until when to hold an operation back, so that a missing wait or dependency shows.
    pub(crate) fn hold(&mut self) -> Option<Instant> {
        self.one_in(4).then(|| Instant::now() + Duration::from_micros(self.below(200) as u64))
    }
}
