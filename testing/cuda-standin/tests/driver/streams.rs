//! Work is really asynchronous, and only waits order it.

use crate::cuda::*;
use crate::process::{Ending::*, expect, expect_with};

#[test]
fn a_pinned_source_is_read_late_and_a_pageable_one_at_once() {
    expect(Quiet, || {
        open(0);
        let (stream, buffer, staging) = (new_stream(), allocate(8), Pinned::new());
        let pageable = Pinned(Box::into_raw(Box::new(1u32)) as u64);
        let gate = Pinned::gate(stream);
        staging.set(1);
        ok(cuMemcpyHtoDAsync_v2(buffer, staging.0, 4, stream));
        ok(cuMemcpyHtoDAsync_v2(buffer + 4, pageable.0, 4, stream));
        staging.set(2);
        pageable.set(2);
        assert_eq!(cuStreamQuery(stream), NOT_READY);
        gate.set(1);
        ok(cuStreamSynchronize(stream));
        assert_eq!(read::<u32>(buffer, 2), [2, 1]);
    });
}

/// How many of many copies miss a fill that was queued just before, on another stream.
fn stale_reads(waits: bool) -> usize {
    open(0);
    let (writer, reader, seen) = (new_stream(), new_stream(), Pinned::new());
    let (buffer, event) = (allocate(4), get(|event| cuEventCreate(event, 2)));
    let is_stale = |&round: &u32| {
        ok(cuMemsetD32Async(buffer, round, 1, writer));
        if waits {
            ok(cuEventRecord(event, writer));
            ok(cuStreamWaitEvent(reader, event, 0));
        }
        ok(cuMemcpyAsync(seen.0, buffer, 4, reader));
        ok(cuStreamSynchronize(reader));
        ok(cuStreamSynchronize(writer));
        seen.get() != round
    };
    (0..100).filter(is_stale).count()
}

#[test]
fn a_missing_wait_gives_wrong_data() {
    expect_with(&[("OFFRAMP_SIM_DELAY", "1000000")], Quiet, || assert_ne!(stale_reads(false), 0));
    expect(Quiet, || assert_eq!(stale_reads(true), 0));
}

#[test]
fn the_null_stream_waits_for_blocking_streams_only() {
    expect(Quiet, || {
        open(0);
        Pinned::gate(new_stream());
        ok(cuStreamQuery(0));
        let gate = Pinned::gate(get(|stream| cuStreamCreate(stream, 0)));
        assert_eq!(cuStreamQuery(0), NOT_READY);
        gate.set(1);
        ok(cuStreamSynchronize(0));
    });
}

#[test]
fn work_proceeds_while_the_host_only_polls_memory() {
    expect(Quiet, || {
        open(0);
        let (stream, word, after) = (new_stream(), Pinned::new(), Pinned::new());
        let handshake = Kernel::new(
            "st.volatile.u32 [%arg], 1;
            spin: ld.volatile.u32 %r0, [%arg]; setp.ne.u32 %p0, %r0, 2; @%p0 bra spin;",
        );
        ok(handshake.launch(ONE_THREAD, stream, word.0));
        ok(cuStreamWriteValue32_v2(stream, after.0, 3, 0));
        ok(cuStreamDestroy_v2(stream));
        word.poll_until(1);
        assert_eq!(after.get(), 0);
        word.set(2);
        after.poll_until(3);
    });
}

#[test]
fn events_complete_in_order() {
    expect(Complains("not timed"), || {
        open(0);
        let stream = new_stream();
        let [start, end, untimed] = [0, 0, 2].map(|flags| get(|event| cuEventCreate(event, flags)));
        ok(cuEventQuery(end));
        ok(cuEventRecord(start, stream));
        let gate = Pinned::gate(stream);
        ok(cuEventRecord(untimed, stream));
        ok(cuEventRecord(end, stream));
        assert_eq!(cuEventQuery(end), NOT_READY);
        assert_eq!(cuEventElapsedTime(&mut 0.0, start, end), NOT_READY);
        gate.set(1);
        ok(cuStreamSynchronize(stream));
        assert!(get(|time| cuEventElapsedTime(time, start, end)) > 0.0);
        assert_eq!(cuEventElapsedTime(&mut 0.0, start, untimed), 400);
    });
}

#[test]
fn a_dead_handle_aborts() {
    expect(Aborts("not a live stream"), || {
        let (_, stream) = (open(0), new_stream());
        ok(cuStreamDestroy_v2(stream));
        cuStreamQuery(stream);
    });
    expect(Aborts("not a live event"), || {
        let (_, event) = (open(0), get(|event| cuEventCreate(event, 0)));
        ok(cuEventDestroy_v2(event));
        cuEventDestroy_v2(event);
    });
    expect(Aborts("not a live function"), || {
        let (_, kernel) = (open(0), Kernel::new(""));
        ok(cuModuleUnload(kernel.module));
        kernel.launch(ONE_THREAD, 0, 0);
    });
}

#[test]
fn a_capture_forbids_unsafe_calls_unless_the_thread_is_relaxed() {
    expect(Complains("cuStreamQuery: a stream is being captured"), || {
        open(0);
        let (captured, other) = (new_stream(), new_stream());
        for (mut mode, query, end) in [(2, 0, 0), (0, 900, 901)] {
            ok(cuThreadExchangeStreamCaptureMode(&mut mode));
            ok(cuStreamBeginCapture_v2(captured, 0));
            assert_eq!((cuStreamQuery(other), cuStreamEndCapture(captured, &mut 0)), (query, end));
        }
    });
}
