//! Runs the current test again in a child process, where its scenario really happens.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use crate::client::Hsa;

const CHILD: &str = "HSA_SIM_TEST_CHILD";

fn in_child(settings: &str, scenario: fn(&Hsa)) -> Output {
    if std::env::var_os(CHILD).is_some() {
        // SAFETY: neither call touches memory. They rule out a hang and a core file.
        unsafe {
            libc::alarm(120);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
        }
        scenario(&Hsa::start());
        std::process::exit(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .env_clear()
        .envs([(CHILD, "1"), ("OFFRAMP_SIM_COUNTS", "/dev/stdout")])
        .envs(settings.split(' ').filter_map(|setting| setting.split_once('=')))
        .output()
        .unwrap()
}

/// Returns the child's output, which ends with the counts.
pub(crate) fn expect_success(settings: &str, scenario: fn(&Hsa)) -> String {
    let output = in_child(settings, scenario);
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("\npackets "), "the scenario did not run: {text}");
    text
}

pub(crate) fn expect_violation_with(settings: &str, message: &str, scenario: fn(&Hsa)) {
    let output = in_child(settings, scenario);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{errors}");
    assert!(
        errors.lines().any(|it| it.starts_with("hsa-sim: ") && it.contains(message)),
        "{errors}"
    );
}

pub(crate) fn expect_violation(message: &str, scenario: fn(&Hsa)) {
    expect_violation_with("", message, scenario);
}
