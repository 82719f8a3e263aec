//! The steps that run programs on the host device and on the stand-in GPUs.

use std::path::PathBuf;

use anyhow::Result;
use offramp_runner::suite::{Case, Suite};
use offramp_runner::{Backend, Launch, Runtime};

use super::{Arguments, Device, require_success};
use crate::cases::{self, ProgramSet, RunSetup};
use crate::openmp::{Builder, Target};
use crate::toolchain::Clang;
use crate::{dist, drivers, workspace};

/// How the runtime is told to set up its HSA queues.
#[derive(Clone, Copy)]
struct Queues {
    count: u32,
    packets: u32,
}

const ONE_SMALL: Queues = Queues { count: 1, packets: 64 };
const ONE_LARGE: Queues = Queues { count: 1, packets: 512 };
const FOUR_SMALL: Queues = Queues { count: 4, packets: 64 };
const FOUR_LARGE: Queues = Queues { count: 4, packets: 512 };

/// The release of clang, the architecture and the queues with which the programs run on the HSA
/// simulator. The first four runs cover each shape of queue.
const AMD_BUILDS: [(u32, &str, &[Queues]); 4] = [
    (19, "gfx90a", &[ONE_SMALL, FOUR_LARGE]),
    (19, "gfx942", &[FOUR_SMALL]),
    (16, "gfx90a", &[ONE_LARGE]),
    (Clang::NEWEST, "gfx90a", &[FOUR_SMALL]),
];
/// The architectures and the queues with which the conformance suite runs there.
const AMD_CONFORMANCE: [(&str, Queues); 4] =
    [("gfx90a", ONE_SMALL), ("gfx90a", FOUR_LARGE), ("gfx942", FOUR_SMALL), ("gfx942", ONE_LARGE)];
const SIMULATED_ARCHS: [&str; 2] = ["gfx90a", "gfx942"];

/// The programs of `--quick`: one for each main feature, each of which takes under a second.
const QUICK_PROGRAMS: [&str; 12] = [
    "declare_target",
    "every_feature",
    "kernel_modes",
    "map_types",
    "mappers",
    "memory_api",
    "nowait_overlap",
    "ompt_callbacks",
    "pointer_attachment",
    "reductions",
    "rpc_printf",
    "strided_updates",
];

fn run_cases(cases: Vec<Case>, arguments: &Arguments) -> Result<()> {
    require_success(Suite { cases }.run(workspace::target(), &arguments.options)?)
}

pub(super) fn conformance(arguments: &Arguments) -> Result<()> {
    Clang::main()?;
    let binary = workspace::build("offramp-conformance", "offramp-conformance")?;
    let on_stand_in = |backend, driver| Launch {
        library_path: vec![driver],
        simulated: true,
        ..Launch::new(&binary, backend, None)
    };
    let mut cases = Vec::new();
    if arguments.wants(Device::Host) {
        cases.push(cases::conformance(Launch::new(&binary, Backend::Host, None), "host".into()));
    }
    if arguments.wants(Device::Cuda) {
        let launch = on_stand_in(Backend::Cuda, drivers::cuda_standin()?);
        cases.push(cases::conformance(launch, "CUDA stand-in".into()));
    }
    if arguments.wants(Device::Amdgpu) {
        let launch = on_stand_in(Backend::Amdgpu, drivers::hsa_simulator()?);
        for (arch, queues) in AMD_CONFORMANCE {
            cases.push(with_queues(&cases::conformance(launch.clone(), arch.into()), arch, queues));
        }
    }
    run_cases(cases, arguments)
}

pub(super) fn control(arguments: &Arguments) -> Result<()> {
    let clang = Clang::main()?;
    let library_path = vec![drivers::hsa_simulator()?, clang.libraries.clone()];
    let mut cases = Vec::new();
    for arch in SIMULATED_ARCHS {
        let builder = &Builder::new("control", &clang, Target::Amd(arch.into()))?;
        let library_path = library_path.clone();
        let setup = RunSetup { builder, runtime: Runtime::Llvm, library_path, simulated: true };
        for mut case in setup.cases(&[ProgramSet::controls()?], &arguments.options) {
            case.launch.set("OFFRAMP_SIM_ARCH", arch);
            cases.push(case);
        }
    }
    run_cases(cases, arguments)
}

/// One compiler's programs for one device, and the simulator's queues if the device is AMD's.
struct Build {
    builder: Builder,
    queues: Option<&'static [Queues]>,
}

impl Build {
    fn all(arguments: &Arguments) -> Result<Vec<Self>> {
        let compilers = match &*arguments.compiler {
            [] if arguments.quick => vec![Clang::main()?],
            [] => Clang::available(&Clang::RELEASES)?,
            chosen => chosen.iter().map(|&release| Clang::get(release)).collect::<Result<_>>()?,
        };
        let mut builds = Vec::new();
        for clang in &compilers {
            let mut add = |target, queues| {
                let builder = Builder::new("programs", clang, target);
                builder.map(|builder| builds.push(Self { builder, queues }))
            };
            if arguments.wants(Device::Host) {
                add(Target::Host, None)?;
            }
            if arguments.wants(Device::Cuda)
                && [Clang::MAIN, Clang::NEWEST].contains(&clang.release)
            {
                add(Target::Ptx, None)?;
            }
            for (release, arch, queues) in AMD_BUILDS {
                if arguments.wants(Device::Amdgpu) && clang.release == release {
                    add(Target::Amd(arch.into()), Some(queues))?;
                    if arguments.quick {
                        break;
                    }
                }
            }
        }
        Ok(builds)
    }

    /// Builds the programs that are out of date, and makes a test of each.
    fn cases(&self, arguments: &Arguments, library_path: Vec<PathBuf>) -> Result<Vec<Case>> {
        let Self { builder, queues } = self;
        let runtime = if arguments.on_llvm { Runtime::Llvm } else { Runtime::Offramp };
        let simulated = builder.target != Target::Host;
        let setup = RunSetup { builder, runtime, library_path, simulated };
        let mut options = arguments.options.clone();
        if arguments.quick && options.names.is_empty() {
            options.names = QUICK_PROGRAMS.map(String::from).into();
        }
        let cases = setup.cases(&ProgramSet::all()?, &options);
        let Some(queues) = queues else { return Ok(cases) };
        let arch = builder.target.to_string();
        let mut variants = Vec::new();
        for case in &cases {
            variants.extend(queues.iter().map(|&it| with_queues(case, &arch, it)));
        }
        Ok(variants)
    }
}

/// Sets up the compilers and builds the programs, at the lowest priority. Errors are ignored here,
/// since [`run`] repeats the work and reports them.
pub(super) fn build_ahead(arguments: &Arguments) {
    // SAFETY: on Linux this only lowers the priority of this thread and of what it starts.
    unsafe { libc::nice(19) };
    for build in Build::all(arguments).unwrap_or_default() {
        drop(build.cases(arguments, Vec::new()));
    }
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let ours = (!arguments.on_llvm).then(dist::libraries).transpose()?;
    let mut cases = Vec::new();
    for build in Build::all(arguments)? {
        let driver = match build.builder.target.backend() {
            Backend::Host => None,
            Backend::Cuda => Some(drivers::cuda_standin()?),
            Backend::Amdgpu => Some(drivers::hsa_simulator()?),
        };
        let folders = [ours.clone(), driver, Some(build.builder.clang.libraries.clone())];
        println!("building for {}", build.builder.variant());
        cases.extend(build.cases(arguments, folders.into_iter().flatten().collect())?);
    }
    run_cases(cases, arguments)
}

/// A copy of `case` that runs on a simulated `arch` with these queues. A program's own `env:`
/// directive overrides them.
fn with_queues(case: &Case, arch: &str, Queues { count, packets }: Queues) -> Case {
    let mut case = case.clone();
    case.variant += &format!(", queues {count} x {packets}");
    case.launch.set("OFFRAMP_SIM_ARCH", arch);
    for (name, value) in [("HSA_QUEUE_SIZE", packets), ("NUM_HSA_QUEUES", count)] {
        case.launch.env.entry(format!("LIBOMPTARGET_AMDGPU_{name}")).or_insert(value.to_string());
    }
    case
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_quick_program_exists_and_runs_on_every_back_end() {
        let sources = ProgramSet::tests().unwrap().sources;
        for name in QUICK_PROGRAMS {
            let source = sources.iter().find(|it| it.name == name).expect(name);
            let backends = [Backend::Host, Backend::Cuda, Backend::Amdgpu];
            assert!(backends.into_iter().all(|it| source.suits(Clang::MAIN, it)), "{name}");
            assert!(!source.needs_real_device, "{name}");
        }
    }
}
