//! The questions that a [`Program`](super::Program) asks about the compiler that built its image.
//!
//! A compiler links a *device runtime* into each image. The host has to fill in that runtime's
//! variables and pass it hidden arguments, and the layouts differ between releases. Only
//! implementations of [`DeviceAbi`] know those layouts.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, DeviceInfo, Global};
use offramp_core::image::{Image, Symbols};
use offramp_core::{Result, Settings, Watch};

use super::LoadOptions;
use super::memory::ImageMemory;
use crate::geometry::KernelProperties;
use crate::{Entry, Geometry, Request, Scratch};

/// An image that is on the device but not set up yet, and all that is known about it.
pub(super) struct Loading<'a> {
    pub(super) image: &'a Image<'a>,
    pub(super) symbols: Symbols<'a>,
    pub(super) entries: &'a [Entry],
    pub(super) options: &'a LoadOptions<'a>,
    pub(super) settings: &'a Settings,
    /// The device's properties, but with the wave size that the image was built for.
    pub(super) info: DeviceInfo,
    /// Will know whether any of the image's kernels is running.
    pub(super) watch: Arc<Watch>,
    pub(super) memory: ImageMemory,
}

/// The properties of each of an image's kernels.
pub(super) type PropertiesByName = BTreeMap<Box<str>, KernelProperties>;

/// What [`DeviceAbi::set_up`] leaves for the program to do.
pub(super) struct SetUp {
    /// The variable through which the device runtime's `malloc` is given a heap, if it needs one.
    pub(super) heap_descriptor: Option<Global>,
    /// The kernels to run after loading, in order.
    pub(super) constructors: Vec<Box<str>>,
    /// The kernels to run before unloading, in order.
    pub(super) destructors: Vec<Box<str>>,
}

/// The conventions between the host and the device runtime of one family of compiler releases.
pub(super) trait DeviceAbi {
    /// Returns a changed copy of `image`, if it cannot be loaded on this device as it is.
    fn patch(&self, image: &Image<'_>, device_number: usize) -> Option<Vec<u8>>;

    /// Reads what the compiler has recorded about each kernel among the entries.
    fn kernel_properties(&self, loading: &Loading<'_>) -> Result<PropertiesByName>;

    /// Whether the host code that was built with `image` gives the lower bounds of strided sections
    /// in bytes, and not as indices. It is `None` if the image does not show that.
    fn passes_byte_offsets(&self, image: &Image<'_>, kernels: &PropertiesByName) -> Option<bool>;

    /// Fills in the device runtime's variables, before any of the image's code runs.
    fn set_up(&self, loading: &mut Loading<'_>) -> Result<SetUp>;

    /// Fails if the call and the kernel `name` follow different conventions, as far as can be told.
    fn check(&self, name: &str, kernel: &KernelProperties, request: &Request) -> Result<()>;

    /// The scratch memory that a launch needs, if any. Its size may depend on the launch's shape.
    fn scratch(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        geometry: &Geometry,
    ) -> Option<Scratch>;

    /// Replaces `arguments` with what the kernel takes: the region's `parameters` and the hidden
    /// ones, in any order or form. `scratch_header` is where the scratch memory's header lies.
    fn build_arguments(
        &self,
        kernel: &KernelProperties,
        request: &Request,
        scratch_header: Option<Address>,
        parameters: impl Iterator<Item = u64>,
        arguments: &mut Vec<u64>,
    );
}
