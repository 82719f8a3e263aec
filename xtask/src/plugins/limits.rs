//! The programs that do not pass under LLVM's own runtime. Each fails with LLVM's own plugin too,
//! apart from `ompt_callbacks`, which needs callbacks that our plugin does not make.

use offramp_runner::Backend;
use offramp_runner::suite::{Case, Expect};

/// A program, the releases of LLVM on which it does not pass, and what those releases do wrong.
type Limit = (&'static str, &'static [u32], &'static str);

const BOTH: &[u32] = &[16, 18];

/// These always fail, which is checked on the host device.
const FAILING: &[Limit] = &[
    ("attach_always_copy", BOTH, "overwrites an attached pointer when it copies the structure"),
    ("cxx_captures", BOTH, "leaves the host's `this` in a lambda"),
    ("declare_target", BOTH, "knows no global before the first construct"),
    ("dlclose_reload", BOTH, "keeps a closed library's image"),
    ("env_and_errors", &[18], "counts devices when offload is disabled"),
    ("lookups", BOTH, "does not keep an unmatched pointer in use_device_ptr"),
    ("map_to_plus_from", BOTH, "counts a reference for each clause"),
    ("map_types", BOTH, "counts a reference for each clause"),
    ("mapping_forms", BOTH, "does nothing for an item that is wider than its mapping"),
    ("mapper_no_leak", BOTH, "leaves mapped what a mapper mapped"),
    ("mappers", BOTH, "overwrites an attached pointer in an update through a mapper"),
    ("ompt_callbacks", &[18], "leaves OMPT's device callbacks to the plugin"),
    ("pointer_attachment", BOTH, "remembers only a pointer's first attachment"),
    ("shared_libraries", BOTH, "keeps a closed library's image"),
    ("strided_updates", BOTH, "multiplies a section's offset by its stride"),
    ("transfers", &[18], "never asks a plugin to lock memory"),
    ("update_stride_offset", BOTH, "multiplies a section's offset by its stride"),
];

/// These fail by chance, hang or take minutes.
const NOT_RUN: &[Limit] = &[
    ("batch", &[18], "crashes in a deferred data construct"),
    ("mapper_many_elements", BOTH, "takes minutes over a long array with a mapper"),
    ("members_and_alignment", BOTH, "asks a plugin for no alignment"),
    ("nowait_pipelines", &[18], "crashes in a deferred data construct"),
    ("process_lifetime", BOTH, "hangs or crashes when a process ends with work under way"),
    ("scale", BOTH, "takes minutes over a long array with a mapper"),
    ("soak", BOTH, "loses attachments that threads make in a shared structure"),
];

const NOT_RUN_ON_THE_HOST: &[Limit] =
    &[("reductions", &[16], "fails an assertion in libomp when teams are deferred")];

const NOT_RUN_ON_GPUS: &[Limit] = &[
    ("interop", BOTH, "crashes on omp_interop_none"),
    ("interop_cublas", BOTH, "does not wait for the stream in `interop use`"),
];

/// The rows of `overhead.c` other than `deep_copy`. That row frees an array that LLVM has left
/// mapped, and works only if `malloc` puts the next array in the same place. LLVM 16's own
/// allocations prevent that. Under LLVM 18 it passes as long as the plugin does not allocate from
/// the same heap.
const SAFE_ROWS: &str = "launch scalar small_maps reduction update temporary big_maps strided \
                          triad contended threads nowait_chain";

/// Makes a case that runs on LLVM's runtime of `release` expect what that runtime can do.
pub(crate) fn apply_limits(case: &mut Case, release: u32) {
    if case.name == "overhead" && release == 16 {
        case.launch.args = SAFE_ROWS.split(' ').map(String::from).collect();
    }
    let reason = |limits: &[Limit]| {
        let limit = limits.iter().find(|it| it.0 == case.name && it.1.contains(&release))?;
        Some(format!("LLVM {release} {}", limit.2))
    };
    let on_host = case.launch.backend == Backend::Host;
    let not_run_here = if on_host { NOT_RUN_ON_THE_HOST } else { NOT_RUN_ON_GPUS };
    match (reason(FAILING), reason(NOT_RUN).or(reason(not_run_here))) {
        (Some(why), _) if on_host => case.expect = Expect::Fails(why),
        (Some(why), _) | (_, Some(why)) => case.expect = Expect::Skip(why),
        (None, None) => {}
    }
}
