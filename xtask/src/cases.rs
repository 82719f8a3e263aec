//! Turns the repository's OpenMP programs into tests for the runner.

use std::path::PathBuf;

use anyhow::Result;
use offramp_runner::suite::{Case, Expect, Options};
use offramp_runner::{Launch, Runtime};

use crate::openmp::rust_kernel::SIMULATED_ARCH;
use crate::openmp::{Builder, Source};
use crate::toolchain::Clang;
use crate::{plugins, workspace};

/// Right programs that clang 19 or flang also runs under the checker, where an error or a changed
/// result fails them. Others cannot, because they check that nothing is printed.
const ALSO_CHECKED: [&str; 12] = [
    "cxx_captures",
    "declare_target",
    "every_feature",
    "fortran_descriptors",
    "map_types",
    "mappers",
    "members_and_alignment",
    "memory_api",
    "nowait_pipelines",
    "pointer_attachment",
    "strided_updates",
    "threads_share_mapping",
];

/// The values of `SCALE`, which divides a program's work when it runs as a test: one for a real
/// device, and one for a simulated one.
type Scale = Option<(u32, u32)>;

/// Programs that share a rule for passing, and a scale.
pub(crate) struct ProgramSet {
    pub(crate) sources: Vec<Source>,
    expect: Expect,
    scale: Scale,
}

impl ProgramSet {
    /// The tests of `testing/programs`.
    pub(crate) fn tests() -> Result<Self> {
        let sources = Source::all_in(&workspace::root().join("testing/programs"))?;
        Ok(Self { sources, expect: Expect::PrintsOk, scale: None })
    }

    /// The programs that test the HSA simulator itself, by running on LLVM's own runtime.
    pub(crate) fn controls() -> Result<Self> {
        let sources = Source::all_in(&workspace::root().join("testing/hsa-sim/control"))?;
        Ok(Self { sources, expect: Expect::NeverSkips, scale: None })
    }

    /// The tests, and the benchmarks and examples, which check their own results.
    pub(crate) fn all() -> Result<[Self; 3]> {
        let benchmark = |name| Source::named(&workspace::root().join("bench"), name);
        let names =
            ["overhead", "scale", "first_region", "first_copy", "parallel_copies", "long_chain"];
        let names = names.into_iter().chain(["fortran_overhead"]);
        let benchmarks = names.map(benchmark).collect::<Result<_>>()?;
        let examples = Source::all_in(&workspace::root().join("examples/openmp"))?;
        let scaled =
            |sources, scale| Self { sources, expect: Expect::Succeeds, scale: Some(scale) };
        Ok([scaled(benchmarks, (100, 1000)), scaled(examples, (200, 20_000)), Self::tests()?])
    }
}

/// A build of the programs, and the runtime and driver that they run on.
pub(crate) struct RunSetup<'a> {
    pub(crate) builder: &'a Builder,
    pub(crate) runtime: Runtime,
    pub(crate) library_path: Vec<PathBuf>,
    pub(crate) simulated: bool,
}

impl RunSetup<'_> {
    /// Builds those programs of `sets` that suit the setup and the filters, and makes a test
    /// of each.
    pub(crate) fn cases(&self, sets: &[ProgramSet], options: &Options) -> Vec<Case> {
        let Builder { clang, target, .. } = self.builder;
        let mut cases = Vec::new();
        let mut to_build = Vec::new();
        let runs_rust = target.to_string() == SIMULATED_ARCH;
        for set in sets {
            for source in &set.sources {
                if !options.selects(&source.name) || !source.suits(clang.release, target.backend())
                {
                    continue;
                }
                let mut case = self.case(source, set);
                if self.simulated && source.needs_real_device {
                    case.expect = Expect::Skip("not for a simulated GPU".into());
                } else if self.simulated && source.rust_kernel.is_some() && !runs_rust {
                    case.expect = Expect::Skip(format!("simulated only as {SIMULATED_ARCH}"));
                } else if self.runtime == Runtime::Plugin {
                    plugins::apply_limits(&mut case, clang.release);
                }
                if !matches!(case.expect, Expect::Skip(_)) {
                    to_build.push(source.clone());
                    cases.extend(self.under_checker(&case));
                }
                cases.push(case);
            }
        }
        self.builder.build_all(&to_build, options.jobs);
        cases
    }

    fn under_checker(&self, case: &Case) -> Option<Case> {
        let is_chosen = self.builder.clang.release == Clang::MAIN || case.name.contains("fortran");
        if self.runtime != Runtime::Offramp || !is_chosen || !ALSO_CHECKED.contains(&&*case.name) {
            return None;
        }
        let mut case = case.clone();
        case.variant += ", checked";
        case.launch.set("OFFRAMP_CHECK", 1);
        Some(case)
    }

    fn case(&self, source: &Source, set: &ProgramSet) -> Case {
        let backend = self.builder.target.backend();
        let mut launch = Launch::new(self.builder.executable(source), backend, Some(self.runtime));
        launch.library_path.clone_from(&self.library_path);
        launch.simulated = self.simulated;
        if let Some((real, simulated)) = set.scale {
            launch.set("SCALE", if self.simulated { simulated } else { real });
        }
        if self.runtime != Runtime::Offramp {
            launch.set("TEST_ANY_RUNTIME", 1);
        }
        launch.env.extend(source.env.clone());
        let name = source.name.clone();
        let variant = self.builder.variant();
        let runs_alone = source.needs_whole_device && !self.simulated;
        Case { name, variant, launch, expect: set.expect.clone(), gpu: None, runs_alone }
    }
}

/// A run of the conformance binary, on a back end that is known to have a device.
pub(crate) fn conformance(mut launch: Launch, variant: String) -> Case {
    launch.args = vec![launch.backend.name().into()];
    Case {
        name: "conformance".into(),
        variant,
        launch,
        expect: Expect::NeverSkips,
        gpu: None,
        runs_alone: false,
    }
}
