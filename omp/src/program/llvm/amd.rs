//! What AMD's compilers, amdclang and amdflang, add to LLVM's images.
//!
//! They turn simple loops into *specialised kernels*, which do not start the device runtime and
//! have no kernel environment. Variables beside each kernel describe it instead:
//!
//! | Variable | Value |
//! | --- | --- |
//! | `KERNEL_wg_size` | The most threads in a team, in 16 bits. Every kernel of AMD's has it |
//! | `KERNEL_exec_mode` | 6 for no loop, 7 for a big-jump loop and 8 for a cross-team reduction. Older releases have 4 and 5 for the first two |
//! | `KERNEL_multi_device` | Whether the runtime is to split the loop between devices |

use alloc::format;

use offramp_core::image::Machine;
use offramp_core::{Result, error};

use super::environment;
use crate::Mode;
use crate::geometry::KernelProperties;
use crate::program::abi::Loading;

/// An image has this symbol if it calls the host through AMD's own protocol, and not LLVM's.
const HOST_SERVICES: &str = "__needs_host_services";
/// The releases that size a reduction's buffer as [`max_reducing_teams`] says define this symbol.
const REDUCTION_MARK: &str = "__omp_plugin_enable_fast_reduction";
const REMEDY: &str = "or run the program on ROCm's own runtime";

/// Fails if the image needs a part of AMD's runtime that offramp lacks.
pub(super) fn check_image(loading: &Loading<'_>) -> Result<()> {
    if loading.symbols.get(HOST_SERVICES).is_none() {
        return Ok(());
    }
    Err(error!(
        Unsupported,
        "the device code uses AMD's hostexec services ({HOST_SERVICES}), which offramp does not \
         provide; take printf, malloc and Fortran I/O out of the target regions, {REMEDY}"
    ))
}

/// Reads a kernel's properties, if one of AMD's compilers built it.
pub(super) fn read_kernel(loading: &Loading<'_>, name: &str) -> Result<Option<KernelProperties>> {
    if loading.image.target().machine != Machine::Amdgcn {
        return Ok(None);
    }
    let variable = |suffix| environment::initial_value(loading, &format!("{name}_{suffix}"));
    let Some(&[low, high]) = variable("wg_size")?.as_deref() else { return Ok(None) };
    let team_size = u32::from(u16::from_le_bytes([low, high])).max(1);
    if variable("multi_device")?.is_some_and(|flag| flag != [0]) {
        return Err(error!(
            Unsupported,
            "kernel {name} is to be split between devices, which offramp does not do; build \
             without -fopenmp-target-multi-device, {REMEDY}"
        ));
    }
    let mode = match variable("exec_mode")?.as_deref() {
        Some([4 | 6]) => Mode::SpmdNoLoop,
        Some([5 | 7]) => Mode::BigJumpLoop,
        Some([8]) if loading.symbols.get(REDUCTION_MARK).is_some() => Mode::CrossTeamReduction,
        Some([8]) => {
            return Err(error!(
                Unsupported,
                "kernel {name} is a cross-team reduction from an early release of ROCm, whose \
                 limit on teams offramp does not know; build with a later one, {REMEDY}"
            ));
        }
        _ => {
            let kernel = environment::read_kernel(loading, name)?;
            // With no kernel environment, nothing says which release the kernel is from.
            let is_known = variable("kernel_environment")?.is_some();
            let environment_is_last = kernel.environment_is_last.filter(|_| is_known);
            return Ok(Some(KernelProperties { environment_is_last, ..kernel }));
        }
    };
    let max_teams = match mode {
        Mode::CrossTeamReduction => max_reducing_teams(loading.info.compute_units, team_size),
        _ => 0,
    };
    let (min_threads, max_threads) = (team_size, team_size);
    Ok(Some(KernelProperties { mode, min_threads, max_threads, max_teams, ..Default::default() }))
}

/// The most teams for a cross-team reduction.
///
/// The program itself allocates a slot for each team's result. Unless it has a constant `num_teams`
/// clause, it allocates this many, having asked `ompx_get_team_procs` for the compute units.
fn max_reducing_teams(compute_units: u32, team_size: u32) -> u32 {
    const THREADS_PER_UNIT: u32 = 2048;
    const MOST_TEAMS_PER_UNIT: u32 = 32;
    compute_units * (THREADS_PER_UNIT / team_size).clamp(1, MOST_TEAMS_PER_UNIT)
}
