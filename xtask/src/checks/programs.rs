//! The steps that run programs on the host device and on the stand-in GPUs.

use std::time::Instant;

use anyhow::Result;
use offramp_runner::suite::{Case, Suite};
use offramp_runner::{Backend, Launch, Runtime};

use super::{Arguments, Device, require_success};
use crate::cases::{self, Family, Stage};
use crate::openmp::{Builder, Target};
use crate::toolchain::Clang;
use crate::{dist, drivers, workspace};

/// The size and the number of HSA queues.
type Queues = (u32, u32);

/// What the HSA simulator runs. Each build meets both sizes and both numbers of queues, and
/// between them they meet all four pairs.
const AMD_BUILDS: [(u32, &str, [Queues; 2]); 3] = [
    (19, "gfx90a", [(64, 1), (512, 4)]),
    (19, "gfx942", [(64, 4), (512, 1)]),
    (16, "gfx90a", [(64, 4), (512, 1)]),
];
const SIMULATED_ARCHS: [&str; 2] = ["gfx90a", "gfx942"];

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
        for (_, arch, queues) in AMD_BUILDS.into_iter().filter(|build| build.0 == Clang::MAIN) {
            let case = cases::conformance(launch.clone(), arch.into());
            cases.extend(queues.map(|queues| with_queues(&case, arch, queues)));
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
        let stage = Stage { builder, runtime: Runtime::Llvm, library_path, simulated: true };
        for mut case in stage.cases(&[Family::controls()?], &arguments.options) {
            case.launch.set("OFFRAMP_SIM_ARCH", arch);
            cases.push(case);
        }
    }
    run_cases(cases, arguments)
}

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let compilers = match &*arguments.compiler {
        [] => Clang::available(&Clang::RELEASES)?,
        chosen => chosen.iter().map(|&release| Clang::get(release)).collect::<Result<_>>()?,
    };
    let runtime = if arguments.on_llvm { Runtime::Llvm } else { Runtime::Offramp };
    let ours = (runtime == Runtime::Offramp).then(dist::libraries).transpose()?;
    let families = Family::all()?;
    let build = |clang: &Clang, target, driver: Option<_>| -> Result<Vec<Case>> {
        let (builder, started) = (&Builder::new("programs", clang, target)?, Instant::now());
        let simulated = driver.is_some();
        let folders = [ours.clone(), driver, Some(clang.libraries.clone())];
        let library_path = folders.into_iter().flatten().collect();
        let stage = Stage { builder, runtime, library_path, simulated };
        let cases = stage.cases(&families, &arguments.options);
        let (variant, seconds) = (builder.variant(), started.elapsed().as_secs());
        println!("{variant}: {} programs ready in {seconds} s", cases.len());
        Ok(cases)
    };

    let mut cases = Vec::new();
    for clang in &compilers {
        if arguments.wants(Device::Host) {
            cases.extend(build(clang, Target::Host, None)?);
        }
        if arguments.wants(Device::Cuda) && clang.release == Clang::MAIN {
            cases.extend(build(clang, Target::Ptx, Some(drivers::cuda_standin()?))?);
        }
        for (release, arch, queues) in AMD_BUILDS {
            if arguments.wants(Device::Amdgpu) && clang.release == release {
                for case in build(clang, Target::Amd(arch.into()), Some(drivers::hsa_simulator()?))?
                {
                    cases.extend(queues.map(|queues| with_queues(&case, arch, queues)));
                }
            }
        }
    }
    run_cases(cases, arguments)
}

/// The case on a simulated `arch`. A program's own choice of queues stands.
fn with_queues(case: &Case, arch: &str, (size, count): Queues) -> Case {
    let mut case = case.clone();
    case.variant += &format!(", queues {count} x {size}");
    case.launch.set("OFFRAMP_SIM_ARCH", arch);
    for (name, value) in [("HSA_QUEUE_SIZE", size), ("NUM_HSA_QUEUES", count)] {
        case.launch.env.entry(format!("LIBOMPTARGET_AMDGPU_{name}")).or_insert(value.to_string());
    }
    case
}
