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
    let _call = PROCESS.enter(if site.nowait { Caller::DeferredTask } else { Caller::Program });
    let Some(device) = PROCESS.construct_device(device, &site) else { return false };
    let mut construct = match device.construct(site) {
        Ok(construct) => construct,
        Err(error) => {
            PROCESS.construct_failed(device, &site, &error, false);
            return false;
        }
    };
    // SAFETY: the caller passes the compiler's arrays, which have `count` items.
    let started =
        unsafe { maps.decode(count, construct.list()) }.and_then(|()| start(&mut construct));
    let finished = started.and_then(|()| match site.nowait {
        true => nowait::finish_unless_slow(&mut construct),
        false => construct.finish().map(|()| None),
    });
    match finished {
        Ok(None) => {}
        // SAFETY: `finish_unless_slow` has just returned the task, which this thread still runs.
        Ok(Some(task)) => unsafe { nowait::suspend(task, device, construct) },
        Err(error) => {
            let has_launched = construct.has_launched();
            drop(construct);
            PROCESS.construct_failed(device, &site, &error, has_launched);
            return false;
        }
    }
    true
}
