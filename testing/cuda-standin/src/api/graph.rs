//! Graphs of kernel, copy and event nodes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::context::context_of;
use super::copy::Copy3d;
use super::handles::{Handle, Table};
use super::launch::{KERNELS, KernelCall};
use super::stream::stream_of;
use super::{Out, allocating, fallible, reliable};
use crate::context::Context;
use crate::machine::Launch;
use crate::status::{Result, Status, abort, require};
use crate::stream::{Mark, Stream};
use crate::transfer::{Extent, Side};
use crate::work::Work;
use crate::{counts, lock, memory};

#[derive(Clone)]
enum Action {
    Launch(Handle, Launch),
    Copy { to: Side, from: Side, extent: Extent },
    Record(Handle),
}

#[derive(Clone)]
struct Node {
    action: Action,
    /// The length of the longest chain of nodes that it depends on.
    depth: usize,
}

/// Handles rise, so the nodes are in the order of their making.
type Nodes = BTreeMap<Handle, Node>;

struct Executable {
    context: Arc<Context>,
    nodes: Nodes,
    /// The end of the latest launch, which the next one waits for.
    latest: Option<Mark>,
}

static GRAPHS: Table<Mutex<Nodes>> = Table::new("graph", Some(&counts::LIVE_GRAPHS));
static EXECUTABLES: Table<Mutex<Executable>> =
    Table::new("executable graph", Some(&counts::LIVE_GRAPHS));
static NODES: Table<()> = Table::new("graph node", None);

impl Action {
    /// # Safety
    /// As for [`KernelCall::prepare`].
    unsafe fn launch(call: Option<&KernelCall>) -> Result<Self> {
        let call = call.ok_or(Status::INVALID_VALUE)?;
        // SAFETY: the caller's promise.
        let launch = unsafe { call.prepare() }?;
        launch.program.context.check_current("function")?;
        Ok(Self::Launch(call.kernel, launch))
    }

    /// Stops if what the node refers to has gone since it was made.
    fn submit(&self, stream: &Arc<Stream>) -> Result {
        stream.submit(match self.clone() {
            Self::Record(event) => return super::event::record(event, stream),
            Self::Launch(kernel, launch) => {
                KERNELS.get(kernel)?;
                counts::LAUNCHES.add(1);
                Work::Launch(Launch { queued_at: memory::frees_so_far(), ..launch })
            }
            Self::Copy { to, from, .. } if to.is_freed() || from.is_freed() => {
                abort("cuGraphLaunch: a copy node's memory has been freed")
            }
            Self::Copy { to, from, extent } => {
                counts::COPIES.add(1);
                Work::Copy { to, from, extent }
            }
        });
        Ok(())
    }
}

/// # Safety
/// `dependencies` is null or holds `count` handles.
unsafe fn add_node(
    out: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    action: Action,
) -> Result {
    require(count == 0 || !dependencies.is_null(), "the dependencies are null")?;
    let graph = GRAPHS.get(graph)?;
    let mut nodes = lock(&graph);
    let mut depth = 0;
    for index in 0..count {
        // SAFETY: the caller's promise.
        let earlier = nodes.get(&unsafe { *dependencies.add(index) });
        let foreign = || Status::INVALID_VALUE.because("a dependency is not in this graph");
        depth = depth.max(earlier.ok_or_else(foreign)?.depth + 1);
    }
    let handle = NODES.insert(Arc::new(()));
    nodes.insert(handle, Node { action, depth });
    out.put(handle)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuGraphCreate(graph: Out<Handle>, flags: u32) -> Status {
    allocating("cuGraphCreate", || {
        require(flags == 0, "the flags must be 0")?;
        GRAPHS.create(graph, Arc::default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    reliable("cuGraphDestroy", || {
        let graph = GRAPHS.remove(graph)?;
        lock(&graph).keys().try_for_each(|&node| NODES.remove(node).map(drop))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddKernelNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    call: Option<&KernelCall>,
) -> Status {
    // SAFETY: the caller passes that many dependencies, and arguments that suit the kernel.
    allocating("cuGraphAddKernelNode", || unsafe {
        add_node(node, graph, dependencies, count, Action::launch(call)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddMemcpyNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    request: Option<&Copy3d>,
    context: Handle,
) -> Status {
    allocating("cuGraphAddMemcpyNode", || {
        context_of(context)?.check()?;
        let (to, from, extent) = request.ok_or(Status::INVALID_VALUE)?.without_pageable_memory()?;
        // SAFETY: the caller passes that many dependencies.
        unsafe { add_node(node, graph, dependencies, count, Action::Copy { to, from, extent }) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddEventRecordNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
    event: Handle,
) -> Status {
    // SAFETY: the caller passes that many dependencies.
    allocating("cuGraphAddEventRecordNode", || unsafe {
        add_node(node, graph, dependencies, count, Action::Record(event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    flags: u64,
) -> Status {
    allocating("cuGraphInstantiateWithFlags", || {
        require(flags == 0, "these flags are not simulated")?;
        let nodes = lock(&*GRAPHS.get(graph)?).clone();
        EXECUTABLES.create(
            executable,
            Arc::new(Executable { context: Context::current()?, nodes, latest: None }.into()),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphExecKernelNodeSetParams(
    executable: Handle,
    node: Handle,
    call: Option<&KernelCall>,
) -> Status {
    fallible("cuGraphExecKernelNodeSetParams", || {
        NODES.get(node)?;
        // SAFETY: the caller passes arguments that suit the kernel.
        let updated = unsafe { Action::launch(call) }?;
        match lock(&*EXECUTABLES.get(executable)?).nodes.get_mut(&node) {
            Some(Node { action: action @ Action::Launch(..), .. }) => *action = updated,
            _ => return Err(Status::INVALID_VALUE.because("the graph has no such kernel node")),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    reliable("cuGraphExecDestroy", || EXECUTABLES.remove(executable).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    fallible("cuGraphLaunch", || {
        let (executable, stream) = (EXECUTABLES.get(executable)?, stream_of(stream)?);
        let Executable { context, nodes, latest } = &mut *lock(&executable);
        require(
            Arc::ptr_eq(context, &stream.context),
            "the graph and the stream belong to different contexts",
        )?;
        context.check()?;
        // Independent nodes run newest first, so that a missing dependency shows.
        let mut order: Vec<&Node> = nodes.values().rev().collect();
        order.sort_by_key(|node| node.depth);
        if let Some(previous) = latest.take().filter(|mark| !mark.is_reached()) {
            stream.submit(Work::Wait(previous));
        }
        order.iter().try_for_each(|node| node.action.submit(&stream))?;
        *latest = Some(stream.mark());
        counts::GRAPH_LAUNCHES.add(1);
        Ok(())
    })
}
