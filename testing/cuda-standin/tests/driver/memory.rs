//! Rules about memory and contexts.

use crate::cuda::*;
use crate::process::{Ending::*, expect};

#[test]
fn the_host_cannot_touch_device_memory() {
    expect(Segfaults, || {
        open(0);
        Pinned(allocate(4)).get();
    });
}

#[test]
fn fresh_memory_is_poisoned() {
    expect(Quiet, || {
        open(0);
        assert_eq!(read::<u32>(allocate(8), 2), [POISON; 2]);
        assert_eq!(Pinned(get(|address| cuMemAllocHost_v2(address, 4))).get(), POISON);
    });
}

#[test]
fn copies_are_checked() {
    let bytes = [0u8; 32];
    let upload = |to, len| cuMemcpyHtoDAsync_v2(to, bytes.as_ptr() as u64, len, 0);
    expect(Complains("overrun the 16 bytes"), || {
        open(0);
        let buffer = allocate(16);
        ok(upload(buffer + 1, 15));
        assert_eq!(upload(buffer + 1, 16), INVALID_VALUE);
        assert_eq!(cuMemsetD32Async(buffer, 0, 5, 0), INVALID_VALUE);
    });
    expect(Complains("was freed"), || {
        open(0);
        let buffer = allocate(16);
        ok(cuMemFree_v2(buffer));
        assert_ne!(allocate(16), buffer);
        assert_eq!(upload(buffer, 1), INVALID_VALUE);
    });
    expect(Complains("not a host pointer"), || {
        open(0);
        assert_eq!(cuMemcpyHtoDAsync_v2(allocate(4), allocate(4), 4, 0), INVALID_VALUE);
    });
}

#[test]
fn a_2d_copy_moves_only_its_rows() {
    expect(Complains("overrun"), || {
        open(0);
        let (source, buffer) = ([1u8, 2, 3, 4, 5, 6], allocate(8));
        let from = source.as_ptr() as u64;
        let request = |rows| [1, 0, 1, from, 0, 0, 3, 0, 0, 2, 0, buffer, 0, 4, 2, rows];
        ok(cuMemcpy2DAsync_v2(&request(2), 0));
        assert_eq!(read::<u8>(buffer, 8), [2, 3, 0xA5, 0xA5, 5, 6, 0xA5, 0xA5]);
        assert_eq!(cuMemcpy2DAsync_v2(&request(3), 0), INVALID_VALUE);
    });
}

#[test]
fn a_2d_copy_within_a_device_may_refuse_a_pitch() {
    expect(Quiet, || {
        open(0);
        let (to, from) = (allocate(16), allocate(16));
        let request = |pitch| [0, 0, 2, 0, from, 0, 8, 0, 0, 2, 0, to, 0, pitch, 2, 2];
        assert_eq!([8, 3].map(|pitch| cuMemcpy2DAsync_v2(&request(pitch), 0)), [0, INVALID_VALUE]);
    });
}

#[test]
fn a_kernel_cannot_use_the_hosts_address_of_write_combined_memory() {
    expect(Complains("write-combined"), || {
        open(0);
        let host = get(|address| cuMemHostAlloc(address, 4, WRITE_COMBINED));
        assert_eq!(Kernel::new(STORE_SEVEN).run(ONE_THREAD, host), ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_bad_free_aborts() {
    expect(Aborts("freed twice"), || {
        open(0);
        let buffer = allocate(4);
        ok(cuMemFree_v2(buffer));
        cuMemFree_v2(buffer);
    });
    expect(Aborts("in Pinned memory"), || {
        open(0);
        cuMemFree_v2(Pinned::new().0);
    });
}

#[test]
fn a_free_waits_for_queued_kernels() {
    expect(Quiet, || {
        open(0);
        let (stream, kernel, result) = (new_stream(), Kernel::new(STORE_SEVEN), Pinned::new());
        let (gate, buffer) = (Pinned::gate(stream), allocate(4));
        ok(kernel.launch(ONE_THREAD, stream, result.0));
        std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            gate.set(1);
        });
        ok(cuMemFree_v2(buffer));
        assert_eq!(result.get(), 7);
    });
}

#[test]
fn freeing_what_queued_work_uses_aborts() {
    expect(Aborts("queued work still uses"), || {
        open(0);
        let (stream, staging) = (new_stream(), Pinned::new());
        Pinned::gate(stream);
        ok(cuMemcpyAsync(allocate(4), staging.0, 4, stream));
        cuMemFreeHost(staging.0);
    });
    expect(Aborts("kernels is still queued"), || {
        open(0);
        let (stream, kernel) = (new_stream(), Kernel::new(""));
        Pinned::gate(stream);
        ok(kernel.launch(ONE_THREAD, stream, 0));
        cuModuleUnload(kernel.module);
    });
}

#[test]
fn kernels_reach_host_memory_only_while_it_is_registered() {
    expect(Complains("freed or unregistered"), || {
        open(0);
        let (word, kernel) =
            (Pinned(Box::into_raw(Box::new(0u32)) as u64), Kernel::new(STORE_SEVEN));
        ok(cuMemHostRegister_v2(word.0, 4, 0));
        assert_eq!(cuMemHostRegister_v2(word.0 + 2, 2, 0), 712);
        ok(kernel.run(ONE_THREAD, word.0));
        assert_eq!(word.get(), 7);
        ok(cuMemHostUnregister(word.0));
        assert_eq!(cuMemHostUnregister(word.0), 713);
        assert_eq!(kernel.run(ONE_THREAD, word.0), ILLEGAL_ADDRESS);
    });
}

#[test]
fn kernels_reach_another_device_only_with_peer_access() {
    expect(Complains("no peer access"), || {
        let (first, on_first) = (open(0), allocate(4));
        let (_, on_second) = (open(1), allocate(4));
        ok(cuCtxEnablePeerAccess(first, 0));
        assert_eq!(cuCtxEnablePeerAccess(first, 0), 704);
        ok(Kernel::new(STORE_SEVEN).run(ONE_THREAD, on_first));
        open(0);
        assert_eq!(read::<u32>(on_first, 1), [7]);
        assert_eq!(Kernel::new(STORE_SEVEN).run(ONE_THREAD, on_second), ILLEGAL_ADDRESS);
    });
}

#[test]
fn calls_need_the_right_context() {
    expect(Complains("cuInit has not succeeded"), || assert_eq!(cuDeviceGetCount(&mut 0), 3));
    expect(Complains("no current context"), || {
        open(0);
        assert_eq!(
            std::thread::spawn(|| cuMemAlloc_v2(&mut 0, 4)).join().unwrap(),
            INVALID_CONTEXT
        );
    });
    expect(Complains("device 1's context is current"), || {
        let (first, stream, buffer) = (open(0), new_stream(), allocate(4));
        open(1);
        ok(cuCtxPushCurrent_v2(first));
        ok(cuMemsetD32Async(buffer, 0, 1, stream));
        assert_eq!(get(|context| cuCtxPopCurrent_v2(context)), first);
        assert_eq!(cuMemsetD32Async(buffer, 0, 1, stream), INVALID_CONTEXT);
    });
    expect(Complains("context was released"), || {
        let (_, stream) = (open(0), new_stream());
        ok(cuDevicePrimaryCtxRelease_v2(0));
        open(0);
        assert_eq!(cuStreamQuery(stream), 709);
    });
}
