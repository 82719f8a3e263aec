//! The bookkeeping of one stream: its unfinished commands, and what to do when each finishes.
//!
//! A command is *tracked* if it has a signal, so that its end can be seen by itself. On a shared
//! queue every command is tracked, because the signals put the commands in order. On a stream's own
//! queue a signal costs a driver call, so most commands are untracked. Those are known to have
//! finished only when a later tracked command has, or when the queue is idle.
//!
//! To *retire* a finished command is to run its actions and let go of its signal.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::Ordering;
use core::time::Duration;

use super::piece::{HostRows, Piece};
use super::queues::Loan;
use super::resources::{SharedQueues, StreamResources};
use super::signals::SharedSignal;
use super::staging::Buffer;
use super::timing::Measurements;
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Command, Direction, Queue, Signal};
use crate::memory::pool::Allocation;
use crate::sync::Backoff;
use crate::{Error, Result, platform};

/// The size of a stream's arena: its own pinned buffer, which stages small copies without taking a
/// lock. A copy of up to this size can be staged even when the shared staging pool is used up.
pub(super) const ARENA_SIZE: usize = 64 << 10;
/// The most bytes of the shared staging pool that one stream holds. Beyond that, it waits for its
/// oldest copy.
const STAGED_LIMIT: usize = 4 << 20;
/// The most idle signals that a stream keeps for itself, to avoid the lock of the device's pool.
const SPARE_SIGNALS: usize = 8;

/// Something to do once a command has finished.
enum Action {
    /// Completes a download, whose staging buffer is at this address.
    CopyToHost(Address, HostRows),
    ReleaseBuffer(Buffer),
    ReleaseSignal(SharedSignal),
}

/// An unfinished command that has a signal.
struct TrackedCommand {
    done: SharedSignal,
    /// How many actions, from the front of the list, are due when `done` completes.
    actions: usize,
}

enum QueueSource {
    /// The stream has an in-order queue to itself.
    Own(Box<dyn Queue>),
    /// The stream borrows one of the device's queues while it has unfinished work.
    Shared(SharedQueues, Option<Loan<dyn Queue>>),
}

/// The state of one stream. It is kept for reuse when the stream is dropped.
pub(super) struct CommandList {
    queue_source: QueueSource,
    /// The oldest comes first.
    tracked: VecDeque<TrackedCommand>,
    /// The actions of all unfinished commands, in the order of those commands.
    actions: VecDeque<Action>,
    /// How many actions, at the back of the list, belong to commands after the last tracked one.
    untracked_actions: usize,
    spare_signals: Vec<SharedSignal>,
    /// A signal that an event still held when its command was retired. It is the first choice for
    /// reuse once the event is gone. A back end can only replay a recorded sequence of commands if
    /// the sequence uses the same signal each time.
    event_signal: Option<SharedSignal>,
    /// Allocated by the first copy that needs it.
    arena: Option<Allocation>,
    /// The arena is filled from the front, and emptied when the stream becomes idle.
    arena_used: usize,
    /// The bytes of the shared staging pool that unfinished commands hold.
    staged_bytes: usize,
    /// A command has been submitted since the stream was last seen to be idle.
    busy: bool,
    /// The newest command has no signal, so no signal marks the end of the stream's work.
    last_is_untracked: bool,
    /// The program has the queue's native handle and may add work, so the queue is never known to
    /// be idle without asking.
    pub(super) handle_given_out: bool,
    /// A download is unfinished.
    pub(super) downloading: bool,
    pub(super) measurements: Measurements,
    /// When each unfinished command with a timed signal was submitted. The oldest comes first.
    timed_since: VecDeque<Duration>,
    /// The first failure of the stream's work. Every later call fails with it, because the device
    /// may still be using the stream's buffers.
    failure: Option<Error>,
    /// This comes last, so that the device outlives the list's queue and signals.
    resources: Arc<StreamResources>,
}

impl CommandList {
    pub(super) fn new(resources: &Arc<StreamResources>) -> Result<Self> {
        Ok(Self {
            queue_source: match &resources.queues {
                Some(queues) => QueueSource::Shared(Arc::clone(queues), None),
                None => QueueSource::Own(resources.device.create_queue()?),
            },
            tracked: VecDeque::with_capacity(resources.depth),
            actions: VecDeque::with_capacity(resources.depth),
            untracked_actions: 0,
            spare_signals: Vec::with_capacity(SPARE_SIGNALS),
            event_signal: None,
            arena: None,
            arena_used: 0,
            staged_bytes: 0,
            busy: false,
            last_is_untracked: false,
            handle_given_out: false,
            downloading: false,
            measurements: Measurements::default(),
            timed_since: VecDeque::new(),
            failure: None,
            resources: Arc::clone(resources),
        })
    }

    /// The stream's queue. If queues are shared and the stream has none, this borrows one.
    pub(super) fn queue(&mut self) -> &dyn Queue {
        match &mut self.queue_source {
            QueueSource::Own(queue) => &**queue,
            QueueSource::Shared(queues, loan) => {
                let create = || self.resources.device.create_queue().map(Arc::from);
                &*loan.get_or_insert_with(|| queues.lock().borrow(create)).queue
            }
        }
    }

    fn has_own_queue(&self) -> bool {
        matches!(self.queue_source, QueueSource::Own(_))
    }

    /// Submits a command that runs after the stream's earlier commands, and after `event`.
    ///
    /// With `needs_signal`, the command is tracked even on the stream's own queue, so that its end
    /// can be seen before the whole stream has finished.
    ///
    /// # Safety
    /// As [`Queue::submit`], except that this function looks after the signals.
    pub(super) unsafe fn submit(
        &mut self,
        command: &Command<'_>,
        event: Option<&SharedSignal>,
        needs_signal: bool,
    ) -> Result<()> {
        self.check()?;
        // A shared queue orders nothing, so each command must wait for the signal of the one
        // before.
        let chained = !self.has_own_queue();
        let is_timed = self.measurements.is_open() && !matches!(command, Command::Marker);
        if chained || needs_signal || is_timed {
            self.retire_finished(self.resources.depth)?;
        }
        let mut submitted = None;
        let done = if is_timed {
            let signal = self.resources.signals.take_timed(&*self.resources.device)?;
            submitted = Some(platform::current().now());
            Some(signal)
        } else if chained || needs_signal {
            let returned = self.event_signal.take_if(|it| SharedSignal::get_mut(it).is_some());
            let spare = returned.or_else(|| self.spare_signals.pop());
            Some(spare.map_or_else(|| self.resources.signals.take(&*self.resources.device), Ok)?)
        } else {
            None
        };
        let previous = self.tracked.back().filter(|_| chained).map(|last| last.done.clone());
        let held = [previous, event.cloned()];
        let after: heapless::Vec<&dyn Signal, 2> =
            held.iter().flatten().map(|it| &*it.raw).collect();
        self.busy = true;
        // SAFETY: the caller keeps the command's memory and kernel valid. `done` has no other
        // owner, and the actions below hold the signals in `after` until the command has finished.
        unsafe { self.queue().submit(command, &after, done.as_ref().map(|it| &*it.raw)) }?;
        drop(after);
        self.last_is_untracked = done.is_none();
        if let Some(done) = done {
            done.is_unfinished.store(true, Ordering::Release);
            let actions = mem::take(&mut self.untracked_actions);
            self.tracked.push_back(TrackedCommand { done, actions });
            if let Some(submitted) = submitted {
                self.timed_since.push_back(submitted);
                self.measurements.submitted();
            }
        }
        held.into_iter().flatten().for_each(|signal| self.defer(Action::ReleaseSignal(signal)));
        Ok(())
    }

    /// Schedules `action` for when the last command has finished.
    fn defer(&mut self, action: Action) {
        self.actions.push_back(action);
        match self.tracked.back_mut() {
            Some(last) if !self.last_is_untracked => last.actions += 1,
            _ => self.untracked_actions += 1,
        }
    }

    /// Whether a staged download has yet to be copied to some of the host bytes of `piece`.
    pub(super) fn has_pending_download(&self, piece: &Piece) -> bool {
        self.actions.iter().any(|it| matches!(it, Action::CopyToHost(_, to) if to.overlaps(piece)))
    }

    /// A signal that completes after all the stream's work so far, or `None` if there is no such
    /// work. If the newest command is untracked, this submits a marker to carry the signal.
    pub(super) fn last_signal(&mut self) -> Result<Option<SharedSignal>> {
        // Work that the program adds to the stream's own queue is untracked too.
        if self.last_is_untracked || (self.handle_given_out && self.has_own_queue()) {
            // SAFETY: a marker touches no memory.
            unsafe { self.submit(&Command::Marker, None, true) }?;
        }
        Ok(self.tracked.back().map(|last| last.done.clone()))
    }

    /// Submits a copy whose host side is a staging buffer of `size` bytes. `command` is given the
    /// buffer's address, and returns that copy.
    ///
    /// For an upload, `parts` are copied into the buffer first. For a download, they are copied out
    /// of it when the command is retired.
    ///
    /// Returns false, with nothing done, if the pool cannot spare that much now. That never happens
    /// for a size up to [`ARENA_SIZE`].
    ///
    /// # Safety
    /// Each part fits in the buffer. The parts and the command's device memory stay valid until the
    /// stream has finished.
    pub(super) unsafe fn submit_staged(
        &mut self,
        direction: Direction,
        size: usize,
        parts: impl IntoIterator<Item = HostRows> + Clone,
        command: impl FnOnce(Address) -> Command<'static>,
    ) -> Result<bool> {
        self.check()?;
        let mut pooled = None;
        if self.arena_used + size > ARENA_SIZE {
            self.limit_staged_bytes(STAGED_LIMIT.saturating_sub(size))?;
            pooled = self.resources.staging.allocate(size)?;
            while pooled.is_none() && self.staged_bytes > 0 && !self.tracked.is_empty() {
                // The pool is full, but this stream can give some of it back.
                self.limit_staged_bytes(self.staged_bytes - 1)?;
                pooled = self.resources.staging.allocate(size)?;
            }
            match pooled {
                Some(_) => {}
                None if size > ARENA_SIZE => return Ok(false),
                // Waiting for the stream empties its arena.
                None => self.synchronize()?,
            }
        }
        let buffer = pooled.as_ref().map_or_else(|| self.cut_arena(size), |it| Ok(it.address))?;
        if direction == Direction::Upload {
            // SAFETY: the caller keeps each part readable, and it fits in the buffer.
            parts.clone().into_iter().for_each(|part| unsafe { part.copy_into(buffer) });
        }
        // A buffer from the shared pool needs a signal, so that it can go back as soon as possible.
        // SAFETY: the caller keeps the device's side valid, and the buffer is pinned and is reused
        // only once the command has finished.
        let submitted = unsafe { self.submit(&command(buffer), None, pooled.is_some()) };
        if direction == Direction::Download && submitted.is_ok() {
            parts.into_iter().for_each(|part| self.defer(Action::CopyToHost(buffer, part)));
            self.downloading = true;
        }
        if let Some(pooled) = pooled {
            self.staged_bytes += pooled.size();
            self.defer(Action::ReleaseBuffer(pooled));
        }
        submitted.map(|()| true)
    }

    /// Waits for the oldest copies, until the stream holds at most `bytes` of the staging pool.
    pub(super) fn limit_staged_bytes(&mut self, bytes: usize) -> Result<()> {
        while self.staged_bytes > bytes && !self.tracked.is_empty() {
            self.finish_oldest(&mut self.resources.signals.backoff())?;
        }
        Ok(())
    }

    /// Takes `size` bytes of the arena, which has room for them.
    fn cut_arena(&mut self, size: usize) -> Result<Address> {
        let arenas = &self.resources.arenas;
        let arena = match &self.arena {
            Some(arena) => arena,
            None => self.arena.insert(arenas.allocate(ARENA_SIZE, ALLOCATION_ALIGNMENT)?),
        };
        let address = arena.address() + self.arena_used as u64;
        self.arena_used += size.next_multiple_of(64);
        Ok(address)
    }

    /// Starts the commands that the stream's own queue has held back.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.check()?;
        let QueueSource::Own(queue) = &self.queue_source else { return Ok(()) };
        self.record_failure(queue.flush())
    }

    /// Whether all commands have finished. If so, they have been retired.
    pub(super) fn poll(&mut self) -> Result<bool> {
        self.check()?;
        if let QueueSource::Own(queue) = &self.queue_source {
            let idle = if self.busy || self.handle_given_out { queue.poll() } else { Ok(true) };
            if !self.record_failure(idle)? {
                return Ok(false);
            }
        } else if !self.retire_finished(0)? {
            return Ok(false);
        }
        self.retire_all();
        Ok(true)
    }

    /// Retires finished commands until only `kept` tracked ones are left. Returns false if it meets
    /// an unfinished command first.
    ///
    /// `submit` calls this so that a long run of commands does not pile up signals.
    fn retire_finished(&mut self, kept: usize) -> Result<bool> {
        // Poll the oldest first. If a command has failed, those behind it may stay pending for
        // ever.
        while self.tracked.len() > kept {
            if !self.record_failure(self.tracked[0].done.raw.poll())? {
                return Ok(false);
            }
            self.retire_oldest();
        }
        Ok(true)
    }

    /// Waits for all commands, and retires them.
    pub(super) fn synchronize(&mut self) -> Result<()> {
        let mut backoff = self.resources.signals.backoff();
        // Retire large copies one by one, so that the host empties one staging buffer while the
        // device fills the next.
        while self.staged_bytes > 0 && self.tracked.len() > 1 {
            self.finish_oldest(&mut backoff)?;
        }
        while !self.poll()? {
            if backoff.spin() {
                continue;
            }
            match &self.queue_source {
                QueueSource::Own(queue) => self.record_failure(queue.wait())?,
                QueueSource::Shared(..) => self.finish_oldest(&mut backoff)?,
            }
        }
        // The program may have added its own work to the shared queue. None of our signals covers
        // that work, so wait for the queue itself.
        match &self.queue_source {
            QueueSource::Shared(_, Some(loan)) if self.handle_given_out => {
                self.record_failure(loan.queue.wait())
            }
            _ => Ok(()),
        }
    }

    /// Waits for the oldest tracked command, and retires it.
    fn finish_oldest(&mut self, backoff: &mut Backoff) -> Result<()> {
        self.flush()?;
        self.record_failure(self.tracked.front().map_or(Ok(()), |it| it.done.wait(backoff)))?;
        self.retire_oldest();
        Ok(())
    }

    /// Retires the oldest tracked command, which has finished.
    fn retire_oldest(&mut self) {
        if let Some(TrackedCommand { mut done, actions }) = self.tracked.pop_front() {
            self.run_actions(actions);
            done.is_unfinished.store(false, Ordering::Release);
            if done.is_timed {
                return self.retire_timed(done);
            }
            let has_event = self.has_own_queue() && SharedSignal::get_mut(&mut done).is_none();
            let free = if has_event { self.event_signal.replace(done) } else { Some(done) };
            free.into_iter().for_each(|signal| self.release_signal(signal));
        }
    }

    /// Reads the timed signal of a command that has finished, and lets go of it.
    #[cold]
    fn retire_timed(&mut self, done: SharedSignal) {
        let submitted = self.timed_since.pop_front().unwrap_or_default();
        let times = done.raw.times().unwrap_or_else(|| submitted..platform::current().now());
        self.release_signal(done);
        self.measurements.finished(times);
    }

    /// Retires every command, once all have finished, and marks the stream as idle.
    fn retire_all(&mut self) {
        while !self.tracked.is_empty() {
            self.retire_oldest();
        }
        let rest = mem::take(&mut self.untracked_actions);
        self.run_actions(rest);
        self.arena_used = 0;
        self.busy = false;
        self.last_is_untracked = false;
        self.downloading = false;
        if !self.handle_given_out {
            self.return_queue();
        }
    }

    /// Gives back the shared queue that the stream has borrowed, if any.
    fn return_queue(&mut self) {
        if let QueueSource::Shared(queues, loan) = &mut self.queue_source
            && let Some(loan) = loan.take()
        {
            queues.lock().give_back(loan);
        }
    }

    /// Runs the oldest `count` actions, whose commands have finished.
    fn run_actions(&mut self, count: usize) {
        for _ in 0..count {
            match self.actions.pop_front() {
                // SAFETY: the staging buffer is released only after this action, and the caller of
                // `submit_staged` keeps the host rows writable.
                Some(Action::CopyToHost(buffer, rows)) => unsafe { rows.copy_out_of(buffer) },
                Some(Action::ReleaseBuffer(buffer)) => {
                    self.staged_bytes -= buffer.size();
                    // SAFETY: the one command that used it has finished.
                    unsafe { self.resources.staging.release(buffer) };
                }
                Some(Action::ReleaseSignal(signal)) => self.release_signal(signal),
                None => {}
            }
        }
    }

    /// Lets go of a signal. If this was its last owner, the signal is kept for reuse.
    fn release_signal(&mut self, mut signal: SharedSignal) {
        if SharedSignal::get_mut(&mut signal).is_none() {
            return;
        }
        if self.spare_signals.len() < SPARE_SIGNALS && !signal.is_timed {
            self.spare_signals.push(signal);
        } else {
            self.resources.signals.give_back(signal);
        }
    }

    /// Fails if the stream's work has failed.
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Passes `result` on, and remembers it if it is a failure.
    fn record_failure<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Drop for CommandList {
    /// After a failure there may be unfinished commands. This tries to wait for them, but copies
    /// nothing to the host, whose memory may be gone. If the wait fails too, their buffers and
    /// signals are leaked, since the device may still use them.
    fn drop(&mut self) {
        self.failure = None;
        for action in &mut self.actions {
            if let Action::CopyToHost(_, rows) = action {
                rows.count = 0;
            }
        }
        let is_idle = self.synchronize().is_ok();
        self.return_queue();
        if !is_idle {
            mem::forget((mem::take(&mut self.tracked), mem::take(&mut self.actions)));
        } else if let Some(arena) = self.arena.take() {
            // SAFETY: the stream has no unfinished work.
            unsafe { self.resources.arenas.release(arena) };
        }
    }
}
