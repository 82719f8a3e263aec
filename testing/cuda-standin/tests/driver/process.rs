//! Runs a scenario in a process of its own, since the driver's state is global and some rules abort.

use std::os::unix::process::ExitStatusExt;
use std::panic::Location;
use std::process::Command;

const CHOSEN_LINE: &str = "SCENARIO_LINE";

/// How a scenario must end.
pub(crate) enum Ending<'a> {
    /// Normally, with no word from the stand-in.
    Quiet,
    /// Normally, with this in a line from the stand-in.
    Complains(&'a str),
    Aborts(&'a str),
    Segfaults,
    /// Normally, with this on stdout.
    Prints(&'a str),
}

#[track_caller]
pub(crate) fn expect(ending: Ending, scenario: impl FnOnce()) {
    expect_with(&[], ending, scenario);
}

/// Runs the calling test again, with only the scenario on the caller's line.
#[track_caller]
pub(crate) fn expect_with(settings: &[(&str, &str)], ending: Ending, scenario: impl FnOnce()) {
    let line = Location::caller().line().to_string();
    if let Ok(chosen) = std::env::var(CHOSEN_LINE) {
        if chosen == line {
            // SAFETY: these only end a hung scenario and prevent a core dump.
            unsafe {
                libc::alarm(120);
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
            }
            scenario();
            println!("finished");
            std::process::exit(0);
        }
        return;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env_clear()
        .env(CHOSEN_LINE, line)
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let finished = output.status.success() && stdout.contains("finished");
    let says =
        |text| stderr.lines().any(|line| line.starts_with("cuda-standin: ") && line.contains(text));
    let as_expected = match ending {
        Ending::Quiet => finished && stderr.is_empty(),
        Ending::Complains(text) => finished && says(text),
        Ending::Aborts(text) => output.status.signal() == Some(libc::SIGABRT) && says(text),
        Ending::Segfaults => output.status.signal() == Some(libc::SIGSEGV),
        Ending::Prints(text) => finished && stdout.contains(text),
    };
    assert!(as_expected, "{}\n{stdout}{stderr}", output.status);
}
