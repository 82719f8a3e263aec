//! Finds the compilers and libraries that a command needs, installing those that are missing.

mod clang;
mod conda;
pub(crate) mod cross;
pub(crate) mod debian;
mod device_runtime;
mod flang;
pub(crate) mod gpu;
mod offload;
mod other_suite;
pub(crate) mod rust;
mod unstable;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::shell;
pub(crate) use clang::Clang;
pub(crate) use flang::Flang;

/// Where downloads are kept: outside the checkout, so that a fresh clone finds them.
fn cache() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let chosen = variable("XTASK_CACHE").or_else(|| Some(user?.join("offramp-xtask")));
    Ok(std::path::absolute(chosen.context("set XTASK_CACHE to a folder for downloads")?)?)
}

/// Returns the cache's folder `name`. Unless it was already filled from the same `recipe`, it is
/// emptied and `fill` is run on it. The recipe describes the contents, in words for the user.
pub(crate) fn cached(
    name: &str,
    recipe: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = cache()?;
    let folder = cache.join(name);
    let stamp = cache.join(name).join(".recipe");
    let lock = fs::create_dir_all(&cache)
        .and_then(|()| fs::File::create(folder.with_added_extension("lock")))
        .with_context(|| format!("cannot write to {cache:?}; set XTASK_CACHE"))?;
    lock.lock()?;
    if fs::read_to_string(&stamp).ok().as_deref() != Some(recipe) {
        eprintln!("Setting up {recipe} in {}", folder.display());
        shell::reset_folder(&folder)?;
        fill(&folder)?;
        shell::write(&stamp, recipe)?;
    }
    Ok(folder)
}

/// Links `libomp` into `folder`, under the names that conda-forge and Debian give it.
fn link_libomp(libomp: &Path, folder: &Path) -> Result<()> {
    ["libomp.so", "libomp.so.5"].iter().try_for_each(|name| shell::link(libomp, &folder.join(name)))
}
