//! Nothing hangs, and the error says what failed.

use std::thread;
use std::time::Duration;

use offramp_core::ErrorKind::DeviceFault;
use offramp_core::Result;
use offramp_core::hal::Launch;
use offramp_core::image::Image;
use offramp_core::stream::Piece;

use crate::fixture::{Fixture, assert_fails, env_number, image, launch, simulate};

const ONE_SMALL_QUEUE: &str =
    "LIBOMPTARGET_AMDGPU_NUM_HSA_QUEUES=1 LIBOMPTARGET_AMDGPU_HSA_QUEUE_SIZE=64";

/// Lets the kernel `trap_later` trap while `blocked` runs.
fn assert_freed_by_trap<T>(fixture: &Fixture, blocked: impl FnOnce() -> Result<T>) {
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(100));
            fixture.set(0, 1);
        });
        assert_fails(blocked(), DeviceFault, "kernel trap_later trapped");
    });
}

#[test]
fn a_trap_names_its_kernel_and_frees_a_producer_from_a_full_queue() {
    simulate(&[ONE_SMALL_QUEUE], || {
        let fixture = Fixture::new();
        let other = Fixture::start(1).unwrap();
        let trap_later = fixture.kernel("trap_later");
        let add = fixture.kernel("add");
        let mut stream = fixture.stream();
        launch(&mut *stream, &*add, &[fixture.shared + 8, 1]).unwrap();
        launch(&mut *stream, &*trap_later, &[fixture.shared]).unwrap();
        assert_freed_by_trap(&fixture, || {
            (0..200).try_for_each(|_| launch(&mut *stream, &*add, &[fixture.shared + 8, 1]))
        });
        assert_fails(stream.synchronize(), DeviceFault, "kernel trap_later trapped");
        assert_eq!(fixture.words()[1], 1);
        let words = other.run(&Launch::new(&*other.kernel("add"), &[other.shared, 3], 1, 1));
        assert_eq!(words.unwrap()[0], 3);
    });
}

#[test]
fn a_trap_frees_a_producer_from_the_copies_behind_it() {
    let runs = ["UP=1", "DOWN=1", "WITHIN=8", "DOWN=4 WITHIN=8"];
    let runs = runs.map(|copies| format!("HSA_ENABLE_SDMA=0 {copies}"));
    simulate(&[&runs[..], &["WITHIN=1048576".into()]].concat(), || {
        let fixture = Fixture::new();
        let trap_later = fixture.kernel("trap_later");
        let mut stream = fixture.stream();
        let device = fixture.context.allocate(2 << 20, 8).unwrap().address();
        let piece = [Piece::new((fixture.shared + 8) as _, device, 8)];
        let times = |name| 0..env_number(name).unwrap_or(0);
        launch(&mut *stream, &*trap_later, &[fixture.shared]).unwrap();
        // SAFETY: the ranges outlive the stream.
        let round = |_| unsafe {
            times("UP").try_for_each(|_| stream.upload(&piece))?;
            times("DOWN").try_for_each(|_| stream.download(&piece))?;
            env_number("WITHIN")
                .map_or(Ok(()), |size| stream.copy(device + size, device, size as usize))
        };
        assert_freed_by_trap(&fixture, || (0..100).try_for_each(round));
    });
}

#[test]
fn a_trap_frees_a_load_from_the_copy_before_it() {
    simulate(&[""], || {
        let fixture = Fixture::new();
        let image = image();
        let trap_later = fixture.kernel("trap_later");
        let mut stream = fixture.stream();
        let device = fixture.context.allocate(2 << 20, 8).unwrap().address();
        launch(&mut *stream, &*trap_later, &[fixture.shared]).unwrap();
        // SAFETY: the range outlives the stream.
        unsafe { stream.copy(device + (1 << 20), device, 1 << 20) }.unwrap();
        // SAFETY: the image is the test's own, and its constructors are sound.
        assert_freed_by_trap(&fixture, || unsafe {
            fixture.context.device().load(&Image::parse(&image)?)
        });
    });
}

#[test]
fn a_memory_fault_names_its_kernel_and_address() {
    simulate(&[""], || {
        let fixture = Fixture::new();
        let other = Fixture::start(1).unwrap();
        let faulted = fixture.run(&Launch::new(&*fixture.kernel("add"), &[0x5000, 1], 1, 1));
        assert_fails(faulted, DeviceFault, "kernel add made a memory fault at 0x5000");
        assert_fails(other.context.allocate(8, 8), DeviceFault, "another GPU");
    });
}

#[test]
fn a_wild_pointer_is_a_memory_fault_of_one_gpu() {
    simulate(&[""], || {
        let fixture = Fixture::new();
        let other = Fixture::start(1).unwrap();
        let faulted = fixture.run(&Launch::new(&*fixture.kernel("add"), &[0xbad << 52, 1], 1, 1));
        assert_fails(faulted, DeviceFault, "kernel add made a memory fault beyond");
        assert!(other.context.allocate(8, 8).is_ok());
    });
}

/// The stream that is waited for has no part in the copy, and nobody asks the one that has.
#[test]
fn a_failed_copy_wakes_a_stream_that_only_shares_its_queue() {
    let runs = ["", "POLL=1"].map(|how| format!("{ONE_SMALL_QUEUE} OFFRAMP_SIM_FAIL_COPY=1 {how}"));
    simulate(&runs, || {
        let fixture = Fixture::new();
        let gate = fixture.kernel("await");
        let add = fixture.kernel("add");
        let mut copier = fixture.stream();
        let mut bystander = fixture.stream();
        let device = fixture.context.allocate(8, 8).unwrap().address();
        launch(&mut *copier, &*gate, &[fixture.shared]).unwrap();
        // SAFETY: both ranges outlive the stream.
        unsafe { copier.upload(&[Piece::new((fixture.shared + 8) as _, device, 8)]) }.unwrap();
        launch(&mut *copier, &*add, &[device, 1]).unwrap();
        launch(&mut *bystander, &*add, &[fixture.shared + 16, 1]).unwrap();
        fixture.set(0, 1);
        let mut wait = || {
            while env_number("POLL").is_some() && !bystander.poll()? {}
            bystander.synchronize()
        };
        assert_fails(wait(), DeviceFault, "a copy of 8 bytes failed");
    });
}

fn start_copy_and_launch() -> Result<()> {
    let fixture = Fixture::start(0)?;
    let mut value = 4u64;
    let add = fixture.module.kernel("add")?;
    let device = fixture.context.allocate(8, 8)?;
    let piece = Piece::new((&raw mut value).cast(), device.address(), 8);
    let mut stream = fixture.context.stream()?;
    // SAFETY: the value and the allocation outlive the stream's work.
    let submitted = unsafe {
        (stream.upload(&[piece]))
            .and_then(|()| launch(&mut *stream, &*add, &[device.address(), 3]))
            .and_then(|()| stream.download(&[piece]))
    };
    stream.synchronize()?;
    // SAFETY: the stream has finished.
    unsafe { fixture.context.release(device) };
    submitted.map(|()| assert_eq!(value, 7))
}

#[test]
fn any_call_may_fail_and_nothing_is_left_behind() {
    let body = || match (start_copy_and_launch(), env_number("OFFRAMP_SIM_FAIL")) {
        // The pools ask again for memory that was refused.
        (Ok(()), _) => {}
        (Err(error), Some(_)) => assert!(error.call().is_some_and(|it| it.starts_with("hsa_"))),
        (Err(error), None) => panic!("{error}"),
    };
    let few_signals = "LIBOMPTARGET_AMDGPU_NUM_INITIAL_HSA_SIGNALS=1";
    let Some(whole) = simulate(&[few_signals], body) else { return };
    let calls = 1..=whole[0]["fallible"];
    let runs: Vec<_> = calls.map(|call| format!("{few_signals} OFFRAMP_SIM_FAIL={call}")).collect();
    for (call, counts) in whole.iter().chain(&simulate(&runs, || {}).unwrap()).enumerate() {
        let mut left = counts.iter().filter(|(name, _)| name.starts_with("live_")).peekable();
        assert!(left.peek().is_some() || call == 1, "{counts:?}");
        // The one queue is kept for the device's next start.
        let is_kept = |(name, &count): (&String, _)| count <= u64::from(name == "live_queues");
        assert!(left.all(is_kept), "call {call}: {counts:?}");
    }
}
