//! Dependencies point down the layers, and nothing made for testing is linked into the product.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::workspace;

/// The product's folders, from the bottom. Those in one layer do not know each other.
const LAYERS: [&[&str]; 7] = [
    &["core", "hal-amdgpu/hsa-sys"],
    &["rpc"],
    &["hal-cuda", "hal-amdgpu", "hal-host"],
    &["omp"],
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

fn may_link(user: &Path, used: &Path) -> bool {
    let is_outside = OUTSIDE.iter().any(|folder| user.starts_with(folder));
    is_outside || layer(user).zip(layer(used)).is_some_and(|(user, used)| used < user)
}

pub(super) fn check() -> Result<()> {
    let relative = |path: &Path| path.strip_prefix(workspace::root()).unwrap_or(path).to_owned();
    let mut faults = String::new();
    for package in workspace::packages()? {
        let user = relative(package.folder());
        let linked = package.dependencies.iter().filter(|it| it.kind.as_deref() != Some("dev"));
        for used in linked.filter_map(|dependency| dependency.path.as_deref()).map(relative) {
            if !may_link(&user, &used) {
                faults += &format!("\n  {} depends on {}", user.display(), used.display());
            }
        }
    }
    ensure!(faults.is_empty(), "these go against the layers in {}:{faults}", file!());
    Ok(())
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
