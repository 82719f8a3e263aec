//! The hardware abstraction layer (HAL): the traits that a back end implements.
//!
//! The traits are thin. They pool nothing, stage nothing and check little, because [`Context`] does
//! all that once for every vendor. Any method may be called from any thread.
//!
//! A device makes modules, kernels, queues and signals. Each of those must keep alive whatever it
//! needs of the device. Each is only ever handed back to the same back end, which may downcast it
//! through [`Any`].
//!
//! Safe code trusts what these traits return, so they are unsafe to implement.
//!
//! [`Context`]: crate::Context

pub mod check;
mod command;
mod info;
mod scatter;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::any::Any;
use core::ops::Range;
use core::time::Duration;

pub use command::{Command, Direction, Launch, Rows};
pub use info::{DeviceInfo, QueueModel};
pub use scatter::Scatter;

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
    /// The device's own memory, which the host reaches only by copies.
    Device,
    /// Host memory that the device reaches at the same address, coherently, even during a kernel.
    Pinned,
    /// Memory that has one address on both sides, and may migrate to whichever side uses it.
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

    /// The devices that are present. Listing them does not start them.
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
    /// The device's properties and limits.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `size` bytes, aligned to [`ALLOCATION_ALIGNMENT`]. offramp never asks for zero
    /// bytes, and a device may refuse that.
    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address>;

    /// Frees what [`allocate`](Self::allocate) returned.
    ///
    /// # Safety
    /// `kind` and `size` are those of the allocation, and no unfinished work uses it.
    unsafe fn free(&self, kind: MemoryKind, address: Address, size: usize) -> Result<()>;

    /// Loads an image, or fails if it does not [fit](check::image) this device. The module does not
    /// borrow from the image, and its variables start with their initial values.
    ///
    /// # Safety
    /// The image is trusted as a linked library is. A driver or the dynamic loader reads it, and
    /// its constructors and destructors may run, so all of that must be sound.
    unsafe fn load(&self, image: &Image<'_>) -> Result<Box<dyn Module>>;

    /// Makes a queue.
    fn create_queue(&self) -> Result<Box<dyn Queue>>;

    /// Makes a signal.
    fn create_signal(&self) -> Result<Box<dyn Signal>>;

    /// Makes a signal that also tells [when its command ran](Signal::times), if the device has
    /// timers. It is given only to launches, copies and fills, and may make them slower to submit.
    fn create_timed_signal(&self) -> Result<Box<dyn Signal>> {
        self.create_signal()
    }

    /// Pins host memory, and returns the address at which the device reaches it.
    ///
    /// Pins are counted. A range inside one that is pinned already shares that pin. A range that
    /// begins inside one of this device's pins and runs past its end is refused, and the driver may
    /// refuse other overlaps.
    ///
    /// # Safety
    /// The range stays allocated until [`unpin`](Self::unpin).
    unsafe fn pin(&self, _host: *mut u8, _size: usize) -> Result<Address> {
        Err(error!(Unsupported, "{} cannot pin host memory", self.info().name))
    }

    /// Undoes one [`pin`](Self::pin) of this device that began at `host`.
    ///
    /// # Safety
    /// No unfinished work uses the range.
    unsafe fn unpin(&self, _host: *mut u8) -> Result<()> {
        Err(error!(Unsupported, "{} cannot pin host memory", self.info().name))
    }

    /// The address to use in a copy to or from a host range, if the whole range is pinned. It does
    /// not matter who pinned it.
    fn pinned_address(&self, _host: *const u8, _size: usize) -> Option<Address> {
        None
    }

    /// Pins a large host range, calls `copy` with its address, and unpins it. A device for which
    /// staging is better returns `None`, without calling `copy`.
    ///
    /// The pin may end at any moment, so [`pinned_address`](Self::pinned_address) must never report
    /// it to another copy.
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

    /// Whether an address that the program passes as host memory is in fact the memory of a GPU. If
    /// so, a copy [within](Direction::Within) this device must be able to reach it.
    fn is_device_memory(&self, _address: Address) -> bool {
        false
    }

    /// Whether there can be *foreign work*: work that the program queues on this device itself,
    /// through CUDA or HIP.
    fn may_have_foreign_work(&self) -> bool {
        false
    }

    /// Waits for foreign work, as the vendor's runtime does when it frees memory.
    fn wait_for_foreign_work(&self) -> Result<()> {
        Ok(())
    }

    /// Calls `work` only if it can free memory without blocking.
    ///
    /// On some devices, [`free`](Self::free) and a wait for foreign work also wait for every
    /// running kernel. Such a device skips `work` while one of its queues has a kernel running, and
    /// starts no kernel during `work`.
    fn while_idle(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Whether the program was using this device through the vendor's runtime when it was opened.
    fn has_other_users(&self) -> bool {
        false
    }

    /// Gives the back end a function that frees unused memory, and returns whether there was any.
    /// The back end calls it when the driver runs out of memory in a call that only the back end
    /// can repeat, such as a launch.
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
    /// Its address on the device.
    pub address: Address,
    /// Its size in bytes.
    pub size: usize,
}

/// A loaded image. It is unloaded when the module and all its kernels have been dropped, which
/// their owner does only after their work has finished.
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

    /// The most groups in each dimension, if each has this many threads. Only a device that takes
    /// more small groups than [`DeviceInfo::max_groups`] needs to answer.
    fn max_groups(&self, _threads: [u32; 3]) -> Option<[u32; 3]> {
        None
    }

    /// How many groups of this shape the whole device runs at once, if the back end can tell.
    fn resident_groups(&self, _threads: u32, _shared_bytes: u32) -> Option<u32> {
        None
    }

    /// As [`resident_groups`](Self::resident_groups), but only to show to the user. No launch
    /// depends on it, so it may be an estimate.
    fn estimated_resident_groups(&self, threads: u32, shared_bytes: u32) -> Option<u32> {
        self.resident_groups(threads, shared_bytes)
    }

    /// The registers that each thread uses, if the back end can tell.
    fn registers(&self) -> Option<u32> {
        None
    }
}

/// A list of commands that the hardware runs. [`QueueModel`] says how they are ordered.
///
/// After a [`DeviceFault`](crate::ErrorKind::DeviceFault), unfinished commands may still be
/// running. A back end for which that is so must not give their memory back to the driver.
///
/// # Safety
/// Callers free and reuse memory once they are told that a command has finished. So a queue must
/// run each command once, in the order that its [`QueueModel`] and the signals require, and touch
/// only the memory that the command names. It must not report that a command has finished, by a
/// signal, [`poll`](Self::poll) or [`wait`](Self::wait), before the command's writes are visible.
pub unsafe trait Queue: Send + Sync {
    /// Adds a command, which starts once every signal in `after` has completed.
    ///
    /// `done` is pending when this returns. It completes when the command has finished, and the
    /// command's writes are visible to the host and to later commands.
    ///
    /// If this fails, no command was added. If the queue is full, this waits for room. An
    /// [in-order](QueueModel::InOrder) queue may hold a command back until the next
    /// [`flush`](Self::flush), [`poll`](Self::poll) or [`wait`](Self::wait).
    ///
    /// # Safety
    /// - The command's memory and kernel, and the signals in `after`, stay alive until the command
    ///   has finished. Those signals are not submitted again until then.
    /// - `done` is not pending, and no command still waits for its previous use.
    /// - The signals and the kernel come from this queue's device.
    /// - Host memory is pinned, unless the queue is [immediate](QueueModel::Immediate).
    /// - A kernel is sound with the arguments that it is given.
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

    /// Whether all commands have finished. Only in-order queues are asked.
    fn poll(&self) -> Result<bool> {
        Ok(true)
    }

    /// Sleeps until all commands have finished.
    ///
    /// A shared queue is asked only after its [handle](Self::native) has been given to the program.
    /// It need only wait for the work that the program has added.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// The vendor's handle: a `CUstream` or an `hsa_queue_t *`. Zero means none.
    fn native(&self) -> usize {
        0
    }
}

/// Tells when a command has finished. It completes or fails once each time that it is submitted.
///
/// # Safety
/// Callers free and reuse a command's memory once its signal has completed. So a signal must not
/// complete before its command has finished and the command's writes are visible.
pub unsafe trait Signal: Any + Send + Sync {
    /// Whether the signal has completed. Fails if its command failed, or if the device can no
    /// longer run the command.
    fn poll(&self) -> Result<bool>;

    /// As [`poll`](Self::poll), after sleeping until it completes or a short while has passed.
    fn sleep(&self) -> Result<bool> {
        platform::current().sleep(Duration::from_micros(50));
        self.poll()
    }

    /// When the command began and ended by the device's timers, converted to the
    /// [platform's clock](platform::Platform::now). Only a [timed](Device::create_timed_signal)
    /// signal is asked, and only once after each time that it has completed.
    fn times(&self) -> Option<Range<Duration>> {
        None
    }
}
