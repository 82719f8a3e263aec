//! The callbacks and trace records for a construct, and for the data operations and the kernel
//! within it.
//!
//! OMPT has two forms of each callback. The EMI (external monitoring interface) form reports both
//! the beginning and the end, and gives the tool a word in which to keep its own data. It is used
//! if the tool has set it, and the plain form otherwise.
//!
//! A record always follows its callbacks. It carries the words that the tool has set in them, and
//! Score-P frees what a word points to when it gets the last record that has it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use offramp_core::sync::Mutex;
use offramp_omp::Mode;
use offramp_omp::observe::{Activity, Edge, Launched, Site};
use offramp_omp_process::return_address;

use super::record::{
    ConstructDetails, DataDetails, Details, DeviceTime, KernelDetails, Subject, now,
};
use super::step::Step;
use super::tool::{Data, Operation, Tool, endpoint};
use super::trace::Trace;

/// One data operation. Each end is an address and a device number.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) kind: Operation,
    pub(super) from: (usize, c_int),
    pub(super) to: (usize, c_int),
    pub(super) bytes: usize,
}

impl Transfer {
    /// The trace that wants a record of this. A copy between devices belongs to its source, and an
    /// association to no trace, since it is no work for a device.
    fn trace(&self) -> Option<&'static Trace> {
        let (_, device) = match self.kind {
            Operation::Allocate | Operation::ToDevice => self.to,
            Operation::FromDevice | Operation::Delete => self.from,
            Operation::Associate | Operation::Disassociate => return None,
        };
        Trace::recording(device, Subject::DataOperation)
    }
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
    /// The id of each operation under way, which the tool chooses in the EMI callbacks. An id must
    /// not move between the operation's beginning and its end.
    operations: Mutex<Vec<u64>>,
    pub(super) step: Step,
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

    /// The id by which the tool knows the construct. A routine has none of ours, but the tool may
    /// have given it one.
    fn target_id(&self, tool: &Tool) -> u64 {
        let id = self.id.load(Relaxed);
        if id == 0 || tool.target_emi().is_some() { self.target.load(Relaxed) } else { id }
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
        if let Some(trace) = Trace::recording(device, Subject::Construct) {
            let target = self.target_id(tool);
            let construct = ConstructDetails {
                kind,
                endpoint: endpoint(edge),
                device,
                // SAFETY: libomp keeps a task's word until the task has ended.
                task: unsafe { task.as_ref() }.map_or(0, |word| *word),
                target,
                return_address: self.return_address(),
            };
            trace.record(Subject::Construct, now(), target, Details { construct });
        }
    }

    /// The ids of `count` operations. They are new at the beginning, and the same ones at the end.
    /// They start as zero if the tool is to choose them.
    fn operation_ids(&self, edge: Edge, count: usize, tool_chooses: bool) -> Data {
        let mut ids = self.operations.lock();
        if edge == Edge::Begin {
            ids.clear();
        }
        ids.resize_with(count, || if tool_chooses { 0 } else { new_id() });
        ids.as_mut_ptr()
    }

    fn operation_id(&self, index: usize) -> u64 {
        self.operations.lock()[index]
    }

    /// Reports one edge of data operations that are issued together. They begin in order and end in
    /// reverse, so that the tool sees them nested.
    pub(super) fn data(&self, tool: &Tool, site: &Site, edge: Edge, transfers: &[Transfer]) {
        // A routine has no construct around it, so its operation opens the scope.
        if site.activity == Activity::Routine && edge == Edge::Begin {
            self.open(tool, 0);
        }
        let ended = self.step.end().filter(|_| edge == Edge::End);
        let emi = tool.data_op_emi();
        let ids = self.operation_ids(edge, transfers.len(), emi.is_some());
        if let Some(data_op) = emi {
            let caller = self.return_address();
            let task = self.target_task.load(Relaxed);
            let target = self.target.as_ptr();
            let when = endpoint(edge);
            for step in 0..transfers.len() {
                let index = if edge == Edge::Begin { step } else { transfers.len() - 1 - step };
                let Transfer { kind, from, to, bytes } = transfers[index];
                let id = ids.wrapping_add(index);
                data_op(when, task, target, id, kind, from.0, from.1, to.0, to.1, bytes, caller);
            }
        } else if let Some(data_op) = tool.data_op().filter(|_| edge == Edge::Begin) {
            let target = self.id.load(Relaxed);
            let caller = self.return_address();
            for (index, &Transfer { kind, from, to, bytes }) in transfers.iter().enumerate() {
                let id = self.operation_id(index);
                data_op(target, id, kind, from.0, from.1, to.0, to.1, bytes, caller);
            }
        }
        if edge == Edge::Begin {
            self.step.begin(transfers.first().and_then(Transfer::trace));
        } else if let Some((trace, ran)) = ended {
            self.record_data(tool, trace, ran, transfers);
        }
    }

    /// Records data operations that ran together. The device times them only as a whole, so each
    /// gets a part of that time, in proportion to its bytes.
    fn record_data(&self, tool: &Tool, trace: &Trace, ran: Range<DeviceTime>, all: &[Transfer]) {
        let target = self.target_id(tool);
        let return_address = self.return_address();
        let total_bytes: usize = all.iter().map(|transfer| transfer.bytes).sum();
        let (mut start, mut bytes_so_far) = (ran.start, 0);
        for (index, &Transfer { kind, from, to, bytes }) in all.iter().enumerate() {
            bytes_so_far += bytes;
            let share = bytes_so_far as f64 / total_bytes.max(1) as f64;
            let end = ran.start + ((ran.end - ran.start) as f64 * share) as DeviceTime;
            let data = DataDetails {
                operation: self.operation_id(index),
                kind,
                from: from.0,
                from_device: from.1,
                to: to.0,
                to_device: to.1,
                bytes,
                end,
                return_address,
            };
            trace.record(Subject::DataOperation, start, target, Details { data });
            start = end;
        }
    }

    /// Reports the beginning or the end of a kernel launch.
    pub(super) fn submit(&self, tool: &Tool, site: &Site, edge: Edge, launched: &Launched<'_>) {
        let ended = self.step.end().filter(|_| edge == Edge::End);
        let requested_teams = launched.requested_teams;
        let emi = tool.submit_emi();
        let id = self.operation_ids(edge, 1, emi.is_some());
        if let Some(submit) = emi {
            submit(endpoint(edge), self.target.as_ptr(), id, requested_teams);
        } else if let Some(submit) = tool.submit().filter(|_| edge == Edge::Begin) {
            submit(self.id.load(Relaxed), self.operation_id(0), requested_teams);
        }
        if edge == Edge::Begin {
            self.step.begin(Trace::recording(site.device as c_int, Subject::Kernel));
        } else if let Some((trace, ran)) = ended {
            // On the CPU, libomp chooses the teams after the launch.
            let teams = if launched.mode == Mode::Host { [0; 3] } else { launched.geometry.teams };
            let kernel = KernelDetails {
                operation: self.operation_id(0),
                requested_teams,
                granted_teams: teams.into_iter().fold(1, u32::saturating_mul),
                end: ran.end,
            };
            trace.record(Subject::Kernel, ran.start, self.target_id(tool), Details { kernel });
        }
    }
}
