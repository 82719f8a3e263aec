//! Analyses the records: adds each to the costs, the waste, the wall time and the timeline.

use std::time::Duration;

use offramp_core::stream::Timing;
use offramp_omp::observe::Activity;
use rustc_hash::FxHashMap;

use super::costs::{ClassCost, ConstructCost};
use super::labels::{self, Interned};
use super::record::{ConstructId, Record, Step, Ticket, Work};
use super::trace::{Properties, Trace, Track};
use super::wall_time::WallTime;
use super::waste::{Actor, Waste};
use crate::output::json;

/// The most variables by which a row of the report describes its copies.
const VARIABLES_IN_ROW: usize = 3;

/// Everything that the profiler has found out about one process.
#[derive(Default)]
pub(super) struct Recording {
    pub(super) constructs: Vec<ConstructCost>,
    pub(super) classes: Vec<ClassCost>,
    /// The steps whose times have yet to come, each with its first variables.
    awaited: FxHashMap<Ticket, (Step, Vec<Interned>)>,
    pub(super) waste: Waste,
    pub(super) wall_time: WallTime,
    pub(super) hashing_time: Duration,
    pub(super) background_start_up: Duration,
    pub(super) trace: Option<Trace>,
}

impl Recording {
    pub(super) fn new(began: Duration) -> Self {
        Self { wall_time: WallTime::new(began), ..Self::default() }
    }

    /// Returns `None` for a record about an unknown construct or class, which is one that a parent
    /// began before it forked.
    pub(super) fn add(&mut self, record: Record) -> Option<()> {
        match record {
            Record::NewConstruct { device, activity, label } => {
                self.constructs.push(ConstructCost {
                    device,
                    activity,
                    label,
                    calls: 0,
                    elapsed: Duration::ZERO,
                    allocation_time: Duration::ZERO,
                    allocation_bytes: 0,
                })
            }
            Record::NewClass(class, kernel) => {
                let (label, kernel) = kernel.map(|it| *it).unzip();
                self.classes.push(ClassCost::new(class, kernel));
                self.construct(class.construct)?.label = label?;
            }
            Record::Begin { construct, time, is_chained } => {
                self.wall_time.begin(time, is_chained);
                self.construct(construct)?.calls += 1;
            }
            Record::End { construct, time, on_thread, thread, stream } => {
                self.wall_time.end(time);
                let cost = self.construct(construct)?;
                cost.elapsed += time.saturating_sub(on_thread.start);
                let ConstructCost { device, activity, label, .. } = *cost;
                let trace = self.trace.as_mut().filter(|_| activity != Activity::Routine)?;
                let properties: &Properties = &[("device", &device), ("stream", &stream)];
                trace.add(Track::Thread(thread), "construct", &label, on_thread, properties);
            }
            Record::Step(step) => self.step(step)?,
            Record::Copied(ticket, range) => {
                let is_descriptor = range.name.is_descriptor();
                let name = if is_descriptor { "descriptors" } else { labels::variable(range.name) };
                let name = Some(name).filter(|it| !it.is_empty())?;
                let (step, names) = self.awaited.get_mut(&ticket)?;
                let cost = self.classes.get_mut(step.class as usize)?;
                match cost.variables.len() {
                    _ if cost.variables.contains(&name) => {}
                    ..VARIABLES_IN_ROW => cost.variables.push(name),
                    _ => cost.has_more_variables = true,
                }
                names.extend(self.trace.as_ref().map(|_| name));
            }
            Record::Timed(ticket, timing) => self.timed(ticket, timing)?,
            Record::Contents(construct, direction, range, hash) => {
                let actor = self.actor(construct)?;
                self.waste.copied(actor, direction, range, hash);
            }
            Record::Allocated(construct, range) => {
                let actor = self.actor(construct)?;
                self.waste.allocated(actor, range);
                self.construct(construct)?.allocation_bytes += range.size as u64;
            }
            Record::Released(construct, range) => {
                let actor = self.actor(construct)?;
                let size = self.waste.released(actor, range);
                self.construct(construct)?.allocation_bytes += size as u64;
            }
            Record::Reachable(device, host) => self.waste.device(device).reach(host, false),
            Record::Exposed(device, host) => self.waste.device(device).reach(host, true),
            Record::StartUp(timing) => self.wall_time.started(timing),
            Record::BackgroundStartUp(time) => self.background_start_up += time,
            Record::Allocation(construct, timing) => {
                let cost = self.construct(construct)?;
                cost.allocation_time += timing.busy;
                if cost.activity == Activity::Routine {
                    cost.calls += 1;
                    cost.elapsed += timing.busy;
                    self.wall_time.begin(timing.start, false);
                    self.wall_time.end(timing.end);
                }
            }
            Record::Hashed(time) => self.hashing_time += time,
        }
        Some(())
    }

    fn construct(&mut self, id: ConstructId) -> Option<&mut ConstructCost> {
        self.constructs.get_mut(id as usize)
    }

    fn actor(&mut self, id: ConstructId) -> Option<Actor> {
        self.construct(id).map(|it| (id, it.activity, it.device))
    }

    fn step(&mut self, step: Step) -> Option<()> {
        let cost = self.classes.get_mut(step.class as usize)?;
        cost.all.add(step.units, Duration::ZERO);
        cost.is_sampling |= step.ticket.is_none();
        self.awaited.extend(step.ticket.map(|ticket| (ticket, (step, Vec::new()))));
        let class = cost.class;
        let (_, activity, device) = self.actor(class.construct)?;
        if class.work == Work::Kernel {
            self.waste.device(device).uses += 1;
        } else if activity == Activity::Routine {
            // The copy may be from any device.
            self.waste.devices.iter_mut().for_each(|device| device.uses += 1);
        }
        Some(())
    }

    fn timed(&mut self, ticket: Ticket, timing: Timing) -> Option<()> {
        let (step, names) = self.awaited.remove(&ticket)?;
        let cost = self.classes.get_mut(step.class as usize)?;
        cost.add_time(step.units, timing.busy);
        let trace = self.trace.as_mut()?;
        let ConstructCost { device, label, .. } =
            *self.constructs.get(cost.class.construct as usize)?;
        let track = step
            .stream
            .map_or(Track::Thread(step.thread), |stream| Track::Stream { device, stream });
        let time = timing.start..timing.end;
        if let Some(kernel) = &cost.kernel {
            let properties: &Properties = &[
                ("teams", &step.shape.teams),
                ("threads", &step.shape.threads),
                ("symbol", &json(&kernel.symbol)),
                ("mode", &json(&kernel.mode)),
            ];
            trace.add(track, "kernel", &label, time, properties);
        } else if !timing.busy.is_zero() {
            let properties: &Properties = &[
                ("bytes", &step.units),
                ("items", &step.items),
                ("device", &device),
                ("variables", &json(&names.join(", "))),
            ];
            trace.add(track, "copy", &cost.class.work.name(), time, properties);
        }
        Some(())
    }
}
