//! `cargo xtask test-aarch64`: the Rust tests and the host device's programs, under qemu.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use offramp_runner::Runtime;
use offramp_runner::suite::{Expect, Options, Suite};
use offramp_soname::renamed;

use crate::cases::{ProgramSet, RunSetup};
use crate::openmp::{Builder, Target};
use crate::toolchain::cross::{self, System};
use crate::toolchain::{Clang, debian};
use crate::{checks, shell, workspace};

const QEMU: &str = "qemu-aarch64-static";
/// Where Debian's cross compiler keeps the C and C++ libraries.
const LIBRARIES: &str = "/usr/aarch64-linux-gnu";
const WRAPPED: &str = "-Wl,--wrap=execve,--wrap=execvp,--wrap=posix_spawnp";

/// The programs that cannot pass under qemu, and why.
const UNSUITED_PROGRAMS: [(&str, &str); 2] = [
    ("exit_with_threads", "/proc shows qemu's system calls, and not the program's"),
    ("shared_libraries", "it measures resident memory, which includes qemu's"),
];
/// Parts of the names of the Rust tests that are left out. The first two read a thread's system
/// call from /proc, and the others are too slow under qemu.
const SKIPPED_TESTS: [&str; 3] =
    ["only_if_the_exit_waits_for_it", "blocks_until_it_is_joined", "fuzz_"];
/// The packages whose tests need no simulated GPU.
const PACKAGES: &str =
    "offramp-core,offramp-hal-host,offramp-omp,offramp-omp-abi,offramp-omp-process,offramp-rpc";

/// What `cargo xtask test` runs: the programs that depend on code for each processor, on the C ABI
/// or on threads.
const CI_PROGRAMS: [&str; 6] = [
    "cxx_captures",
    "declare_target",
    "every_feature",
    "initial_thread",
    "mappers",
    "nowait_overlap",
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Run only this part
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    /// Run the Rust tests of these packages
    #[arg(short, long, value_name = "NAME", value_delimiter = ',', default_value = PACKAGES)]
    package: Vec<String>,
    /// The page size that qemu reports
    #[arg(long, value_name = "BYTES", default_value_t = 4096)]
    page_size: usize,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The OpenMP programs, on the host device
    Programs,
    /// cargo test
    Unit,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let emulator = Emulator::new(arguments.page_size)?;
    let wants = |part| arguments.only.is_none_or(|only| only == part);
    let programs = wants(Part::Programs).then(|| emulator.run_programs(&arguments.options));
    let unit = wants(Part::Unit)
        .then(|| emulator.run_unit_tests(&arguments.package, &arguments.options.names));
    programs.into_iter().chain(unit).collect()
}

/// The `aarch64` step of `cargo xtask test`.
pub(crate) fn run_subset(options: &Options) -> Result<()> {
    if !debian::is_bookworm() {
        println!("skipped: this needs Debian 12");
        return Ok(());
    }
    let names = CI_PROGRAMS.map(String::from).into();
    Emulator::new(4096)?.run_programs(&Options { names, ..options.clone() })
}

struct Emulator {
    qemu: PathBuf,
    page_size: usize,
    folder: PathBuf,
    /// The object file with which an executable can start other aarch64 programs.
    exec: PathBuf,
    /// A C compiler that links `exec` into each executable.
    linker: PathBuf,
}

impl Emulator {
    fn new(page_size: usize) -> Result<Self> {
        ensure!(debian::is_bookworm(), "this needs Debian 12; on aarch64 itself, use `cargo test`");
        debian::install("qemu-user-static")?;
        let qemu = shell::which(QEMU).with_context(|| format!("{QEMU} is not on PATH"))?;
        let gcc = System::Aarch64.tool("gcc")?;
        let folder = workspace::target().join("aarch64");
        let [exec, linker] = ["exec.o", "cc"].map(|name| folder.join(name));
        let script = format!(
            "#!/bin/sh\ncase \" $* \" in *' -shared '*) exec {gcc:?} \"$@\" ;; esac\n\
             exec {gcc:?} {exec:?} {WRAPPED} \"$@\"\n"
        );
        shell::write_executable(&linker, script)?;
        let mut compile = Command::new(gcc);
        compile.args(["-c", "-O2", "-fPIC", "-Wall", "-Werror"]);
        compile.args([format!("-DQEMU={qemu:?}"), format!("-DLIBRARIES={LIBRARIES:?}")]);
        compile.arg(workspace::root().join("xtask/scripts/emulated_exec.c"));
        shell::run(compile.arg("-o").arg(&exec))?;
        Ok(Self { qemu, page_size, folder, exec, linker })
    }

    /// qemu's settings. They are variables so that child processes inherit them.
    fn variables(&self) -> [(String, String); 3] {
        let variables = [
            ("QEMU_LD_PREFIX", LIBRARIES.into()),
            ("QEMU_PAGESIZE", self.page_size.to_string()),
            // The default processor signs return addresses, which is slow to emulate.
            ("QEMU_CPU", "neoverse-n1".into()),
        ];
        variables.map(|(name, value)| (name.into(), value))
    }

    fn run_unit_tests(&self, packages: &[String], names: &[String]) -> Result<()> {
        let mut cargo =
            System::Aarch64.cargo("test --quiet --tests --no-fail-fast", &self.linker)?;
        cargo.args(packages.iter().map(|name| format!("--package={name}")));
        // Tests compile C with `cc`, which this script makes the cross compiler.
        let Self { folder, qemu, .. } = self;
        let runner = folder.join("run");
        let script = format!("#!/bin/sh\nPATH={folder:?}:$PATH exec {qemu:?} \"$@\"\n");
        shell::write_executable(&runner, script)?;
        cargo.env(System::Aarch64.cargo_variable("RUNNER"), runner).envs(self.variables());
        cargo.arg("--").args(names);
        shell::run(cargo.args(SKIPPED_TESTS.map(|name| format!("--skip={name}"))))
    }

    /// Builds the runtime without optimisation, and returns the folder where programs find it.
    fn runtime(&self) -> Result<PathBuf> {
        let build = "build --package offramp-libomptarget";
        shell::run(&mut System::Aarch64.cargo(build, &self.linker)?)?;
        let built =
            workspace::target().join(System::Aarch64.triple()).join("debug/libomptarget.so");
        let soname = format!("libomptarget.so.{}.1", Clang::MAIN);
        let copy = renamed(&shell::read(&built)?, &soname).context("the SONAME is wrong")?;
        shell::write_executable(&self.folder.join(soname), copy)?;
        Ok(self.folder.clone())
    }

    fn run_programs(&self, options: &Options) -> Result<()> {
        let mut clang = Clang::main()?;
        clang.libraries = cross::aarch64_openmp(clang.release)?;
        let builder = Builder::new("aarch64", &clang, Target::Host)?;
        let mut tests = ProgramSet::tests()?;
        for source in &mut tests.sources {
            source.flags.extend(cross_flags(Some(&self.exec)));
            for library in &mut source.libraries {
                library.flags.extend(cross_flags(library.is_child.then_some(&self.exec)));
            }
        }
        let setup = RunSetup {
            builder: &builder,
            runtime: Runtime::Offramp,
            library_path: vec![self.runtime()?, clang.libraries.clone()],
            simulated: false,
        };
        let mut cases = setup.cases(&[tests], options);
        for case in &mut cases {
            let launch = &mut case.launch;
            let program = std::mem::replace(&mut launch.program, self.qemu.clone());
            launch.args.insert(0, program.display().to_string());
            launch.env.extend(self.variables());
            // The guard is built for this machine. LLVM's runtime cannot be loaded by mistake,
            // since there is no libLLVM for aarch64.
            launch.runtime = None;
            if let Some((_, why)) = UNSUITED_PROGRAMS.iter().find(|(name, _)| *name == case.name) {
                case.expect = Expect::Skip((*why).into());
            }
        }
        checks::require_success(Suite { cases }.run(workspace::target(), options)?)
    }
}

/// The flags that make clang build both sides of a program for aarch64. They come last, and so
/// override the builder's.
fn cross_flags(exec: Option<&Path>) -> Vec<String> {
    let mut flags = vec!["--target=aarch64-linux-gnu".to_owned()];
    flags.push("-fopenmp-targets=aarch64-unknown-linux-gnu".into());
    flags.extend(exec.map(|exec| format!("{WRAPPED},{}", exec.display())));
    flags
}
