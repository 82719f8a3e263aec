//! Carrying out one directive: plan it, issue the plan, and wait once.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering;

use offramp_core::hal::{Address, Direction, QueueModel};
use offramp_core::stream::Piece;
use offramp_core::{Context, Error, ErrorKind, Result, Stream};

use crate::map::Plan;
use crate::observe::{Edge, Event, Launched, Observers, Range, Site};
use crate::{Device, MapList, Region, Request};

/// Lists that grew past this many items give their memory back.
const KEPT_ITEMS: usize = 1 << 14;

/// A stream and the working memory of one construct at a time.
pub(crate) struct Lane {
    /// First, so that its work ends before the buffers go.
    stream: Option<Box<dyn Stream>>,
    pub(crate) plan: Plan,
    list: MapList,
    read_ahead: Vec<u8>,
    arguments: Vec<u64>,
}

// SAFETY: the raw pointers in a plan are only used by the thread that has the lane.
unsafe impl Send for Lane {}

impl Lane {
    pub(crate) fn new(stream: Box<dyn Stream>, plan: Plan) -> Self {
        let (list, read_ahead, arguments) = Default::default();
        Self { stream: Some(stream), plan, list, read_ahead, arguments }
    }
}

/// The lane's stream, or a new one in place of one that failed.
fn stream_of<'a>(
    slot: &'a mut Option<Box<dyn Stream>>,
    context: &Context,
) -> Result<&'a mut dyn Stream> {
    match slot {
        Some(stream) => Ok(&mut **stream),
        None => Ok(&mut **slot.insert(context.stream()?)),
    }
}

/// What is left to do once the stream is idle, or to undo if it fails.
enum Stage {
    Unplanned,
    /// References are taken and uploads are under way.
    Entering,
    /// The same, and then a kernel; its results are read ahead if the flag is set.
    Running(Arc<Region>, bool),
    /// References are given up and downloads are under way.
    Leaving,
    Updating,
    Finished,
}

/// One directive on one device.
///
/// Fill [`list`](Self::list), call one of [`enter`](Self::enter), [`exit`](Self::exit),
/// [`update`](Self::update) and [`launch`](Self::launch), and then [`finish`](Self::finish), maybe
/// on another thread. One that fails, or is dropped early, leaves the mapping table as it was.
pub struct Construct<'a> {
    device: &'a Device,
    context: &'a Context,
    lane: ManuallyDrop<Box<Lane>>,
    site: Site,
    stage: Stage,
    announced: bool,
    launched: bool,
}

impl<'a> Construct<'a> {
    pub(crate) fn new(
        device: &'a Device,
        context: &'a Context,
        lane: Box<Lane>,
        site: Site,
    ) -> Self {
        let (lane, stage) = (ManuallyDrop::new(lane), Stage::Unplanned);
        Self { device, context, lane, site, stage, announced: false, launched: false }
    }

    /// The items to map.
    pub fn list(&mut self) -> &mut MapList {
        &mut self.lane.list
    }

    /// Where it was called from.
    pub fn site(&self) -> &Site {
        &self.site
    }

    /// Starts `enter data`, or the beginning of `target data`.
    ///
    /// # Safety
    /// The items describe valid host memory, until the construct has finished.
    pub unsafe fn enter(&mut self) -> Result<()> {
        self.announce();
        // SAFETY: the caller's promise.
        unsafe { self.map(0) }?;
        self.stream()?.flush()
    }

    /// After [`enter`](Self::enter): the device address for each item that asked for one, in order.
    pub fn returned(&self) -> &[Address] {
        &self.lane.plan.returns
    }

    /// Carries out `exit data`, or the end of `target data`.
    ///
    /// # Safety
    /// As [`enter`](Self::enter).
    pub unsafe fn exit(&mut self) -> Result<()> {
        self.announce();
        let Lane { plan, list, .. } = &mut **self.lane;
        self.device.settled(|table| plan.exit(table, &list.items)).map(drop)?;
        // Others wait for what is leaving, so this thread must see it through.
        // SAFETY: the caller's promise.
        unsafe { self.unmap() }
    }

    /// Starts `target update`.
    ///
    /// # Safety
    /// As [`enter`](Self::enter).
    pub unsafe fn update(&mut self) -> Result<()> {
        self.announce();
        let Lane { plan, list, .. } = &mut **self.lane;
        self.device.settled(|table| plan.update(table, list)).map(drop)?;
        self.stage = Stage::Updating;
        self.mark_used();
        // SAFETY: the caller's promise.
        unsafe {
            self.copy(Direction::Upload)?;
            self.copy(Direction::Download)?;
        }
        self.stream()?.flush()
    }

    /// Starts the target region with this identity.
    ///
    /// # Safety
    /// As [`enter`](Self::enter), and the items marked as parameters are the kernel's.
    pub unsafe fn launch(&mut self, identity: usize, request: &Request) -> Result<()> {
        let region = self.device.region(identity)?;
        self.announce();
        let takes_environment = region.takes_environment(request);
        let reduction_bytes = if takes_environment { region.reduction_bytes() } else { 0 };
        // SAFETY: the caller's promise.
        unsafe { self.map(reduction_bytes) }?;
        let observers = self.observers();
        if observers.any() {
            self.device.report_table(&self.site);
        }

        let geometry = region.geometry(request, &self.device.shared.settings);
        let (name, mode, requested_teams) = (region.name(), region.mode(), request.teams[0]);
        let launched = Launched { name, mode, requested_teams, geometry };
        let (site, context) = (self.site, self.context);
        let Lane { stream, plan, read_ahead, arguments, .. } = &mut **self.lane;
        let stream = stream_of(stream, context)?;
        arguments.clear();
        arguments.extend(takes_environment.then(|| plan.launch_environment.unwrap_or(!0)));
        arguments.extend_from_slice(&plan.arguments);
        let results = plan.likely_results.clone();
        let reads_ahead = !results.is_empty() && context.info().queues != QueueModel::Immediate;
        (self.stage, self.launched) = (Stage::Running(Arc::clone(&region), reads_ahead), true);
        let issued = timed(
            observers,
            &site,
            stream,
            |edge| Event::Launch(edge, launched),
            |stream| {
                // SAFETY: the caller's promise, and the stage keeps the region.
                unsafe { region.launch(stream, &geometry, arguments) }
            },
        );
        let issued = issued.and_then(|()| {
            if reads_ahead {
                let size = (results.end - results.start) as usize;
                read_ahead.resize(read_ahead.len().max(size), 0);
                // SAFETY: the range is in this construct's block, and the buffer outlives the stream.
                unsafe {
                    stream.download(&[Piece::new(read_ahead.as_mut_ptr(), results.start, size)])
                }?;
            }
            stream.flush()
        });
        issued.map_err(|error| self.blame(error))
    }

    /// Whether the device has done its part, so that [`finish`](Self::finish) would not wait for it.
    pub fn poll(&mut self) -> Result<bool> {
        let idle = self.stream()?.poll();
        idle.map_err(|error| self.blame(error))
    }

    /// Waits for the device, and ends a target region by copying back and unmapping.
    pub fn finish(&mut self) -> Result<()> {
        let waited = self.stream()?.synchronize();
        waited.map_err(|error| self.blame(error))?;
        let Lane { plan, list, .. } = &mut **self.lane;
        plan.flight.land();
        if let Stage::Running(_, read_ahead) = self.stage {
            self.device
                .settled(|table| plan.end_region(table, &list.items, read_ahead))
                .map(drop)?;
            // SAFETY: `launch` was promised the items until now.
            if let Err(error) = unsafe { self.unmap() } {
                self.stop_stream();
                self.lane.plan.reinstate(&mut self.device.table.lock());
                self.stage = Stage::Entering;
                return Err(error);
            }
        } else if matches!(self.stage, Stage::Updating) && plan.has_something_to_retire() {
            plan.retire(&mut self.device.table.lock());
            self.settle();
        }
        self.stage = Stage::Finished;
        Ok(())
    }

    /// Whether the region's code may have run, so that running it again would be wrong.
    pub fn has_launched(&self) -> bool {
        self.launched
    }

    fn observers(&self) -> &'a Observers {
        &self.device.shared.observers
    }

    fn stream(&mut self) -> Result<&mut dyn Stream> {
        stream_of(&mut self.lane.stream, self.context)
    }

    fn announce(&mut self) {
        self.announced = true;
        self.observers().tell(&self.site, &Event::Construct(Edge::Begin, &self.lane.list.items));
    }

    fn mark_used(&self) {
        // Read first, so that threads do not pass the cache line around.
        if !self.device.used.load(Ordering::Relaxed) {
            self.device.used.store(true, Ordering::Relaxed);
        }
    }

    fn blame(&self, error: Error) -> Error {
        match &self.stage {
            Stage::Running(region, _) => region.blame(error),
            _ => error,
        }
    }

    fn report_events(&mut self) {
        let observers = self.observers();
        self.lane.plan.events.drain(..).for_each(|event| observers.tell(&self.site, &event));
    }

    /// Takes references, allocates what is new, and issues the uploads.
    unsafe fn map(&mut self, reduction_bytes: usize) -> Result<()> {
        let Lane { plan, list, .. } = &mut **self.lane;
        // SAFETY: the caller's promise.
        let enter = |table: &mut _| unsafe { plan.enter(table, &list.items, reduction_bytes) };
        let ((), mut table) = self.device.settled(enter)?;
        self.stage = Stage::Entering;
        if !plan.layout.blocks.is_empty() {
            drop(table);
            allocate(self.context, plan)?;
            // The references stay taken while it waits: another's exit may have counted on them.
            ((), table) = self.device.settled(|table| plan.revisit_holders(table))?;
        }
        // SAFETY: the caller's promise.
        unsafe { plan.bind(&mut table, &list.items) };
        drop(table);
        self.mark_used();
        self.report_events();
        // SAFETY: the caller's promise.
        unsafe { self.copy(Direction::Upload) }?;

        let Lane { stream, plan, .. } = &mut **self.lane;
        if !plan.flight.is_airborne() {
            return Ok(());
        }
        if plan.uploads.pieces.is_empty() || self.context.info().queues == QueueModel::Immediate {
            plan.flight.land();
        } else if self.site.nowait || self.device.is_shared() {
            // Others need not wait for the kernel too. A lone thread is spared the cost.
            plan.flight.lands_with(stream_of(stream, self.context)?.record()?);
        }
        Ok(())
    }

    /// Runs a planned exit to its end.
    unsafe fn unmap(&mut self) -> Result<()> {
        self.stage = Stage::Leaving;
        // SAFETY: the caller's promise.
        unsafe { self.copy(Direction::Download) }?;
        self.stream()?.synchronize()?;
        let plan = &mut self.lane.plan;
        if plan.has_something_to_retire() {
            plan.retire(&mut self.device.table.lock());
        }
        self.stage = Stage::Finished;
        self.settle();
        self.report_events();
        Ok(())
    }

    /// Lets waiters go, and gives freed memory back. The stream is idle.
    fn settle(&mut self) {
        let plan = &mut self.lane.plan;
        plan.flight.land();
        // SAFETY: nothing refers to these blocks any more, and their work has finished.
        plan.freed.drain(..).for_each(|memory| unsafe { self.context.release(memory) });
    }

    /// Issues the planned copies of one direction.
    unsafe fn copy(&mut self, direction: Direction) -> Result<()> {
        let (observers, site) = (self.observers(), &self.site);
        let Lane { stream, plan, read_ahead, .. } = &mut **self.lane;
        let stream = stream_of(stream, self.context)?;
        let copies = if direction == Direction::Upload { &plan.uploads } else { &plan.downloads };
        let issue = |stream: &mut dyn Stream| {
            for piece in &copies.fetched {
                let bytes = &read_ahead[(piece.device - plan.likely_results.start) as usize..];
                // SAFETY: the caller vouches for the host's bytes.
                unsafe {
                    piece.host.copy_from_nonoverlapping(bytes[..piece.size].as_ptr(), piece.size)
                };
            }
            // SAFETY: the caller vouches for the host's bytes, and the plan for the device's.
            unsafe {
                match direction {
                    _ if copies.pieces.is_empty() => Ok(()),
                    Direction::Upload => stream.upload(&copies.pieces),
                    _ => stream.download(&copies.pieces),
                }
            }
        };
        if copies.ranges.is_empty() {
            issue(stream)?;
        } else {
            timed(
                observers,
                site,
                stream,
                |edge| Event::Copy(edge, direction, &copies.ranges),
                issue,
            )?;
        }
        for (_, rect, range) in plan.rects.iter().filter(|(way, ..)| *way == direction) {
            let range: &[Range] = core::slice::from_ref(range);
            // SAFETY: as above.
            let issue = |stream: &mut dyn Stream| unsafe { stream.copy_rect(direction, rect) };
            timed(observers, site, stream, |edge| Event::Copy(edge, direction, range), issue)?;
        }
        Ok(())
    }

    /// Waits as far as the device allows, and discards the stream, which may have failed.
    fn stop_stream(&mut self) {
        self.lane.stream = None;
    }

    #[cold]
    fn undo(&mut self) {
        self.stop_stream();
        let (plan, mut table) = (&mut self.lane.plan, self.device.table.lock());
        match self.stage {
            Stage::Entering | Stage::Running(..) => {
                // A device that cannot do this has lost its data anyway.
                drop(write_words(self.context, &plan.displaced_words(&mut table)));
                plan.abandon(&mut table);
            }
            Stage::Leaving => plan.reinstate(&mut table),
            Stage::Updating => plan.retire(&mut table),
            Stage::Unplanned | Stage::Finished => {}
        }
        drop(table);
        self.settle();
    }
}

impl Drop for Construct<'_> {
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Unplanned | Stage::Finished) {
            self.undo();
        }
        if self.announced {
            self.observers().tell(&self.site, &Event::Construct(Edge::End, &self.lane.list.items));
        }
        // SAFETY: the field is not used again.
        let mut lane = unsafe { ManuallyDrop::take(&mut self.lane) };
        if lane.list.items.len() > KEPT_ITEMS {
            lane.list = MapList::default();
            lane.plan.shrink();
        }
        lane.list.clear();
        self.device.park(lane);
    }
}

/// Gives each new block of the plan its memory.
fn allocate(context: &Context, plan: &mut Plan) -> Result<()> {
    for block in &mut plan.layout.blocks {
        let ((size, align), name) = (block.request(), block.name);
        block.memory = Some(context.allocate(size, align).map_err(|error| {
            let total = context.info().memory_bytes;
            match error.kind() {
                ErrorKind::OutOfMemory => error.context(format_args!(
                    "cannot allocate {size} bytes for {name} on a device that has {total}; map \
                     less at a time, or unmap what is no longer needed"
                )),
                _ => error.context(format_args!("cannot allocate {size} bytes for {name}")),
            }
        })?);
    }
    Ok(())
}

/// Writes each word to its address on the device, and waits.
fn write_words(context: &Context, words: &[(Address, u64)]) -> Result<()> {
    words.iter().try_for_each(|(address, word)| {
        let mut stream = context.stream()?;
        let piece = Piece::new(core::ptr::from_ref(word).cast_mut().cast(), *address, 8);
        // SAFETY: the address is in a mapping of the locked table, and the word outlives the stream.
        unsafe { stream.upload(&[piece]) }?;
        stream.synchronize()
    })
}

/// Issues work between the two edges of an event.
#[inline]
fn timed<'e>(
    observers: &Observers,
    site: &Site,
    stream: &mut dyn Stream,
    event: impl Fn(Edge) -> Event<'e>,
    issue: impl FnOnce(&mut dyn Stream) -> Result<()>,
) -> Result<()> {
    if !observers.any() {
        return issue(stream);
    }
    observers.tell(site, &event(Edge::Begin));
    let mut result = issue(stream);
    if result.is_ok() && observers.want_timing() {
        result = stream.synchronize();
    }
    observers.tell(site, &event(Edge::End));
    result
}
