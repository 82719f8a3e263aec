//! The programs that LLVM's own runtime cannot pass, whatever its plugin.

use offramp_runner::Backend;
use offramp_runner::suite::{Case, Expect};

/// A program, and the releases of LLVM that fail it for one reason.
struct Limit {
    program: &'static str,
    releases: &'static [u32],
    /// Empty means all.
    devices: &'static [Backend],
    /// Whether it is run, to see that it still fails. One that is slow or left to chance is not.
    is_run: bool,
    reason: &'static str,
}

const fn fails(program: &'static str, releases: &'static [u32], reason: &'static str) -> Limit {
    Limit { program, releases, devices: &[], is_run: true, reason }
}

impl Limit {
    const fn not_run(self) -> Self {
        Self { is_run: false, ..self }
    }

    const fn on(self, devices: &'static [Backend]) -> Self {
        Self { devices, ..self }
    }
}

const BOTH: &[u32] = &[16, 18];

#[rustfmt::skip]
const LIMITS: &[Limit] = &[
    fails("soak", BOTH, "x").not_run().on(&[]),
];

/// Makes a case that runs on LLVM's runtime of `release` expect what that runtime can do.
pub(crate) fn apply_limits(case: &mut Case, release: u32) {
    let applies = |limit: &&Limit| {
        (limit.program == case.name && limit.releases.contains(&release))
            && (limit.devices.is_empty() || limit.devices.contains(&case.launch.backend))
    };
    if let Some(limit) = LIMITS.iter().find(applies) {
        let why = format!("LLVM {release} {}", limit.reason);
        case.expect = if limit.is_run { Expect::Fails(why) } else { Expect::Skip(why) };
    }
}
