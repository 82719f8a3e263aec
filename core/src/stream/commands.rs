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
use core::ptr;
use core::sync::atomic::Ordering;

use super::piece::write_back;
use super::queues::Loan;
use super::resources::StreamResources;
use super::signals::{self, SharedSignal};
use crate::hal::{ALLOCATION_ALIGNMENT, Address, Command, Queue, Signal};
use crate::memory::pool::Allocation;
use crate::sync::Backoff;
use crate::{Error, ErrorKind, Result};

/// The size of a stream's arena: its own pinned buffer, which stages small copies without taking a
/// lock.
const ARENA_SIZE: usize = 64 << 10;
/// The most bytes of the shared staging pool that one stream holds. Beyond that, it waits for its
/// oldest copy.
const STAGED_LIMIT: usize = 4 << 20;
/// The most idle signals that a stream keeps for itself, to avoid the lock of the device's pool.
const SPARE_SIGNALS: usize = 8;

/// The second half of a download: rows that must be copied from a staging buffer to the caller's
/// memory.
pub(super) struct StagedDownload {
    pub(super) staged: Address,
    pub(super) host: Address,
    /// The bytes in a row.
    pub(super) size: usize,
    /// The rows are packed in the staging buffer, and `host_pitch` apart on the host.
    pub(super) rows: usize,
    pub(super) host_pitch: usize,
}

/// Something to do once a command has finished.
enum Action {
    CopyToHost(StagedDownload),
    ReleaseBuffer(Allocation),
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
    Shared(Option<Loan<dyn Queue>>),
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
    /// The first failure of the stream's work. Every later call fails with it, because the device
    /// may still be using the stream's buffers.
    failure: Option<Error>,
}

impl CommandList {
    pub(super) fn new(resources: &StreamResources) -> Result<Self> {
        Ok(Self {
            queue_source: match resources.queues {
                Some(_) => QueueSource::Shared(None),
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
            failure: None,
        })
    }

    /// The stream's queue. If queues are shared and the stream has none, this borrows one.
    pub(super) fn queue(&mut self, resources: &StreamResources) -> &dyn Queue {
        match (&mut self.queue_source, &resources.queues) {
            (QueueSource::Own(queue), _) => &**queue,
            (QueueSource::Shared(loan), Some(queues)) => {
                let create = || resources.device.create_queue().map(Arc::from);
                &*loan.get_or_insert_with(|| queues.lock().borrow(create)).queue
            }
            (QueueSource::Shared(_), None) => {
                unreachable!("a list is used only with the resources that made it")
            }
        }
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
        resources: &StreamResources,
        command: &Command<'_>,
        event: Option<&SharedSignal>,
        needs_signal: bool,
    ) -> Result<()> {
        self.check()?;
        // A shared queue orders nothing, so each command must wait for the signal of the one
        // before.
        let chained = matches!(self.queue_source, QueueSource::Shared(_));
        if chained {
            self.retire_finished(resources, resources.depth)?;
        }
        let done = if chained || needs_signal {
            let returned = self.event_signal.take_if(|it| SharedSignal::get_mut(it).is_some());
            let spare = returned.or_else(|| self.spare_signals.pop());
            Some(spare.map_or_else(|| resources.signals.take(&*resources.device), Ok)?)
        } else {
            None
        };
        let previous = self.tracked.back().filter(|_| chained).map(|last| last.done.clone());
        let held = [previous, event.cloned()];
        let after: heapless::Vec<&dyn Signal, 2> = held.iter().flatten().map(|s| &***s).collect();
        self.busy = true;
        // SAFETY: the caller keeps the command's memory and kernel valid. `done` has no other
        // owner, and the actions below hold the signals in `after` until the command has finished.
        unsafe { self.queue(resources).submit(command, &after, done.as_ref().map(|s| &***s)) }?;
        drop(after);
        self.last_is_untracked = done.is_none();
        if let Some(done) = done {
            done.is_unfinished.store(true, Ordering::Release);
            let actions = core::mem::take(&mut self.untracked_actions);
            self.tracked.push_back(TrackedCommand { done, actions });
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

    /// Schedules the copy to the host that completes the download which was just submitted.
    ///
    /// # Safety
    /// The host rows are writable until the stream has finished.
    pub(super) unsafe fn defer_copy_to_host(&mut self, download: StagedDownload) {
        self.defer(Action::CopyToHost(download));
    }

    /// Whether a staged download has yet to be copied to some of these host bytes.
    pub(super) fn has_pending_download(&self, start: Address, length: usize) -> bool {
        self.actions.iter().any(|action| match *action {
            Action::CopyToHost(StagedDownload { host, size, rows, host_pitch, .. }) => {
                let end = host + (rows.saturating_sub(1) * host_pitch + size) as u64;
                host < start + length as u64 && start < end
            }
            _ => false,
        })
    }

    /// A signal that completes after all the stream's work so far, or `None` if there is no such
    /// work. If the newest command is untracked, this submits a marker to carry the signal.
    pub(super) fn last_signal(
        &mut self,
        resources: &StreamResources,
    ) -> Result<Option<SharedSignal>> {
        let has_foreign_work =
            self.handle_given_out && matches!(self.queue_source, QueueSource::Own(_));
        if self.last_is_untracked || has_foreign_work {
            // SAFETY: a marker touches no memory.
            unsafe { self.submit(resources, &Command::Marker, None, true) }?;
        }
        Ok(self.tracked.back().map(|last| last.done.clone()))
    }

    /// Finds `size` bytes of pinned memory, and calls `use_buffer` to submit one command that uses
    /// them. The memory is reused once that command has finished.
    ///
    /// `use_buffer` is given the buffer's address and the `needs_signal` to submit with. A buffer
    /// from the shared pool needs a signal, so that it can go back as soon as possible.
    ///
    /// Returns false, with nothing done, if the pool cannot spare that much now. That never happens
    /// for a size up to [`Self::ALWAYS_STAGED`].
    pub(super) fn with_staging(
        &mut self,
        resources: &StreamResources,
        size: usize,
        use_buffer: impl FnOnce(&mut Self, Address, bool) -> Result<()>,
    ) -> Result<bool> {
        self.check()?;
        if self.arena_used + size > ARENA_SIZE {
            while self.staged_bytes + size > STAGED_LIMIT && !self.tracked.is_empty() {
                self.finish_oldest(resources, &mut resources.signals.backoff())?;
            }
            match resources.staging.allocate(size, ALLOCATION_ALIGNMENT) {
                Ok(buffer) => {
                    self.staged_bytes += buffer.size();
                    let result = use_buffer(self, buffer.address(), true);
                    self.defer(Action::ReleaseBuffer(buffer));
                    return result.map(|()| true);
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) if size > ARENA_SIZE => return Ok(false),
                // Waiting for the stream empties its arena.
                Err(_) => self.synchronize(resources)?,
            }
        }
        let arena = match &self.arena {
            Some(arena) => arena,
            None => self.arena.insert(resources.arenas.allocate(ARENA_SIZE, ALLOCATION_ALIGNMENT)?),
        };
        let address = arena.address() + self.arena_used as u64;
        self.arena_used += size.next_multiple_of(64);
        use_buffer(self, address, false).map(|()| true)
    }

    /// The largest copy that can be staged even when the shared pool is used up.
    pub(super) const ALWAYS_STAGED: usize = ARENA_SIZE;

    /// Starts the commands that the stream's own queue has held back.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.check()?;
        let QueueSource::Own(queue) = &self.queue_source else { return Ok(()) };
        let flushed = queue.flush();
        self.record_failure(flushed)
    }

    /// Whether all commands have finished. If so, they have been retired.
    pub(super) fn poll(&mut self, resources: &StreamResources) -> Result<bool> {
        self.check()?;
        if let QueueSource::Own(queue) = &self.queue_source {
            let idle = if self.busy || self.handle_given_out { queue.poll() } else { Ok(true) };
            if !self.record_failure(idle)? {
                return Ok(false);
            }
        } else if !self.retire_finished(resources, 0)? {
            return Ok(false);
        }
        self.retire_all(resources);
        Ok(true)
    }

    /// Retires finished commands until only `kept` tracked ones are left. Returns false if it meets
    /// an unfinished command first.
    ///
    /// `submit` calls this so that a long run of commands does not pile up signals.
    fn retire_finished(&mut self, resources: &StreamResources, kept: usize) -> Result<bool> {
        // Poll the oldest first. If a command has failed, those behind it may stay pending for
        // ever.
        while self.tracked.len() > kept {
            let complete = self.tracked[0].done.poll();
            if !self.record_failure(complete)? {
                return Ok(false);
            }
            self.retire_oldest(resources);
        }
        Ok(true)
    }

    /// Waits for all commands, and retires them.
    pub(super) fn synchronize(&mut self, resources: &StreamResources) -> Result<()> {
        let mut backoff = resources.signals.backoff();
        // Retire large copies one by one, so that the host empties one staging buffer while the
        // device fills the next.
        while self.staged_bytes > 0 && self.tracked.len() > 1 {
            self.finish_oldest(resources, &mut backoff)?;
        }
        while !self.poll(resources)? {
            if backoff.spin() {
                continue;
            }
            match &self.queue_source {
                QueueSource::Own(queue) => {
                    let waited = queue.wait();
                    self.record_failure(waited)?;
                }
                QueueSource::Shared(_) => self.finish_oldest(resources, &mut backoff)?,
            }
        }
        // The program may have added its own work to the shared queue. None of our signals covers
        // that work, so wait for the queue itself.
        if let (QueueSource::Shared(Some(loan)), true) = (&self.queue_source, self.handle_given_out)
        {
            let waited = loan.queue.wait();
            self.record_failure(waited)?;
        }
        Ok(())
    }

    /// Waits for the oldest tracked command, and retires it.
    fn finish_oldest(&mut self, resources: &StreamResources, backoff: &mut Backoff) -> Result<()> {
        self.flush()?;
        let waited =
            self.tracked.front().map_or(Ok(()), |last| signals::wait(&**last.done, backoff));
        self.record_failure(waited)?;
        self.retire_oldest(resources);
        Ok(())
    }

    /// Retires the oldest tracked command, which has finished.
    fn retire_oldest(&mut self, resources: &StreamResources) {
        if let Some(TrackedCommand { mut done, actions }) = self.tracked.pop_front() {
            self.run_actions(resources, actions);
            done.is_unfinished.store(false, Ordering::Release);
            let has_event = matches!(self.queue_source, QueueSource::Own(_))
                && SharedSignal::get_mut(&mut done).is_none();
            let free = if has_event { self.event_signal.replace(done) } else { Some(done) };
            free.into_iter().for_each(|signal| self.release_signal(resources, signal));
        }
    }

    /// Retires every command, once all have finished, and marks the stream as idle.
    fn retire_all(&mut self, resources: &StreamResources) {
        while !self.tracked.is_empty() {
            self.retire_oldest(resources);
        }
        let rest = core::mem::take(&mut self.untracked_actions);
        self.run_actions(resources, rest);
        self.arena_used = 0;
        self.busy = false;
        self.last_is_untracked = false;
        self.downloading = false;
        if !self.handle_given_out {
            self.return_queue(resources);
        }
    }

    fn return_queue(&mut self, resources: &StreamResources) {
        if let (QueueSource::Shared(loan), Some(queues)) =
            (&mut self.queue_source, &resources.queues)
            && let Some(loan) = loan.take()
        {
            queues.lock().give_back(loan);
        }
    }

    /// Runs the oldest `count` actions, whose commands have finished.
    fn run_actions(&mut self, resources: &StreamResources, count: usize) {
        for _ in 0..count {
            match self.actions.pop_front() {
                Some(Action::CopyToHost(StagedDownload {
                    staged,
                    host,
                    size,
                    rows,
                    host_pitch,
                })) => {
                    for row in 0..rows {
                        let from = (staged as usize + row * size) as *const u8;
                        let to = (host as usize + row * host_pitch) as *mut u8;
                        // SAFETY: the staging buffer is released only after this action, and the
                        // caller of `defer_copy_to_host` keeps the host rows writable.
                        unsafe {
                            match rows {
                                1 => write_back(to, from, size),
                                _ => ptr::copy_nonoverlapping(from, to, size),
                            }
                        }
                    }
                }
                Some(Action::ReleaseBuffer(buffer)) => {
                    self.staged_bytes -= buffer.size();
                    // SAFETY: the one command that used it has finished.
                    unsafe { resources.staging.release(buffer) };
                }
                Some(Action::ReleaseSignal(signal)) => self.release_signal(resources, signal),
                None => {}
            }
        }
    }

    /// Lets go of a signal. If this was its last owner, the signal is kept for reuse.
    fn release_signal(&mut self, resources: &StreamResources, mut signal: SharedSignal) {
        if SharedSignal::get_mut(&mut signal).is_none() {
            return;
        }
        if self.spare_signals.len() < SPARE_SIGNALS {
            self.spare_signals.push(signal);
        } else {
            resources.signals.give_back(signal);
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

    /// Frees what the list holds.
    ///
    /// After a failure there may be unfinished commands. This tries to wait for them, but copies
    /// nothing to the host, whose memory may be gone. If the wait fails too, their buffers and
    /// signals are leaked, since the device may still use them.
    pub(super) fn destroy(mut self, resources: &StreamResources) {
        self.failure = None;
        for action in &mut self.actions {
            if let Action::CopyToHost(download) = action {
                download.rows = 0;
            }
        }
        let is_idle = self.synchronize(resources).is_ok();
        self.return_queue(resources);
        if !is_idle {
            core::mem::forget((self.tracked, self.actions));
        } else if let Some(arena) = self.arena {
            // SAFETY: the stream has no unfinished work.
            unsafe { resources.arenas.release(arena) };
        }
    }
}
