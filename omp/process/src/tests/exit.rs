//! The order of the exit's steps, and what happens to threads that are still offloading.

use std::fs;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::fixture::{Fixture, PROGRAM, Setup, USUAL, stop_message};
use crate::Caller;

/// Long enough for a thread that is not blocked to make its call.
const MOMENT: Duration = Duration::from_millis(150);
const EVENTUALLY: Duration = Duration::from_secs(60);

/// Adds the destructor of a static object that uses the device.
fn add_destructor(process: &'static Fixture) {
    process.add_handler(|| {
        process.offload().unwrap();
        process.note("destructor");
    });
}

/// Starts a thread that runs `work`, and then sends a message.
fn spawn(work: impl FnOnce() + Send + 'static) -> (JoinHandle<()>, Receiver<()>) {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::spawn(move || {
        work();
        sender.send(()).unwrap();
    });
    (thread, receiver)
}

/// Joins a thread that the exit has blocked. The thread learns of the join from `/proc`, so without
/// that file the test would hang.
fn join_blocked(thread: JoinHandle<()>) {
    fs::read("/proc/thread-self/syscall").expect("Linux shows a thread's system call");
    thread.join().unwrap();
}

#[test]
fn a_driver_that_starts_late_shuts_down_after_older_destructors() {
    let process = USUAL.start();
    add_destructor(process);
    process.offload().unwrap();
    process.exit();
    let order = ["tasks", "destructor", "unregister 1", "observers", "driver 2", "driver 1"];
    assert_eq!(process.take_log(), order);
}

#[test]
fn a_driver_that_first_starts_in_a_destructor_is_deferred_too() {
    let process = USUAL.start();
    add_destructor(process);
    process.exit();
    let order = ["destructor", "tasks", "unregister 1", "observers", "driver 2", "driver 1"];
    assert_eq!(process.take_log(), order);
}

#[test]
fn after_dlopen_the_driver_starts_at_once_and_the_gate_closes_before_it_shuts_down() {
    let process = Setup { is_linked: false, ..USUAL }.start();
    assert_eq!(process.runtime().known_devices().count(), 2);
    add_destructor(process);
    process.offload().unwrap();
    process.exit();
    // The second "tasks" is the step that closes the gate.
    let order =
        ["tasks", "destructor", "unregister 1", "observers", "tasks", "driver 2", "driver 1"];
    assert_eq!(process.take_log()[..order.len()], order);
}

#[test]
fn only_a_starting_driver_has_its_handlers_deferred() {
    extern "C" fn handler(_: usize) {}
    let process = USUAL.start();
    process.offload().unwrap();
    // SAFETY: the handler does nothing.
    assert!(!unsafe { process.defer_exit_handler(handler, 0) });
}

#[test]
fn the_exit_is_noted_before_the_newest_library_and_observers_finish_after_the_oldest() {
    let process = USUAL.start();
    process.offload().unwrap();
    process.load_library(2);
    process.offload().unwrap();
    assert!(!process.is_exiting());
    process.exit();
    let order = ["tasks", "unregister 2", "unregister 1", "observers", "driver 2", "driver 1"];
    assert_eq!(process.take_log(), order);
}

#[test]
fn closing_a_library_unloads_it_and_the_exit_does_not() {
    let process = USUAL.start();
    process.load_library(2);
    process.offload().unwrap();
    process.on_unregister(2);
    assert_eq!(process.take_log(), ["unloaded 2"]);
    process.exit();
    assert!(!process.take_log().contains(&format!("unloaded {PROGRAM}")));
    process.offload().unwrap();
}

#[test]
fn a_driver_is_not_shut_down_under_a_thread_that_is_still_inside() {
    let process = USUAL.start();
    process.offload().unwrap();
    let (entered, has_entered) = mpsc::channel();
    let (leave, may_leave) = mpsc::channel();
    let (thread, _has_left) = spawn(move || {
        let _call = process.enter(Caller::Program);
        entered.send(()).unwrap();
        may_leave.recv().unwrap()
    });
    has_entered.recv().unwrap();
    process.exit();
    assert_eq!(process.take_log(), ["tasks", "unregister 1", "observers"]);
    leave.send(()).unwrap();
    thread.join().unwrap();
}

#[test]
fn a_thread_that_has_finished_does_not_keep_the_driver_running() {
    let process = USUAL.start();
    process.offload().unwrap();
    thread::spawn(|| process.offload().unwrap()).join().unwrap();
    process.exit();
    assert_eq!(process.take_log().last().unwrap(), "driver 1");
}

#[test]
fn after_the_exit_a_thread_blocks_until_it_is_joined_but_a_deferred_task_does_not() {
    let process = USUAL.start();
    process.offload().unwrap();
    process.exit();
    process.on_unload();
    let (_, task_entered) = spawn(|| drop(process.enter(Caller::DeferredTask)));
    task_entered.recv_timeout(EVENTUALLY).unwrap();

    let (thread, entered) = spawn(|| drop(process.enter(Caller::Program)));
    // This is longer than a thread would block for before the last step.
    assert_eq!(entered.recv_timeout(Duration::from_secs(1)), Err(RecvTimeoutError::Timeout));
    join_blocked(thread);
    entered.try_recv().unwrap();
}

#[test]
fn a_deferred_task_keeps_the_driver_running_unless_it_comes_too_late() {
    let is_left_out = |process: &'static crate::Process<_>| {
        thread::spawn(|| process.leaves_out(&process.enter(Caller::DeferredTask))).join().unwrap()
    };
    let process = USUAL.start();
    process.offload().unwrap();
    process.gate.close(process.runtime());
    assert!(!is_left_out(process));
    process.exit();
    assert!(!process.take_log().contains(&"driver 1".into()));
    assert!(!is_left_out(process));

    let late = thread::spawn(move || {
        let process = USUAL.start();
        process.offload().unwrap();
        process.exit();
        assert_eq!(process.take_log().last().unwrap(), "driver 1");
        is_left_out(process)
    });
    assert!(late.join().unwrap());
}

#[test]
fn a_destructor_that_polls_for_a_blocked_thread_does_not_hang() {
    let process = USUAL.start();
    process.offload().unwrap();
    process.exit();
    let (_, entered) = spawn(|| drop(process.enter(Caller::Program)));
    entered.recv_timeout(EVENTUALLY).unwrap();
}

#[test]
fn a_failure_on_another_thread_stops_an_exiting_process_only_if_the_exit_waits_for_it() {
    let process = USUAL.start();
    process.offload().unwrap();
    process.exit();
    let (thread, stopped) =
        spawn(|| assert_eq!(stop_message(|| process.fatal(format_args!("late"))), "late"));
    assert_eq!(stopped.recv_timeout(MOMENT), Err(RecvTimeoutError::Timeout));
    join_blocked(thread);
}
