//! Streams: when signals and buffers are reused, and what follows a failure.

use offramp_core::hal::{Address, MemoryKind};
use offramp_core::stream::Piece;
use offramp_core::{Context, ErrorKind, Result, Stream};
use offramp_testing_support::fuzz::Random;
use offramp_testing_support::mock::{MODELS, Mock, SHARED};

/// Device memory and the host bytes that go there and back. It is made before the streams that use
/// it, and so outlives their work.
struct Buffer<'a> {
    context: &'a Context,
    device: Address,
    sent: Vec<u8>,
    received: Vec<u8>,
}

impl<'a> Buffer<'a> {
    fn new(context: &'a Context, size: usize, seed: u64) -> Result<Self> {
        let mut sent = Random(seed).word().to_le_bytes()[..7].repeat(size.div_ceil(7));
        sent.truncate(size);
        let device = context.device().allocate(MemoryKind::Device, size)?;
        Ok(Self { context, device, sent, received: vec![0; size] })
    }

    fn send(&mut self, stream: &mut dyn Stream) -> Result<()> {
        // SAFETY: the buffer outlives the stream.
        unsafe {
            stream.upload(&[Piece::new(self.sent.as_mut_ptr(), self.device, self.sent.len())])
        }
    }

    fn receive(&mut self, stream: &mut dyn Stream) -> Result<()> {
        let piece = Piece::new(self.received.as_mut_ptr(), self.device, self.sent.len());
        // SAFETY: the buffer outlives the stream.
        unsafe { stream.download(&[piece]) }
    }

    fn is_back(&self) -> bool {
        self.received == self.sent
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this memory, and the streams that used it are gone.
        unsafe { self.context.device().free(MemoryKind::Device, self.device, self.sent.len()) }
            .unwrap();
    }
}

/// Sends buffers of every staging path on one stream, and receives them on another.
fn round_trip(context: &Context) -> Result<()> {
    let sizes = [8, 60_000, 60_000, 900_000, 3 << 20, 100];
    let make = |(seed, size)| Buffer::new(context, size, seed);
    let mut buffers = (0..).zip(sizes).map(make).collect::<Result<Vec<_>>>()?;
    let mut first = context.stream()?;
    let mut second = context.stream()?;
    buffers.iter_mut().try_for_each(|buffer| buffer.send(&mut *first))?;
    second.wait_for(&first.record()?)?;
    buffers.iter_mut().rev().try_for_each(|buffer| buffer.receive(&mut *second))?;
    second.synchronize()?;
    assert!(buffers.iter().all(Buffer::is_back));
    first.synchronize()
}

#[test]
fn warm_streams_make_no_signal_and_no_buffer() {
    for model in MODELS {
        let mock = Mock::default();
        let context = mock.context(model, &[]).unwrap();
        let mut buffers = [8, 100_000].map(|size| Buffer::new(&context, size, 1).unwrap());
        let mut round = || {
            let mut stream = context.stream().unwrap();
            buffers.iter_mut().for_each(|buffer| buffer.send(&mut *stream).unwrap());
            buffers.iter_mut().for_each(|buffer| buffer.receive(&mut *stream).unwrap());
            stream.synchronize().unwrap();
            let state = mock.state();
            (state.signals.len(), state.allocations)
        };
        let cold = round();
        assert!((0..50).all(|_| round() == cold), "{model:?}");
    }
}

#[test]
fn a_signal_is_not_reused_while_an_event_holds_it() {
    let mock = Mock::default();
    let context = mock.context(SHARED, &[]).unwrap();
    let mut buffer = Buffer::new(&context, 8, 1).unwrap();
    let mut stream = context.stream().unwrap();
    buffer.send(&mut *stream).unwrap();
    let event = stream.record().unwrap();
    stream.synchronize().unwrap();
    let before = mock.state().signals.clone();
    (0..20).for_each(|_| buffer.send(&mut *stream).unwrap());
    assert_eq!(before, [Some(1)]);
    assert_eq!(mock.state().signals[0], Some(1));
    assert!(event.poll().unwrap());
}

#[test]
fn an_event_of_another_device_is_waited_for_on_the_host() {
    let mocks = [Mock::default(), Mock::default()];
    let [near, far] = mocks.each_ref().map(|mock| mock.context(SHARED, &[]).unwrap());
    let mut buffer = Buffer::new(&far, 8, 1).unwrap();
    let mut producer = far.stream().unwrap();
    mocks[1].state().first_poll_is_pending = true;
    buffer.send(&mut *producer).unwrap();
    near.stream().unwrap().wait_for(&producer.record().unwrap()).unwrap();
    assert_eq!(mocks[0].state().signals, [None], "the other device's signal was submitted");
    // SAFETY: the mock's memory is the host's, and the upload has run.
    assert_eq!(unsafe { std::slice::from_raw_parts(buffer.device as *const u8, 8) }, buffer.sent);
}

/// The mock panics at a signal that is resubmitted or destroyed while a command needs it.
#[test]
fn signals_outlast_the_commands_of_every_stream() {
    for model in MODELS {
        let context = Mock::default().context(model, &[("OFFRAMP_STREAM_DEPTH", "1")]).unwrap();
        let mut buffers = [0, 1, 2, 3].map(|seed| Buffer::new(&context, 8, seed).unwrap());
        let mut streams = [(); 4].map(|()| context.stream().unwrap());
        let mut random = Random(1);
        for _ in 0..2000 {
            let one = random.below(4);
            let other = random.below(4);
            match random.below(8) {
                0 => streams[one].synchronize().unwrap(),
                1 => streams[one] = context.stream().unwrap(),
                2 | 3 => {
                    let event = streams[other].record().unwrap();
                    streams[one].wait_for(&event).unwrap();
                }
                _ => buffers[one].send(&mut *streams[one]).unwrap(),
            }
        }
        for (buffer, mut stream) in buffers.iter_mut().zip(streams) {
            buffer.send(&mut *stream).and_then(|()| buffer.receive(&mut *stream)).unwrap();
            drop(stream);
            assert!(buffer.is_back(), "{model:?}");
        }
    }
}

#[test]
fn staging_stays_within_its_limit() {
    // Each stream has a buffer outside the limit; these are cut from one slab.
    const OWN_BUFFERS: usize = 2 << 20;
    for model in MODELS {
        for limit in [0, 1 << 20] {
            let mock = Mock::default();
            let variables = [("OFFRAMP_STAGING_LIMIT", &*limit.to_string())];
            let context = mock.context(model, &variables).unwrap();
            assert_eq!(mock.state().peak_pinned, 0);
            round_trip(&context).unwrap();
            assert!(mock.state().peak_pinned <= limit + OWN_BUFFERS, "{model:?}, {limit}");
        }
    }
}

#[test]
fn a_prepared_context_pins_nothing_for_its_first_copy_and_little_for_later_ones() {
    for model in MODELS {
        let mock = Mock::default();
        let context = mock.context(model, &[]).unwrap();
        context.prepare_copies().unwrap();
        let prepared = mock.state().peak_pinned;
        let mut buffer = Buffer::new(&context, (16 << 20) + 77, 1).unwrap();
        let mut stream = context.stream().unwrap();
        buffer.send(&mut *stream).and_then(|()| stream.synchronize()).unwrap();
        // Only the slab of the streams' own small buffers may be new.
        let prepared = prepared + (2 << 20);
        assert!(mock.state().peak_pinned <= prepared, "{model:?}");
        for _ in 0..4 {
            buffer.receive(&mut *stream).and_then(|()| stream.synchronize()).unwrap();
        }
        assert!(buffer.is_back() && mock.state().peak_pinned <= prepared + (4 << 20), "{model:?}");
    }
}

#[test]
fn threads_that_copy_at_once_share_the_staging_memory() {
    const LIMIT: usize = 3 << 20;
    for model in MODELS {
        let mock = Mock::default();
        let context = mock.context(model, &[("OFFRAMP_STAGING_LIMIT", "3M")]).unwrap();
        let copy_back_and_forth = |seed: u64| {
            for size in [70_001, 900_000, (5 << 20) + 13] {
                let mut buffer = Buffer::new(&context, size, seed).unwrap();
                let mut stream = context.stream().unwrap();
                buffer.send(&mut *stream).and_then(|()| buffer.receive(&mut *stream)).unwrap();
                drop(stream);
                assert!(buffer.is_back(), "{model:?}, {size}");
            }
        };
        std::thread::scope(|scope| {
            (1..=8).for_each(|seed| _ = scope.spawn(move || copy_back_and_forth(seed)));
        });
        // The streams' own buffers are cut from slabs of 2 MiB, of which racing threads add a few.
        let state = mock.state();
        assert_eq!(state.held(MemoryKind::Pinned), state.peak_pinned, "{model:?}");
        assert!(state.peak_pinned <= LIMIT + 8 * (2 << 20), "{model:?}");
    }
}

#[test]
fn a_direct_download_is_not_overwritten_by_an_earlier_staged_one() {
    const SIZE: usize = 40_000;
    for model in MODELS {
        let context = Mock::default().context(model, &[]).unwrap();
        let mut buffers = [64, SIZE].map(|it| Buffer::new(&context, it, it as u64).unwrap());
        let host = context.device().allocate(MemoryKind::Pinned, SIZE).unwrap() as *mut u8;
        let mut stream = context.stream().unwrap();
        buffers.iter_mut().for_each(|buffer| buffer.send(&mut *stream).unwrap());
        let pieces = buffers.each_ref().map(|it| Piece::new(host, it.device, it.sent.len()));
        // SAFETY: `host` has room for either, and is read and freed after the work has finished.
        unsafe {
            stream.download(&pieces).and_then(|()| stream.synchronize()).unwrap();
            assert!(std::slice::from_raw_parts(host, SIZE) == buffers[1].sent, "{model:?}");
            context.device().free(MemoryKind::Pinned, host as Address, SIZE).unwrap();
        }
    }
}

#[test]
fn each_call_can_fail_and_the_context_goes_on() {
    for model in MODELS {
        for failing in 1.. {
            let mock = Mock::default();
            mock.state().failing_call = Some(failing);
            let context = mock.context(model, &[("OFFRAMP_COPY_THREADS", "1")]);
            let outcome = context.as_ref().map_err(Clone::clone).and_then(round_trip);
            if mock.state().calls < failing {
                assert!(outcome.is_ok() && failing > 30);
                break;
            }
            assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Driver));
            context.iter().for_each(|context| round_trip(context).unwrap());
            drop(context);
            assert!(mock.state().blocks.is_empty(), "{model:?} leaks after call {failing} fails");
        }
    }
}

#[test]
fn after_a_fault_nothing_is_delivered_and_buffers_in_use_stay() {
    for model in MODELS {
        let mock = Mock::default();
        let context = mock.context(model, &[]).unwrap();
        let mut buffer = Buffer::new(&context, 100_000, 1).unwrap();
        let mut stream = context.stream().unwrap();
        buffer.send(&mut *stream).and_then(|()| buffer.receive(&mut *stream)).unwrap();
        let event = stream.record().unwrap();
        mock.state().faulted = true;
        let later = [stream.synchronize(), stream.flush(), buffer.send(&mut *stream), event.wait()];
        assert!(later.iter().all(|it| it.as_ref().unwrap_err().kind() == ErrorKind::DeviceFault));
        drop(stream);
        assert!(buffer.received.iter().all(|&byte| byte == 0));
        drop(buffer);
        drop(context);
        assert!(mock.state().held(MemoryKind::Pinned) > 0);
    }
}
