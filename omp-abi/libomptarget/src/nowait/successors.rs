//! Hands a running region over to the task that depends on it, so that this task can queue its own
//! kernel at once.
//!
//! The earlier task then ends before its kernel does. Nobody can tell, under two conditions: the
//! later task is the only one that can ever depend on it, and that task will launch a region. The
//! later task ends only after both kernels, or hands both on in turn.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use offramp_core::sync::Mutex;
use offramp_omp_abi::libomp::{Libomp, Successor, SuspendableTask};

use super::Pending;

/// A region that is handed over keeps its stream until the successor starts, which may also be
/// waiting for something else. So their number is limited.
const MOST_HANDOVERS: usize = 32;

/// The task functions that have been seen to launch a region. The compiler makes one for each
/// `target nowait` directive, and it does nothing else.
static REGION_FUNCTIONS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
/// The regions that wait for their successor to start, each with that task's id.
static HANDOVERS: Mutex<Vec<(usize, Pending)>> = Mutex::new(Vec::new());
/// The length of [`HANDOVERS`], so that other tasks need not lock it.
static HANDOVER_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Called when a library is closed, since another may be loaded at the same addresses.
pub(crate) fn forget_functions() {
    REGION_FUNCTIONS.lock().clear();
}

/// Notes that `task` is launching a region.
///
/// # Safety
/// This thread is running `task`.
pub(super) unsafe fn note_region(libomp: &Libomp, task: &SuspendableTask) {
    // Only the compiler's target tasks run on helper threads.
    if libomp.helper_count().is_some() {
        // SAFETY: the caller's promise.
        REGION_FUNCTIONS.lock().insert(unsafe { task.function() });
    }
}

/// The task to which the region of `task` may be handed over, if there is one.
///
/// # Safety
/// This thread is running or polling `task`.
pub(super) unsafe fn find(libomp: &Libomp, task: &SuspendableTask) -> Option<Successor> {
    if HANDOVER_COUNT.load(Ordering::SeqCst) >= MOST_HANDOVERS {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe { libomp.sole_successor(task) }
        .filter(|successor| REGION_FUNCTIONS.lock().contains(&successor.function))
}

/// Keeps a region for its successor. The region's own task ends after this.
pub(super) fn give(successor: Successor, region: Pending) {
    HANDOVERS.lock().push((successor.id, region));
    HANDOVER_COUNT.fetch_add(1, Ordering::SeqCst);
}

/// Takes the regions that were handed over to the running task.
pub(super) fn take_all(libomp: &Libomp) -> Vec<Pending> {
    if HANDOVER_COUNT.load(Ordering::SeqCst) == 0 {
        return Vec::new();
    }
    let id = libomp.running_task_id();
    let mut handovers = HANDOVERS.lock();
    let taken = handovers.extract_if(.., |(its_id, _)| Some(*its_id) == id);
    let regions: Vec<Pending> = taken.map(|(_, region)| region).collect();
    HANDOVER_COUNT.fetch_sub(regions.len(), Ordering::SeqCst);
    regions
}
