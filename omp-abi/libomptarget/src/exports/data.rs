//! `target data`, `enter data`, `exit data` and `update`, and the calls that mappers make.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use offramp_omp::MapList;
use offramp_omp::observe::{Activity, Site};
use offramp_omp_abi::{Ident, Mapper, RawMaps, push_component};

use crate::construct::run_construct;

/// # Safety
/// The arguments are the compiler's.
unsafe fn data_construct(
    activity: Activity,
    nowait: bool,
    at: *const Ident,
    device: i64,
    count: c_int,
    maps: RawMaps,
) {
    let count = count.max(0) as usize;
    // SAFETY: the caller's promise.
    unsafe {
        let mut site = Site::new(activity, Ident::source(at));
        site.nowait = nowait;
        run_construct(site, device, (maps, count), |construct| match activity {
            Activity::Enter => construct.enter().and_then(|()| {
                if !construct.returned().is_empty() {
                    // If the host has to take over, the program must still have its own addresses.
                    construct.finish()?;
                    maps.write_device_addresses(count, construct.returned().iter().copied());
                }
                Ok(())
            }),
            Activity::Exit => construct.exit(),
            _ => construct.update(),
        });
    }
}

/// The `nowait` forms may be passed dependences too, or from clang 16 may not. They are never read:
/// the compiler has already made a task that waits for them.
macro_rules! data_calls {
    ($($activity:ident, $nowait:literal: $plain:ident, $with_mappers:ident;)*) => {$(export! {
        fn $plain(
            device: i64, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
        ) {
            let maps = RawMaps { bases, begins, sizes, types, names: ptr::null(), mappers: ptr::null() };
            // SAFETY: the compiler's arguments. No task is known to surround this older call.
            unsafe { data_construct(Activity::$activity, false, ptr::null(), device, count, maps) }
        }

        fn $with_mappers(
            at: *const Ident, device: i64, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
            names: *const *const c_char, mappers: *const Option<Mapper>,
        ) {
            let maps = RawMaps { bases, begins, sizes, types, names, mappers };
            // SAFETY: the compiler's arguments.
            unsafe { data_construct(Activity::$activity, $nowait, at, device, count, maps) }
        }
    })*};
}

data_calls! {
    Enter, false: __tgt_target_data_begin, __tgt_target_data_begin_mapper;
    Enter, true: __tgt_target_data_begin_nowait, __tgt_target_data_begin_nowait_mapper;
    Exit, false: __tgt_target_data_end, __tgt_target_data_end_mapper;
    Exit, true: __tgt_target_data_end_nowait, __tgt_target_data_end_nowait_mapper;
    Update, false: __tgt_target_data_update, __tgt_target_data_update_mapper;
    Update, true: __tgt_target_data_update_nowait, __tgt_target_data_update_nowait_mapper;
}

export! {
    fn __tgt_mapper_num_components(handle: *mut c_void) -> i64 {
        // SAFETY: a mapper passes back the list that it was given.
        unsafe { (*handle.cast::<MapList>()).items().len() as i64 }
    }

    fn __tgt_push_mapper_component(
        handle: *mut c_void, base: usize, begin: usize, size: i64, bits: u64, name: *const c_char,
    ) {
        // SAFETY: as above.
        unsafe { push_component(handle, base, begin, size, bits, name) }
    }
}
