//! One library under each name that a release of LLVM gives libomptarget.
//!
//! `xtask` and the preloaded library include this file too, so it uses nothing else of the crate.

/// The SONAMEs of LLVM 16 to 22.
pub(crate) const SONAMES: [&str; 7] = [
    "libomptarget.so.16",
    "libomptarget.so.17",
    "libomptarget.so.18.1",
    "libomptarget.so.19.1",
    "libomptarget.so.20.1",
    "libomptarget.so.21.1",
    "libomptarget.so.22.1",
];

/// The file, beside those, that `offramp run` preloads.
pub(crate) const PRELOAD: &str = "libofframp_preload.so";

/// The name that the library is linked with, between its neighbours' terminators. None is longer.
const LINKED_AS: &[u8] = b"\0libomptarget.so.19.1\0";

/// A copy of `library` whose SONAME is one of [`SONAMES`], or `None` if it is not our library.
pub(crate) fn renamed(library: &[u8], soname: &str) -> Option<Vec<u8>> {
    // Linkers put the dynamic string table ahead of all other data.
    let start = library.windows(LINKED_AS.len()).position(|bytes| bytes == LINKED_AS)?;
    let mut copy = library.to_vec();
    let name = &mut copy[start + 1..start + LINKED_AS.len() - 1];
    name.fill(0);
    name.get_mut(..soname.len())?.copy_from_slice(soname.as_bytes());
    Some(copy)
}
