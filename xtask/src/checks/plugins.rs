//! LLVM's own libomptarget runs the programs through offramp's plugins.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use offramp_runner::Runtime;
use offramp_runner::suite::Suite;

use super::{Arguments, Device, exports, require_success};
use crate::cases::{ProgramSet, RunSetup};
use crate::openmp::{Builder, Target};
use crate::toolchain::Clang;
use crate::{drivers, plugins, shell, workspace};

pub(super) fn check(arguments: &Arguments) -> Result<()> {
    let mut compilers = Clang::available(&[16, 18])?;
    compilers.retain(|clang| clang.release <= 18);
    if compilers.is_empty() {
        println!("skipped: this needs clang 16 or 18");
        return Ok(());
    }
    compilers
        .retain(|it| arguments.compiler.is_empty() || arguments.compiler.contains(&it.release));
    let all = workspace::target().join("dist/lib").join(plugins::FOLDER);
    plugins::write(&all, None)?;

    let sets = ProgramSet::all()?;
    let mut cases = Vec::new();
    for clang in &compilers {
        let ours = plugins::for_release(&all, clang.release);
        offers_every_call(&ours, clang)?;
        let mut targets =
            Vec::from_iter(arguments.wants(Device::Host).then_some((Target::Host, None)));
        if arguments.wants(Device::Amdgpu) && clang.release == plugins::GPU_RELEASE {
            targets.push((Target::Amd("gfx90a".into()), Some(drivers::hsa_simulator()?)));
        }
        for (target, driver) in targets {
            let builder = &Builder::new("programs", clang, target)?;
            let simulated = driver.is_some();
            let folders = [
                Some(ours.clone()),
                driver,
                runtime_without_plugins(clang)?,
                Some(clang.libraries.clone()),
            ];
            let library_path = folders.into_iter().flatten().collect();
            let setup = RunSetup { builder, runtime: Runtime::Plugin, library_path, simulated };
            cases.extend(setup.cases(&sets, &arguments.options));
        }
    }
    require_success(Suite { cases }.run(workspace::target(), &arguments.options)?)
}

/// A folder that holds only a link to LLVM's runtime, if that runtime has a `DT_RPATH`, as
/// conda-forge's does. Such a runtime loads the plugins in its own folder, whatever
/// `LD_LIBRARY_PATH` says.
fn runtime_without_plugins(clang: &Clang) -> Result<Option<PathBuf>> {
    let runtime = clang.library("libomptarget.so")?;
    if exports::dynamic_entries(&runtime, "RPATH")?.is_empty() {
        return Ok(None);
    }
    let folder = workspace::target().join(format!("llvm-{}-alone", clang.release));
    shell::link(&runtime, &folder.join(shell::file_name(&runtime)))?;
    Ok(Some(folder))
}

/// The plugin exports each name that LLVM's runtime looks up, and nothing of a libomptarget.
fn offers_every_call(folder: &Path, clang: &Clang) -> Result<()> {
    const PREFIX: &str = "__tgt_rtl_";
    let runtime = clang.library("libomptarget.so")?;
    let text = shell::read_text(&runtime)?;
    let theirs = exports::symbols(&runtime, true)?;
    let is_name = |it: &&str| it.starts_with(PREFIX) && !theirs.contains(*it);
    let wanted: BTreeSet<_> = text.split('\0').filter(is_name).map(String::from).collect();
    let offered = exports::symbols(&folder.join("libomptarget.rtl.x86_64.so"), true)?;
    ensure!(!wanted.is_empty(), "no plugin call was found in {}", runtime.display());
    ensure!(wanted.is_subset(&offered), "the plugin lacks {:?}", &wanted - &offered);
    let stray =
        offered.iter().find(|it| !it.starts_with(PREFIX) && *it != "offramp_plugin_version");
    ensure!(stray.is_none(), "the plugin exports {stray:?}");
    println!("LLVM {} looks up {} calls, and the plugin has them all", clang.release, wanted.len());
    Ok(())
}
