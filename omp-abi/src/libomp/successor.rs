//! Finds out which task waits for the running one, from libomp's graph of dependences.
//!
//! libomp gives out a task's node in that graph, but does not promise its layout. So the layout is
//! first checked on a task of our own. If it is not the expected one, no successor is ever found.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use super::{Dependence, Libomp, SuspendableTask, TIED, Task, libomp};
use crate::Ident;

/// `kmp_depnode_t`.
#[repr(C)]
pub(super) struct Node {
    successors: AtomicPtr<Link>,
    /// Null until libomp has linked the task to all its predecessors.
    task: AtomicPtr<Task>,
    mutexes: [usize; 4],
    /// How many `mutexinoutset` dependences the task has.
    mutex_count: c_int,
    /// A word of padding, and then a lock whose second word points to the lock itself.
    lock: [*const c_void; 9],
    predecessors: AtomicI32,
    /// The task holds one reference. Each variable whose next dependent task would have to wait for
    /// this one holds another.
    references: AtomicI32,
}

/// `kmp_depnode_list_t`.
#[repr(C)]
struct Link {
    node: *const Node,
    next: *const Link,
}

const UNKNOWN: i32 = 0;
const UNUSABLE: i32 = -1;
/// What one reference adds to [`Node::references`]. Newer releases count in twos.
static ONE_REFERENCE: AtomicI32 = AtomicI32::new(UNKNOWN);

/// A task that has not started.
#[derive(Clone, Copy)]
pub struct Successor {
    /// What [`Libomp::running_task_id`] will give once the task runs.
    pub id: usize,
    /// What [`SuspendableTask::function`] will give.
    pub function: usize,
}

impl Libomp {
    /// The one task that depends on `task`, if there is exactly one and there can never be another.
    /// Whatever else waits for `task`, such as a `taskwait`, then waits for that one too.
    ///
    /// # Safety
    /// This thread is running or polling `task`.
    pub unsafe fn sole_successor(&self, task: &SuspendableTask) -> Option<Successor> {
        // SAFETY: the task is live, and so is its node until the task ends.
        let node = unsafe { self.dependence_node?(task.task) };
        let one_reference = (!node.is_null()).then(|| self.one_reference())??;
        // SAFETY: the layout has been checked. With no other reference to the node, libomp cannot
        // add to its list. The list, its nodes and their tasks last until `task` has ended.
        unsafe {
            if (*node).references.load(Ordering::Acquire) != one_reference
                || (*node).mutex_count != 0
            {
                return None;
            }
            let first = (*node).successors.load(Ordering::Acquire).as_ref()?;
            // A task appears once for each variable by which it depends on this one.
            let mut links = std::iter::successors(Some(first), |link| link.next.as_ref());
            let only = links.all(|link| link.node == first.node).then_some(first.node)?;
            let successor = (*only).task.load(Ordering::Acquire);
            let function = successor.as_ref()?.entry? as usize;
            Some(Successor { id: successor.addr(), function })
        }
    }

    fn one_reference(&self) -> Option<i32> {
        let order = Ordering::Relaxed;
        if ONE_REFERENCE.compare_exchange(UNKNOWN, UNUSABLE, order, order).is_ok() {
            self.check_layout();
        }
        Some(ONE_REFERENCE.load(order)).filter(|&value| value > 0)
    }

    /// Runs a task with one `out` dependence, which inspects its own node.
    #[cold]
    fn check_layout(&self) {
        unsafe extern "C" fn inspect(_thread: c_int, task: *mut Task) -> c_int {
            let node_of = libomp().and_then(|libomp| libomp.dependence_node);
            // SAFETY: the task is running. Every release's node is at least as large as ours.
            let node = node_of.and_then(|node_of| unsafe { node_of(task).as_ref() });
            let is_as_expected = |node: &&Node| {
                node.task.load(Ordering::Acquire) == task
                    && node.successors.load(Ordering::Acquire).is_null()
                    && node.mutex_count == 0
                    && node.lock[2] == ptr::from_ref(&node.lock[1]).cast()
                    && node.predecessors.load(Ordering::Acquire) == 0
            };
            // The task and its one variable each hold a reference.
            let both = node.filter(is_as_expected).map(|it| it.references.load(Ordering::Acquire));
            if let Some(both @ (2 | 4)) = both {
                ONE_REFERENCE.store(both / 2, Ordering::Relaxed);
            }
            0
        }
        const IN_AND_OUT: usize = 3;
        let mut variable = Dependence([ptr::from_ref(&ONE_REFERENCE).addr(), 1, IN_AND_OUT]);
        let at = &Ident::UNKNOWN;
        // The new task's parent is a task of ours, which keeps its dependence apart from the
        // program's.
        // SAFETY: these are the calls that clang emits for a task with one dependence, followed by
        // a `taskwait`.
        self.in_new_task(|thread, _| unsafe {
            let task = (self.new_task)(at, thread, TIED, size_of::<Task>(), 0, Some(inspect));
            (self.queue_task)(at, thread, task, 1, &raw mut variable, 0, ptr::null_mut());
            (self.wait_for_children)(at, thread);
        });
    }
}
