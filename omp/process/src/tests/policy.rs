//! Device numbers, and the choice between stopping and falling back to the host.

use std::sync::atomic::Ordering;

use offramp_core::{ErrorKind, error};
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Device, MapType};

use super::fixture::{Fixture, Setup, USUAL, item, site, stop_message};
use crate::{INVALID_DEVICE, Memory, OffloadPolicy};

const MANDATORY: Setup = Setup { policy: OffloadPolicy::Mandatory, ..USUAL };

fn region() -> Site {
    site(Activity::Target, c";a.c;main;7;1;;")
}

/// The device on which a region with this `device` clause runs. `None` is the host.
fn chosen(process: &'static Fixture, requested: i64) -> Option<usize> {
    process.construct_device(requested, &region()).map(Device::number)
}

fn is_host(memory: Option<Memory>) -> bool {
    matches!(memory, Some(Memory::Host))
}

#[test]
fn minus_one_is_the_default_device_in_a_construct_and_the_host_in_a_routine() {
    let process = USUAL.start();
    process.front_end.default_device.store(1, Ordering::Relaxed);
    assert_eq!([-1, 0, 1].map(|number| chosen(process, number)), [Some(1), Some(0), Some(1)]);
    assert!(is_host(process.routine_device("copy", -1)));
    let memory = process.routine_device("copy", 1);
    assert!(matches!(memory, Some(Memory::Device(device)) if device.number() == 1));
}

#[test]
fn choosing_the_host_is_allowed_even_when_offload_is_mandatory() {
    let process = MANDATORY.start();
    assert_eq!(chosen(process, 2), None);
    process.front_end.default_device.store(-1, Ordering::Relaxed);
    assert_eq!(chosen(process, -1), None);
    assert!(is_host(process.routine_device("copy", 2)));
    assert_eq!(process.take_log(), [""; 0]);
}

#[test]
fn a_missing_device_stops_a_construct_and_fails_a_routine() {
    let process = USUAL.start();
    let message = stop_message(|| chosen(process, 3));
    assert!(
        message.starts_with("the target region at a.c:7 failed: there is no device 3"),
        "{message}"
    );
    assert!(process.routine_device("copy", 3).is_none());
    assert!(process.take_log()[0].starts_with("copy failed: there is no device 3"));
}

#[test]
fn the_invalid_device_stops_the_program_even_when_offload_is_disabled() {
    let process = Setup { policy: OffloadPolicy::Disabled, ..USUAL }.start();
    assert!(stop_message(|| chosen(process, INVALID_DEVICE.into())).contains("no device -2"));
    let message = stop_message(|| process.routine_device("copy", INVALID_DEVICE));
    assert_eq!(message, "copy was given omp_invalid_device");
}

#[test]
fn disabled_offload_runs_everything_on_the_host_and_starts_no_driver() {
    let process = Setup { policy: OffloadPolicy::Disabled, ..USUAL }.start();
    assert_eq!(process.device_count(), 0);
    assert_eq!([-1, 0, 5].map(|number| chosen(process, number)), [None; 3]);
    assert_eq!(process.runtime().known_devices().count(), 0);
    assert_eq!(process.take_log(), [""; 0]);
}

#[test]
fn a_machine_without_a_gpu_falls_back_silently() {
    let process = Setup { devices: Err(ErrorKind::Unavailable), ..USUAL }.start();
    assert_eq!(chosen(process, -1), None);
    assert_eq!(process.take_log(), [""; 0]);
}

#[test]
fn a_broken_driver_falls_back_with_one_warning() {
    let process = Setup { devices: Err(ErrorKind::Driver), ..USUAL }.start();
    assert_eq!([-1, -1].map(|number| chosen(process, number)), [None; 2]);
    assert_eq!(
        process.take_log(),
        ["the target region at a.c:7 runs on the host: the driver is broken"]
    );
}

#[test]
fn mandatory_offload_stops_without_a_device() {
    let process = Setup { devices: Err(ErrorKind::Unavailable), ..MANDATORY }.start();
    let message = stop_message(|| chosen(process, -1));
    assert!(message.contains("OMP_TARGET_OFFLOAD is mandatory") && message.ends_with("no GPU"));
}

#[test]
fn a_device_that_fails_before_any_use_is_replaced_by_the_host() {
    let process = USUAL.start();
    process.front_end.mock.state().failing_call = Some(1);
    let error = process.offload().unwrap_err();
    process.construct_failed(process.device(0), &region(), &error, false);
    assert!(process.take_log()[0].contains("runs on the host, as device 0 failed"));
    assert_eq!([0, 1].map(|number| chosen(process, number)), [None, Some(1)]);
    assert!(is_host(process.routine_device("copy", 0)));
}

#[test]
fn a_failure_stops_the_program_if_the_device_holds_data() {
    let process = USUAL.start();
    let mut data = [1; 8];
    process.run(site(Activity::Enter, c""), &[item(&mut data, MapType::TO)]).unwrap();
    let device = process.device(0);
    let error = error!(OutOfMemory, "full");
    let message = stop_message(|| process.construct_failed(device, &region(), &error, false));
    assert!(message.contains("failed on device 0: full. The host cannot take over"), "{message}");
    assert!(!device.is_disabled());
}

#[test]
fn there_is_no_fallback_after_a_launch_a_fault_or_a_bad_argument_or_when_mandatory() {
    for (setup, error, has_launched) in [
        (USUAL, error!(Driver, "why"), true),
        (USUAL, error!(DeviceFault, "why"), false),
        (USUAL, error!(InvalidArgument, "why"), false),
        (MANDATORY, error!(Driver, "why"), false),
    ] {
        let process = setup.start();
        let device = process.device(0);
        let fail = || process.construct_failed(device, &region(), &error, has_launched);
        assert_eq!(stop_message(fail), "the target region at a.c:7 failed on device 0: why");
    }
}

#[test]
fn a_routine_warns_once_for_each_cause_and_stops_after_a_fault() {
    let process = USUAL.start();
    for cause in ["first", "second", "first"] {
        process.routine_failed("copy", &error!(Driver, "{cause}"));
    }
    assert_eq!(process.take_log(), ["copy failed: first", "copy failed: second"]);
    let fault = error!(DeviceFault, "fault");
    assert_eq!(stop_message(|| process.routine_failed("copy", &fault)), "copy failed: fault");
}

#[test]
fn the_local_rank_chooses_the_default_device() {
    let setup = Setup { variables: &[("OFFRAMP_LOCAL_RANK", "5")], ..USUAL };
    assert_eq!(chosen(Setup { devices: Ok(3), ..setup }.start(), -1), Some(2));
    assert_eq!(chosen(Setup { devices: Err(ErrorKind::Unavailable), ..setup }.start(), -1), None);
}
