//! The steps that every construct takes, whichever entry point it came through.

use offramp_core::Result;
use offramp_omp::Construct;
use offramp_omp::observe::Site;
use offramp_omp_abi::RawMaps;
use offramp_omp_process::Caller;

use crate::nowait;
use crate::state::PROCESS;

/// Runs a construct: picks the device, decodes the map list, calls `start`, and waits for the work.
/// `start` is the step that differs between constructs, such as the launch. A `nowait` construct
/// may be suspended instead of waited for.
///
/// Returns false if the construct did not run on a device. The program then runs it on the host.
///
/// # Safety
/// `maps` are the compiler's arrays, and have `count` items.
#[inline]
pub(crate) unsafe fn run_construct(
    site: Site,
    device: i64,
    (maps, count): (RawMaps, usize),
    start: impl FnOnce(&mut Construct<'static>) -> Result<()>,
) -> bool {
    let call = PROCESS.enter(if site.nowait { Caller::DeferredTask } else { Caller::Program });
    if site.nowait && PROCESS.leaves_out(&call) {
        return true;
    }
    let (mut previous, duties) = if site.nowait { nowait::inherit() } else { Default::default() };
    let started = PROCESS.construct_device(device, &site).and_then(|device| {
        // After a fault every call fails, so a failure of the regions before this one comes first.
        let not_begun = |error| {
            if let Some((device, previous)) = previous.take() {
                nowait::finish(device, previous, Default::default());
            }
            PROCESS.construct_failed(device, &site, &error, false);
        };
        let mut construct = device.construct(site).map_err(not_begun).ok()?;
        let steps = || {
            if let Some((_, previous)) = previous.take() {
                construct.follow(previous)?;
                if !maps.mappers.is_null() {
                    construct.finish_chain()?;
                }
            }
            let byte_offsets = || device.passes_byte_offsets(site.source);
            // SAFETY: the caller passes the compiler's arrays, which have `count` items.
            unsafe { maps.decode_with(count, construct.list(), byte_offsets) }?;
            start(&mut construct)?;
            if site.nowait { Ok(()) } else { construct.finish() }
        };
        let Err(error) = steps() else { return Some((device, construct)) };
        let error = construct.finish_chain().err().unwrap_or(error);
        let has_launched = construct.has_launched();
        // The construct may have learnt its line from its kernel.
        let site = *construct.site();
        drop(construct);
        PROCESS.construct_failed(device, &site, &error, has_launched);
        None
    });
    let ran = started.is_some();
    match (started, previous) {
        (Some((device, construct)), _) if site.nowait => {
            nowait::finish_later(device, construct, duties);
        }
        // The host may run this construct only after the region that it depends on.
        (None, Some((device, previous))) => nowait::finish(device, previous, duties),
        _ => {}
    }
    ran
}
