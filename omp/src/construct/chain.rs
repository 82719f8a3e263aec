//! Queues a region behind one that is still running, so that the device never waits for the host.
//!
//! The later region takes over the earlier one's stream, which keeps their kernels in order. The
//! earlier construct ends at once.

use alloc::collections::{BTreeSet, VecDeque};
use alloc::string::ToString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::{mem, ptr};

use offramp_core::{Error, Event, Result};

use super::{Construct, Stage};
use crate::Source;
use crate::device::Kernel;
use crate::observe::Activity;
use crate::workspace::Workspace;

/// The most kernels that wait in one chain.
const LONGEST: usize = 32;

/// A kernel whose construct has ended, and which may still be running.
struct Link {
    /// This keeps the kernel loaded.
    _kernel: Arc<Kernel>,
    source: Source,
    end: Event,
}

/// The kernels that a construct is queued behind.
pub(super) struct Chain {
    /// The number of its first construct.
    number: u64,
    /// The oldest comes first.
    links: VecDeque<Link>,
}

impl Chain {
    /// Adds the regions' lines to a failure of their stream, since any of them may have caused it.
    #[cold]
    pub(super) fn add_regions(&self, error: Error) -> Error {
        let lines = BTreeSet::from_iter(self.links.iter().map(|link| link.source.to_string()));
        error.context(format_args!(
            "the cause may be a nowait region before it, at {} (set OFFRAMP_CHAIN_REGIONS=off to \
             see which)",
            Vec::from_iter(lines).join(", ")
        ))
    }
}

#[doc(hidden)]
impl Construct<'_> {
    /// Whether this is a running region that has no effect but its kernel's, so that another can
    /// [follow](Self::follow) it.
    pub fn can_be_followed(&self) -> bool {
        let Workspace { plan, list, .. } = &**self.workspace;
        matches!(self.stage, Stage::Running(_))
            && self.device.shared.settings.chain_regions
            && plan.only_takes_references(&list.items)
            && !plan.rules.is_host
            // The compiler's code for the next region reads host memory before we are called.
            && !plan.rules.zero_copy
            && (!plan.rules.observed || self.observers().allow_chains())
            && !self.device.replicas.any()
    }

    /// Whether this region's chain may grow now. A full chain has room again once its oldest
    /// kernel has ended.
    pub fn chain_has_room(&mut self) -> Result<bool> {
        let Some(chain) = self.chain.as_mut().filter(|it| it.links.len() >= LONGEST) else {
            return Ok(true);
        };
        let has_ended = chain.links[0].end.poll().map_err(|error| chain.add_regions(error))?;
        chain.links.pop_front_if(|_| has_ended);
        Ok(has_ended)
    }

    /// Makes this construct, which has not started, come after `previous`. If it cannot be queued
    /// behind `previous`, that is finished now.
    pub fn follow(&mut self, mut previous: Self) -> Result<()> {
        let is_suitable = previous.can_be_followed()
            && self.site.activity == Activity::Target
            && self.chain.is_none()
            && ptr::eq(self.device, previous.device);
        let ended = if is_suitable { previous.end_while_running() } else { Ok(false) };
        if matches!(ended, Ok(true)) {
            mem::swap(&mut self.workspace.stream, &mut previous.workspace.stream);
            self.chain = previous.chain.take();
            self.site.is_chained = true;
            return Ok(());
        }
        ended.and_then(|_| previous.finish()).map_err(|error| {
            // After a failure of `previous`, the host must not run this construct either.
            self.launched = true;
            error.context(format_args!("the region before it, at {}", previous.site.source))
        })
    }

    /// Ends this region, and adds its kernel to its chain. Returns false if the region has to wait
    /// for its kernel after all, because its end would copy data back.
    fn end_while_running(&mut self) -> Result<bool> {
        let end = self.stream()?.record().map_err(|error| self.add_kernel_name(error))?;
        let Stage::Running(kernel) = &self.stage else { return Ok(false) };
        let Workspace { plan, list, .. } = &mut **self.workspace;
        let number = self.chain.as_ref().map_or(plan.number(), |chain| chain.number);
        let step = |table: &mut _| plan.end_while_running(table, &list.items, number, &end);
        let (has_ended, _) = self.device.with_table(step)?;
        if has_ended {
            let link = Link { _kernel: Arc::clone(kernel), source: self.site.source, end };
            let new = || Chain { number, links: VecDeque::new() };
            self.chain.get_or_insert_with(new).links.push_back(link);
            self.clean_up();
        }
        Ok(has_ended)
    }

    /// Waits for the kernels that this construct is queued behind. That must come before any read
    /// of host memory, since they can write pinned memory.
    #[inline]
    pub fn finish_chain(&mut self) -> Result<()> {
        let Some(number) = self.chain.as_ref().map(|chain| chain.number) else { return Ok(()) };
        let waited = self.stream()?.synchronize();
        waited.map_err(|error| self.add_kernel_name(error))?;
        self.device.table.lock().forget_chain(number);
        self.chain = None;
        Ok(())
    }
}
