//! Runs a test's body in a process of its own: a process starts the HSA runtime once, and keeps
//! its faults.

use std::process::{Command, Output};
use std::time::Duration;
use std::{env, thread};

const ROLE: &str = "AMDGPU_TEST_CHILD";
/// A wait that has not ended by now never will.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Whether this process was started by [`rerun`].
pub(crate) fn is_child() -> bool {
    let is_child = env::var_os(ROLE).is_some();
    if is_child {
        thread::spawn(|| {
            thread::sleep(TIMEOUT);
            eprintln!("the test hangs");
            std::process::abort();
        });
    }
    is_child
}

/// Runs the current test again, with `NAME=value` words as its settings, and requires it to pass.
pub(crate) fn rerun(settings: &str, prepare: impl FnOnce(&mut Command)) -> Output {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(ROLE, "1");
    for (name, _) in env::vars_os() {
        let prefixes = ["OFFRAMP_", "LIBOMPTARGET_", "OMPX_", "HSA_"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.envs(settings.split_whitespace().map(|word| word.split_once('=').unwrap()));
    prepare(&mut command);
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "{settings}\n{stdout}{stderr}"
    );
    output
}
