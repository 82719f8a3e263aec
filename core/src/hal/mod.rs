//! What a back end implements.
//!
//! The traits are thin: they pool nothing, stage nothing and check little. [`Context`] does that
//! once for every vendor. Any method may be called from any thread. What a device makes (modules,
//! kernels, queues, signals) keeps alive whatever it needs of the device, and is only ever handed
//! back to the same back end, which may downcast it through [`Any`].
//!
//! [`Context`]: crate::Context

pub mod check;
mod command;
mod info;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;
use core::time::Duration;

pub use command::{Command, Direction, Launch, Rows};
pub use info::{DeviceInfo, QueueModel};

use crate::image::Image;
use crate::{Result, error, platform};

/// An address as the device sees it.
pub type Address = u64;

/// The least alignment of what [`Device::allocate`] returns.
pub const ALLOCATION_ALIGNMENT: usize = 256;

/// Where memory lives and who may touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(all(feature = "defmt", target_os = "none"), derive(defmt::Format))]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own, which the host reaches only by copies.
    Device,
    /// Host memory that the device reaches at the same address, coherently, even during a kernel.
    Pinned,
    /// Memory at one address that may migrate to whichever side uses it.
    Managed,
}

/// A vendor's driver, found and started.
///
/// # Safety
/// Entry `index` of [`devices`](Self::devices) truly describes the device that
/// [`open`](Self::open) starts for that index. Callers choose images and launch shapes from it.
pub unsafe trait Backend: Send + Sync {
    /// The name used in `OFFRAMP_BACKENDS`.
    fn name(&self) -> &'static str;

    /// The devices present. Listing them starts none.
    fn devices(&self) -> &[DeviceInfo];

    /// Starts the device at `index` in [`devices`](Self::devices).
    fn open(&self, index: usize) -> Result<Box<dyn Device>>;
}

/// The vendor's own handles for a device, for use with the vendor's libraries. Zero means none.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct NativeHandles {
    /// A `CUdevice` or an `hsa_agent_t`.
    pub device: usize,
    /// A `CUcontext`.
    pub context: usize,
}

/// A started device.
///
/// # Safety
/// Safe code reads and writes the addresses that a device returns, so each method must do what its
/// documentation says. In particular:
///
/// - [`allocate`](Self::allocate) returns memory of that kind, size and alignment, which nothing
///   else uses until it is freed.
/// - [`info`](Self::info) is true of the device and never changes.
/// - An address from [`pin`](Self::pin), [`pinned_address`](Self::pinned_address) or
///   [`while_pinned`](Self::while_pinned) reaches exactly the host bytes that were asked about.
/// - The queues, signals and modules that it makes work with each other and with its memory.
pub unsafe trait Device: Any + Send + Sync {
    /// Its properties and limits.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `size` bytes, more than zero, aligned to [`ALLOCATION_ALIGNMENT`].
    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address>;

    /// Frees what [`allocate`](Self::allocate) returned.
    ///
    /// # Safety
    /// `kind` and `size` are those of the allocation, and no unfinished work uses it.
    unsafe fn free(&self, kind: MemoryKind, address: Address, size: usize) -> Result<()>;

    /// Loads an image that [fits](crate::image::Target::runs) this device. The module does not
    /// borrow from it, and its variables start from their initial values.
    ///
    /// # Safety
    /// The image is trusted as a linked library is. A driver or the dynamic loader reads it, and
    /// its constructors and destructors may run, so all of that must be sound.
    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>>;

    /// Makes a queue.
    fn create_queue(&self) -> Result<Box<dyn Queue>>;

    /// Makes a signal.
    fn create_signal(&self) -> Result<Box<dyn Signal>>;

    /// Pins host memory and returns the address by which the device reaches it.
    ///
    /// # Safety
    /// The range stays allocated until [`unpin`](Self::unpin).
    unsafe fn pin(&self, _host: *mut u8, _size: usize) -> Result<Address> {
        Err(error!(Unsupported, "{} cannot pin host memory", self.info().name))
    }

    /// Undoes one [`pin`](Self::pin) that began at `host`.
    ///
    /// # Safety
    /// No unfinished work uses the range.
    unsafe fn unpin(&self, _host: *mut u8) -> Result<()> {
        Err(error!(Unsupported, "{} cannot pin host memory", self.info().name))
    }

    /// The address for copies to or from a host range that is pinned as a whole, by anyone.
    fn pinned_address(&self, _host: *const u8, _size: usize) -> Option<Address> {
        None
    }

    /// Pins a large host range just while `copy` runs with its address, if that suits the device
    /// better than staging. `None` means that `copy` was not called. No other copy is ever given
    /// such a pin by [`pinned_address`](Self::pinned_address).
    ///
    /// # Safety
    /// The range is allocated, and `copy` leaves no unfinished work that uses it.
    unsafe fn while_pinned(
        &self,
        _host: *mut u8,
        _size: usize,
        _copy: &mut dyn FnMut(Address) -> Result<()>,
    ) -> Option<Result<()>> {
        None
    }

    /// Whether an address that the program gives as the host's is in fact memory of a GPU. A copy
    /// [within](Direction::Within) this device must reach it, if so.
    fn is_device_memory(&self, _address: Address) -> bool {
        false
    }

    /// Whether the program can queue work of its own on this device, through the vendor's runtime.
    fn may_have_foreign_work(&self) -> bool {
        false
    }

    /// Waits for such work, as the vendor's runtime does when it frees memory.
    fn wait_for_foreign_work(&self) -> Result<()> {
        Ok(())
    }

    /// Calls `work`, unless a [`free`](Self::free) or a wait for foreign work would now have to wait
    /// for a kernel of this device's queues. No such kernel starts meanwhile.
    fn while_idle(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Whether the program was using this device through the vendor's runtime when it was opened.
    fn has_other_users(&self) -> bool {
        false
    }

    /// Gives the back end a function to call when the driver runs out of memory in a call that
    /// only the back end can repeat, such as a launch. It returns whether it freed any.
    fn on_exhaustion(&self, _free_unused: Arc<dyn Fn() -> bool + Send + Sync>) {}

    /// Whether [`Command::CopyFromPeer`] works from `peer`, which may be of any back end.
    fn reaches(&self, _peer: &dyn Device) -> bool {
        false
    }

    /// The vendor's handles.
    fn native(&self) -> NativeHandles {
        NativeHandles::default()
    }
}

/// A variable in a loaded module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Global {
    /// Where it is.
    pub address: Address,
    /// Its size in bytes.
    pub size: usize,
}

/// A loaded image. It is unloaded once it and its kernels are dropped, which the owner does only
/// after their work has finished.
///
/// # Safety
/// [`global`](Self::global) returns the true address and size of the variable, which stay valid
/// while the module is loaded. [`kernel`](Self::kernel) returns the function of that name, and the
/// kernel keeps the module loaded.
pub unsafe trait Module: Send + Sync {
    /// Finds a kernel, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>>;

    /// Finds a variable, or fails with [`NotFound`](crate::ErrorKind::NotFound).
    fn global(&self, name: &str) -> Result<Global>;
}

/// A function that can be launched.
///
/// # Safety
/// A launch within the limits that the kernel reports either runs with the shape that was asked
/// for, or is refused by [`Queue::submit`].
pub unsafe trait Kernel: Any + Send + Sync {
    /// The most threads that one of its groups may have.
    fn max_threads(&self) -> u32;

    /// The most groups of this shape in each dimension, on a device that takes more small groups
    /// than [`DeviceInfo::max_groups`].
    fn max_groups(&self, _threads: [u32; 3]) -> Option<[u32; 3]> {
        None
    }

    /// How many groups of this shape the whole device runs at once, if the back end can tell.
    fn resident_groups(&self, _threads: u32, _shared_bytes: u32) -> Option<u32> {
        None
    }
}

/// The hardware's list of work. [`QueueModel`] says how its commands are ordered.
///
/// # Safety
/// Callers free and reuse memory once they are told that a command has finished. So a queue runs
/// each command once, in the order that its [`QueueModel`] and the signals give, and touches only the
/// memory that the command names. It reports a command as finished, by a signal, by
/// [`poll`](Self::poll) or by [`wait`](Self::wait), only when the command's writes are visible.
/// Once any of those has failed, the unfinished commands never touch host memory again.
pub unsafe trait Queue: Send + Sync {
    /// Adds a command, which starts once every signal in `after` has completed.
    ///
    /// `done` is made pending before this returns and completes when the command has, with its
    /// writes visible to the host and to later commands. On an error nothing was added. A queue
    /// that is full waits for room. An [in-order](QueueModel::InOrder) queue may hold a command
    /// back until the next [`flush`](Self::flush), [`poll`](Self::poll) or [`wait`](Self::wait).
    ///
    /// # Safety
    /// Until the command has finished, its memory and kernel and the signals in `after` stay alive
    /// and those signals are not submitted again. `done` is not pending, and nothing still waits
    /// for its last use. Host addresses are pinned, unless the queue is
    /// [immediate](QueueModel::Immediate). A kernel is sound with the arguments given.
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        after: &[&dyn Signal],
        done: Option<&dyn Signal>,
    ) -> Result<()>;

    /// Starts whatever the queue has held back.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Whether all commands have finished. Asked of in-order queues only.
    fn poll(&self) -> Result<bool> {
        Ok(true)
    }

    /// Sleeps until all commands have finished. A shared queue is asked only once its
    /// [handle](Self::native) has been given out, and need only wait for what others have added.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// The vendor's handle: a `CUstream` or an `hsa_queue_t *`. Zero means none.
    fn native(&self) -> usize {
        0
    }
}

/// Completes or fails once for each time that it is submitted.
///
/// # Safety
/// Callers free and reuse a command's memory once its signal has completed or failed. So a signal
/// completes only after its command has finished and the writes are visible, and it fails only if
/// the command will never touch host memory again.
pub unsafe trait Signal: Any + Send + Sync {
    /// Whether it has completed. Fails if its command did, or if the device can no longer run it.
    fn poll(&self) -> Result<bool>;

    /// As [`poll`](Self::poll), after sleeping until it completes or a short while has passed.
    fn sleep(&self) -> Result<bool> {
        platform::current().sleep(Duration::from_micros(50));
        self.poll()
    }
}
