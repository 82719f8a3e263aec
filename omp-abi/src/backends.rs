//! The back ends that offramp ships.

use std::fmt::Write;

use offramp_core::hal::{self, Backend, DeviceInfo};
use offramp_core::image::Machine;
use offramp_core::platform::without_signals;
use offramp_core::settings::Backends;
use offramp_core::{Result, Settings, error};
use offramp_hal_amdgpu::Amdgpu;
use offramp_hal_cuda::Cuda;
use offramp_hal_host::Host;
use offramp_omp::Device;

use crate::initial_thread::InitialThread;

const SHIPPED: [(Machine, &str, Backends); 3] = [
    (Machine::Amdgcn, "amdgpu", Backends::AMDGPU),
    (Machine::Nvptx, "cuda", Backends::CUDA),
    (Machine::HOST, "host", Backends::HOST),
];

/// Starts the back end for `machine`, if the settings allow it and it has devices.
pub fn discover(machine: Machine, settings: &Settings) -> Result<Box<dyn Backend>> {
    let shipped = SHIPPED.into_iter().find(|(its, ..)| *its == machine);
    let (_, name, flag) =
        shipped.ok_or_else(|| error!(Unavailable, "no back end runs {machine:?}"))?;
    if !settings.backends.contains(flag) {
        return Err(error!(Unavailable, "OFFRAMP_BACKENDS leaves out {name}"));
    }
    Ok(match machine {
        Machine::Amdgcn => WithoutSignals::start(|| Amdgpu::discover(settings))?,
        Machine::Nvptx => WithoutSignals::start(|| Cuda::discover(settings))?,
        _ => Box::new(Host::discover(settings)?.with_placement(InitialThread::default())),
    })
}

/// A back end whose driver starts, and opens devices, with asynchronous signals blocked.
///
/// A driver creates threads at those times, and they inherit the signal mask. If the program later
/// blocks a signal in order to wait for it, such a thread must not receive it instead.
struct WithoutSignals<B>(B);

impl<B: Backend> WithoutSignals<B> {
    fn start(discover: impl FnOnce() -> Result<B>) -> Result<Box<Self>> {
        without_signals(discover).map(Self).map(Box::new)
    }
}

// SAFETY: it passes on the answers of another back end.
unsafe impl<B: Backend> Backend for WithoutSignals<B> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn devices(&self) -> &[DeviceInfo] {
        self.0.devices()
    }

    fn open(&self, index: usize) -> Result<Box<dyn hal::Device>> {
        without_signals(|| self.0.open(index))
    }
}

/// Starts every back end, in the order of device numbers. Each comes with its name, and with the
/// error if it found no device.
pub fn backends(settings: &Settings) -> Vec<(&'static str, Result<Box<dyn Backend>>)> {
    SHIPPED.into_iter().map(|(machine, name, _)| (name, discover(machine, settings))).collect()
}

/// A device's properties, as `__tgt_print_device_info` shows them.
pub fn describe(device: &Device) -> String {
    let info = device.info();
    let mut text = format!("Device {}: {}\n", device.number(), info.name);
    let rows: [(&str, &dyn std::fmt::Display); 9] = [
        ("Back end", &device.backend_name()),
        ("Architecture", &info.target),
        ("Unique id", &info.uid),
        ("Memory in bytes", &info.memory_bytes),
        ("Compute units", &info.compute_units),
        ("Threads per wave", &info.wave_size),
        ("Most threads per team", &info.max_threads),
        ("Shared memory per team", &info.max_shared_bytes),
        ("Unified shared memory", &info.unified_memory),
    ];
    for (name, value) in rows {
        let _ = writeln!(text, "    {name:<24}{value}");
    }
    text
}

#[cfg(test)]
mod tests {
    use std::{mem, ptr, thread};

    use super::*;

    /// Whether a thread that is started now blocks `signal`.
    fn new_thread_blocks(signal: i32) -> bool {
        // SAFETY: all zeros is a valid set, into which the mask is read.
        let ask = move || unsafe {
            let mut mask = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
            libc::sigismember(&mask, signal) == 1
        };
        thread::spawn(ask).join().unwrap()
    }

    struct Driver;

    // SAFETY: a device is opened with the description that is listed for it.
    unsafe impl Backend for Driver {
        fn name(&self) -> &'static str {
            "mock"
        }

        fn devices(&self) -> &[DeviceInfo] {
            &[]
        }

        fn open(&self, _: usize) -> Result<Box<dyn hal::Device>> {
            assert!(new_thread_blocks(libc::SIGTERM));
            Err(error!(Unavailable, "it has no device"))
        }
    }

    #[test]
    fn a_drivers_threads_block_asynchronous_signals_and_the_programs_do_not() {
        let backend = WithoutSignals::start(|| {
            assert!(new_thread_blocks(libc::SIGTERM) && !new_thread_blocks(libc::SIGSEGV));
            Ok(Driver)
        });
        assert!(backend.unwrap().open(0).is_err() && !new_thread_blocks(libc::SIGTERM));
    }
}
