//! The names of offramp's shared libraries, for the command, the preloaded library and `xtask`.
//!
//! Each release of LLVM gives libomptarget a different SONAME, and a program asks the loader for
//! that exact name. offramp is built once, and copied under each name.

/// The SONAMEs of LLVM 16 to 23.
pub const SONAMES: [&str; 8] = [
    "libomptarget.so.16",
    "libomptarget.so.17",
    "libomptarget.so.18.1",
    "libomptarget.so.19.1",
    "libomptarget.so.20.1",
    "libomptarget.so.21.1",
    "libomptarget.so.22.1",
    "libomptarget.so.23.1",
];

/// The library that `offramp run` preloads. It is in the same folder as the runtime.
pub const PRELOAD: &str = "libofframp_preload.so";

/// The variable in which `offramp run` lists its copies of the runtime under other builds' names,
/// for the preloaded library. It is no setting, so it does not begin as those do.
pub const RENAMED_RUNTIMES: &str = "_OFFRAMP_RENAMED_RUNTIMES";

/// The SONAME that the runtime is linked with, as it appears in the string table. No name in
/// [`SONAMES`] is longer, so any of them can be written over it.
const LINKED_AS: &[u8] = b"\0libomptarget.so.19.1\0";

/// A copy of `library` with the SONAME `soname`, or `None` if it is not offramp's runtime.
pub fn renamed(library: &[u8], soname: &str) -> Option<Vec<u8>> {
    // Linkers put the dynamic string table ahead of all other data, so the first match is in it.
    let start = library.windows(LINKED_AS.len()).position(|bytes| bytes == LINKED_AS)?;
    let mut copy = library.to_vec();
    let name = &mut copy[start + 1..start + LINKED_AS.len() - 1];
    name.fill(0);
    name.get_mut(..soname.len())?.copy_from_slice(soname.as_bytes());
    Some(copy)
}
