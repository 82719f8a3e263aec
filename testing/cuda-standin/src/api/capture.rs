//! Stream capture, as far as it restricts other calls. Only an empty capture is simulated.

use std::cell::Cell;
use std::sync::Mutex;

use super::graph::cuGraphCreate;
use super::handles::Handle;
use super::stream::stream_of;
use super::{Out, reliable};
use crate::lock;
use crate::status::{Result, Status, abort, require};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// Parts of the names of the calls that queue work or change nothing. `cuda.h` does not list the
/// "potentially unsafe" calls, so all others count as such.
const SAFE: [&str; 11] = [
    "Async",
    "Launch",
    "Capture",
    "Current",
    "cuDeviceGet",
    "cuEventRecord",
    "cuGraphCreate",
    "cuGraphExecKernelNodeSetParams",
    "cuPointerGet",
    "cuStreamWait",
    "cuStreamWrite",
];

struct Capture {
    stream: Handle,
    is_spoiled: bool,
}

/// All are in the global mode, which restricts every thread that is not relaxed.
static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// Refuses a call that a capture forbids, and spoils the capture.
pub(super) fn permit(call: &str) -> Result {
    let mut captures = lock(&CAPTURES);
    if captures.is_empty() || MODE.get() == RELAXED || SAFE.iter().any(|it| call.contains(it)) {
        return Ok(());
    }
    captures.iter_mut().for_each(|capture| capture.is_spoiled = true);
    Err(Status::STREAM_CAPTURE_UNSUPPORTED.because("a stream is being captured"))
}

pub(super) fn check_not_captured(stream: Handle) {
    if lock(&CAPTURES).iter().any(|capture| capture.stream == stream) {
        abort("using a stream that is being captured is not simulated");
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    reliable("cuThreadExchangeStreamCaptureMode", || {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    reliable("cuStreamBeginCapture", || {
        require(mode == GLOBAL, "only the global mode is simulated")?;
        stream_of(stream)?.context.check()?;
        lock(&CAPTURES).push(Capture { stream, is_spoiled: false });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    let ended = reliable("cuStreamEndCapture", || {
        match lock(&CAPTURES).extract_if(.., |capture| capture.stream == stream).next() {
            Some(Capture { is_spoiled: false, .. }) => Ok(()),
            Some(_) => Err(Status::STREAM_CAPTURE_INVALIDATED.into()),
            None => Err(Status::INVALID_VALUE.because("the stream is not being captured")),
        }
    });
    if ended == Status::SUCCESS { cuGraphCreate(graph, 0) } else { ended }
}
