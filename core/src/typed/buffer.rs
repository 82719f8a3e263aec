//! Device memory with a type and a length.

use alloc::vec;
use alloc::vec::Vec;
use core::cell::Cell;
use core::marker::PhantomData;
use core::ops::Range;

use crate::hal::{ALLOCATION_ALIGNMENT, Address};
use crate::{Allocation, Context, Result, error};

/// A type that can be copied to and from a device as plain bytes.
///
/// # Safety
/// The type has no padding, and every pattern of bits is a value of it.
pub unsafe trait Plain: Copy + Send + 'static {}

macro_rules! plain {
    ($($number:ty)*) => {$(
        // SAFETY: a number uses all its bits, in any pattern.
        unsafe impl Plain for $number {}
    )*};
}
plain!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// An array in device memory, which goes back to the pool when dropped.
///
/// Like a [`Cell`], a buffer is written through shared references, so only one thread can use it at
/// a time. If two streams use it with no [`Signal`](super::Signal) to order them, and one writes,
/// its elements are unspecified.
pub struct Buffer<'context, T> {
    context: &'context Context,
    /// `None` if the buffer has no bytes.
    allocation: Option<Allocation>,
    len: usize,
    elements: PhantomData<Cell<T>>,
}

impl<'context, T: Plain> Buffer<'context, T> {
    /// Makes `len` elements whose bytes are all zero.
    pub fn zeroed(context: &'context Context, len: usize) -> Result<Self> {
        let buffer = Self::unwritten(context, len)?;
        context.scope(|stream| stream.zero(&buffer))?;
        Ok(buffer)
    }

    /// Makes a copy of `elements`.
    pub fn from_slice(context: &'context Context, elements: &[T]) -> Result<Self> {
        let buffer = Self::unwritten(context, elements.len())?;
        context.scope(|stream| stream.upload(&buffer, elements))?;
        Ok(buffer)
    }

    /// Allocates without initialising. This is private, because on the CPU device it is unsound to
    /// read memory that was never written.
    fn unwritten(context: &'context Context, len: usize) -> Result<Self> {
        let size = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            error!(OutOfMemory, "no device holds {len} elements of {} bytes", size_of::<T>())
        })?;
        let align = align_of::<T>().max(ALLOCATION_ALIGNMENT);
        let allocation = (size > 0).then(|| context.allocate(size, align)).transpose()?;
        Ok(Self { context, allocation, len, elements: PhantomData })
    }

    /// Copies the elements to the host. It does not wait for the work of a scope that is still
    /// open.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        // SAFETY: every pattern of bits is a value of a `Plain` type.
        let mut elements = vec![unsafe { core::mem::zeroed() }; self.len];
        self.context.scope(|stream| stream.download(&mut elements, self).map(drop))?;
        Ok(elements)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in `range`, or an error if some do not exist.
    pub fn slice(&self, range: Range<usize>) -> Result<Slice<'_, T>> {
        if range.start > range.end || range.end > self.len {
            return Err(error!(InvalidArgument, "{range:?} is not within {} elements", self.len));
        }
        let whole = Slice::from(self);
        let address = whole.address + (range.start * size_of::<T>()) as Address;
        Ok(Slice { address, len: range.len(), ..whole })
    }
}

impl<T> Drop for Buffer<'_, T> {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            // SAFETY: the allocation came from this context, and unfinished work would still borrow
            // the buffer.
            unsafe { self.context.release(allocation) };
        }
    }
}

/// All or part of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct Slice<'buffer, T> {
    pub(super) context: &'buffer Context,
    address: Address,
    len: usize,
    elements: PhantomData<&'buffer [Cell<T>]>,
}

impl<T> Slice<'_, T> {
    /// The device address of the first element.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn size(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<'buffer, T> From<&'buffer Buffer<'_, T>> for Slice<'buffer, T> {
    fn from(buffer: &'buffer Buffer<'_, T>) -> Self {
        let address = buffer.allocation.as_ref().map_or(0, Allocation::address);
        Self { context: buffer.context, address, len: buffer.len, elements: PhantomData }
    }
}
