//! Reports the runtime's events to an OMPT tool, through callbacks and trace records.
//!
//! libomp starts the tool and stores its callbacks. We ask libomp for the tool when a device
//! starts. If there is none, this observer stops listening and costs nothing.

mod devices;
mod entry_points;
mod record;
mod scope;
mod step;
mod tool;
mod trace;

use std::ffi::c_int;

use offramp_core::hal::Direction;
use offramp_core::stream::TimeRequest;
use offramp_omp::observe::{Edge, Event, Observer, Range, Site};

pub(crate) use self::devices::finalize_devices;
use self::scope::{Scope, Transfer};
pub(crate) use self::tool::{Client, connect_plugin};
use self::tool::{Operation, Tool};
use crate::state::PROCESS;

/// The observer that turns events into OMPT callbacks.
pub(crate) struct Ompt;

/// Whether libomp has a tool, or may be about to start one: it counts the devices just before it
/// does. This starts libomp, if it has not started.
pub(crate) fn has_tool() -> bool {
    Tool::connect();
    Tool::get().is_some() || offramp_omp_abi::libomp::is_tool_named()
}

/// Describes an operation on `range`. One end is the site's device, and the other is the device or
/// host that has the number `other`.
fn transfer(site: &Site, kind: Operation, range: &Range, other: usize) -> Transfer {
    let on_device = (range.device as usize, site.device as c_int);
    let on_other = (range.host, other as c_int);
    let (from, to) = match kind {
        Operation::FromDevice | Operation::Delete => (on_device, on_other),
        _ => (on_other, on_device),
    };
    Transfer { kind, from, to, bytes: range.size }
}

impl Observer for Ompt {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        if let Event::Started(_) = event {
            Tool::connect();
        }
        let Some(tool) = Tool::get() else { return };
        let device = site.device as c_int;
        let with_host = |kind, range: &_| transfer(site, kind, range, PROCESS.device_count());
        let report =
            |edge, transfers: &[Transfer]| Scope::of(site).data(tool, site, edge, transfers);
        let report_both_edges = |kind, range| {
            let transfers = [with_host(kind, &range)];
            report(Edge::Begin, &transfers);
            report(Edge::End, &transfers);
        };
        match *event {
            Event::Started(info) => devices::initialize(tool, device, info),
            Event::Loaded(library, image) => devices::load(tool, device, library as u64, image),
            Event::Unloaded(library) => devices::unload(tool, device, library as u64),
            Event::Construct(edge, _) => Scope::of(site).construct(tool, site, edge),
            Event::Launch(edge, kernel) => Scope::of(site).submit(tool, site, edge, &kernel),
            Event::Allocated(range) | Event::Private(Edge::Begin, range) => {
                report_both_edges(Operation::Allocate, range)
            }
            Event::Released(range) | Event::Private(Edge::End, range) => {
                report_both_edges(Operation::Delete, range)
            }
            Event::Associated(range) => report_both_edges(Operation::Associate, range),
            Event::Disassociated(range) => report_both_edges(Operation::Disassociate, range),
            Event::Attached(range) => report_both_edges(Operation::ToDevice, range),
            Event::Copy(edge, direction, ranges) => {
                let kind = match direction {
                    Direction::Upload => Operation::ToDevice,
                    _ => Operation::FromDevice,
                };
                report(edge, &Vec::from_iter(ranges.iter().map(|range| with_host(kind, range))));
            }
            Event::CopyFromDevice(edge, source, range) => {
                // OpenMP 5.2 has no operation for a copy between devices. LLVM reports it as a copy
                // from the source device, and so do we.
                let transfer = transfer(site, Operation::ToDevice, &range, source);
                report(edge, &[Transfer { kind: Operation::FromDevice, ..transfer }]);
            }
            _ => {}
        }
    }

    fn is_listening(&self) -> bool {
        Tool::get().is_some()
    }

    fn time_step(&'static self, site: &Site, event: &Event<'_>) -> Option<TimeRequest> {
        let is_reported = !matches!(event, Event::ReadAhead(_));
        Tool::get().filter(|_| is_reported).and_then(|_| Scope::of(site).step.time_request())
    }

    /// With a tool, each operation is waited for before its end is reported. The tool may read the
    /// data at the end of a transfer, and may keep its state for each thread.
    fn wants_timing(&self) -> bool {
        Tool::get().is_some()
    }
}
