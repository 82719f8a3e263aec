//! Proves which runtime a program ran on, and that no region fell back to the host.
//!
//! `witness.c` gathers the evidence from inside the process, so programs need no change.

use std::{fs, io, path::Path, process::Command};

use crate::Runtime;

const WITNESS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/witness.so"));
const TESTIMONY: &str = "testimony";

/// Makes `command` load the witness, whose files go in the folder `scratch`.
pub(crate) fn post(command: &mut Command, scratch: &Path) -> io::Result<()> {
    let library = scratch.join("witness.so");
    fs::write(&library, WITNESS)?;
    let mut preload = library.into_os_string();
    if let Some(others) = std::env::var_os("LD_PRELOAD") {
        preload.push(":");
        preload.push(others);
    }
    command.env("LD_PRELOAD", preload).env("TEST_WITNESS", scratch.join(TESTIMONY));
    Ok(())
}

/// What is wrong with the run that the witness posted in `scratch` saw, if anything.
pub(crate) fn objection(scratch: &Path, expected: Runtime) -> Option<String> {
    // No file is the same as no runtime seen.
    let testimony = fs::read_to_string(scratch.join(TESTIMONY)).unwrap_or_default();
    if testimony.is_empty() {
        return Some("no libomptarget was loaded".into());
    }
    let has_plugin = testimony.lines().any(|line| line.starts_with("plugin "));
    let no_plugin = (expected == Runtime::Plugin && !has_plugin)
        .then(|| "no plugin of offramp's was loaded".into());
    let wrong = testimony.lines().find_map(|line| match (line.split_once(' '), expected) {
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
        (Some(("fallback", _)), _) => Some("a region fell back to the host".into()),
        _ => Some(format!("the witness wrote {line:?}")),
    });
    wrong.or(no_plugin)
}
