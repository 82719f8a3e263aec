//! Reports the runtime's events to an OMPT tool, through the plain or the EMI callbacks.
//!
//! libomp starts the tool and stores its callbacks. We ask libomp for the tool when a device
//! starts. If there is none, this observer stops listening and costs nothing.

mod devices;
mod scope;
mod tool;

use std::ffi::c_int;

use offramp_core::hal::Direction;
use offramp_omp::observe::{Activity, Edge, Event, Observer, Range, Site};

pub(crate) use self::devices::finalize_devices;
use self::scope::{Scope, Transfer};
pub(crate) use self::tool::{Client, connect_plugin};
use self::tool::{Endpoint, Operation, Tool};
use crate::state::PROCESS;

/// The observer that turns events into OMPT callbacks.
pub(crate) struct Ompt;

impl From<Edge> for Endpoint {
    fn from(edge: Edge) -> Self {
        match edge {
            Edge::Begin => Self::Begin,
            Edge::End => Self::End,
        }
    }
}

/// Describes `operation` on `range`. One end is the site's device, and the other is the device or
/// host that has the number `other`.
fn transfer(site: &Site, operation: Operation, range: &Range, other: usize) -> Transfer {
    let on_device = (range.device as usize, site.device as c_int);
    let on_other = (range.host, other as c_int);
    let (from, to) = match operation {
        Operation::FromDevice | Operation::Delete => (on_device, on_other),
        _ => (on_other, on_device),
    };
    Transfer { operation, from, to, bytes: range.size }
}

/// Reports one edge of some data operations. A routine has no construct around it, so its operation
/// opens the scope.
fn report(tool: &Tool, site: &Site, edge: Edge, transfers: &[Transfer]) {
    let scope = Scope::of(site);
    if site.activity == Activity::Routine && edge == Edge::Begin {
        scope.open(tool, 0);
    }
    scope.data(tool, edge.into(), transfers);
}

impl Observer for Ompt {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        if let Event::Started(_) = event {
            Tool::connect();
        }
        let Some(tool) = Tool::get() else { return };
        let device = site.device as c_int;
        let with_host =
            |operation, range: &_| transfer(site, operation, range, PROCESS.device_count());
        let report_both_edges = |operation, range| {
            let transfers = [with_host(operation, &range)];
            report(tool, site, Edge::Begin, &transfers);
            report(tool, site, Edge::End, &transfers);
        };
        match *event {
            Event::Started(info) => devices::initialize(tool, device, info),
            Event::Loaded(library, image) => devices::load(tool, device, library as u64, image),
            Event::Unloaded(library) => devices::unload(tool, device, library as u64),
            Event::Construct(edge, _) => Scope::of(site).construct(tool, site, edge.into()),
            Event::Launch(edge, kernel) => {
                Scope::of(site).submit(tool, edge.into(), kernel.requested_teams);
            }
            Event::Allocated(range) => report_both_edges(Operation::Allocate, range),
            Event::Released(range) => report_both_edges(Operation::Delete, range),
            Event::Associated(range) => report_both_edges(Operation::Associate, range),
            Event::Disassociated(range) => report_both_edges(Operation::Disassociate, range),
            Event::Copy(edge, direction, ranges) => {
                let operation = match direction {
                    Direction::Upload => Operation::ToDevice,
                    _ => Operation::FromDevice,
                };
                let transfers = Vec::from_iter(ranges.iter().map(|it| with_host(operation, it)));
                report(tool, site, edge, &transfers);
            }
            Event::CopyFromDevice(edge, source, range) => {
                // OpenMP 5.2 has no operation for a copy between devices. LLVM reports it as a copy
                // from the source device, and so do we.
                let mut transfer = transfer(site, Operation::ToDevice, &range, source);
                transfer.operation = Operation::FromDevice;
                report(tool, site, edge, &[transfer]);
            }
            _ => {}
        }
    }

    fn is_listening(&self) -> bool {
        Tool::get().is_some()
    }

    /// With a tool, each operation is waited for before its end is reported. The tool may read the
    /// data at the end of a transfer, and may keep its state for each thread.
    fn wants_timing(&self) -> bool {
        Tool::get().is_some()
    }
}
