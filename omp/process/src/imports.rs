//! Works out what a program may do from the functions that it and its libraries import.

use crate::relocations::{self, LoadedFile};

/// A program that imports one of these may depend on the driver not having started.
#[rustfmt::skip]
const NEEDS_LATE_START: &[&str] = &[
    // A child cannot use a driver that its parent has started.
    "fork", "_Fork", "forkpty", "daemon", "clone", "syscall",
    // A driver reads variables such as `CUDA_VISIBLE_DEVICES` when it starts.
    "setenv", "putenv", "unsetenv", "clearenv", "environ", "__environ", "kmp_set_defaults",
    // These fail in a process that has threads, or take the driver's files away from it.
    "unshare", "setns", "chroot", "setuid", "close_range", "closefrom",
];

/// With one of these a program can reach any function, and may set up the GPU in its own way. The
/// vendors' own libraries all import one.
const FINDS_CODE: &[&str] = &["dlopen", "dlmopen", "dlsym", "dlvsym"];

/// How the names of the system's and the compilers' libraries begin. They import many of the
/// functions above, but call them only for a program that imports one itself.
#[rustfmt::skip]
const SYSTEM_LIBRARIES: &[&str] = &[
    "ld-linux", "libc.so", "libc-", "libm.so", "libdl.so", "libpthread.so", "librt.so",
    "libgcc_s.so", "libatomic.so", "libstdc++.so", "libc++", "libunwind.so",
    "libomp.so", "libgomp.so", "libomptarget.so", "libofframp_",
];

/// What the imports of the loaded program and its libraries say.
#[derive(Debug, Default)]
pub(crate) struct Imports {
    /// Something imports a function of [`NEEDS_LATE_START`].
    pub(crate) needs_late_start: bool,
    /// Something imports a function of [`FINDS_CODE`].
    pub(crate) finds_code: bool,
    /// How many of the loaded files will register device images.
    pub(crate) offloading_files: usize,
}

impl Imports {
    /// Reads the imports of everything that is loaded now.
    pub(crate) fn of_process() -> Self {
        let mut imports = Self::default();
        relocations::for_each_file(&mut |file| imports.add(file));
        imports
    }

    fn add(&mut self, file: LoadedFile<'_>) {
        let path = file.path();
        let name = path.rsplit('/').next().unwrap_or_default();
        if SYSTEM_LIBRARIES.iter().any(|prefix| name.starts_with(prefix)) {
            return;
        }
        let mut offloads = false;
        let note = |symbol: &[u8]| {
            let is_in = |names: &[&str]| names.iter().any(|name| name.as_bytes() == symbol);
            self.needs_late_start |= is_in(NEEDS_LATE_START);
            self.finds_code |= is_in(FINDS_CODE);
            offloads |= symbol == b"__tgt_register_lib";
        };
        file.relocations().map(|it| it.name).for_each(note);
        self.offloading_files += usize::from(offloads);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_test_program_can_start_children_and_has_no_images() {
        assert!(std::process::Command::new("true").status().unwrap().success());
        let imports = Imports::of_process();
        assert!(imports.needs_late_start);
        assert_eq!(imports.offloading_files, 0);
    }
}
