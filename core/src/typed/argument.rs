//! The values that can be passed to a kernel.

use super::{Buffer, Slice, require_same};
use crate::{Context, Result};

/// A value for one of a kernel's parameters, each of which is a 64-bit word.
///
/// An integer is extended to 64 bits, a float is passed as its bits, and device memory is passed as
/// its address. Memory that the word points to stays alive for `'scope`.
pub trait Argument<'scope> {
    /// Converts the value to a word, for a launch on `context`.
    fn word(self, context: &Context) -> Result<u64>;
}

macro_rules! numbers {
    ($($number:ty)*: |$value:ident| $word:expr) => {$(
        impl Argument<'_> for $number {
            fn word(self, _: &Context) -> Result<u64> {
                let $value = self;
                Ok($word as u64)
            }
        }
    )*};
}
numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize: |integer| integer);
numbers!(f32 f64: |float| float.to_bits());

impl<'scope, 'buffer: 'scope, T> Argument<'scope> for Slice<'buffer, T> {
    fn word(self, context: &Context) -> Result<u64> {
        require_same(context, self.context, "buffer").map(|()| self.address())
    }
}

impl<'scope, 'buffer: 'scope, T> Argument<'scope> for &'buffer Buffer<'_, T> {
    fn word(self, context: &Context) -> Result<u64> {
        Slice::from(self).word(context)
    }
}

/// All of a launch's arguments: a tuple of up to 16 [`Argument`]s.
pub trait Arguments<'scope> {
    /// Converts the arguments to words, in order.
    fn words(self, context: &Context) -> Result<impl AsRef<[u64]>>;
}

impl Arguments<'_> for () {
    fn words(self, _: &Context) -> Result<impl AsRef<[u64]>> {
        Ok([])
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($each:ident)+) => {
        impl<'scope, $($each: Argument<'scope>),+> Arguments<'scope> for ($($each,)+) {
            #[expect(non_snake_case, reason = "each value is named for its type")]
            fn words(self, context: &Context) -> Result<impl AsRef<[u64]>> {
                let ($($each,)+) = self;
                Ok([$($each.word(context)?),+])
            }
        }
    };
}
tuples!(A B C D E F G H I J K L M N O P);
