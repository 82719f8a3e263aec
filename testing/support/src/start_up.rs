//! What both simulated drivers do so that a test can watch their start, and slow it down.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, Once};
use std::time::Duration;
use std::{env, thread};

static LOG: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("OFFRAMP_SIM_LOG").filter(|it| !it.is_empty()).map(Into::into));

/// Appends a line to `OFFRAMP_SIM_LOG`, which says `what` has happened and on which thread.
pub fn log(what: impl Display) {
    let Some(path) = &*LOG else { return };
    // SAFETY: the call has no arguments and cannot fail.
    let is_main = unsafe { libc::gettid() }.cast_unsigned() == std::process::id();
    let line = format!("{what} on {} thread\n", if is_main { "the main" } else { "another" });
    let file = File::options().create(true).append(true).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        eprintln!("cannot write OFFRAMP_SIM_LOG={}: {error}", path.display());
    }
}

/// Called at each start of the driver. Only the first call does anything.
pub fn start_driver() {
    extern "C" fn exit_handler() {
        log("exit handler");
    }
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        if LOG.is_some() {
            // A real driver registers handlers now, and is of no use once they have run.
            // SAFETY: a simulated driver is never unloaded, so the handler stays callable.
            unsafe { libc::atexit(exit_handler) };
        }
        slowly("driver");
    });
}

/// Called when something is set up on `gpu`. Only the first call for each GPU does anything.
pub fn start_gpu(gpu: usize) {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    if STARTED.fetch_or(1 << gpu, SeqCst) & 1 << gpu == 0 {
        slowly(&format!("gpu {gpu}"));
    }
}

/// Logs the start of `what`, which takes as long as the settings say.
fn slowly(what: &str) {
    log(format_args!("starting {what}"));
    if let Some(hold) = env::var_os("OFFRAMP_SIM_START_HOLD") {
        while Path::new(&hold).exists() {
            thread::sleep(Duration::from_millis(1));
        }
    }
    let delay = env::var("OFFRAMP_SIM_START_DELAY").ok().and_then(|text| text.parse().ok());
    thread::sleep(Duration::from_micros(delay.unwrap_or(0)));
    log(format_args!("started {what}"));
}

/// How many of `gpus` the list in `variable` leaves visible. As in the real drivers, the list ends
/// at its first invalid entry. Simulated GPUs are all alike, so only their number matters.
pub fn visible_gpus(variable: &str, gpus: usize) -> usize {
    let is_valid = |entry: &&str| entry.trim().parse().is_ok_and(|index: usize| index < gpus);
    env::var(variable).map_or(gpus, |list| list.split(',').take_while(is_valid).count().min(gpus))
}
