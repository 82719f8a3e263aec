//! Streams, and the words and host functions that can be queued on them.

use std::sync::Arc;

use super::capture::check_not_captured;
use super::handles::{Handle, Table};
use super::{Out, allocating, fallible, reliable, waiting};
use crate::context::Context;
use crate::counts;
use crate::status::{Result, Status, require};
use crate::stream::{Mark, Role, Stream};
use crate::work::{Word, Work};

/// `CU_STREAM_LEGACY`, another name for the null stream.
const LEGACY: Handle = 1;

static STREAMS: Table<Stream> = Table::new("stream", Some(&counts::LIVE_STREAMS));

pub(super) fn stream_of(handle: Handle) -> Result<Arc<Stream>> {
    check_not_captured(handle);
    match handle {
        0 | LEGACY => Ok(Context::current_even_if_faulted()?.default_stream()),
        _ => STREAMS.get(handle),
    }
}

/// The stream, for a call that needs its context to be current and sound.
pub(super) fn for_submitting(handle: Handle) -> Result<Arc<Stream>> {
    let stream = stream_of(handle)?;
    stream.context.check_current("stream")?;
    stream.context.check()?;
    Ok(stream)
}

/// Waits until `marks` are reached.
pub(super) fn synchronize(context: &Context, marks: &[Mark]) -> Result {
    marks.iter().for_each(Mark::hurry);
    context.flush_output();
    context.check()
}

/// Tells whether `marks` are reached.
pub(super) fn query(context: &Context, marks: &[Mark]) -> Result {
    let is_done = marks.iter().all(Mark::is_reached);
    context.check()?;
    if is_done { Ok(()) } else { Err(Status::NOT_READY.into()) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    allocating("cuStreamCreate", || {
        require(flags <= 1, "unknown flags")?;
        let role = if flags == 1 { Role::NonBlocking } else { Role::Blocking };
        STREAMS.create(stream, Stream::new(&Context::current()?, role))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(
    stream: Out<Handle>,
    flags: u32,
    _priority: i32,
) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    reliable("cuStreamDestroy", || {
        let stream = STREAMS.remove(stream)?;
        stream.destroy();
        stream.context.check()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    waiting("cuStreamQuery", || {
        stream_of(stream).and_then(|stream| query(&stream.context, &stream.outstanding()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    waiting("cuStreamSynchronize", || {
        stream_of(stream).and_then(|stream| synchronize(&stream.context, &stream.outstanding()))
    })
}

fn write_word(stream: Handle, address: u64, size: usize, value: u64, flags: u32) -> Result {
    require(flags <= 1, "unknown flags")?;
    for_submitting(stream)?.submit(Work::WriteWord(Word::at(address, size)?, value));
    Ok(())
}

fn wait_for_word(stream: Handle, address: u64, size: usize, value: u64, flags: u32) -> Result {
    let spare_bits = 64 - 8 * size;
    let is_ready: Box<dyn Fn(u64) -> bool + Send> = match flags {
        // At least, counting round the end of the word's range.
        0 => Box::new(move |word| (word.wrapping_sub(value) << spare_bits) as i64 >= 0),
        1 => Box::new(move |word| word == value),
        2 => Box::new(move |word| word & value != 0),
        _ => return Err(Status::INVALID_VALUE.because("these flags are not simulated")),
    };
    for_submitting(stream)?.submit(Work::WaitWord(Word::at(address, size)?, is_ready));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32_v2(
    stream: Handle,
    address: u64,
    value: u32,
    flags: u32,
) -> Status {
    fallible("cuStreamWriteValue32", || write_word(stream, address, 4, value.into(), flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue64_v2(
    stream: Handle,
    address: u64,
    value: u64,
    flags: u32,
) -> Status {
    fallible("cuStreamWriteValue64", || write_word(stream, address, 8, value, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(
    stream: Handle,
    address: u64,
    value: u32,
    flags: u32,
) -> Status {
    fallible("cuStreamWaitValue32", || wait_for_word(stream, address, 4, value.into(), flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue64_v2(
    stream: Handle,
    address: u64,
    value: u64,
    flags: u32,
) -> Status {
    fallible("cuStreamWaitValue64", || wait_for_word(stream, address, 8, value, flags))
}

fn submit_callback(stream: Handle, callback: impl FnOnce(Status) + Send + 'static) -> Result {
    let stream = stream_of(stream)?;
    stream.context.check()?;
    stream.submit(Work::Callback(Box::new(callback)));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: Option<extern "C" fn(usize)>,
    data: usize,
) -> Status {
    fallible("cuLaunchHostFunc", || {
        let function = function.ok_or(Status::INVALID_VALUE)?;
        // Unlike a stream callback, a host function is skipped after a fault.
        submit_callback(stream, move |status| {
            if status == Status::SUCCESS {
                function(data);
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamAddCallback(
    stream: Handle,
    callback: Option<extern "C" fn(Handle, Status, usize)>,
    data: usize,
    flags: u32,
) -> Status {
    fallible("cuStreamAddCallback", || {
        require(flags == 0, "the flags must be 0")?;
        let callback = callback.ok_or(Status::INVALID_VALUE)?;
        submit_callback(stream, move |status| callback(stream, status, data))
    })
}
