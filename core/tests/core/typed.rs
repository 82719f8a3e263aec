//! The safe layer, on a device that runs its work as late as it may.

use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::slice;

use offramp_core::hal::{MemoryKind, QueueModel};
use offramp_core::image::{Machine, Target};
use offramp_core::typed::{Buffer, Grid, Kernel, Module};
use offramp_core::{Context, ErrorKind, Result, Settings};
use offramp_testing_support::mock::{self, Mock, SHARED};

const PTX: &[u8] = b".version 7.0\n.target sm_70\n";
const NEWER_PTX: &[u8] = b".version 8.7\n.target sm_120\n";

fn saxpy(words: &[u64]) {
    let &[count, a, x, y] = words else { panic!("saxpy was given {words:?}") };
    // SAFETY: each test passes two buffers of this many floats.
    let (x, y) = unsafe {
        let x = slice::from_raw_parts(x as *const f32, count as usize);
        (x, slice::from_raw_parts_mut(y as *mut f32, count as usize))
    };
    y.iter_mut().zip(x).for_each(|(y, x)| *y += f32::from_bits(a as u32) * x);
}

/// With no pool, the mock sees a buffer go as soon as it is dropped.
fn start(model: QueueModel) -> Result<(Mock, Context)> {
    let mock = Mock::default();
    let mut info = mock::info(model);
    info.target = Target::new(Machine::Nvptx, "sm_90");
    info.max_groups = [8, 1, 1];
    mock.state().kernel = Some(saxpy);
    let settings = Settings::parse([("OFFRAMP_POOL_LIMIT", "0")])?;
    let context = Context::new(mock.device(info), &settings)?;
    Ok((mock, context))
}

fn on_each_model(test: impl Fn(&Mock, &Context, &Kernel<'_>) -> Result<()>) -> Result<()> {
    for model in [QueueModel::Immediate, QueueModel::InOrder, SHARED] {
        let (mock, context) = start(model)?;
        // SAFETY: the image is the test's own, and its constructors are sound.
        test(&mock, &context, &unsafe { Module::load(&context, &[PTX]) }?.kernel("saxpy")?)?;
        assert_eq!(mock.state().held(MemoryKind::Device), 0, "a buffer leaked on {model:?}");
    }
    Ok(())
}

#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind) {
    assert_eq!(result.err().map(|error| error.kind()), Some(kind));
}

#[test]
fn a_kernel_gets_numbers_buffers_and_slices() -> Result<()> {
    on_each_model(|_, context, kernel| {
        let x = Buffer::from_slice(context, &[1.0f32, 2.0])?;
        let y = Buffer::from_slice(context, &[10.0f32, 20.0, 30.0, 40.0])?;
        context.scope(|stream| {
            // SAFETY: both have two floats.
            unsafe { stream.launch(kernel, kernel.grid_for(2), (2, -3.0f32, &x, y.slice(1..3)?)) }
        })?;
        assert_eq!(y.to_vec()?, [10.0, 17.0, 24.0, 40.0]);
        Ok(())
    })
}

#[test]
fn copies_touch_just_their_elements() -> Result<()> {
    on_each_model(|_, context, _| {
        let buffer = Buffer::zeroed(context, 7)?;
        let empty = Buffer::<u16>::zeroed(context, 0)?;
        context.scope(|stream| {
            stream.upload(buffer.slice(0..3)?, &[1u16, 2, 3])?;
            stream.copy(buffer.slice(3..6)?, buffer.slice(0..3)?)?;
            stream.copy(&empty, buffer.slice(7..7)?)?;
            stream.zero(buffer.slice(1..2)?)
        })?;
        assert_eq!(buffer.to_vec()?, [1, 0, 3, 1, 2, 3, 0]);
        assert_eq!(empty.to_vec()?, []);
        Ok(())
    })
}

#[test]
fn a_download_hands_its_memory_back_filled() -> Result<()> {
    on_each_model(|_, context, _| {
        let buffer = Buffer::from_slice(context, &[5u8, 6])?;
        let mut host = [0; 2];
        context.scope(|stream| {
            let host = stream.download(&mut host, &buffer)?.wait()?;
            host.reverse();
            stream.upload(&buffer, host)
        })?;
        assert_eq!(buffer.to_vec()?, [6, 5]);
        Ok(())
    })
}

#[test]
fn a_scope_waits_however_it_ends() -> Result<()> {
    let endings: [fn() -> Result<()>; 3] = [
        || Ok(()),
        || Err(offramp_core::error!(Driver, "the caller gives up")),
        || panic::resume_unwind(Box::new(())),
    ];
    on_each_model(|_, context, _| {
        for (index, ending) in endings.into_iter().enumerate() {
            let buffer = Buffer::from_slice(context, &[7u32])?;
            let mut host = [0];
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                context.scope(|stream| {
                    let _forgotten = ManuallyDrop::new(stream.download(&mut host, &buffer)?);
                    ending()
                })
            }));
            assert_eq!(outcome.map_or(2, |result| usize::from(result.is_err())), index);
            assert_eq!(host, [7], "ending {index}");
        }
        Ok(())
    })
}

#[test]
fn a_signal_orders_streams_of_one_context_or_two() -> Result<()> {
    on_each_model(|_, context, _| {
        let buffer = Buffer::zeroed(context, 1)?;
        let mut host = [0u64];
        let (_other_mock, other) = start(SHARED)?;
        context.scope(|first| {
            first.upload(&buffer, &[1])?;
            other.scope(|foreign| foreign.wait_for(&first.signal()?))?;
            assert_eq!(buffer.to_vec()?, [1]);
            first.upload(&buffer, &[2])?;
            context.scope(|second| {
                second.wait_for(&first.signal()?)?;
                second.download(&mut host, &buffer).map(drop)
            })
        })?;
        assert_eq!(host, [2]);
        Ok(())
    })
}

#[test]
fn bad_requests_are_refused() -> Result<()> {
    const INVALID: ErrorKind = ErrorKind::InvalidArgument;
    let (_other_mock, other) = start(SHARED)?;
    let foreign = Buffer::<f32>::zeroed(&other, 4)?;
    // SAFETY: the image is the test's own, and its constructors are sound.
    let foreign_kernel = unsafe { Module::load(&other, &[PTX]) }?.kernel("saxpy")?;
    on_each_model(|_, context, kernel| {
        let own = Buffer::<f32>::zeroed(context, 4)?;
        let mut host = [0.0; 5];
        refused(Buffer::<u64>::zeroed(context, usize::MAX / 4), ErrorKind::OutOfMemory);
        // SAFETY: the image is the test's own, and its constructors are sound.
        refused(unsafe { Module::load(context, &[NEWER_PTX]) }, ErrorKind::IncompatibleImage);
        refused(own.slice(2..5), INVALID);
        refused(own.slice(own.len()..3), INVALID);
        assert_eq!([0, 3, usize::MAX].map(|count| kernel.grid_for(count).groups[0]), [1, 3, 8]);
        context.scope(|stream| {
            refused(stream.upload(&own, &[0.0; 3]), INVALID);
            refused(stream.download(&mut host, &own), INVALID);
            refused(stream.copy(own.slice(0..2)?, own.slice(1..3)?), INVALID);
            refused(stream.copy(own.slice(0..1)?, own.slice(2..4)?), INVALID);
            refused(stream.copy(&own, &foreign), INVALID);
            refused(stream.copy(&foreign, &own), INVALID);
            refused(stream.zero(&foreign), INVALID);
            let one = Grid::new(1, 1);
            let mut shared = Grid::new(1, 1);
            shared.shared_bytes = 1;
            // SAFETY: none of these runs.
            unsafe {
                refused(stream.launch(&foreign_kernel, one, ()), INVALID);
                refused(stream.launch(kernel, one, (&foreign,)), INVALID);
                for grid in [(0, 1), (1, 0), (9, 1), (1, 2)].map(|(a, b)| Grid::new(a, b)) {
                    refused(stream.launch(kernel, grid, ()), INVALID);
                }
                refused(stream.launch(kernel, shared, ()), INVALID);
            }
            Ok(())
        })
    })
}

#[test]
fn a_fault_fails_the_scope_and_its_download() -> Result<()> {
    let (mock, context) = start(QueueModel::InOrder)?;
    let buffer = Buffer::from_slice(&context, &[1u8])?;
    let mut host = [0];
    let outcome = context.scope(|stream| {
        let download = stream.download(&mut host, &buffer)?;
        mock.state().faulted = true;
        refused(download.wait(), ErrorKind::DeviceFault);
        Ok(())
    });
    refused(outcome, ErrorKind::DeviceFault);
    assert_eq!(host, [0]);
    Ok(())
}

#[test]
fn a_copy_that_outlives_a_fault_cannot_reach_borrowed_memory() -> Result<()> {
    const SIZE: usize = 2 << 20;
    for is_pinned in [false, true] {
        let (mock, context) = start(SHARED)?;
        let buffer = Buffer::from_slice(&context, &vec![1u8; SIZE])?;
        let mut host = vec![0u8; SIZE];
        if is_pinned {
            mock.state().blocks.insert(host.as_ptr() as u64, (MemoryKind::Pinned, SIZE));
        }
        mock.state().pins_in_place = true;
        mock.state().faulted = true;
        let outcome = context.scope(|stream| stream.download(&mut host, &buffer).map(drop));
        refused(outcome, ErrorKind::DeviceFault);
        mock.state().run_unfinished();
        assert!(!host.contains(&1), "a copy wrote after its scope; pinned: {is_pinned}");
    }
    Ok(())
}
