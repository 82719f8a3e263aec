//! The call by which libomp polls a suspended `nowait` construct.

use offramp_omp_process::Caller;

use crate::nowait::SuspendedConstruct;
use crate::state::PROCESS;

export! {
    fn __tgt_target_nowait_query(handle: *mut *mut SuspendedConstruct) {
        let _call = PROCESS.enter(Caller::DeferredTask);
        // SAFETY: libomp passes null, or the address of the running task's handle.
        let Some(&suspended) = unsafe { handle.as_ref() }.filter(|it| !it.is_null()) else {
            PROCESS.fatal(format_args!("__tgt_target_nowait_query was given no handle"));
        };
        // SAFETY: libomp passes back the handle that this library left. It does so on one thread
        // at a time, and not again once the task has been released.
        unsafe { SuspendedConstruct::resume(suspended) };
    }
}
