//! `offramp-core`'s safe layer, over the back end.

use offramp_core::typed::{Buffer, Module};

use crate::fixture::Fixture;
use crate::memory::{Random, transformed};
use crate::report::{CheckResult, ensure_equal};

/// One stream runs a kernel on part of a buffer, and another waits for it and fetches the whole.
pub(super) fn round_trip(fixture: &Fixture<'_>) -> CheckResult {
    const COUNT: usize = 3000;
    let context = fixture.context;
    let words = Random(13).words(COUNT);
    // SAFETY: the suite's caller vouches for the images.
    let kernel = unsafe { Module::load(context, &[fixture.image.bytes()]) }?.kernel("transform")?;
    let from = Buffer::from_slice(context, &words)?;
    let to = Buffer::zeroed(context, COUNT + 2)?;
    let mut result = vec![1u64; COUNT + 2];
    context.scope(|first| {
        let arguments = (to.slice(1..COUNT + 1)?, &from, COUNT, 7u64);
        // SAFETY: the kernel takes these four, and touches `COUNT` words of each buffer.
        unsafe { first.launch(&kernel, kernel.grid_for(COUNT), arguments) }?;
        let launched = first.signal()?;
        context.scope(|second| {
            second.wait_for(&launched)?;
            second.download(&mut result, &to).map(drop)
        })
    })?;
    let inside = words.iter().map(|&word| transformed(word, 7));
    ensure_equal(
        "the result",
        &result,
        &[0].into_iter().chain(inside).chain([0]).collect::<Vec<_>>(),
    )
}
