//! Proves which runtime a program ran on, and that no region fell back to the host.
//!
//! A program can get right answers on the wrong runtime. So `guard.c` is preloaded into it and logs
//! what it sees, and this module reads that log. The program needs no change.

use std::path::{Path, PathBuf};
use std::{fs, io, process::Command};

use crate::Runtime;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.so"));
const LOG: &str = "guard.log";

/// Makes `command` preload the guard library. The library and its log go in the folder `scratch`.
pub(crate) fn attach(command: &mut Command, scratch: &Path) -> io::Result<()> {
    // Under another name, the guard's imports would rule out an early start of the GPU.
    let library = scratch.join("libofframp_guard.so");
    fs::write(&library, LIBRARY)?;
    let mut preload = library.into_os_string();
    let own = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").and_then(|(_, it)| it);
    for others in own.into_iter().chain(std::env::var_os("LD_PRELOAD").as_deref()) {
        preload.push(":");
        preload.push(others);
    }
    command.env("LD_PRELOAD", preload).env("TEST_GUARD_LOG", scratch.join(LOG));
    Ok(())
}

/// Reads the guard's log in `scratch`. The guard creates none if it sees no runtime.
pub(crate) fn read_log(scratch: &Path) -> String {
    fs::read_to_string(scratch.join(LOG)).unwrap_or_default()
}

/// The path of each libomptarget that was loaded.
pub(crate) fn runtimes(log: &str) -> Vec<PathBuf> {
    let paths =
        log.lines().filter_map(|it| it.strip_prefix("offramp ").or(it.strip_prefix("llvm ")));
    paths.map(PathBuf::from).collect()
}

/// Whether a region ran on a device.
pub(crate) fn saw_launch(log: &str) -> bool {
    log.lines().any(|line| line.starts_with("launch "))
}

/// Says what was wrong with the run, if anything.
pub(crate) fn find_violation(log: &str, expected: Runtime) -> Option<String> {
    if log.is_empty() {
        return Some("no libomptarget was loaded".into());
    }
    let has_plugin = log.lines().any(|line| line.starts_with("plugin "));
    let no_plugin = (expected == Runtime::Plugin && !has_plugin)
        .then(|| "no plugin of offramp's was loaded".into());
    let wrong = log.lines().find_map(|line| match (line.split_once(' '), expected) {
        (Some(("llvm" | "plugin", _)), Runtime::Plugin) | (Some(("other", _)), Runtime::Llvm) => {
            None
        }
        (Some(("other", path)), _) => {
            Some(format!("{path} was loaded in place of offramp's plugin"))
        }
        (Some(("plugin", path)), _) => Some(format!("{path} was loaded in place of LLVM's plugin")),
        (Some(("offramp", _)), Runtime::Offramp) | (Some(("llvm", _)), Runtime::Llvm) => None,
        (Some(("llvm", path)), _) => Some(format!("{path} was loaded in place of offramp")),
        (Some(("offramp", path)), _) => Some(format!("{path} was loaded in place of LLVM's")),
        (Some(("launch", _)), _) => None,
        (Some(("fallback", _)), _) => Some("a region fell back to the host".into()),
        _ => Some(format!("the guard wrote {line:?}")),
    });
    wrong.or(no_plugin)
}
