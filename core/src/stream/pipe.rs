//! The bookkeeping of one stream: its unfinished commands, and what to do as each finishes.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::Ordering;

use super::Plant;
use crate::event::{self, SharedSignal};
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Command, Queue, Signal};
use crate::memory::pool::Allocation;
use crate::queues::Loan;
use crate::sync::Backoff;
use crate::{Error, ErrorKind, Result};

/// The size of a stream's own staging buffer, which serves small copies without a lock.
const ARENA_SIZE: usize = 64 << 10;
/// Pooled staging memory that one stream may hold before it waits for its oldest copy.
const STAGED_LIMIT: usize = 4 << 20;
const SPARE_SIGNALS: usize = 8;

/// Rows in a staging buffer that are due in the caller's memory.
pub(super) struct Delivery {
    pub(super) staged: Address,
    pub(super) host: Address,
    pub(super) size: usize,
    /// The rows are packed in the staging buffer, and `host_pitch` apart on the host.
    pub(super) rows: usize,
    pub(super) host_pitch: usize,
}

/// What happens once a command has finished.
enum Action {
    /// The second half of a staged download.
    Deliver(Delivery),
    ReleaseBuffer(Allocation),
    ReleaseSignal(SharedSignal),
}

/// A command that has a signal, and the number of actions that are due when it completes.
struct Slot {
    done: SharedSignal,
    actions: usize,
}

enum Route {
    Own(Box<dyn Queue>),
    /// Holds a loan while it has unfinished work.
    Shared(Option<Loan<dyn Queue>>),
}

pub(super) struct Pipe {
    route: Route,
    slots: VecDeque<Slot>,
    /// In the order of their commands. Those past the slots' counts are due when the queue is idle.
    actions: VecDeque<Action>,
    unslotted_actions: usize,
    spare_signals: Vec<SharedSignal>,
    /// A completed signal that an event still had. Using the same one each time lets a back end
    /// replay a sequence that records it.
    lent_signal: Option<SharedSignal>,
    arena: Option<Allocation>,
    arena_used: usize,
    staged_bytes: usize,
    busy: bool,
    /// A command came after the last slot, which therefore does not mark the end.
    past_last_slot: bool,
    /// Others add work to the queue, so it is never known to be idle.
    pub(super) exposed: bool,
    pub(super) downloading: bool,
    /// Once work has failed, nothing says that the device has let go of the stream's buffers.
    failure: Option<Error>,
}

impl Pipe {
    pub(super) fn new(plant: &Plant) -> Result<Self> {
        Ok(Self {
            route: match plant.queues {
                Some(_) => Route::Shared(None),
                None => Route::Own(plant.device.create_queue()?),
            },
            slots: VecDeque::with_capacity(plant.depth),
            actions: VecDeque::with_capacity(plant.depth),
            unslotted_actions: 0,
            spare_signals: Vec::with_capacity(SPARE_SIGNALS),
            lent_signal: None,
            arena: None,
            arena_used: 0,
            staged_bytes: 0,
            busy: false,
            past_last_slot: false,
            exposed: false,
            downloading: false,
            failure: None,
        })
    }

    pub(super) fn queue(&mut self, plant: &Plant) -> &dyn Queue {
        match (&mut self.route, &plant.queues) {
            (Route::Own(queue), _) => &**queue,
            (Route::Shared(loan), Some(queues)) => {
                let create = || plant.device.create_queue().map(Arc::from);
                &*loan.get_or_insert_with(|| queues.lock().borrow(create)).queue
            }
            (Route::Shared(_), None) => unreachable!("a pipe stays with the plant that made it"),
        }
    }

    /// Adds a command that also waits for `event`. With `tracked`, it gets a slot even on a queue
    /// that does not need one, so that its end can be seen before the stream's.
    ///
    /// # Safety
    /// As [`Queue::submit`], signals aside.
    pub(super) unsafe fn submit(
        &mut self,
        plant: &Plant,
        command: &Command<'_>,
        event: Option<&SharedSignal>,
        tracked: bool,
    ) -> Result<()> {
        self.check()?;
        let chained = matches!(self.route, Route::Shared(_));
        if chained {
            self.retire_finished(plant, plant.depth)?;
        }
        let done = if chained || tracked {
            let returned = self.lent_signal.take_if(|it| SharedSignal::get_mut(it).is_some());
            Some(returned.or_else(|| self.spare_signals.pop()).map_or_else(|| plant.signal(), Ok)?)
        } else {
            None
        };
        let previous = self.slots.back().filter(|_| chained).map(|slot| slot.done.clone());
        let held = [previous, event.cloned()];
        let after: heapless::Vec<&dyn Signal, 2> = held.iter().flatten().map(|s| &***s).collect();
        self.busy = true;
        // SAFETY: the caller vouches for the command. `done` has no other owner, and the actions
        // below hold the signals in `after` until the command has finished.
        unsafe { self.queue(plant).submit(command, &after, done.as_ref().map(|s| &***s)) }?;
        drop(after);
        self.past_last_slot = done.is_none();
        if let Some(done) = done {
            done.is_unfinished.store(true, Ordering::Release);
            let actions = core::mem::take(&mut self.unslotted_actions);
            self.slots.push_back(Slot { done, actions });
        }
        held.into_iter().flatten().for_each(|signal| self.defer(Action::ReleaseSignal(signal)));
        Ok(())
    }

    /// Schedules `action` for when the last command has finished.
    fn defer(&mut self, action: Action) {
        self.actions.push_back(action);
        match self.slots.back_mut() {
            Some(slot) if !self.past_last_slot => slot.actions += 1,
            _ => self.unslotted_actions += 1,
        }
    }

    /// Schedules the second half of the download that was just submitted.
    ///
    /// # Safety
    /// The host rows are writable until the stream has finished.
    pub(super) unsafe fn deliver(&mut self, delivery: Delivery) {
        self.defer(Action::Deliver(delivery));
    }

    /// Whether a staged download has yet to be delivered to some of these host bytes.
    pub(super) fn owes(&self, start: Address, length: usize) -> bool {
        self.actions.iter().any(|action| match *action {
            Action::Deliver(Delivery { host, size, rows, host_pitch, .. }) => {
                let end = host + (rows.saturating_sub(1) * host_pitch + size) as u64;
                host < start + length as u64 && start < end
            }
            _ => false,
        })
    }

    /// The signal of the last command, if there is unfinished work.
    pub(super) fn last_signal(&mut self, plant: &Plant) -> Result<Option<SharedSignal>> {
        let exposed = self.exposed && matches!(self.route, Route::Own(_));
        if self.past_last_slot || exposed {
            // SAFETY: a marker touches no memory.
            unsafe { self.submit(plant, &Command::Marker, None, true) }?;
        }
        Ok(self.slots.back().map(|slot| slot.done.clone()))
    }

    /// Lends `use_buffer` pinned memory until the command that it submits has finished.
    /// Returns false, with nothing done, if `size` is more than can be had now; a size up to
    /// [`Self::ALWAYS_STAGED`] always can.
    pub(super) fn with_staging(
        &mut self,
        plant: &Plant,
        size: usize,
        use_buffer: impl FnOnce(&mut Self, Address, bool) -> Result<()>,
    ) -> Result<bool> {
        self.check()?;
        if self.arena_used + size > ARENA_SIZE {
            while self.staged_bytes + size > STAGED_LIMIT && !self.slots.is_empty() {
                self.finish_oldest(plant, &mut Backoff::new(plant.spin))?;
            }
            match plant.staging.allocate(size, ALLOCATION_ALIGNMENT) {
                Ok(buffer) => {
                    self.staged_bytes += buffer.size();
                    let result = use_buffer(self, buffer.address(), true);
                    self.defer(Action::ReleaseBuffer(buffer));
                    return result.map(|()| true);
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) if size > ARENA_SIZE => return Ok(false),
                Err(_) => self.synchronize(plant)?,
            }
        }
        let arena = match &self.arena {
            Some(arena) => arena,
            None => self.arena.insert(plant.arenas.allocate(ARENA_SIZE, ALLOCATION_ALIGNMENT)?),
        };
        let address = arena.address() + self.arena_used as u64;
        self.arena_used += size.next_multiple_of(64);
        use_buffer(self, address, false).map(|()| true)
    }

    pub(super) const ALWAYS_STAGED: usize = ARENA_SIZE;

    pub(super) fn flush(&mut self) -> Result<()> {
        self.check()?;
        let Route::Own(queue) = &self.route else { return Ok(()) };
        let flushed = queue.flush();
        self.note(flushed)
    }

    pub(super) fn poll(&mut self, plant: &Plant) -> Result<bool> {
        self.check()?;
        if let Route::Own(queue) = &self.route {
            let idle = if self.busy || self.exposed { queue.poll() } else { Ok(true) };
            if !self.note(idle)? {
                return Ok(false);
            }
        } else if !self.retire_finished(plant, 0)? {
            return Ok(false);
        }
        self.retire_all(plant);
        Ok(true)
    }

    /// Retires finished commands until `kept` slots are left, and says whether it got that far.
    /// A long run of commands thus holds no more signals than the device has room for commands.
    fn retire_finished(&mut self, plant: &Plant, kept: usize) -> Result<bool> {
        // Oldest first: a command that fails may leave those behind it pending for ever.
        while self.slots.len() > kept {
            let complete = self.slots[0].done.poll();
            if !self.note(complete)? {
                return Ok(false);
            }
            self.retire_oldest(plant);
        }
        Ok(true)
    }

    pub(super) fn synchronize(&mut self, plant: &Plant) -> Result<()> {
        let mut backoff = Backoff::new(plant.spin);
        // Taking pooled buffers one by one overlaps their delivery with the copies behind them.
        while self.staged_bytes > 0 && self.slots.len() > 1 {
            self.finish_oldest(plant, &mut backoff)?;
        }
        while !self.poll(plant)? {
            if backoff.spin() {
                continue;
            }
            match &self.route {
                Route::Own(queue) => {
                    let waited = queue.wait();
                    self.note(waited)?;
                }
                Route::Shared(_) => self.finish_oldest(plant, &mut backoff)?,
            }
        }
        // No signal of the stream's covers the work that others have added to a shared queue.
        if let (Route::Shared(Some(loan)), true) = (&self.route, self.exposed) {
            let waited = loan.queue.wait();
            self.note(waited)?;
        }
        Ok(())
    }

    fn finish_oldest(&mut self, plant: &Plant, backoff: &mut Backoff) -> Result<()> {
        self.flush()?;
        let waited = self.slots.front().map_or(Ok(()), |slot| event::wait(&**slot.done, backoff));
        self.note(waited)?;
        self.retire_oldest(plant);
        Ok(())
    }

    fn retire_oldest(&mut self, plant: &Plant) {
        if let Some(Slot { mut done, actions }) = self.slots.pop_front() {
            self.act(plant, actions);
            done.is_unfinished.store(false, Ordering::Release);
            let is_lent =
                matches!(self.route, Route::Own(_)) && SharedSignal::get_mut(&mut done).is_none();
            let free = if is_lent { self.lent_signal.replace(done) } else { Some(done) };
            free.into_iter().for_each(|signal| self.release_signal(plant, signal));
        }
    }

    fn retire_all(&mut self, plant: &Plant) {
        while !self.slots.is_empty() {
            self.retire_oldest(plant);
        }
        let rest = core::mem::take(&mut self.unslotted_actions);
        self.act(plant, rest);
        self.arena_used = 0;
        (self.busy, self.past_last_slot, self.downloading) = (false, false, false);
        if !self.exposed {
            self.return_queue(plant);
        }
    }

    fn return_queue(&mut self, plant: &Plant) {
        if let (Route::Shared(loan), Some(queues)) = (&mut self.route, &plant.queues)
            && let Some(loan) = loan.take()
        {
            queues.lock().give_back(loan);
        }
    }

    /// Runs the oldest `count` actions, whose commands have finished.
    fn act(&mut self, plant: &Plant, count: usize) {
        for _ in 0..count {
            match self.actions.pop_front() {
                Some(Action::Deliver(Delivery { staged, host, size, rows, host_pitch })) => {
                    for row in 0..rows {
                        let from = (staged as usize + row * size) as *const u8;
                        let to = (host as usize + row * host_pitch) as *mut u8;
                        // SAFETY: the buffer is released after this, and `deliver` was promised
                        // the host rows.
                        unsafe {
                            match rows {
                                1 => super::write_back(to, from, size),
                                _ => ptr::copy_nonoverlapping(from, to, size),
                            }
                        }
                    }
                }
                Some(Action::ReleaseBuffer(buffer)) => {
                    self.staged_bytes -= buffer.size();
                    // SAFETY: the one command that used it has finished.
                    unsafe { plant.staging.release(buffer) };
                }
                Some(Action::ReleaseSignal(signal)) => self.release_signal(plant, signal),
                None => {}
            }
        }
    }

    fn release_signal(&mut self, plant: &Plant, mut signal: SharedSignal) {
        if SharedSignal::get_mut(&mut signal).is_none() {
            return;
        }
        if self.spare_signals.len() < SPARE_SIGNALS {
            self.spare_signals.push(signal);
        } else {
            plant.recycle(signal);
        }
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn note<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Frees what the pipe holds. After a failure it first waits, as far as the device allows, and
    /// delivers nothing; what the device may still be using is left to it.
    pub(super) fn dismantle(mut self, plant: &Plant) {
        self.failure = None;
        for action in &mut self.actions {
            if let Action::Deliver(delivery) = action {
                delivery.rows = 0;
            }
        }
        let quiet = self.synchronize(plant).is_ok();
        self.return_queue(plant);
        if !quiet {
            core::mem::forget((self.slots, self.actions));
        } else if let Some(arena) = self.arena {
            // SAFETY: the stream has no unfinished work.
            unsafe { plant.arenas.release(arena) };
        }
    }
}
