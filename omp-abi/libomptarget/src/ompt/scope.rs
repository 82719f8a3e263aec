//! The callbacks for a construct, and for the data operations and the kernel within it.
//!
//! OMPT has two forms of each. The EMI (external monitoring interface) form reports both the
//! beginning and the end, and gives the tool a word in which to keep its own data. It is used if
//! the tool has set it, and the plain form otherwise.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use offramp_core::sync::Mutex;
use offramp_omp::observe::{Activity, Edge, Site};
use offramp_omp_process::return_address;

use super::tool::{Data, Operation, Tool, endpoint};

/// One data operation. Each end is an address and a device number.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) kind: Operation,
    pub(super) from: (usize, c_int),
    pub(super) to: (usize, c_int),
    pub(super) bytes: usize,
}

/// The words and ids that the tool is given throughout one construct or routine.
///
/// Only one thread uses a scope at a time. The fields are atomic because a `nowait` construct may
/// end on another thread, and because the tool writes through pointers to them.
#[derive(Default)]
pub(super) struct Scope {
    /// The tool's words for the task that met the construct, and for the target task.
    task: AtomicPtr<u64>,
    target_task: AtomicPtr<u64>,
    /// What `target_task` points to if there is no target task. LLVM's runtime never passes null
    /// there, and tools rely on that.
    no_target_task: AtomicU64,
    /// The tool's own word for the construct, in the EMI callbacks. The plain callbacks get `id`.
    target: AtomicU64,
    id: AtomicU64,
    return_address: AtomicUsize,
    /// The tool's word for each operation under way. A word must not move between the operation's
    /// beginning and its end.
    operations: Mutex<Vec<u64>>,
}

fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// `ompt_target_t`.
fn kind(site: &Site) -> c_int {
    const NOWAIT: c_int = 8;
    let plain = match site.activity {
        Activity::Target => 1,
        Activity::Enter => 2,
        Activity::Exit => 3,
        _ => 4,
    };
    if site.nowait { plain + NOWAIT } else { plain }
}

impl Scope {
    /// The scope of the site's construct or routine. There is one for each stream, which carries
    /// one construct at a time, and one for each thread's routines. Scopes are never freed, so that
    /// exit handlers can still use them.
    pub(super) fn of(site: &Site) -> &'static Self {
        static STREAMS: Mutex<BTreeMap<(usize, u32), &Scope>> = Mutex::new(BTreeMap::new());
        thread_local!(static ROUTINE: &'static Scope = Box::leak(Box::default()));
        if site.activity == Activity::Routine {
            return ROUTINE.with(|scope| *scope);
        }
        let mut streams = STREAMS.lock();
        streams.entry((site.device, site.stream)).or_insert_with(|| Box::leak(Box::default()))
    }

    /// Resets the scope for a new construct or routine.
    fn open(&self, tool: &Tool, id: u64) {
        self.task.store((tool.current_task)(), Relaxed);
        self.no_target_task.store(0, Relaxed);
        self.target_task.store(self.no_target_task.as_ptr(), Relaxed);
        self.target.store(0, Relaxed);
        self.id.store(id, Relaxed);
        self.return_address.store(0, Relaxed);
    }

    /// Where the program called from. Finding that unwinds the stack, so it is done on first use.
    fn return_address(&self) -> usize {
        if self.return_address.load(Relaxed) == 0 {
            self.return_address.store(return_address(), Relaxed);
        }
        self.return_address.load(Relaxed)
    }

    /// Reports the beginning or the end of a construct.
    pub(super) fn construct(&self, tool: &Tool, site: &Site, edge: Edge) {
        if edge == Edge::Begin {
            self.open(tool, new_id());
            if site.nowait {
                // A `nowait` construct runs inside its target task, which lasts until it has ended.
                self.target_task.store(self.task.load(Relaxed), Relaxed);
                // Find the caller now. When the construct ends, the caller may have left the stack.
                self.return_address();
            }
        }
        let kind = kind(site);
        let device = site.device as c_int;
        let task = self.task.load(Relaxed);
        if let Some(target) = tool.target_emi() {
            let target_task = self.target_task.load(Relaxed);
            let data = self.target.as_ptr();
            target(kind, endpoint(edge), device, task, target_task, data, self.return_address());
        } else if let Some(target) = tool.target() {
            target(
                kind,
                endpoint(edge),
                device,
                task,
                self.id.load(Relaxed),
                self.return_address(),
            );
        }
    }

    /// The tool's words for `count` operations. They are new at the beginning, and the same ones at
    /// the end.
    fn words(&self, edge: Edge, count: usize) -> Data {
        let mut words = self.operations.lock();
        if edge == Edge::Begin {
            words.clear();
        }
        words.resize(count, 0);
        words.as_mut_ptr()
    }

    /// Reports one edge of data operations that are issued together. They begin in order and end in
    /// reverse, so that the tool sees them nested.
    pub(super) fn data(&self, tool: &Tool, site: &Site, edge: Edge, transfers: &[Transfer]) {
        // A routine has no construct around it, so its operation opens the scope.
        if site.activity == Activity::Routine && edge == Edge::Begin {
            self.open(tool, 0);
        }
        if let Some(data_op) = tool.data_op_emi() {
            let words = self.words(edge, transfers.len());
            let caller = self.return_address();
            let task = self.target_task.load(Relaxed);
            let target = self.target.as_ptr();
            let when = endpoint(edge);
            for step in 0..transfers.len() {
                let index = if edge == Edge::Begin { step } else { transfers.len() - 1 - step };
                let Transfer { kind, from, to, bytes } = transfers[index];
                let word = words.wrapping_add(index);
                data_op(when, task, target, word, kind, from.0, from.1, to.0, to.1, bytes, caller);
            }
        } else if let Some(data_op) = tool.data_op().filter(|_| edge == Edge::Begin) {
            let id = self.id.load(Relaxed);
            let caller = self.return_address();
            for &Transfer { kind, from, to, bytes } in transfers {
                data_op(id, new_id(), kind, from.0, from.1, to.0, to.1, bytes, caller);
            }
        }
    }

    /// Reports the beginning or the end of a kernel launch.
    pub(super) fn submit(&self, tool: &Tool, edge: Edge, teams: u32) {
        if let Some(submit) = tool.submit_emi() {
            submit(endpoint(edge), self.target.as_ptr(), self.words(edge, 1), teams);
        } else if let Some(submit) = tool.submit().filter(|_| edge == Edge::Begin) {
            submit(self.id.load(Relaxed), new_id(), teams);
        }
    }
}
