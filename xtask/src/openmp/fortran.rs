//! flang's command lines.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};

use super::builder::path_with;
use super::{Builder, Source, Target};
use crate::toolchain::{Flang, gpu};

const NVPTX: &str = "nvptx64-nvidia-cuda";
const AMDGCN: &str = "amdgcn-amd-amdhsa";

/// The commands that build `source` as `output`, in order. They keep their other files in
/// `scratch`.
pub(super) fn commands(
    builder: &Builder,
    source: &Source,
    output: &Path,
    scratch: &Path,
) -> Result<Vec<Command>> {
    let Builder { clang, target, folder, level, .. } = builder;
    let (arch, triple) = match target {
        Target::Host => bail!("flang cannot link {} for the host device", source.name),
        Target::Ptx => ("sm_90", NVPTX),
        Target::Nvidia(arch) => (&**arch, NVPTX),
        Target::Amd(arch) => (&**arch, AMDGCN),
    };
    let flang = Flang::get(clang.release)?;
    // flang takes the toolkit to be where the real file of `ptxas` is, so a link to it will not do.
    let path =
        (triple == NVPTX).then(|| path_with(&gpu::keeping_ptx(&gpu::cuda()?)?)).transpose()?;
    let start = || {
        let mut command = flang.command();
        command.envs(path.iter().map(|path| ("PATH", path)));
        command.args([format!("-O{level}"), format!("--offload-arch={arch}")]);
        command.args(["-fopenmp", "-fopenmp-version=52", "-J"]).arg(scratch);
        command
    };
    let mut commands = Vec::new();
    let mut link = start();
    // ptxas refuses optimised code with `-g`. This flag gives messages their lines all the same.
    let flags =
        source.flags.iter().map(|it| if it == "-g" { "-gline-directives-only" } else { it });
    let flags = Vec::from_iter(flags);
    // For NVIDIA, flang has no option that optimises a kernel together with the device runtime. The
    // stand-in needs that, since it takes only one file of PTX.
    if *target == Target::Ptx || source.device_lto && triple == NVPTX {
        let [bitcode, image, object] = ["device.bc", "image", "host.o"].map(|it| scratch.join(it));
        let compile = |step: &[&str], to: &Path| {
            let mut command = start();
            command.args(step).arg("-c").arg(&source.path).args(&flags).arg("-o").arg(to);
            command
        };
        let mut pack = Command::new(&flang.packer);
        let file = bitcode.display();
        pack.arg(format!("--image=file={file},triple={triple},arch={arch},kind=openmp"));
        pack.arg("-o").arg(&image);
        let embed = format!("-fembed-offload-object={}", image.display());
        commands.push(compile(&["--offload-device-only", "-emit-llvm"], &bitcode));
        commands.push(pack);
        commands.push(compile(&["--offload-host-only", "-Xflang", &embed], &object));
        link.arg(object);
    } else {
        link.arg(&source.path);
    }
    link.args(flags).arg("-L").arg(&clang.libraries).arg("-L").arg(folder);
    link.arg("-Xoffload-linker").arg(format!("-L{}", clang.libraries.join(triple).display()));
    if triple == AMDGCN {
        link.args(["-nogpulib", "-Xoffload-linker", "-lompdevice"]);
    }
    // As for clang, this is a DT_RUNPATH.
    link.arg("-Wl,--enable-new-dtags,-rpath,$ORIGIN,--allow-shlib-undefined");
    // Most of flang's own runtime is unused, and is left out. The list of kernels has to stay.
    link.arg("-Wl,--gc-sections,-z,nostart-stop-gc");
    link.arg("-fuse-ld=lld").arg("-o").arg(output);
    commands.push(link);
    Ok(commands)
}
