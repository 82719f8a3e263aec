//! A folder that runs tests or benchmarks on a machine with no compiler.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::toolchain::{self, Clang, debian};
use crate::{dist, plugins, shell, workspace};

/// The architecture of a bundle, unless another is asked for.
pub(crate) const DEFAULT_ARCH: &str = "sm_90";
/// The bundle's folders for offramp and for libomp. They are separate so that LLVM's runtime can
/// use libomp without finding offramp.
pub(crate) const OFFRAMP: &str = "lib";
pub(crate) const LIBOMP: &str = "libomp";

pub(crate) struct Bundle {
    pub(crate) root: PathBuf,
    /// Whether it holds offramp's plugins, and LLVM's runtime to load them.
    plugin: bool,
}

impl Bundle {
    /// Starts a bundle for programs built by `clang`, with offramp and libomp in it.
    pub(crate) fn new(root: &Path, clang: &Clang, plugin: bool) -> Result<Self> {
        let root = std::path::absolute(root)?;
        if plugin {
            plugins::write(&root.join(OFFRAMP), None)?;
        } else {
            write_offramp(&root, clang)?;
        }
        let libomp = clang.library("libomp.so")?;
        let name = shell::file_name(&libomp);
        shell::copy(&libomp, &root.join(LIBOMP).join(&name))?;
        // conda-forge and Debian name it differently, and a program may have libraries from both.
        for other in ["libomp.so", "libomp.so.5"].into_iter().filter(|&other| other != name) {
            shell::link(&name, &root.join(LIBOMP).join(other))?;
        }
        Ok(Self { root, plugin })
    }

    /// Adds offramp under the name that another release's programs look for. They use the bundle's
    /// libomp.
    pub(crate) fn add_release(&self, clang: &Clang) -> Result<()> {
        write_offramp(&self.root, clang)
    }

    /// Copies in a file from the target folder, and returns its path within the bundle.
    pub(crate) fn add(&self, built: &Path) -> Result<PathBuf> {
        let inside = built.strip_prefix(workspace::target())?;
        if built.exists() {
            shell::copy(built, &self.root.join(inside))?;
        } else {
            eprintln!("warning: {} did not build, and will fail when run", inside.display());
            std::fs::remove_file(self.root.join(inside)).ok();
        }
        Ok(inside.into())
    }

    /// Builds a package's binary into `bin/`, and returns its path within the bundle.
    pub(crate) fn add_tool(&self, package: &str) -> Result<PathBuf> {
        let inside = Path::new("bin").join(package);
        let binary = shell::stripped(&workspace::build(package, package)?)?;
        shell::write_executable(&self.root.join(&inside), binary)?;
        Ok(inside)
    }

    /// Adds LLVM's runtime, with the libraries of its own that other systems lack.
    pub(crate) fn add_llvm_runtime(&self, clang: &Clang) -> Result<()> {
        const ARCHIVE: &str = "llvm.tar.xz";
        let runtime = clang.library("libomptarget.so")?;
        let recipe = format!("an archive of {} and libLLVM", runtime.display());
        let folder =
            toolchain::cached(&format!("llvm-{}-archive", clang.release), &recipe, |to| {
                debian::install("xz-utils")?;
                let mut tar = Command::new("tar");
                tar.args([
                    "--create",
                    "--dereference",
                    "-I",
                    "xz --x86 --lzma2=preset=1",
                    "--file",
                ]);
                tar.arg(to.join(ARCHIVE));
                let listing = shell::output(Command::new("ldd").arg(&runtime))?;
                let needed = listing.split_whitespace().map(Path::new).filter(|path| {
                    let name = shell::file_name(path);
                    path.is_absolute() && (name.starts_with("libLLVM") || name.starts_with("libz3"))
                });
                let plugins = ["cuda", "amdgpu", "x86_64"]
                    .map(|it| clang.libraries.join(format!("libomptarget.rtl.{it}.nextgen.so")));
                let plugins = plugins.iter().map(PathBuf::as_path).filter(|it| it.exists());
                for file in needed.chain([&*runtime]).chain(plugins) {
                    tar.arg("-C")
                        .arg(file.parent().context("no folder")?)
                        .arg(shell::file_name(file));
                }
                shell::run(&mut tar)
            })?;
        shell::copy(&folder.join(ARCHIVE), &self.root.join(ARCHIVE))
    }

    /// Adds the manifest, the runner, and the script that starts `task`, which is `test` or
    /// `bench`. With the plugins, the manifest and script are named after the task, so that both
    /// tasks can share a folder and its copy of LLVM.
    pub(crate) fn finish(self, manifest: &impl Serialize, task: &str) -> Result<()> {
        let (run, list) =
            if self.plugin { (format!("run-{task}"), task) } else { ("run".into(), "manifest") };
        let script =
            include_str!("../scripts/run.sh").replace("@TASK@", task).replace("@LIST@", list);
        self.add_tool("offramp-runner")?;
        shell::write(
            &self.root.join(format!("{list}.json")),
            serde_json::to_vec_pretty(manifest)?,
        )?;
        shell::write_executable(&self.root.join(&run), script)?;
        let files = shell::files_under(&self.root)?;
        let bytes: u64 = files.iter().flat_map(|it| it.symlink_metadata()).map(|it| it.len()).sum();
        let root = self.root.display();
        let mebibytes = bytes as f64 / f64::from(1 << 20);
        println!(
            "Wrote {root} ({mebibytes:.1} MiB). Copy it to the machine and start its `{run}`."
        );
        Ok(())
    }
}

fn write_offramp(root: &Path, clang: &Clang) -> Result<()> {
    let soname = shell::file_name(&clang.library("libomptarget.so")?);
    dist::write_libraries(&root.join(OFFRAMP), None, |name| name == soname)
}
