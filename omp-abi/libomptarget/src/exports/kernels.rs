//! The entry points for `target` regions. If one returns anything but zero, the program runs the
//! region on the host.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr;

use offramp_omp::observe::{Activity, Site};
use offramp_omp_abi::{Ident, KernelArgs, Mapper, RawMaps};

use crate::construct::run_construct;
use crate::state::PROCESS;

const RAN_ON_DEVICE: c_int = 0;
const RUN_ON_HOST: c_int = -1;
/// The teams and threads of a region that has no `teams` construct.
const NO_TEAMS: [c_int; 2] = [-1, 0];

thread_local! {
    /// The loop's trip count for this thread's next region. Before `KernelArgs`, compilers passed
    /// it in a call of its own.
    static TRIP_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// Runs a target region. `region` is the host address that identifies its kernel.
///
/// # Safety
/// `at` is null or the compiler's location, and `arguments` is the compiler's structure.
#[inline]
unsafe fn target_region(
    at: *const Ident,
    device: i64,
    [teams, threads]: [c_int; 2],
    region: usize,
    arguments: *const KernelArgs,
) -> c_int {
    // SAFETY: `at` and `arguments` are the compiler's, so the map list matches the kernel's
    // parameters. The program keeps the memory that it maps valid until the region has finished.
    unsafe {
        let mut site = Site::new(Activity::Target, Ident::source(at));
        let (request, nowait) = match KernelArgs::request(arguments, teams, threads) {
            Ok(decoded) => decoded,
            Err(error) => {
                if let Some(device) = PROCESS.construct_device(device, &site) {
                    PROCESS.construct_failed(device, &site, &error, false);
                }
                return RUN_ON_HOST;
            }
        };
        site.nowait = nowait;
        let maps = KernelArgs::maps(arguments);
        let ran = run_construct(site, device, maps, |construct| construct.launch(region, &request));
        if ran { RAN_ON_DEVICE } else { RUN_ON_HOST }
    }
}

export! {
    /// The `nowait` form also gets dependences, but the compiler's task has waited for them.
    fn __tgt_target_kernel | __tgt_target_kernel_nowait(
        at: *const Ident, device: i64, teams: c_int, threads: c_int,
        region: usize, arguments: *const KernelArgs,
    ) -> c_int {
        // SAFETY: the location, the arguments and their arrays are the compiler's.
        unsafe { target_region(at, device, [teams, threads], region, arguments) }
    }

    fn __kmpc_push_target_tripcount(_device: i64, trip_count: u64) {
        TRIP_COUNT.set(trip_count);
    }

    fn __kmpc_push_target_tripcount_mapper(_at: *const Ident, _device: i64, trip_count: u64) {
        TRIP_COUNT.set(trip_count);
    }
}

/// Defines the entry points from before `KernelArgs`. Each has a plain form, and a form with a
/// location and mappers.
macro_rules! legacy_calls {
    ($($plain:ident, $with_mappers:ident: ($($shape:ident),*) => $size:expr;)*) => {$(export! {
        fn $plain(
            device: i64, region: usize, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
            $($shape: c_int,)*
        ) -> c_int {
            let maps = RawMaps { bases, begins, sizes, types, names: ptr::null(), mappers: ptr::null() };
            let arguments = KernelArgs::legacy(count, maps, TRIP_COUNT.take());
            // SAFETY: the location, the arguments and their arrays are the compiler's.
            unsafe { target_region(ptr::null(), device, $size, region, &arguments) }
        }

        fn $with_mappers(
            at: *const Ident, device: i64, region: usize, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
            names: *const *const c_char, mappers: *const Option<Mapper>,
            $($shape: c_int,)*
        ) -> c_int {
            let maps = RawMaps { bases, begins, sizes, types, names, mappers };
            let arguments = KernelArgs::legacy(count, maps, TRIP_COUNT.take());
            // SAFETY: the location, the arguments and their arrays are the compiler's.
            unsafe { target_region(at, device, $size, region, &arguments) }
        }
    })*};
}

legacy_calls! {
    __tgt_target, __tgt_target_mapper: () => NO_TEAMS;
    __tgt_target_nowait, __tgt_target_nowait_mapper: () => NO_TEAMS;
    __tgt_target_teams, __tgt_target_teams_mapper: (teams, threads) => [teams, threads];
    __tgt_target_teams_nowait, __tgt_target_teams_nowait_mapper: (teams, threads) => [teams, threads];
}
