//! The suites on real GPUs, here or from a bundle.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use offramp_runner::suite::{Case, Expect, Options, Suite};
use offramp_runner::{Backend, Launch, Runtime, gpu};

use crate::bundle::{self, Bundle};
use crate::cases::{self, ProgramSet, RunSetup};
use crate::checks::examples;
use crate::openmp::{Builder, Source, Target};
use crate::toolchain::{Clang, Flang};
use crate::{checks, plugins, workspace};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Write a folder that runs the tests on a machine with no compiler
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// The bundle's architectures
    #[arg(long, value_delimiter = ',', requires = "bundle", default_value = bundle::DEFAULT_ARCH)]
    arch: Vec<String>,
    /// Run clang 16's programs on LLVM 16's runtime, with offramp as its plugin
    #[arg(long, requires = "bundle")]
    plugin: bool,
    /// Build the programs with this release of clang and flang [default: clang 19, flang 22]
    #[arg(long, value_name = "RELEASE", conflicts_with = "plugin")]
    compiler: Option<u32>,
    /// Build the programs at the lowest level of optimisation that the compiler can
    #[arg(long)]
    unoptimised: bool,
    /// For sm_90, use the programs that `test` builds for the CUDA stand-in
    #[arg(long)]
    keep_ptx: bool,
    /// Leave out the conformance suite, and keep only the OpenMP programs
    #[arg(long)]
    no_conformance: bool,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        bundle,
        arch,
        plugin,
        compiler,
        unoptimised,
        keep_ptx,
        no_conformance,
        options,
    } = arguments;
    let mut archs = match bundle {
        Some(_) => arch,
        None => gpu::present().into_iter().map(|gpu| gpu.arch).collect(),
    };
    ensure!(!archs.is_empty(), "no NVIDIA or AMD GPU was found; `--bundle DIR` packs the tests");
    archs.sort();
    archs.dedup();
    let targets = archs.iter().map(|arch| Target::gpu(arch)).collect::<Result<Vec<_>>>()?;

    // A local run also goes through a bundle, so that both ways of running use the same code.
    let clang =
        compiler.or(plugin.then_some(plugins::GPU_RELEASE)).map_or_else(Clang::main, Clang::get)?;
    let clang = clang.for_gpus()?;
    let runtime = if plugin { Runtime::Plugin } else { Runtime::Offramp };
    let folder = bundle.clone().unwrap_or_else(|| workspace::target().join("gpu-tests"));
    let packed = Bundle::new(&folder, &clang, plugin)?;
    if plugin {
        packed.add_llvm_runtime(&clang)?;
    }
    // Unless a release is chosen, flang 22 builds the Fortran programs.
    let is_wanted = |set: &ProgramSet| set.sources.iter().any(|it| options.selects(&it.name));
    let adds_fortran = compiler.is_none() && !plugin && clang.release < Flang::MAIN;
    let for_flang = (adds_fortran && fortran_programs()?.iter().any(is_wanted))
        .then(Flang::main_clang)
        .flatten();
    for_flang.iter().try_for_each(|clang| packed.add_release(clang))?;
    let mut suite = Suite::default();
    for target in targets {
        let arch = target.to_string();
        let mut cases = Vec::new();
        let wants = |name| !no_conformance && !plugin && options.selects(name);
        if wants("conformance") {
            let program = packed.add_tool("offramp-conformance")?;
            cases.push(cases::conformance(
                Launch::new(program, target.backend(), None),
                arch.clone(),
            ));
        }
        if target.backend() == Backend::Cuda && wants("minimal") {
            let launch = Launch::new(packed.add(&examples::minimal()?)?, Backend::Cuda, None);
            cases.push(examples::case("minimal", launch, Expect::PrintsOk));
        }
        let target = if keep_ptx && arch == "sm_90" { Target::Ptx } else { target };
        let all = (&clang, ProgramSet::all()?);
        for (clang, sets) in [all].into_iter().chain(for_flang.iter().zip([fortran_programs()?])) {
            let builder = Builder::new("programs", clang, target.clone())?;
            let builder = if unoptimised { builder.unoptimised() } else { builder };
            cases.extend(pack(&packed, &builder, &sets, runtime, &options)?);
        }
        suite.cases.extend(cases.into_iter().map(|case| Case { gpu: Some(arch.clone()), ..case }));
    }
    match bundle {
        Some(_) => packed.finish(&suite, "test"),
        None => checks::require_success(suite.run(&packed.root, &options)?),
    }
}

fn fortran_programs() -> Result<[ProgramSet; 3]> {
    let mut sets = ProgramSet::all()?;
    sets.iter_mut().for_each(|set| set.sources.retain(Source::is_fortran));
    Ok(sets)
}

fn pack(
    bundle: &Bundle,
    builder: &Builder,
    sets: &[ProgramSet],
    runtime: Runtime,
    options: &Options,
) -> Result<Vec<Case>> {
    let library_path = vec![bundle::OFFRAMP.into(), bundle::LIBOMP.into()];
    let setup = RunSetup { builder, runtime, library_path, simulated: false };
    let mut cases = setup.cases(sets, options);
    let is_built = |case: &Case| !matches!(case.expect, Expect::Skip(_));
    for case in cases.iter_mut().filter(|case| is_built(case)) {
        case.launch.program = bundle.add(&case.launch.program)?;
    }
    let sources = sets.iter().flat_map(|family| &family.sources);
    for source in
        sources.filter(|it| cases.iter().any(|case| case.name == it.name && is_built(case)))
    {
        source.libraries.iter().try_for_each(|it| bundle.add(&builder.library(it)).map(drop))?;
    }
    Ok(cases)
}
