//! A release of LLVM from Debian's unstable suite, made to run on Debian 12.
//!
//! Its programs need a newer C library, so they are unpacked together with all that they depend on,
//! and pointed at those files. The suite has no device runtimes for it, so they are built from its
//! source package. Nothing is installed on the system.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{cached, conda, debian};
use crate::shell;

/// The programs that building for a device runs.
const PROGRAMS: &str =
    "clang clang-linker-wrapper clang-nvlink-wrapper lld llvm-ar llvm-link llvm-offload-binary";
const DEVICE_RUNTIME_FLAGS: &str = "-O3 -std=c++17 -c -flto -fvisibility=hidden -nogpulib \
    -nostdlibinc -fno-rtti -fno-exceptions -fconvergent-functions -mllvm -vectorize-slp=false \
    -DSHARED_SCRATCHPAD_SIZE=512 -Iopenmp/device/include -Ilibc -Ioffload/include";
/// Each GPU's triple, and the flags that its device runtime needs.
const GPUS: [(&str, &str); 2] = [
    ("nvptx64-nvidia-cuda", "--cuda-feature=+ptx63"),
    ("amdgcn-amd-amdhsa", "-Xclang -mcode-object-version=none"),
];

/// Sets up this release, and returns the folder that has its `bin` and `lib`.
pub(super) fn llvm(release: u32) -> Result<PathBuf> {
    let n = release;
    let packages =
        format!("clang-{n} clang-tools-{n} lld-{n} llvm-{n} libomp-{n}-dev liboffload-{n}-dev");
    // Test programs run on this system's C library, which is too old for the suite's libomp.
    let libomp = conda::environment(&format!("libomp-{n}"), &format!("llvm-openmp={n}"))?;
    let prefix = format!("usr/lib/llvm-{n}");
    let recipe = format!("Debian unstable's {packages}, with device runtimes");
    let root = cached(&format!("llvm-{n}"), &recipe, |root| {
        let apt = Apt::new()?;
        let prefix = root.join(&prefix);
        apt.unpack(&packages, root)?;
        relocate(root, &prefix)?;
        for name in ["libomp.so", "libomp.so.5"] {
            shell::link(libomp.join("lib/libomp.so"), &prefix.join("lib").join(name))?;
        }
        build_device_runtimes(&apt.source(&format!("llvm-toolchain-{n}"))?, &prefix)
    })?;
    Ok(root.join(prefix))
}

/// A state for apt that is apart from the system's, and lists only the unstable suite.
struct Apt(tempfile::TempDir);

impl Apt {
    fn new() -> Result<Self> {
        let apt = Self(tempfile::tempdir()?);
        let folder = apt.0.path();
        let mirrors = shell::output(Command::new("apt-get").args([
            "indextargets",
            "--no-release-info",
            "--format=$(REPO_URI)",
            "Release: bookworm",
        ]))?;
        let mirror = mirrors.lines().next().context("apt has no mirror of Debian")?;
        let key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
        let sources = ["deb", "deb-src"].map(|kind| format!("{kind} {key} {mirror} sid main\n"));
        shell::write(&folder.join("sources.list"), sources.concat())?;
        shell::write(&folder.join("status"), "")?;
        for empty in ["parts", "lists/partial", "cache/archives/partial"] {
            std::fs::create_dir_all(folder.join(empty))?;
        }
        shell::output(apt.command("apt-get").arg("update"))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (option, name) in [
            ("Etc::sourcelist", "sources.list"),
            ("Etc::sourceparts", "parts"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "cache"),
        ] {
            command.arg(format!("-oDir::{option}={}", self.0.path().join(name).display()));
        }
        command.current_dir(&self.0);
        command
    }

    /// Unpacks the packages and all that they depend on into `root`.
    fn unpack(&self, packages: &str, root: &Path) -> Result<()> {
        let mut apt = self.command("apt-get");
        apt.args(["install", "--yes", "--download-only", "--no-install-recommends"]);
        shell::output(apt.args(packages.split(' ')))?;
        let mut archives = shell::entries(&self.0.path().join("cache/archives"))?;
        archives.retain(|file| shell::file_name(file).ends_with(".deb"));
        archives.iter().try_for_each(|archive| debian::extract(archive, root))
    }

    /// Unpacks the device runtime's part of a source package, and returns its folder.
    fn source(&self, package: &str) -> Result<PathBuf> {
        let listing = shell::output(self.command("apt-cache").args(["showsrc", package]))?;
        // A mirror may lack some files of a version. Only the upstream archive is needed.
        let download = |version: &str| {
            let mut apt = self.command("apt-get");
            apt.args(["source", "--download-only", &format!("{package}={version}")]);
            drop(shell::output(&mut apt));
            let files = shell::entries(self.0.path()).ok()?;
            files.into_iter().find(|file| shell::file_name(file).contains(".orig.tar."))
        };
        let archive =
            listing.lines().filter_map(|it| it.strip_prefix("Version: ")).find_map(download);
        let archive =
            archive.with_context(|| format!("cannot download the source of {package}"))?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--strip-components=1", "--wildcards", "--file"]).arg(archive);
        tar.args(["*/openmp/device/*", "*/offload/include/*", "*/libc/shared/*"]);
        shell::output(tar.current_dir(&self.0))?;
        Ok(self.0.path().into())
    }
}

/// Makes the programs in `prefix` use the loader and the libraries in `root`.
fn relocate(root: &Path, prefix: &Path) -> Result<()> {
    debian::install("patchelf")?;
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let patch = |file: &Path, arguments: &[&str]| {
        shell::output(Command::new("patchelf").args(arguments).arg(file.canonicalize()?)).map(drop)
    };
    let loader = libraries.join("ld-linux-x86-64.so.2").display().to_string();
    let path = format!("{}:{}", libraries.display(), prefix.join("lib").display());
    for program in PROGRAMS.split(' ').map(|name| prefix.join("bin").join(name)) {
        patch(&program, &["--set-interpreter", &loader])?;
        patch(&program, &["--force-rpath", "--set-rpath", &path])?;
    }
    // A library that has a search path of its own would not use the program's.
    for file in [shell::entries(&libraries)?, shell::entries(&prefix.join("lib"))?].concat() {
        let name = shell::file_name(&file);
        if name.starts_with("libLLVM.so") || name.starts_with("libclang-cpp.so") {
            patch(&file, &["--remove-rpath"])?;
        }
    }
    Ok(())
}

/// Builds each GPU's device runtime, and puts it where the clang in `prefix` looks for it.
fn build_device_runtimes(source: &Path, prefix: &Path) -> Result<()> {
    let tool = |name| Command::new(prefix.join("bin").join(name));
    for (triple, flags) in GPUS {
        let folder = prefix.join("lib").join(triple);
        std::fs::create_dir_all(&folder)?;
        let mut link = tool("llvm-link");
        for file in shell::entries(&source.join("openmp/device/src"))? {
            if !shell::file_name(&file).ends_with(".cpp") {
                continue;
            }
            let object = file.with_extension("o");
            let mut clang = tool("clang++");
            clang.arg(format!("--target={triple}")).args(DEVICE_RUNTIME_FLAGS.split(' '));
            clang.args(flags.split(' ')).arg(&file).arg("-o").arg(&object);
            shell::output(clang.current_dir(source))?;
            link.arg(object);
        }
        let bitcode = source.join("runtime.bc");
        shell::output(link.arg("-o").arg(&bitcode))?;
        shell::output(tool("llvm-ar").arg("rcs").arg(folder.join("libompdevice.a")).arg(bitcode))?;
    }
    Ok(())
}
