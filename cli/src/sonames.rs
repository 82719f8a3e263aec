//! Decides which names of libomptarget offramp answers to.
//!
//! A build from LLVM's main branch, a vendor's build and rustc's each add to the name, as in
//! `libomptarget.so.22.0git`. The name only has to show a release whose layouts the runtime knows.
//! The runtime then goes by each call and each image, as it does for a release.

use std::ops::RangeInclusive;

use offramp_soname::SONAMES;

/// The major release of LLVM that `soname` shows.
fn release(soname: &str) -> Option<u32> {
    let version = soname.strip_prefix("libomptarget.so.")?;
    version.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The oldest and the newest release whose layouts the runtime knows.
pub(crate) fn releases() -> RangeInclusive<u32> {
    let known = || SONAMES.into_iter().filter_map(release);
    known().min().unwrap_or_default()..=known().max().unwrap_or_default()
}

/// Whether offramp's library folder has the runtime under this name.
pub(crate) fn is_installed(soname: &str) -> bool {
    SONAMES.contains(&soname)
}

/// Whether `offramp run` answers to this name.
pub(crate) fn is_served(soname: &str) -> bool {
    // The name becomes part of a path, in lists that the loader splits and expands.
    let is_plain = soname.chars().all(|c| c.is_ascii_alphanumeric() || "._-+~".contains(c));
    is_plain && release(soname).is_some_and(|release| releases().contains(&release))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_served_if_it_shows_a_known_release() {
        let serves = |version: &str| is_served(&format!("libomptarget.so{version}"));
        let newest = *releases().end();
        assert!(SONAMES.into_iter().all(is_served));
        for version in
            [".16git", ".19.1-rc2", ".22.1-rust-1.99.0-nightly", &format!(".{newest}.0git")]
        {
            assert!(serves(version), "{version}");
        }
        for version in
            ["", ".", ".15", ".220", ".22/../x", ".22 x", &format!(".{}.0git", newest + 1)]
        {
            assert!(!serves(version), "{version}");
        }
    }
}
