//! The exported functions, under the real driver's names and with its signatures.
//!
//! Their contracts are those of `cuda.h`: a pointer that is not null is valid for its use.

mod capture;
mod context;
mod copy;
mod device;
mod event;
mod graph;
mod handles;
mod ipc;
mod launch;
mod memory;
mod module;
mod stream;

use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::counts;
use crate::settings::SETTINGS;
use crate::status::{Result, Status, report};
use crate::stream::inside_callback;

static INITIALIZED: AtomicBool = AtomicBool::new(false);

/// Where a call puts a result.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn put(self, value: T) -> Result {
        let slot =
            self.0.ok_or_else(|| Status::INVALID_VALUE.because("a result pointer is null"))?;
        slot.write(value);
        Ok(())
    }

    /// For a result that the caller may decline with a null pointer.
    fn offer(self, value: T) {
        self.0.map(|slot| slot.write(value));
    }
}

fn complain(name: &str, complaint: impl Display) {
    counts::COMPLAINTS.add(1);
    report(format_args!("{name}: {complaint}"));
}

/// Runs a call that needs no `cuInit`, and prints its complaint.
fn anytime(name: &str, body: impl FnOnce() -> Result) -> Status {
    counts::CALLS.add(1);
    let Err(error) = body() else { return Status::SUCCESS };
    if let Some(complaint) = error.complaint {
        complain(name, complaint);
    }
    error.status
}

/// Runs a call that `OFFRAMP_SIM_FAIL` spares, such as one that gives something back.
fn reliable(name: &str, body: impl FnOnce() -> Result) -> Status {
    anytime(name, || {
        if !INITIALIZED.load(Relaxed) {
            return Err(Status::NOT_INITIALIZED.because("cuInit has not succeeded in this process"));
        }
        if inside_callback() {
            return Err(
                Status::NOT_PERMITTED.because("a stream's host function may not call the driver")
            );
        }
        capture::permit(name)?;
        body()
    })
}

/// Runs a call that can be made to fail, in which case it has no effect.
fn fallible(name: &str, body: impl FnOnce() -> Result) -> Status {
    reliable(name, || inject(name, Status::UNKNOWN).and_then(|()| body()))
}

/// As [`fallible`], for a call that can run out of memory.
fn allocating(name: &str, body: impl FnOnce() -> Result) -> Status {
    reliable(name, || inject(name, Status::OUT_OF_MEMORY).and_then(|()| body()))
}

/// As [`fallible`], for a wait or a query. It fails only once the work is over, since a real
/// failure leaves nothing running. Polls that find the work unfinished do not count.
fn waiting(name: &str, body: impl FnOnce() -> Result) -> Status {
    reliable(name, || body().and_then(|()| inject(name, Status::UNKNOWN)))
}

fn inject(name: &str, status: Status) -> Result {
    let number = counts::FALLIBLE_CALLS.add(1);
    if SETTINGS.fail != Some(number) {
        return Ok(());
    }
    report(format_args!("{name}: failing call {number}, as OFFRAMP_SIM_FAIL asks"));
    Err(status.into())
}
