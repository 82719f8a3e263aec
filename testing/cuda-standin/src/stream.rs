//! Streams: each runs its work in order on a thread of its own, and on purpose late.

use std::cell::Cell;
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::context::Context;
use crate::lock;
use crate::settings::SETTINGS;
use crate::status::abort;
use crate::work::Work;

/// How a stream is ordered against the others of its context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The null stream, which takes turns with the blocking ones.
    Default,
    Blocking,
    NonBlocking,
}

pub(crate) struct Stream {
    pub(crate) context: Arc<Context>,
    role: Role,
    serial: u64,
    queue: Mutex<Queue>,
    /// Wakes the stream's thread.
    attention: Condvar,
    /// Wakes those who wait for a mark.
    progress: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Work that has not started, each with the time before which it is held back.
    pending: VecDeque<(Instant, Work)>,
    submitted: u64,
    completed: u64,
    /// The host is blocked until this much has completed, so holding it back would show nothing.
    awaited: u64,
    closed: bool,
}

/// A point in a stream: all that was submitted before it.
#[derive(Clone)]
pub(crate) struct Mark {
    stream: Arc<Stream>,
    count: u64,
}

thread_local! {
    static IS_STREAM_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is a host function that a stream is running.
pub(crate) fn inside_callback() -> bool {
    IS_STREAM_THREAD.get()
}

/// Whether any stream holds work that has not started and that `matches`.
pub(crate) fn any_pending(matches: impl Fn(&Work) -> bool) -> bool {
    let holds =
        |stream: &Arc<Stream>| lock(&stream.queue).pending.iter().any(|(_, work)| matches(work));
    Context::all().iter().any(|context| lock(&context.streams).iter().any(holds))
}

impl Stream {
    pub(crate) fn new(context: &Arc<Context>, role: Role) -> Arc<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let stream = Arc::new(Self {
            context: context.clone(),
            role,
            serial: CREATED.fetch_add(1, Relaxed),
            queue: Mutex::default(),
            attention: Condvar::new(),
            progress: Condvar::new(),
        });
        lock(&context.streams).push(stream.clone());
        stream
    }

    /// Queues `work`, and returns the point just after it.
    pub(crate) fn submit(self: &Arc<Self>, work: Work) -> Mark {
        for earlier in self.implicit_waits() {
            self.push(Work::Wait(earlier));
        }
        self.push(work)
    }

    /// What waiting for this stream waits for.
    pub(crate) fn outstanding(self: &Arc<Self>) -> Vec<Mark> {
        let mut marks = if self.role == Role::Default { self.implicit_waits() } else { Vec::new() };
        marks.push(self.mark());
        marks
    }

    pub(crate) fn mark(self: &Arc<Self>) -> Mark {
        Mark { stream: self.clone(), count: lock(&self.queue).submitted }
    }

    /// Lets the thread end once the queued work is done.
    pub(crate) fn close(&self) {
        lock(&self.queue).closed = true;
        self.attention.notify_one();
    }

    /// Closes the stream and has its context forget it, now or after its last work.
    pub(crate) fn destroy(self: &Arc<Self>) {
        self.close();
        if self.mark().is_reached() {
            self.leave_context();
        }
    }

    fn leave_context(self: &Arc<Self>) {
        lock(&self.context.streams).retain(|other| !Arc::ptr_eq(other, self));
    }

    fn implicit_waits(&self) -> Vec<Mark> {
        let counterpart = match self.role {
            Role::Default => Role::Blocking,
            Role::Blocking => Role::Default,
            Role::NonBlocking => return Vec::new(),
        };
        let streams = lock(&self.context.streams);
        let marks = streams.iter().filter(|other| other.role == counterpart).map(Self::mark);
        marks.filter(|mark| !mark.is_reached()).collect()
    }

    fn push(self: &Arc<Self>, work: Work) -> Mark {
        let mut queue = lock(&self.queue);
        if queue.submitted == 0 {
            let stream = self.clone();
            if let Err(error) = offramp_testing_support::pthread::spawn(move || stream.serve()) {
                abort(format_args!("cannot start a stream's thread: {error}"));
            }
        }
        queue.submitted += 1;
        let count = queue.submitted;
        queue.pending.push_back((Instant::now() + self.delay(count), work));
        if queue.pending.len() == 1 {
            self.attention.notify_one();
        }
        Mark { stream: self.clone(), count }
    }

    /// Mostly short and now and then long, so that streams overtake each other at little cost.
    fn delay(&self, position: u64) -> Duration {
        let mut hasher = DefaultHasher::new();
        (SETTINGS.seed, self.serial, position).hash(&mut hasher);
        let uniform = hasher.finish() as f64 / u64::MAX as f64;
        Duration::from_micros(SETTINGS.delay).mul_f64(uniform.powi(3))
    }

    fn serve(self: Arc<Self>) {
        IS_STREAM_THREAD.set(true);
        while let Some(work) = self.next_due() {
            work.run(&self.context);
            lock(&self.queue).completed += 1;
            self.progress.notify_all();
        }
        self.leave_context();
    }

    fn next_due(&self) -> Option<Work> {
        let mut queue = lock(&self.queue);
        loop {
            let Some((due, _)) = queue.pending.front() else {
                if queue.closed {
                    return None;
                }
                queue = self.attention.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let left = due.saturating_duration_since(Instant::now());
            if left.is_zero() || queue.completed < queue.awaited {
                return queue.pending.pop_front().map(|(_, work)| work);
            }
            queue =
                self.attention.wait_timeout(queue, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl Mark {
    pub(crate) fn is_reached(&self) -> bool {
        lock(&self.stream.queue).completed >= self.count
    }

    pub(crate) fn wait(&self) {
        let queue = lock(&self.stream.queue);
        drop(self.stream.progress.wait_while(queue, |queue| queue.completed < self.count));
    }

    /// Waits, and stops holding back the work before the mark.
    pub(crate) fn hurry(&self) {
        let mut queue = lock(&self.stream.queue);
        if queue.completed < self.count {
            queue.awaited = queue.awaited.max(self.count);
            drop(queue);
            self.stream.attention.notify_one();
            self.wait();
        }
    }
}
