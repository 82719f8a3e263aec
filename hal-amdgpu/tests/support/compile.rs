//! Builds `kernels.c`.

use std::process::Command;
use std::vec::Vec;
use std::{format, fs};

/// The code object, by the first clang that is recent enough.
pub(crate) fn kernels(processor: &str, version: u32) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("kernels.so");
    let flags = format!(
        "-O2 --target=amdgcn-amd-amdhsa -nogpulib -nostdlib -mcpu={processor} \
         -mcode-object-version={version}"
    );
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernels.c");
    let builds = |clang| {
        let output =
            Command::new(clang).args(flags.split(' ')).args([source, "-o"]).arg(&file).output();
        output.is_ok_and(|output| output.status.success())
    };
    let clangs = ["clang-22", "clang-21", "clang"];
    assert!(clangs.into_iter().any(builds), "no recent clang, with lld, ran: {flags} {source}");
    fs::read(file).unwrap()
}
