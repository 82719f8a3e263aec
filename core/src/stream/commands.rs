//! The bookkeeping of one stream: its unfinished commands, and what to do as each finishes.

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

/// The size of a stream's own staging buffer, which serves small copies without a lock.
const ARENA_SIZE: usize = 64 << 10;
/// Pooled staging memory that one stream may hold before it waits for its oldest copy.
const STAGED_LIMIT: usize = 4 << 20;
const SPARE_SIGNALS: usize = 8;

/// Rows in a staging buffer that are due in the caller's memory.
pub(super) struct StagedDownload {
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
    CopyToHost(StagedDownload),
    ReleaseBuffer(Allocation),
    ReleaseSignal(SharedSignal),
}

/// A command that has a signal, and the number of actions that are due when it completes.
struct TrackedCommand {
    done: SharedSignal,
    actions: usize,
}

enum QueueSource {
    Own(Box<dyn Queue>),
    /// Holds a loan while it has unfinished work.
    Shared(Option<Loan<dyn Queue>>),
}

pub(super) struct CommandList {
    queue_source: QueueSource,
    tracked: VecDeque<TrackedCommand>,
    /// In the order of their commands. Those past the tracked' counts are due when the queue is idle.
    actions: VecDeque<Action>,
    untracked_actions: usize,
    spare_signals: Vec<SharedSignal>,
    /// A completed signal that an event still had. Using the same one each time lets a back end
    /// replay a sequence that records it.
    event_signal: Option<SharedSignal>,
    arena: Option<Allocation>,
    arena_used: usize,
    staged_bytes: usize,
    busy: bool,
    /// A command came after the last last, which therefore does not mark the end.
    last_is_untracked: bool,
    /// Others add work to the queue, so it is never known to be idle.
    pub(super) handle_given_out: bool,
    pub(super) downloading: bool,
    /// Once work has failed, nothing says that the device has let go of the stream's buffers.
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

    /// Adds a command that also waits for `event`. With `needs_signal`, it gets a last even on a queue
    /// that does not need one, so that its end can be seen before the stream's.
    ///
    /// # Safety
    /// As [`Queue::submit`], signals aside.
    pub(super) unsafe fn submit(
        &mut self,
        resources: &StreamResources,
        command: &Command<'_>,
        event: Option<&SharedSignal>,
        needs_signal: bool,
    ) -> Result<()> {
        self.check()?;
        let chained = matches!(self.queue_source, QueueSource::Shared(_));
        if chained {
            self.retire_finished(resources, resources.depth)?;
        }
        let done = if chained || needs_signal {
            let returned = self.event_signal.take_if(|it| SharedSignal::get_mut(it).is_some());
            Some(
                returned
                    .or_else(|| self.spare_signals.pop())
                    .map_or_else(|| resources.signals.take(&*resources.device), Ok)?,
            )
        } else {
            None
        };
        let previous = self.tracked.back().filter(|_| chained).map(|last| last.done.clone());
        let held = [previous, event.cloned()];
        let after: heapless::Vec<&dyn Signal, 2> = held.iter().flatten().map(|s| &***s).collect();
        self.busy = true;
        // SAFETY: the caller vouches for the command. `done` has no other owner, and the actions
        // below hold the signals in `after` until the command has finished.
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

    /// Schedules the second half of the download that was just submitted.
    ///
    /// # Safety
    /// The host rows are writable until the stream has finished.
    pub(super) unsafe fn defer_copy_to_host(&mut self, download: StagedDownload) {
        self.defer(Action::CopyToHost(download));
    }

    /// Whether a staged download has yet to be delivered to some of these host bytes.
    pub(super) fn has_pending_download(&self, start: Address, length: usize) -> bool {
        self.actions.iter().any(|action| match *action {
            Action::CopyToHost(StagedDownload { host, size, rows, host_pitch, .. }) => {
                let end = host + (rows.saturating_sub(1) * host_pitch + size) as u64;
                host < start + length as u64 && start < end
            }
            _ => false,
        })
    }

    /// The signal of the last command, if there is unfinished work.
    pub(super) fn last_signal(
        &mut self,
        resources: &StreamResources,
    ) -> Result<Option<SharedSignal>> {
        let handle_given_out =
            self.handle_given_out && matches!(self.queue_source, QueueSource::Own(_));
        if self.last_is_untracked || handle_given_out {
            // SAFETY: a marker touches no memory.
            unsafe { self.submit(resources, &Command::Marker, None, true) }?;
        }
        Ok(self.tracked.back().map(|last| last.done.clone()))
    }

    /// Lends `use_buffer` pinned memory until the command that it submits has finished.
    /// Returns false, with nothing done, if `size` is more than can be had now; a size up to
    /// [`Self::ALWAYS_STAGED`] always can.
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

    pub(super) const ALWAYS_STAGED: usize = ARENA_SIZE;

    pub(super) fn flush(&mut self) -> Result<()> {
        self.check()?;
        let QueueSource::Own(queue) = &self.queue_source else { return Ok(()) };
        let flushed = queue.flush();
        self.record_failure(flushed)
    }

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

    /// Retires finished commands until `kept` tracked are left, and says whether it got that far.
    /// A long run of commands thus holds no more signals than the device has room for commands.
    fn retire_finished(&mut self, resources: &StreamResources, kept: usize) -> Result<bool> {
        // Oldest first: a command that fails may leave those behind it pending for ever.
        while self.tracked.len() > kept {
            let complete = self.tracked[0].done.poll();
            if !self.record_failure(complete)? {
                return Ok(false);
            }
            self.retire_oldest(resources);
        }
        Ok(true)
    }

    pub(super) fn synchronize(&mut self, resources: &StreamResources) -> Result<()> {
        let mut backoff = resources.signals.backoff();
        // Taking pooled buffers one by one overlaps their download with the copies behind them.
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
        // No signal of the stream's covers the work that others have added to a shared queue.
        if let (QueueSource::Shared(Some(loan)), true) = (&self.queue_source, self.handle_given_out)
        {
            let waited = loan.queue.wait();
            self.record_failure(waited)?;
        }
        Ok(())
    }

    fn finish_oldest(&mut self, resources: &StreamResources, backoff: &mut Backoff) -> Result<()> {
        self.flush()?;
        let waited =
            self.tracked.front().map_or(Ok(()), |last| signals::wait(&**last.done, backoff));
        self.record_failure(waited)?;
        self.retire_oldest(resources);
        Ok(())
    }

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

    fn retire_all(&mut self, resources: &StreamResources) {
        while !self.tracked.is_empty() {
            self.retire_oldest(resources);
        }
        let rest = core::mem::take(&mut self.untracked_actions);
        self.run_actions(resources, rest);
        self.arena_used = 0;
        (self.busy, self.last_is_untracked, self.downloading) = (false, false, false);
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
                        // SAFETY: the buffer is released after this, and `defer_copy_to_host` was promised
                        // the host rows.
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

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn record_failure<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Frees what the commands holds. After a failure it first waits, as far as the device allows, and
    /// delivers nothing; what the device may still be using is left to it.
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
