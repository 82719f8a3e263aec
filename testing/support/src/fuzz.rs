//! Seeded random cases. `FUZZ_SECONDS` keeps them coming for that long.

use std::panic::{self, RefUnwindSafe};
use std::time::{Duration, Instant};

/// The SplitMix64 generator of random numbers. The field is its seed.
pub struct Random(pub u64);

impl Random {
    /// Any 64 bits.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number from zero to `limit - 1`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    /// One of `choices`.
    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

/// Runs `case` with at least `cases` seeds, and names the first on which it panics.
pub fn fuzz(cases: u64, case: impl Fn(&mut Random) + RefUnwindSafe) {
    let seconds = std::env::var("FUZZ_SECONDS").map_or(0, |text| text.parse().expect("seconds"));
    let end = Instant::now() + Duration::from_secs(seconds);
    let seeds = (0..).take_while(|&seed| seed < cases || Instant::now() < end);
    let run = |&seed: &u64| {
        assert!(panic::catch_unwind(|| case(&mut Random(seed))).is_ok(), "seed {seed} fails");
    };
    println!("{} cases", seeds.inspect(run).count());
}
