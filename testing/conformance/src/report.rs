//! The outcomes of checks, and the helpers with which a check fails or is skipped.

use std::fmt;
use std::io::{self, Write};

use offramp_core::{Error, ErrorKind};

/// The outcome of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The device behaved correctly.
    Passed,
    /// The device behaved wrongly. The text says how.
    Failed(String),
    /// The device lacks an optional ability. The text says which.
    Skipped(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => f.write_str("ok"),
            Self::Failed(why) => write!(f, "FAILED: {why}"),
            Self::Skipped(why) => write!(f, "skipped: {why}"),
        }
    }
}

/// The checks that ran. It displays as its failures, and then `N passed, N failed, N skipped`.
#[derive(Clone, Debug)]
pub struct Report {
    outcomes: Vec<(String, Outcome)>,
    echo: bool,
}

impl Report {
    pub(crate) fn new(echo: bool) -> Self {
        Self { outcomes: Vec::new(), echo }
    }

    /// Runs a check, and adds its outcome to the report.
    #[doc(hidden)]
    pub fn record(&mut self, name: &str, check: impl FnOnce() -> Outcome) {
        if self.echo {
            // The name goes out first, so that a hang or a crash shows where it is.
            print!("{name} ... ");
            let _ = io::stdout().flush();
        }
        let outcome = check();
        if self.echo {
            println!("{outcome}");
        }
        self.outcomes.push((name.into(), outcome));
    }

    /// Each check's name and outcome, in order.
    pub fn outcomes(&self) -> &[(String, Outcome)] {
        &self.outcomes
    }

    /// Whether some check passed and none failed.
    pub fn is_success(&self) -> bool {
        self.passed() > 0 && self.failures().next().is_none()
    }

    fn passed(&self) -> usize {
        self.outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::Passed).count()
    }

    fn failures(&self) -> impl Iterator<Item = &(String, Outcome)> {
        self.outcomes.iter().filter(|(_, outcome)| matches!(outcome, Outcome::Failed(_)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures().try_for_each(|(name, outcome)| writeln!(f, "{name} {outcome}"))?;
        let passed = self.passed();
        let failed = self.failures().count();
        let skipped = self.outcomes.len() - passed - failed;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

/// Why a check ended early.
pub(crate) enum Stop {
    Fail(String),
    Skip(&'static str),
}

pub(crate) type CheckResult<T = ()> = Result<T, Stop>;

impl From<&Error> for Stop {
    fn from(error: &Error) -> Self {
        Self::Fail(format!("{error} [{:?}]", error.kind()))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err($crate::report::Stop::Fail(format!($($why)+)));
        }
    };
}
pub(crate) use ensure;

/// Fails at the first element that differs.
pub(crate) fn ensure_equal<T: PartialEq + fmt::LowerHex>(
    what: impl fmt::Display,
    found: &[T],
    expected: &[T],
) -> CheckResult {
    if found == expected {
        return Ok(());
    }
    let length = expected.len();
    let difference = found.iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
    Err(Stop::Fail(match difference {
        Some((at, (a, b))) => format!("{what}: element {at} of {length} is {a:#x}, not {b:#x}"),
        None => format!("{what}: {} elements, not {length}", found.len()),
    }))
}

/// Fails unless `result` is an error of this kind.
pub(crate) fn ensure_error<T>(
    what: &str,
    result: Result<T, Error>,
    kind: ErrorKind,
) -> CheckResult {
    let Err(error) = result else { return Err(Stop::Fail(format!("{what} succeeded"))) };
    ensure!(error.kind() == kind, "{what} gave {:?}, not {kind:?}: {error}", error.kind());
    Ok(())
}

/// Turns the lack of an optional ability into a skip.
pub(crate) fn optional<T>(result: Result<T, Error>, lack: &'static str) -> CheckResult<T> {
    result.map_err(|error| match error.kind() {
        ErrorKind::Unsupported => Stop::Skip(lack),
        _ => error.into(),
    })
}
