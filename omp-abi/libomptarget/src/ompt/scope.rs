//! The callbacks for a construct, and for the data operations and the kernel within it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use offramp_omp::observe::{Activity, Site};
use offramp_omp_process::return_address;

use super::tool::{Data, Endpoint, Operation, Tool};

/// One data operation. Each end is an address and a device number.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) operation: Operation,
    pub(super) from: (usize, c_int),
    pub(super) to: (usize, c_int),
    pub(super) bytes: usize,
}

/// What the tool is given throughout one construct or routine. One thread has it at a time, but a
/// `nowait` construct may end on another, and the tool writes through pointers into it.
#[derive(Default)]
pub(super) struct Scope {
    task: AtomicPtr<u64>,
    target_task: AtomicPtr<u64>,
    /// Stands for the target task where there is none, as tools expect a word from LLVM's runtime.
    no_target_task: AtomicU64,
    /// The tool's word for the construct in the EMI callbacks, where the plain ones have `id`.
    target: AtomicU64,
    id: AtomicU64,
    return_address: AtomicUsize,
    /// A word for each operation under way, which stays in place from its beginning to its end.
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
    /// A stream carries one construct at a time, and a thread one routine. A scope is never freed,
    /// so that it serves exit handlers too, and there are no more than streams and threads.
    pub(super) fn of(site: &Site) -> &'static Self {
        static STREAMS: Mutex<BTreeMap<(usize, u32), &Scope>> = Mutex::new(BTreeMap::new());
        thread_local!(static ROUTINE: &'static Scope = Box::leak(Box::default()));
        if site.activity == Activity::Routine {
            return ROUTINE.with(|scope| *scope);
        }
        let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
        streams.entry((site.device, site.stream)).or_insert_with(|| Box::leak(Box::default()))
    }

    /// Makes it ready for a new construct or routine.
    pub(super) fn open(&self, tool: &Tool, id: u64) {
        self.task.store((tool.current_task)(), Relaxed);
        self.no_target_task.store(0, Relaxed);
        self.target_task.store(self.no_target_task.as_ptr(), Relaxed);
        self.target.store(0, Relaxed);
        self.id.store(id, Relaxed);
        self.return_address.store(0, Relaxed);
    }

    /// Unwinds only for a tool that has a callback to receive the result.
    fn return_address(&self) -> usize {
        if self.return_address.load(Relaxed) == 0 {
            self.return_address.store(return_address(), Relaxed);
        }
        self.return_address.load(Relaxed)
    }

    pub(super) fn construct(&self, tool: &Tool, site: &Site, endpoint: Endpoint) {
        if endpoint == Endpoint::Begin {
            self.open(tool, new_id());
            if site.nowait {
                // It runs within its target task, which lasts until the construct has ended.
                self.target_task.store(self.task.load(Relaxed), Relaxed);
                // By then its caller has left the stack.
                self.return_address();
            }
        }
        let kind = kind(site);
        let device = site.device as c_int;
        let task = self.task.load(Relaxed);
        if let Some(target) = tool.target_emi() {
            let target_task = self.target_task.load(Relaxed);
            let data = self.target.as_ptr();
            target(kind, endpoint, device, task, target_task, data, self.return_address());
        } else if let Some(target) = tool.target() {
            target(kind, endpoint, device, task, self.id.load(Relaxed), self.return_address());
        }
    }

    /// The words of `count` operations: new ones at their beginning, and the same at their end.
    fn words(&self, endpoint: Endpoint, count: usize) -> Data {
        let mut words = self.operations.lock().unwrap_or_else(PoisonError::into_inner);
        if endpoint == Endpoint::Begin {
            words.clear();
        }
        words.resize(count, 0);
        words.as_mut_ptr()
    }

    /// Operations that travel together all begin, and then end in reverse, so that they nest.
    pub(super) fn data(&self, tool: &Tool, endpoint: Endpoint, transfers: &[Transfer]) {
        if let Some(data_op) = tool.data_op_emi() {
            let words = self.words(endpoint, transfers.len());
            let caller = self.return_address();
            let target_task = self.target_task.load(Relaxed);
            let target = self.target.as_ptr();
            let report = |(index, transfer): (usize, &Transfer)| {
                let Transfer { operation, from, to, bytes } = *transfer;
                let word = words.wrapping_add(index);
                data_op(
                    endpoint,
                    target_task,
                    target,
                    word,
                    operation,
                    from.0,
                    from.1,
                    to.0,
                    to.1,
                    bytes,
                    caller,
                );
            };
            match endpoint {
                Endpoint::Begin => transfers.iter().enumerate().for_each(report),
                Endpoint::End => transfers.iter().enumerate().rev().for_each(report),
            }
        } else if let Some(data_op) = tool.data_op().filter(|_| endpoint == Endpoint::Begin) {
            let id = self.id.load(Relaxed);
            let caller = self.return_address();
            for &Transfer { operation, from, to, bytes } in transfers {
                data_op(id, new_id(), operation, from.0, from.1, to.0, to.1, bytes, caller);
            }
        }
    }

    pub(super) fn submit(&self, tool: &Tool, endpoint: Endpoint, teams: u32) {
        if let Some(submit) = tool.submit_emi() {
            submit(endpoint, self.target.as_ptr(), self.words(endpoint, 1), teams);
        } else if let Some(submit) = tool.submit().filter(|_| endpoint == Endpoint::Begin) {
            submit(self.id.load(Relaxed), new_id(), teams);
        }
    }
}
