//! Builds LLVM's device runtimes for GPUs from source, for the releases that have none packaged.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use super::other_suite::Apt;
use crate::shell;

const SOURCES: [&str; 3] = ["openmp/device", "offload/include", "libc/shared"];
const FLAGS: &str = "-O3 -std=c++17 -c -flto -fvisibility=hidden -nogpulib \
    -nostdlibinc -fno-rtti -fno-exceptions -fconvergent-functions -mllvm -vectorize-slp=false \
    -DSHARED_SCRATCHPAD_SIZE=512 -Iopenmp/device/include -Ilibc -Ioffload/include";
/// Each GPU's triple, and the flags that its device runtime needs.
pub(super) const GPUS: [(&str, &str); 2] = [
    ("nvptx64-nvidia-cuda", "--cuda-feature=+ptx63"),
    ("amdgcn-amd-amdhsa", "-Xclang -mcode-object-version=none"),
];

/// Builds each GPU's device runtime as `libraries/TRIPLE/libompdevice.a`, from the source package
/// in Debian's `suite` and with the programs in `tools`.
pub(super) fn build(release: u32, suite: &str, tools: &Path, libraries: &Path) -> Result<()> {
    let apt = Apt::sources(suite)?;
    let source = &apt.source(&format!("llvm-toolchain-{release}"), &SOURCES)?;
    let tool = |name| Command::new(tools.join(name));
    for (triple, flags) in GPUS {
        let folder = libraries.join(triple);
        fs::create_dir_all(&folder)?;
        let mut link = tool("llvm-link");
        for file in shell::entries(&source.join("openmp/device/src"))? {
            if !shell::file_name(&file).ends_with(".cpp") {
                continue;
            }
            let object = file.with_extension("o");
            let mut clang = tool("clang++");
            clang.arg(format!("--target={triple}")).args(FLAGS.split(' '));
            clang.args(flags.split(' ')).arg(&file).arg("-o").arg(&object);
            shell::output(clang.current_dir(source))?;
            link.arg(object);
        }
        let bitcode = source.join("runtime.bc");
        shell::output(link.arg("-o").arg(&bitcode))?;
        shell::output(tool("llvm-ar").arg("rcs").arg(folder.join("libompdevice.a")).arg(bitcode))?;
    }
    Ok(())
}
