//! The exported calls. Each keeps the contract that the HSA headers give it.
//!
//! What ROCr answers with a status is answered with that status. What ROCr would let pass, and
//! hardware would punish only sometimes, is a violation.

/// Exports functions at `ROCR_1`. It only works in the module that defines them.
macro_rules! versioned {
    ($($name:ident),* $(,)?) => {
        #[cfg(not(test))]
        std::arch::global_asm!($(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@ROCR_1")),*);
    };
}

mod agent;
mod executable;
mod memory;
mod profiling;
mod queue;
mod signal;
mod system;

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::config::CONFIG;
use crate::counts;
use crate::events::UserData;
use crate::state::{self, Guard};
use crate::status::{Error, Status, require};

/// Where a call puts its result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The callback of an `iterate` call.
type Visitor = Option<extern "C" fn(u64, UserData) -> Status>;

fn required<T>(argument: Option<T>) -> Result<T, Error> {
    argument.ok_or(Error::INVALID_ARGUMENT)
}

fn visit(handles: impl IntoIterator<Item = u64>, visitor: Visitor, data: UserData) -> Status {
    let visitor = required(visitor)?;
    handles.into_iter().try_for_each(|handle| visitor(handle, data))
}

/// # Safety
/// Unless it is null, `first` points to `count` values.
unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// Starts a call that returns a status.
fn enter() -> Result<Guard, Error> {
    counts::CALLS.add(1);
    let state = state::lock();
    require(state.opened > 0, Error::NOT_INITIALIZED).map(|()| state)
}

/// Starts a call that `OFFRAMP_SIM_FAIL` can make fail.
fn enter_fallible() -> Result<Guard, Error> {
    let state = enter()?;
    inject_failure().map(|()| state)
}

fn inject_failure() -> Status {
    require(Some(counts::FALLIBLE.add(1)) != CONFIG.failing_call, Error::OUT_OF_RESOURCES)
}

/// Starts a call that has no status to return.
fn enter_counting(counter: &counts::Counter) -> Guard {
    counter.add(1);
    let state = state::lock();
    if state.opened == 0 {
        violation!("a signal or a queue was used while HSA is not initialised");
    }
    state
}

/// The answer of a `get_info` call. Exactly these bytes are written, as ROCr does.
struct Attribute(Vec<u8>);

macro_rules! numeric_attributes {
    ($($number:ty),*) => {$(
        impl From<$number> for Attribute {
            fn from(value: $number) -> Self {
                Self(value.to_le_bytes().into())
            }
        }
    )*};
}

numeric_attributes!(u8, u16, u32, u64);

impl From<bool> for Attribute {
    fn from(value: bool) -> Self {
        u8::from(value).into()
    }
}

impl<T: Into<Attribute>, const N: usize> From<[T; N]> for Attribute {
    fn from(values: [T; N]) -> Self {
        Self(values.into_iter().flat_map(|value| value.into().0).collect())
    }
}

impl Attribute {
    /// Text padded with NULs to `length` bytes.
    fn text(text: &str, length: usize) -> Self {
        Self(text.bytes().chain(std::iter::repeat(0)).take(length).collect())
    }

    /// # Safety
    /// Unless it is null, `out` has room for the attribute.
    unsafe fn write(self, out: *mut c_void) -> Status {
        require(!out.is_null(), Error::INVALID_ARGUMENT)?;
        // SAFETY: the caller's promise.
        unsafe { out.cast::<u8>().copy_from_nonoverlapping(self.0.as_ptr(), self.0.len()) };
        Ok(())
    }
}
