//! The `OFFRAMP_SIM_*` variables.

use crate::cuda::*;
use crate::process::{Ending::*, expect_with};

#[test]
fn the_chosen_call_fails_once() {
    expect_with(&[("OFFRAMP_SIM_FAIL", "4")], Complains("cuMemAlloc: failing call 4"), || {
        open(0);
        ok(cuMemFree_v2(allocate(4)));
        assert_eq!(cuMemAlloc_v2(&mut 0, 4), OUT_OF_MEMORY);
        allocate(4);
    });
}

#[test]
fn device_memory_is_limited() {
    expect_with(&[("OFFRAMP_SIM_MEMORY", " 1MiB ")], Quiet, || {
        open(0);
        let all = allocate(1 << 20);
        assert_eq!(cuMemAlloc_v2(&mut 0, 1), OUT_OF_MEMORY);
        assert_eq!(cuMemAlloc_v2(&mut 0, usize::MAX), OUT_OF_MEMORY);
        ok(cuMemFree_v2(all));
        allocate(1 << 20);
    });
}

#[test]
fn the_machine_can_be_varied() {
    expect_with(&[("OFFRAMP_SIM_DEVICES", "0")], Quiet, || assert_eq!(cuInit(0), 100));
    expect_with(&[("OFFRAMP_SIM_DEVICES", "3"), ("OFFRAMP_SIM_ARCH", "sm_86")], Quiet, || {
        open(2);
        assert_eq!(get(|count| cuDeviceGetCount(count)), 3);
        assert_eq!(
            [75, 76].map(|which| get(|value| cuDeviceGetAttribute(value, which, 2))),
            [8, 6]
        );
    });
    expect_with(&[("OFFRAMP_SIM_SEED", "many")], Aborts("OFFRAMP_SIM_SEED is `many`"), || {
        _ = cuInit(0)
    });
}

#[test]
fn counts_include_the_work_of_exit_handlers() {
    extern "C" fn at_exit() {
        let buffer = allocate(4);
        ok(Kernel::new(STORE_SEVEN).launch(ONE_THREAD, 0, buffer));
        assert_eq!(read::<u32>(buffer, 1), [7]);
        ok(cuMemFree_v2(buffer));
    }
    let counts = "launches 1\ngraph_launches 0\ncopies 1\nallocations 2\ncomplaints 0\n\
        live_allocations 1\nlive_bytes 100\nlive_streams 1\nlive_events 0\nlive_modules 1\n";
    expect_with(&[("OFFRAMP_SIM_COUNTS", "/dev/stdout")], Prints(counts), || {
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(at_exit) };
        open(0);
        allocate(100);
        new_stream();
    });
}
