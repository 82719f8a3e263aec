//! Dependencies point down the layers, nothing made for testing is linked into the product, and
//! no modules of a product crate import each other in a cycle.

mod cycles;
mod modules;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::shell;
use crate::workspace::{self, Package};

/// The product's folders, from the bottom. Those in one layer do not know each other.
const LAYERS: [&[&str]; 8] = [
    &["core", "hal-amdgpu/hsa-sys", "cli/soname"],
    &["rpc"],
    &["hal-cuda", "hal-amdgpu", "hal-host"],
    &["omp"],
    &["omp/process"],
    &["omp-abi"],
    // The shared libraries.
    &["omp-abi/*", "cli/preload"],
    &["cli"],
];
/// Folders whose crates may use anything, and that the product may use only in its tests.
const OUTSIDE: [&str; 3] = ["testing", "examples", "xtask"];

fn layer(folder: &Path) -> Option<usize> {
    let matches = |pattern: &&str| match pattern.strip_suffix("/*") {
        Some(parent) => folder.parent() == Some(Path::new(parent)),
        None => folder == Path::new(pattern),
    };
    LAYERS.iter().position(|patterns| patterns.iter().any(matches))
}

fn is_outside(folder: &Path) -> bool {
    OUTSIDE.iter().any(|outside| folder.starts_with(outside))
}

fn may_link(user: &Path, used: &Path) -> bool {
    is_outside(user) || layer(user).zip(layer(used)).is_some_and(|(user, used)| used < user)
}

fn relative(path: &Path) -> PathBuf {
    path.strip_prefix(workspace::root()).unwrap_or(path).to_owned()
}

pub(super) fn check() -> Result<()> {
    let mut faults = String::new();
    for package in workspace::packages()? {
        let user = relative(package.folder());
        let linked = package.dependencies.iter().filter(|it| it.kind.as_deref() != Some("dev"));
        for used in linked.filter_map(|dependency| dependency.path.as_deref()).map(relative) {
            if !may_link(&user, &used) {
                faults += &format!("\n  {} may not depend on {}", user.display(), used.display());
            }
        }
        if !is_outside(&user) {
            for cycle in import_cycles(&package)? {
                faults += &format!("\n  {} has an import cycle: {cycle}", user.display());
            }
        }
    }
    ensure!(faults.is_empty(), "these go against the rules in {}:{faults}", file!());
    Ok(())
}

fn import_cycles(package: &Package) -> Result<Vec<String>> {
    let read = |file: &Path| shell::read_text(&workspace::root().join(file));
    let mut found = Vec::new();
    for root in package.root_files() {
        found.extend(cycles::find(&modules::parse(&relative(root), &read)?));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_downward_links_are_allowed() {
        let allowed = |user, used| may_link(Path::new(user), Path::new(used));
        assert!(allowed("hal-amdgpu", "hal-amdgpu/hsa-sys"));
        assert!(allowed("omp-abi/libomptarget", "omp-abi"));
        assert!(allowed("testing/conformance", "hal-cuda"));
        assert!(!allowed("core", "omp"));
        assert!(!allowed("hal-cuda", "hal-host"));
        assert!(!allowed("cli", "testing/hsa-sim"));
        assert!(!allowed("unplaced", "core"));
    }
}
