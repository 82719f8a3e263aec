//! A stream whose work borrows what it uses until its scope ends.

use alloc::boxed::Box;
use core::cell::RefCell;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::{Arguments, Grid, Kernel, Plain, Slice, require_same};
use crate::hal::{Launch, check};
use crate::stream::Piece;
use crate::{Context, Event, Result, error};

type Raw = RefCell<Box<dyn crate::Stream>>;

impl Context {
    /// Lends `work` a stream, and waits for every operation that `work` added, even if `work` fails
    /// or panics. Nest scopes to have several streams.
    pub fn scope<'env, R>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Stream<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let raw = RefCell::new(self.stream()?);
        // If `work` fails or panics, the raw stream's destructor does the waiting.
        let stream = Stream { context: self, raw, scope: PhantomData, env: PhantomData };
        let result = work(&stream)?;
        stream.synchronize()?;
        Ok(result)
    }
}

/// Operations that run one after another on a device, while the host goes on.
///
/// As in `std::thread::scope`, `'scope` lasts until the work has finished, and `'env` is the
/// lifetime of what the work borrows. Memory of another context, or a copy between unequal lengths,
/// is refused with [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
pub struct Stream<'scope, 'env: 'scope> {
    context: &'env Context,
    raw: Raw,
    /// Invariant, so that no borrow can be for less than the whole scope.
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'scope> Stream<'scope, '_> {
    /// Checks that `slice` can be one side of a copy of `len` elements on this stream.
    fn check_side<T>(&self, slice: Slice<'scope, T>, len: usize) -> Result<Slice<'scope, T>> {
        require_same(self.context, slice.context, "buffer")?;
        if slice.len() != len {
            let own = slice.len();
            return Err(error!(
                InvalidArgument,
                "the sides of a copy have {own} and {len} elements; slice the longer"
            ));
        }
        Ok(slice)
    }

    /// Copies to the device.
    pub fn upload<T: Plain>(
        &self,
        to: impl Into<Slice<'scope, T>>,
        from: &'scope [T],
    ) -> Result<()> {
        let to = self.check_side(to.into(), from.len())?;
        let piece = Piece::new(from.as_ptr().cast_mut().cast(), to.address(), to.size());
        // SAFETY: both sides have this size and are borrowed until the stream has finished.
        unsafe { self.raw.borrow_mut().upload(&[piece]) }
    }

    /// Copies to the host. `to` stays borrowed until the scope ends, or until [`Download::wait`]
    /// hands it back.
    ///
    /// On a GPU the bytes always pass through a staging buffer, so that a device which has faulted
    /// cannot write to `to` after the scope has ended.
    pub fn download<T: Plain>(
        &'scope self,
        to: &'scope mut [T],
        from: impl Into<Slice<'scope, T>>,
    ) -> Result<Download<'scope, T>> {
        let from = self.check_side(from.into(), to.len())?;
        let to = NonNull::from(to);
        let mut piece = Piece::new(to.as_ptr().cast(), from.address(), from.size());
        // After a fault the scope returns an error, and its borrows end, although the device may
        // still be copying. So only the host may write to `to`.
        piece.must_stage = true;
        // SAFETY: both sides have this size and are borrowed until the stream has finished, and
        // any bytes make a `T`.
        unsafe { self.raw.borrow_mut().download(&[piece]) }?;
        Ok(Download { stream: &self.raw, to, borrow: PhantomData })
    }

    /// Copies within the device. The two sides must not overlap.
    pub fn copy<T: Plain>(
        &self,
        to: impl Into<Slice<'scope, T>>,
        from: impl Into<Slice<'scope, T>>,
    ) -> Result<()> {
        let to = to.into();
        let from = self.check_side(from.into(), to.len())?;
        require_same(self.context, to.context, "buffer")?;
        if to.address().abs_diff(from.address()) < to.size() as u64 {
            return Err(error!(
                InvalidArgument,
                "the sides of a copy overlap; copy through another buffer"
            ));
        }
        // SAFETY: both sides have this size, do not overlap, and are borrowed until the stream has
        // finished.
        unsafe { self.raw.borrow_mut().copy(to.address(), from.address(), to.size()) }
    }

    /// Sets every byte to zero.
    pub fn zero<T: Plain>(&self, to: impl Into<Slice<'scope, T>>) -> Result<()> {
        let to = to.into();
        require_same(self.context, to.context, "buffer")?;
        // SAFETY: the slice has this size and is borrowed until the stream has finished.
        unsafe { self.raw.borrow_mut().fill(to.address(), 0, to.size()) }
    }

    /// Runs a kernel on a tuple of [`Argument`](super::Argument)s.
    ///
    /// # Safety
    /// The kernel takes one 64-bit word for each argument and is sound with them on this grid: it
    /// stays within its buffers, stores only initialised bytes in them, and races with nothing.
    pub unsafe fn launch(
        &self,
        kernel: &'scope Kernel<'_>,
        grid: Grid,
        arguments: impl Arguments<'scope>,
    ) -> Result<()> {
        require_same(self.context, kernel.context, "kernel")?;
        let words = arguments.words(self.context)?;
        let Grid { groups, threads, shared_bytes } = grid;
        let arguments = words.as_ref();
        let launch = Launch { kernel: &*kernel.raw, arguments, groups, threads, shared_bytes };
        check::launch(&launch, &kernel.limits(threads))?;
        // SAFETY: the caller vouches that the kernel is sound with these arguments. The kernel is
        // this device's, and is borrowed until the stream has finished.
        unsafe { self.raw.borrow_mut().launch(&launch) }
    }

    /// Starts the work so far, and gives a signal that completes after it.
    pub fn signal(&self) -> Result<Signal<'scope>> {
        let mut raw = self.raw.borrow_mut();
        let event = raw.record()?;
        raw.flush()?;
        Ok(Signal { event, scope: PhantomData })
    }

    /// Makes later operations wait for `signal`. If the signal is another context's, this call
    /// waits for it on the host.
    pub fn wait_for(&self, signal: &Signal<'_>) -> Result<()> {
        self.raw.borrow_mut().wait_for(&signal.event)
    }

    /// Waits until the work so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.raw.borrow_mut().synchronize()
    }
}

/// Host memory that a stream is filling.
pub struct Download<'scope, T> {
    stream: &'scope Raw,
    to: NonNull<[T]>,
    borrow: PhantomData<&'scope mut [T]>,
}

impl<'scope, T> Download<'scope, T> {
    /// Waits for its stream, and hands the memory back.
    pub fn wait(mut self) -> Result<&'scope mut [T]> {
        self.stream.borrow_mut().synchronize()?;
        // SAFETY: this was the only reference, and the stream has finished with it.
        Ok(unsafe { self.to.as_mut() })
    }
}

/// A point in a [`Stream`] that the host, or another stream, can wait for.
#[derive(Clone)]
pub struct Signal<'scope> {
    event: Event,
    scope: PhantomData<&'scope Context>,
}

impl Signal<'_> {
    /// Whether the work before the signal has finished.
    pub fn poll(&self) -> Result<bool> {
        self.event.poll()
    }

    /// Waits until the work before the signal has finished.
    pub fn wait(&self) -> Result<()> {
        self.event.wait()
    }
}
