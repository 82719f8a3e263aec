//! Lays out the product: for `dist`, for `install`, and for the tests to run on.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use offramp_soname::{PRELOAD, SONAMES, renamed};

use crate::toolchain::cross::{self, System};
use crate::{plugins, shell, workspace};

const MODULE_FILE: &str = include_str!("../scripts/modulefile");

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Build for this processor, and for any glibc from 2.28 on. The default is this machine's
    /// processor and glibc
    #[arg(long, value_name = "TRIPLE")]
    pub(crate) target: Option<System>,
}

/// Where to install.
#[derive(clap::Args)]
pub(crate) struct Layout {
    /// The folder that gets bin/, include/ and share/
    #[arg(long, value_name = "DIR")]
    pub(crate) prefix: PathBuf,
    /// The library folder, under the prefix. In lib/offramp or lib64/offramp, the libraries stay
    /// out of the way of LLVM's own
    #[arg(long, value_name = "DIR", default_value = "lib")]
    pub(crate) libdir: PathBuf,
}

/// Builds the runtime and writes it to `folder` under each SONAME that `wanted` accepts.
pub(crate) fn write_libraries(
    folder: &Path,
    system: Option<System>,
    wanted: impl Fn(&str) -> bool,
) -> Result<()> {
    let library = cross::build(system, "offramp-libomptarget", "libomptarget.so")?;
    for soname in SONAMES.into_iter().filter(|soname| wanted(soname)) {
        let copy = renamed(&library, soname).context("libomptarget.so has the wrong SONAME")?;
        shell::write_executable(&folder.join(soname), copy)?;
    }
    Ok(())
}

/// The `lib` folder of the distribution, made up to date without building the rest.
pub(crate) fn libraries() -> Result<PathBuf> {
    let folder = workspace::target().join("dist/lib");
    write_libraries(&folder, None, |_| true)?;
    Ok(folder)
}

pub(crate) fn install(layout: &Layout) -> Result<()> {
    install_for(None, layout)
}

fn install_for(system: Option<System>, Layout { prefix, libdir }: &Layout) -> Result<()> {
    let root = workspace::root();
    write_libraries(&prefix.join(libdir), system, |_| true)?;
    let preload = cross::build(system, "offramp-preload", PRELOAD)?;
    shell::write_executable(&prefix.join(libdir).join(PRELOAD), preload)?;
    plugins::write(&prefix.join(libdir).join(plugins::FOLDER), system)?;

    // With the libraries beside it, the command needs no embedded copy.
    let command = cross::build(system, "offramp --no-default-features", "offramp")?;
    shell::write_executable(&prefix.join("bin/offramp"), command)?;
    // Tells the command where the libraries are.
    let libdir = libdir.strip_prefix(prefix).unwrap_or(libdir);
    shell::write(&prefix.join("share/offramp/libdir"), libdir.as_os_str().as_encoded_bytes())?;
    let module = prefix.join("share/modulefiles/offramp").join(env!("CARGO_PKG_VERSION"));
    shell::write(&module, MODULE_FILE)?;

    std::fs::create_dir_all(prefix.join("include"))?;
    shell::copy_folder(&root.join("include"), &prefix.join("include"))?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        shell::copy(&root.join(licence), &prefix.join("share/doc/offramp").join(licence))?;
    }
    Ok(())
}

/// Writes the distribution's folder and returns it.
pub(crate) fn folder() -> Result<PathBuf> {
    let layout = Layout { prefix: workspace::target().join("dist"), libdir: "lib".into() };
    install(&layout)?;
    Ok(layout.prefix)
}

/// Writes the distribution afresh, and returns the tarball of it.
pub(crate) fn tarball(system: Option<System>) -> Result<PathBuf> {
    let parent = workspace::target().join(system.map(System::triple).unwrap_or_default());
    let folder = parent.join("dist");
    shell::reset_folder(&folder)?;
    install_for(system, &Layout { prefix: folder.clone(), libdir: "lib".into() })?;
    let name = format!("offramp-{}-{}-linux", env!("CARGO_PKG_VERSION"), cross::arch(system));
    let tarball = parent.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    tar.arg(format!("--transform=s,^dist,{name},")).arg("--file").arg(&tarball);
    shell::run(tar.arg("--directory").arg(parent).arg("dist"))?;
    println!("Wrote {} and {}", folder.display(), tarball.display());
    Ok(tarball)
}
