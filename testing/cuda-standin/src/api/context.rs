//! Primary contexts, the current context, limits and peer access.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::device::index_of;
use super::handles::Handle;
use super::{Out, allocating, fallible, reliable, waiting};
use crate::context::{self, Context};
use crate::lock;
use crate::settings::{MAX_DEVICES, MAX_STACK, Mode, SETTINGS};
use crate::status::{Result, Status, require};

const FIRST_HANDLE: Handle = 0x4a4c_0000_0000;
const LIMIT_STACK: u32 = 0;
const LIMIT_PRINTF_BUFFER: u32 = 1;
const LIMIT_HEAP: u32 = 2;

static FLAGS: [AtomicU32; MAX_DEVICES] = [const { AtomicU32::new(0) }; MAX_DEVICES];

pub(super) fn handle_of(device: usize) -> Handle {
    FIRST_HANDLE + 16 * device
}

pub(super) fn context_of(handle: Handle) -> Result<Arc<Context>> {
    let device = (0..SETTINGS.devices).find(|&device| handle_of(device) == handle);
    let dead =
        || Status::INVALID_CONTEXT.because(format_args!("{handle:#x} is not a live context"));
    device.and_then(Context::of).ok_or_else(dead)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    allocating("cuDevicePrimaryCtxRetain", || {
        let device = index_of(device)?;
        match SETTINGS.mode {
            Mode::Prohibited => Err(Status::UNKNOWN.into()),
            Mode::Taken => Err(Status::DEVICE_UNAVAILABLE.into()),
            _ => context.put(handle_of(device)).map(|()| Context::retain(device)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    reliable("cuDevicePrimaryCtxRelease", || Context::release(index_of(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) -> Status {
    fallible("cuDevicePrimaryCtxGetState", || {
        let device = index_of(device)?;
        flags.put(FLAGS[device].load(Relaxed))?;
        active.put(Context::of(device).is_some().into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Status {
    fallible("cuDevicePrimaryCtxSetFlags", || {
        index_of(device).map(|device| FLAGS[device].store(flags, Relaxed))
    })
}

// Changing the current context cannot fail on hardware, and clean-up depends on it.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    reliable("cuCtxSetCurrent", || {
        let context = (context != 0).then(|| context_of(context)).transpose()?;
        context::pop_current();
        context.map_or(Ok(()), |context| context::push_current(context.device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    reliable("cuCtxGetCurrent", || context.put(context::current_device().map_or(0, handle_of)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    reliable("cuCtxPushCurrent", || context::push_current(context_of(context)?.device))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    reliable("cuCtxPopCurrent", || {
        let device = context::pop_current()
            .ok_or_else(|| Status::INVALID_CONTEXT.because("none is current"))?;
        context.offer(handle_of(device));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    fallible("cuCtxGetDevice", || {
        device.put(context::current_device().ok_or(Status::INVALID_CONTEXT)? as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    waiting("cuCtxSynchronize", || {
        let context = Context::current_even_if_faulted()?;
        context.drain();
        context.check()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(value: Out<usize>, limit: u32) -> Status {
    fallible("cuCtxGetLimit", || {
        let context = Context::current()?;
        let limits = lock(&context.limits);
        value.put(match limit {
            LIMIT_STACK => limits.stack,
            LIMIT_PRINTF_BUFFER => limits.printf_buffer,
            LIMIT_HEAP => lock(&context.heap).size() as usize,
            _ => return Err(Status::UNSUPPORTED_LIMIT.into()),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetLimit(limit: u32, value: usize) -> Status {
    allocating("cuCtxSetLimit", || {
        let context = Context::current()?;
        let mut limits = lock(&context.limits);
        match limit {
            LIMIT_STACK if value > MAX_STACK => return Err(Status::INVALID_VALUE.into()),
            LIMIT_STACK => limits.stack = value,
            LIMIT_PRINTF_BUFFER => limits.printf_buffer = value,
            LIMIT_HEAP if value as u64 > SETTINGS.memory => {
                return Err(Status::OUT_OF_MEMORY.into());
            }
            LIMIT_HEAP => lock(&context.heap).resize(value as u64)?,
            _ => return Err(Status::UNSUPPORTED_LIMIT.into()),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Status {
    fallible("cuCtxEnablePeerAccess", || {
        let (own, peer) = (Context::current()?, context_of(peer)?.device);
        require(flags == 0, "the flags must be 0")?;
        if peer == own.device {
            return Err(Status::INVALID_DEVICE.because("a device is not its own peer"));
        }
        match own.peers.fetch_or(1 << peer, Relaxed) & 1 << peer {
            0 => Ok(()),
            _ => Err(Status::PEER_ACCESS_ALREADY_ENABLED.into()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Handle) -> Status {
    reliable("cuCtxDisablePeerAccess", || {
        let bit = 1 << context_of(peer)?.device;
        match Context::current()?.peers.fetch_and(!bit, Relaxed) & bit {
            0 => Err(Status::PEER_ACCESS_NOT_ENABLED.into()),
            _ => Ok(()),
        }
    })
}
