//! The trace records of `omp-tools.h`, and how they lie in a tool's buffer.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use offramp_core::platform;

use super::tool::Operation;

/// `ompt_device_time_t`. Each back end converts its device's times to the platform's clock, so this
/// counts that clock's nanoseconds on every device.
pub(super) type DeviceTime = u64;

pub(super) fn device_time(time: Duration) -> DeviceTime {
    time.as_nanos() as DeviceTime
}

pub(super) fn now() -> DeviceTime {
    device_time(platform::current().now())
}

/// What a record is about.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    Construct,
    DataOperation,
    Kernel,
}

impl Subject {
    pub(super) const ALL: [Self; 3] = [Self::Construct, Self::DataOperation, Self::Kernel];

    /// The numbers of its plain and its EMI callback, either of which names its records.
    pub(super) fn events(self) -> [c_uint; 2] {
        match self {
            Self::Construct => [8, 33],
            Self::DataOperation => [9, 34],
            Self::Kernel => [10, 35],
        }
    }
}

/// `ompt_record_ompt_t`.
#[repr(C)]
pub(super) struct Record {
    pub(super) event: c_uint,
    pub(super) time: DeviceTime,
    pub(super) thread: u64,
    pub(super) target: u64,
    pub(super) details: Details,
}

/// C's union has more members, but none that is larger than these.
#[repr(C)]
pub(super) union Details {
    pub(super) construct: ConstructDetails,
    pub(super) data: DataDetails,
    pub(super) kernel: KernelDetails,
}

/// `ompt_record_target_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ConstructDetails {
    pub(super) kind: c_int,
    pub(super) endpoint: c_int,
    pub(super) device: c_int,
    pub(super) task: u64,
    pub(super) target: u64,
    pub(super) return_address: usize,
}

/// `ompt_record_target_data_op_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct DataDetails {
    pub(super) operation: u64,
    pub(super) kind: Operation,
    pub(super) from: usize,
    pub(super) from_device: c_int,
    pub(super) to: usize,
    pub(super) to_device: c_int,
    pub(super) bytes: usize,
    pub(super) end: DeviceTime,
    pub(super) return_address: usize,
}

/// `ompt_record_target_kernel_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct KernelDetails {
    pub(super) operation: u64,
    pub(super) requested_teams: c_uint,
    pub(super) granted_teams: c_uint,
    pub(super) end: DeviceTime,
}

/// `ompt_buffer_cursor_t`. It is the address of a record, or [`NO_RECORD`].
pub(super) type Cursor = usize;
pub(super) const NO_RECORD: Cursor = 0;

/// A tool's memory, which is filled with records from its first aligned address on.
pub(super) struct Buffer {
    pub(super) start: usize,
    size: usize,
    /// The bytes from `start` to the end of the last record.
    pub(super) used: usize,
}

/// The cursor of the record at `address`, if the bytes before `end` have room for one there.
pub(super) fn cursor_at(address: usize, end: usize) -> Option<Cursor> {
    (end.saturating_sub(address) >= size_of::<Record>()).then_some(address)
}

impl Buffer {
    /// # Safety
    /// The bytes are writable, and nothing else uses them while this exists.
    pub(super) unsafe fn new(start: usize, size: usize) -> Self {
        Self { start, size, used: 0 }
    }

    fn slot_after(&self, offset: usize, limit: usize) -> Option<Cursor> {
        cursor_at((self.start + offset).next_multiple_of(align_of::<Record>()), self.start + limit)
    }

    pub(super) fn first(&self) -> Cursor {
        self.slot_after(0, self.used).unwrap_or(NO_RECORD)
    }

    pub(super) fn is_full(&self) -> bool {
        self.slot_after(self.used, self.size).is_none()
    }

    /// Adds a record, unless the buffer is full.
    pub(super) fn push(&mut self, record: Record) {
        let Some(slot) = self.slot_after(self.used, self.size) else { return };
        // SAFETY: the slot is aligned, and lies within the bytes that `new` was promised.
        unsafe { (slot as *mut Record).write(record) };
        self.used = slot + size_of::<Record>() - self.start;
    }
}
