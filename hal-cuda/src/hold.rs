//! Holds a stream back while several calls add to it, so that the GPU gets all their work at once.
//!
//! The stream waits for a word of pinned memory, which the host writes after the last call. But a
//! call may itself wait for the stream: under a debugger, or when another thread frees memory. So a
//! thread of ours ends any hold that has lasted too long.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Result, platform};

use crate::context::PrimaryContext;
use crate::driver::get;
use crate::sys::{self, Handle};

/// Holds that overlap have different words, so that the end of one does not end the other.
const WORDS: u32 = 1024;
/// A hold is ended for its owner after this time, or after twice as long at the most.
const LONGEST: Duration = Duration::from_millis(2);
/// If this many holds in a row last too long, launches are blocking, and no more holds are made.
const MOST_OVERDUE: u32 = 16;

/// The holds of one context.
pub(crate) struct Holds {
    context: Arc<PrimaryContext>,
    /// The address of the words. Each has the number of the newest of its holds that has ended.
    words: Address,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of the newest hold. It wraps around, as the GPU's comparison allows.
    newest: u32,
    /// The number of each hold that has not ended, and when it began.
    open: Vec<(u32, Duration)>,
    overdue_in_a_row: u32,
}

/// A stream that is being held back. Dropping this lets the stream go on.
pub(crate) struct Hold<'a> {
    holds: &'a Holds,
    number: u32,
}

impl Holds {
    pub(crate) fn new(context: &Arc<PrimaryContext>) -> Result<Arc<Self>> {
        let driver = context.enter()?;
        let size = (WORDS as usize + 1) * size_of::<u32>();
        // SAFETY: the driver writes only the result, which has `size` bytes that nothing else uses.
        let words = unsafe {
            let words = get!(driver.cuMemHostAlloc(_, size, sys::HOST_PORTABLE_AND_MAPPED))?;
            (words as *mut u8).write_bytes(0, size);
            words
        };
        let holds = Arc::new(Self { context: Arc::clone(context), words, state: Mutex::default() });
        let weak = Arc::downgrade(&holds);
        let watch = move || {
            while weak.upgrade().map(|holds| holds.end_overdue()).is_some() {
                platform::current().sleep(LONGEST);
            }
        };
        platform::current().spawn("offramp-timing", Box::new(watch)).map(|()| holds)
    }

    /// Holds `stream` back, if the driver can.
    ///
    /// # Safety
    /// The stream is alive and of this context, which is current. `self` outlives its work.
    pub(crate) unsafe fn hold(&self, stream: Handle) -> Option<Hold<'_>> {
        let wait = self.context.driver.memory_waits.as_ref()?.cuStreamWaitValue32_v2;
        let mut state = self.state.lock();
        if state.overdue_in_a_row >= MOST_OVERDUE {
            return None;
        }
        state.newest = state.newest.wrapping_add(1);
        let number = state.newest;
        state.open.push((number, platform::current().now()));
        drop(state);
        let hold = Hold { holds: self, number };
        // SAFETY: the caller keeps the stream and the word alive.
        let status = unsafe { wait(stream, self.word(number), number, sys::WAIT_VALUE_AT_LEAST) };
        (status == sys::SUCCESS).then_some(hold)
    }

    /// A word of pinned memory that is never written.
    pub(crate) fn unused_word(&self) -> Address {
        self.words + u64::from(WORDS) * size_of::<u32>() as u64
    }

    fn word(&self, number: u32) -> Address {
        self.words + u64::from(number % WORDS) * size_of::<u32>() as u64
    }

    /// Lets the stream of a hold go on. The caller has locked the state, so it is the only writer.
    fn release(&self, number: u32) {
        // SAFETY: the word is aligned, and lives as long as `self`.
        let word = unsafe { AtomicU32::from_ptr(self.word(number) as *mut u32) };
        if number.wrapping_sub(word.load(Ordering::Relaxed)).cast_signed() > 0 {
            word.store(number, Ordering::Release);
        }
    }

    /// This touches the words only while a thread is adding work, and so never after the driver has
    /// shut down.
    fn end_overdue(&self) {
        let State { open, overdue_in_a_row, .. } = &mut *self.state.lock();
        let now = platform::current().now();
        for (number, _) in open.extract_if(.., |(_, began)| *began + LONGEST <= now) {
            self.release(number);
            *overdue_in_a_row += 1;
        }
    }
}

impl Hold<'_> {
    /// Whether the stream is still being held back.
    pub(crate) fn has_lasted(&self) -> bool {
        self.holds.state.lock().open.iter().any(|&(number, _)| number == self.number)
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut state = self.holds.state.lock();
        if let Some(index) = state.open.iter().position(|&(number, _)| number == self.number) {
            state.open.swap_remove(index);
            state.overdue_in_a_row = 0;
            self.holds.release(self.number);
        }
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        // SAFETY: the callers of `hold` have kept `self` until their streams' work had finished.
        self.context.best_effort(|driver| unsafe { (driver.cuMemFreeHost)(self.words) });
    }
}
