//! `target data`, `enter data`, `exit data` and `update`, and the calls that mappers make.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use offramp_omp::MapList;
use offramp_omp::observe::{Activity, Site};
use offramp_omp_abi::{Ident, Mapper, RawMaps, push_component};

use crate::construct::run_construct;

/// Runs a data construct. If it cannot run on a device, there is nothing for the host to do.
///
/// # Safety
/// `at` is null or the compiler's location, and `maps` are the compiler's arrays of `count` items.
unsafe fn data_construct(
    activity: Activity,
    nowait: bool,
    at: *const Ident,
    device: i64,
    count: c_int,
    maps: RawMaps,
) {
    let count = count.max(0) as usize;
    // SAFETY: `at` and `maps` are the compiler's. The program keeps the memory that it maps valid
    // until the construct has finished.
    unsafe {
        let mut site = Site::new(activity, Ident::source(at));
        site.nowait = nowait;
        run_construct(site, device, (maps, count), |construct| match activity {
            Activity::Enter => construct.enter().and_then(|()| {
                if !construct.returned().is_empty() {
                    // `use_device_ptr` and `use_device_addr` overwrite the program's addresses.
                    // Finish first, so that they are intact if the construct falls back to the
                    // host.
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

/// Defines each data entry point twice: the older form, and the form with a location and mappers.
///
/// Some compilers pass dependences to the `nowait` forms, as further arguments. They are never
/// read, because the compiler has already made a task that waits for them.
macro_rules! data_calls {
    ($($activity:ident, $nowait:literal: $plain:ident, $with_mappers:ident;)*) => {$(export! {
        fn $plain(
            device: i64, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
        ) {
            let maps = RawMaps { bases, begins, sizes, types, names: ptr::null(), mappers: ptr::null() };
            // This older call may not be inside a task, so it never counts as `nowait`.
            // SAFETY: the compiler passes arrays of `count` items.
            unsafe { data_construct(Activity::$activity, false, ptr::null(), device, count, maps) }
        }

        fn $with_mappers(
            at: *const Ident, device: i64, count: c_int,
            bases: *mut usize, begins: *const usize, sizes: *const i64, types: *const u64,
            names: *const *const c_char, mappers: *const Option<Mapper>,
        ) {
            let maps = RawMaps { bases, begins, sizes, types, names, mappers };
            // SAFETY: the compiler passes its location, and arrays of `count` items.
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
        // SAFETY: a mapper passes back the handle that it was given, which is a `MapList`.
        unsafe { (*handle.cast::<MapList>()).items().len() as i64 }
    }

    fn __tgt_push_mapper_component(
        handle: *mut c_void, base: usize, begin: usize, size: i64, bits: u64, name: *const c_char,
    ) {
        // SAFETY: a mapper passes back its handle, and a name that is null or the compiler's.
        unsafe { push_component(handle, base, begin, size, bits, name) }
    }
}
