//! Recognises offload code from GCC, which calls libgomp and never libomptarget.

use std::{fs, iter, path::Path};

use offramp_core::image::Image;

use crate::program::Dependency;

/// GCC's code for any target construct calls a function whose name begins so.
const TARGET_CALLS: &[u8] = b"GOMP_target";

/// What to tell the user after the program's name, if it or one of its libraries has GCC's offload
/// code.
pub(crate) fn diagnosis(program: &Path, dependencies: &[Dependency]) -> Option<&'static str> {
    dependencies.iter().find(|it| it.soname.starts_with("libgomp"))?;
    let libraries = dependencies.iter().filter_map(|it| it.path.as_deref());
    iter::once(program).chain(libraries).any(offloads).then_some(
        "has offload code from GCC, which runs on GCC's libgomp and not on offramp; to use \
         offramp, build it with clang or flang -fopenmp --offload-arch=ARCH",
    )
}

/// Whether the file imports one of those functions. libgomp and libomp name them too, but define
/// them.
fn offloads(file: &Path) -> bool {
    let Ok(bytes) = fs::read(file) else { return false };
    let Ok(elf) = Image::parse(&bytes) else { return false };
    let names = elf.section(".dynstr").unwrap_or_default().split(|&byte| byte == 0);
    let mut calls = names.filter(|name| name.starts_with(TARGET_CALLS));
    calls.next().is_some_and(|name| {
        elf.symbols().is_ok_and(|defined| defined.get(&String::from_utf8_lossy(name)).is_none())
    })
}
