//! Queues a region behind one that is still running, so that the device never waits for the host.
//!
//! The later region takes over the earlier one's stream, which keeps their kernels in order. It
//! also keeps the earlier construct, whose references hold its data on the device, and finishes it
//! once its kernel has ended.

use alloc::boxed::Box;
use alloc::collections::{BTreeSet, VecDeque};
use alloc::string::ToString;
use alloc::vec::Vec;
use core::{mem, ptr};

use offramp_core::{Error, Event, Result, Stream};

use super::{Construct, Stage};
use crate::MapType;
use crate::map::References;
use crate::observe::Activity;

/// The most regions that wait in one chain. Each holds a workspace.
const LONGEST: usize = 32;
/// An event costs about as much as a launch, so only one region in this many gets one.
const REGIONS_PER_EVENT: usize = 8;

/// The unfinished regions that a construct is queued behind.
#[derive(Default)]
pub(super) struct Chain<'a> {
    /// The oldest comes first. An event completes with its region's kernel.
    regions: VecDeque<(Construct<'a>, Option<Event>)>,
    /// The references that those regions hold.
    references: References,
    /// An idle stream, which each region borrows to finish. They have none of their own meanwhile.
    spare_stream: Option<Box<dyn Stream>>,
}

impl Chain<'_> {
    /// Finishes the `count` oldest regions, whose kernels have ended.
    fn finish_oldest(&mut self, count: usize) -> Result<()> {
        self.regions.drain(..count).try_for_each(|(mut region, _)| {
            self.references.remove(&region.workspace.plan);
            region.workspace.stream = self.spare_stream.take();
            region.finish().map(|()| self.spare_stream = region.workspace.stream.take())
        })
    }

    /// Adds the regions' lines to a failure of their stream, since any of them may have caused it.
    #[cold]
    pub(super) fn add_regions(&self, error: Error) -> Error {
        let lines = self.regions.iter().map(|(region, _)| region.site.source.to_string());
        let lines: Vec<_> = BTreeSet::from_iter(lines).into_iter().collect();
        error.context(format_args!(
            "the cause may be a nowait region before it, at {} (set OFFRAMP_CHAIN_REGIONS=off to \
             see which)",
            lines.join(", ")
        ))
    }
}

#[doc(hidden)]
impl<'a> Construct<'a> {
    /// Whether this is a running region that has no effect but its kernel's, so that another can
    /// [follow](Self::follow) it.
    pub fn can_be_followed(&self) -> bool {
        let plan = &self.workspace.plan;
        let mut items = self.workspace.list.items.iter();
        matches!(self.stage, Stage::Running(_))
            && self.device.shared.settings.chain_regions
            && !plan.rules.is_host
            && !plan.has_created_entries()
            // The task's end destroys the host's private objects, which may own the kernel's data.
            && !plan.has_private_copies()
            && !items.any(|item| item.map_type.contains(MapType::ALWAYS | MapType::FROM))
            // The compiler's code for the next region reads host memory before we are called.
            && !plan.rules.zero_copy
            && !plan.rules.observed
            && !self.device.replicas.any()
    }

    /// Whether this region's chain may grow now. A full chain has room again once its oldest
    /// kernels have ended.
    pub fn chain_has_room(&mut self) -> Result<bool> {
        let Some(chain) = self.chain.as_mut().filter(|it| it.regions.len() >= LONGEST) else {
            return Ok(true);
        };
        let mut events = chain.regions.iter().enumerate();
        let oldest = events.find_map(|(index, (_, event))| Some((index, event.as_ref()?)));
        let Some((index, event)) = oldest else { return Ok(false) };
        let has_ended = event.poll().map_err(|error| chain.add_regions(error))?;
        if has_ended {
            chain.finish_oldest(index + 1).map_err(|error| chain.add_regions(error))?;
        }
        Ok(has_ended)
    }

    /// Makes this construct, which has not started, come after `previous`. If it cannot be queued
    /// behind `previous`, that is finished now.
    pub fn follow(&mut self, mut previous: Self) -> Result<()> {
        let is_suitable = previous.can_be_followed()
            && self.site.activity == Activity::Target
            && self.chain.is_none()
            && ptr::eq(self.device, previous.device);
        let chain = previous.chain.get_or_insert_default();
        chain.references.add(&previous.workspace.plan);
        // A region that gives up the last reference to a mapping copies it back and removes it.
        // This construct has to see the result of that.
        if !is_suitable || chain.references.include_last(&self.device.table.lock()) {
            previous.chain.take_if(|chain| chain.regions.is_empty());
            let at = previous.site.source;
            let context =
                |error: Error| error.context(format_args!("the region before it, at {at}"));
            // After a failure of `previous`, the host must not run this construct either.
            return previous.finish().map_err(context).inspect_err(|_| self.launched = true);
        }
        let wants_event = chain.regions.len() % REGIONS_PER_EVENT == REGIONS_PER_EVENT - 1;
        let idle = mem::replace(&mut self.workspace.stream, previous.workspace.stream.take());
        let chain = self.chain.insert(previous.chain.take().unwrap_or_default());
        chain.spare_stream = chain.spare_stream.take().or(idle);
        // The region joins the chain even if this fails, so that the error can name it.
        let stream = self.workspace.stream.as_mut().filter(|_| wants_event);
        let event = stream.map(|stream| stream.record()).transpose();
        let failure = event.as_ref().err().cloned();
        chain.regions.push_back((previous, event.unwrap_or_default()));
        failure.map_or(Ok(()), |error| Err(chain.add_regions(error)))
    }

    /// Waits for the regions that this construct is queued behind, and finishes them. That must
    /// come before any read of host memory, since their kernels can write pinned memory.
    pub fn finish_chain(&mut self) -> Result<()> {
        if self.chain.is_none() {
            return Ok(());
        }
        let waited = self.stream()?.synchronize();
        waited.map_err(|error| self.add_kernel_name(error))?;
        self.chain.take().map_or(Ok(()), |mut chain| chain.finish_oldest(chain.regions.len()))
    }
}
