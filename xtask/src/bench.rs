//! Builds the benchmarks and compares offramp with LLVM's runtime, here or from a bundle.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use offramp_runner::bench::{Comparison, Options, Plan};
use offramp_runner::{Backend, gpu, parallel};

use crate::bundle::{self, Bundle};
use crate::openmp::{Builder, Source, Target};
use crate::toolchain::{self, Clang, Flang};
use crate::{dist, drivers, plugins, shell, workspace};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Write a folder that runs the benchmarks on a machine with no compiler
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Where to run [default: the first GPU, else the host; cuda for a bundle]
    #[arg(long)]
    device: Option<Device>,
    /// The GPU's architecture [default: that of the GPU present; sm_90 or gfx90a for a bundle]
    #[arg(long)]
    arch: Option<String>,
    /// Use only this release of clang and of LLVM's runtime [default: 19, and 22 on the host]
    #[arg(long, value_name = "RELEASE")]
    compiler: Option<u32>,
    /// Compare offramp's plugin with LLVM's, both under LLVM 16's runtime
    #[arg(long, requires = "bundle", conflicts_with = "compiler")]
    plugin: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Device {
    /// The CPU
    Host,
    /// An NVIDIA GPU
    Cuda,
    /// An AMD GPU
    Amdgpu,
    /// The HSA simulator, where operations are counted and not timed
    Sim,
}

impl Arguments {
    fn target(&self) -> Result<Target> {
        let first = |backend| gpu::present().into_iter().find(|gpu| gpu.backend == backend);
        let arch = match (self.device, &self.arch, self.bundle.is_some()) {
            (Some(Device::Host), ..) => return Ok(Target::Host),
            (_, Some(arch), _) => arch.clone(),
            (Some(Device::Sim), ..) | (Some(Device::Amdgpu), _, true) => "gfx90a".into(),
            (_, _, true) => bundle::DEFAULT_ARCH.into(),
            (Some(Device::Cuda), ..) => first(Backend::Cuda).context("no NVIDIA GPU is here")?.arch,
            (Some(Device::Amdgpu), ..) => {
                first(Backend::Amdgpu).context("no AMD GPU is here")?.arch
            }
            (None, ..) => match gpu::present().into_iter().next() {
                Some(gpu) => gpu.arch,
                None => return Ok(Target::Host),
            },
        };
        Target::gpu(&arch)
    }
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    let Arguments { bundle, options, .. } = &arguments;
    let simulated = arguments.device == Some(Device::Sim);
    ensure!(!simulated || bundle.is_none(), "the simulator runs anywhere: leave out --bundle");
    ensure!(!simulated || arguments.arch.is_none(), "the counts are for gfx90a: leave out --arch");
    let own_commands = options.has_commands();
    ensure!(!simulated || !own_commands, "times mean nothing on the simulator: use another device");
    let mut sources = sources(&if simulated { vec!["overhead"] } else { options.programs()? })?;
    let target = arguments.target()?;
    let compilers = match arguments.compiler.or(arguments.plugin.then_some(plugins::GPU_RELEASE)) {
        Some(release) => vec![Clang::get(release)?],
        None if target == Target::Host && bundle.is_none() && !own_commands => {
            Clang::available(&[19, 22])?
        }
        None => vec![Clang::main()?],
    };

    // Before release 22, flang 22 builds the Fortran rows.
    let wants_flang =
        target != Target::Host && !arguments.plugin && sources.iter().any(Source::is_fortran);
    let for_flang = wants_flang.then(Flang::main_clang).flatten();
    sources.retain(|source| !source.is_fortran() || for_flang.is_some());

    let ours = bundle.is_none().then(dist::libraries).transpose()?;
    let driver = simulated.then(drivers::hsa_simulator).transpose()?;
    let mut plan = Plan { comparisons: Vec::new() };
    for clang in &compilers {
        let llvm_path: Vec<_> = driver.iter().chain([&clang.libraries]).cloned().collect();
        let mut comparison = Comparison {
            title: String::new(),
            backend: target.backend(),
            simulated,
            gpu: (target != Target::Host && !simulated).then(|| target.to_string()),
            floor: None,
            offramp_path: ours.iter().chain(&llvm_path).cloned().collect(),
            plugin: arguments.plugin,
            llvm_path,
            llvm_release: clang.release,
            flang_release: for_flang.as_ref().map(|it| it.release.max(clang.release)),
            programs: PathBuf::new(),
        };
        let mut built = Vec::new();
        if !own_commands {
            let builder = Builder::new("bench", clang, target.clone())?;
            let results = parallel::map(&sources, parallel::processors(), |it| builder.build(it));
            built = results.into_iter().collect::<Result<_>>()?;
            comparison.title = builder.variant() + if simulated { ", simulated" } else { "" };
            comparison.floor = (target.backend() == Backend::Cuda).then(build_floor).transpose()?;
            comparison.programs = builder.folder;
        }
        if let Some(folder) = bundle {
            let bundle = Bundle::new(folder, clang, arguments.plugin)?;
            comparison.title += if arguments.plugin { ", as a plugin" } else { "" };
            pack(&bundle, &mut comparison, &built)?;
            if let Some(other) = for_flang.as_ref().filter(|it| it.release > clang.release) {
                bundle.add_release(other)?;
            }
            bundle.add_llvm_runtime(clang)?;
            plan.comparisons.push(comparison);
            if own_commands {
                println!(
                    "The bundle holds no programs. Copy yours too, and name them to its script."
                );
            }
            return bundle.finish(&plan, "bench");
        }
        plan.comparisons.push(comparison);
    }
    plan.run(workspace::target(), options)
}

fn sources(names: &[&str]) -> Result<Vec<Source>> {
    let find = |name| {
        let in_folder = |folder| Source::named(&workspace::root().join(folder), name);
        let mut source = in_folder("bench").or_else(|_| in_folder("examples/openmp"))?;
        source.flags.push("-O3".into());
        Ok(source)
    };
    names.iter().copied().map(find).collect()
}

fn build_floor() -> Result<PathBuf> {
    let toolkit = toolchain::gpu::cuda()?;
    let floor = workspace::target().join("bench/floor");
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-fopenmp"]).arg(workspace::root().join("bench/floor.c"));
    cc.arg("-I").arg(toolkit.join("include")).arg("-L").arg(toolkit.join("lib64/stubs"));
    shell::output(cc.args(["-lcuda", "-o"]).arg(&floor))?;
    Ok(floor)
}

/// Copies in the programs, and makes the comparison's paths those within the bundle.
fn pack(bundle: &Bundle, comparison: &mut Comparison, programs: &[PathBuf]) -> Result<()> {
    for program in programs {
        comparison.programs = bundle.add(program)?.parent().unwrap_or(Path::new("")).into();
    }
    comparison.floor = comparison.floor.as_deref().map(|floor| bundle.add(floor)).transpose()?;
    comparison.offramp_path = vec![bundle::OFFRAMP.into(), bundle::LIBOMP.into()];
    comparison.llvm_path = vec![bundle::LIBOMP.into()];
    Ok(())
}
