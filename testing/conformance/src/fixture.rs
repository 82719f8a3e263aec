//! What one check works with: a device, the loaded kernels, and memory that lasts until it ends.

use std::alloc::{self, Layout};

use offramp_core::hal::{Address, Backend, Kernel, MemoryKind, Module};
use offramp_core::image::Image;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, Result};

use crate::memory::{OnDevice, OnHost, Span, to_words};
use crate::report::{CheckResult, optional};
use crate::stream::TestStream;

const PAGE: usize = 4096;

/// The kinds of memory that the host's side of a copy can be.
#[derive(Clone, Copy, Debug)]
pub(crate) enum HostKind {
    Pageable,
    Pinned,
    /// Pageable memory after `Device::pin`.
    Locked,
    Managed,
}

enum Owned {
    Pooled(Allocation),
    FromDriver(MemoryKind, Address, usize),
    Heap(Address, Layout),
    Lock(Address),
}

pub(crate) struct Fixture<'a> {
    pub(crate) backend: &'a dyn Backend,
    pub(crate) index: usize,
    pub(crate) context: &'a Context,
    pub(crate) image: &'a Image<'a>,
    /// The images for every device, not only this one.
    pub(crate) all_images: &'a [&'a [u8]],
    pub(crate) module: Box<dyn Module>,
    pub(crate) transform: Box<dyn Kernel>,
    owned: Mutex<Vec<Owned>>,
}

impl<'a> Fixture<'a> {
    pub(crate) fn new(
        backend: &'a dyn Backend,
        index: usize,
        context: &'a Context,
        image: &'a Image<'a>,
        all_images: &'a [&'a [u8]],
    ) -> Result<Self> {
        // SAFETY: the suite's caller vouches for the images.
        let module = unsafe { context.device().load(image) }?;
        let transform = module.kernel("transform")?;
        let owned = Mutex::default();
        Ok(Self { backend, index, context, image, all_images, module, transform, owned })
    }

    /// Whether a launch is one call of a function, and not a grid of threads.
    pub(crate) fn is_cpu(&self) -> bool {
        self.context.info().target.machine.is_cpu()
    }

    pub(crate) fn stream(&self) -> Result<TestStream<'_>> {
        Ok(TestStream::new(self.context.stream()?, &*self.transform))
    }

    /// Device memory that holds `bytes`.
    pub(crate) fn device(&self, bytes: &[u8]) -> Result<Span<'_, OnDevice>> {
        let allocation = self.context.allocate(bytes.len(), 256)?;
        // SAFETY: it is released only when the fixture is dropped.
        let span = unsafe { Span::new(allocation.address(), bytes.len()) };
        self.owned.lock().push(Owned::Pooled(allocation));
        self.store(span, bytes)?;
        Ok(span)
    }

    /// Ordinary host memory that holds `bytes`, on pages of its own.
    pub(crate) fn pageable(&self, bytes: &[u8]) -> Span<'_, OnHost> {
        let layout = Layout::from_size_align(bytes.len().max(1), PAGE).expect("the size is modest");
        let layout = layout.pad_to_align();
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) } as Address;
        if address == 0 {
            alloc::handle_alloc_error(layout);
        }
        self.owned.lock().push(Owned::Heap(address, layout));
        // SAFETY: it is freed only when the fixture is dropped.
        let span = unsafe { Span::<OnHost>::new(address, bytes.len()) };
        span.write(bytes);
        span
    }

    /// Memory of `kind` that holds `bytes`: as the host sees it, and as the device does.
    pub(crate) fn shared(
        &self,
        kind: HostKind,
        bytes: &[u8],
    ) -> CheckResult<(Span<'_, OnHost>, Span<'_, OnDevice>)> {
        let device = self.context.device();
        let size = bytes.len();
        let from_driver = |kind| {
            let address = device.allocate(kind, size)?;
            self.owned.lock().push(Owned::FromDriver(kind, address, size));
            Ok([address; 2])
        };
        let [host, device] = match kind {
            HostKind::Pageable => [self.pageable(bytes).address; 2],
            HostKind::Pinned => from_driver(MemoryKind::Pinned)?,
            HostKind::Managed => optional(from_driver(MemoryKind::Managed), "no managed memory")?,
            HostKind::Locked => {
                let host = self.pageable(bytes).address;
                // SAFETY: the fixture unpins it before it frees it.
                let pinned = unsafe { device.pin(host as *mut u8, size) };
                let pinned = optional(pinned, "it cannot pin host memory")?;
                self.owned.lock().push(Owned::Lock(host));
                [host, pinned]
            }
        };
        // SAFETY: it is freed only when the fixture is dropped. Checks show pageable memory only to
        // a device that has unified memory.
        let spans = unsafe { (Span::<OnHost>::new(host, size), Span::new(device, size)) };
        spans.0.write(bytes);
        Ok(spans)
    }

    /// A variable of `module`, which outlives the handle.
    pub(crate) fn global<'m>(module: &'m dyn Module, name: &str) -> Result<Span<'m, OnDevice>> {
        let global = module.global(name)?;
        // SAFETY: a variable lasts as long as its module.
        Ok(unsafe { Span::new(global.address, global.size) })
    }

    /// Writes device memory by one plain copy, on a stream of its own.
    pub(crate) fn store(&self, to: Span<'_, OnDevice>, bytes: &[u8]) -> Result<()> {
        // SAFETY: an upload only reads the bytes, which outlive the stream.
        let from = unsafe { Span::new(bytes.as_ptr() as Address, bytes.len()) };
        let mut stream = self.stream()?;
        stream.upload(to, from)?;
        stream.inner.synchronize()
    }

    /// Reads device memory in the same way.
    pub(crate) fn fetch(&self, from: Span<'_, OnDevice>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; from.size];
        // SAFETY: the bytes outlive the stream.
        let to = unsafe { Span::new(bytes.as_mut_ptr() as Address, bytes.len()) };
        let mut stream = self.stream()?;
        stream.download(to, from)?;
        stream.inner.synchronize()?;
        Ok(bytes)
    }

    pub(crate) fn fetch_words(&self, from: Span<'_, OnDevice>) -> Result<Vec<u64>> {
        Ok(to_words(&self.fetch(from)?))
    }
}

impl Drop for Fixture<'_> {
    fn drop(&mut self) {
        let device = self.context.device();
        for owned in self.owned.get_mut().drain(..).rev() {
            // SAFETY: streams borrow the fixture, so all work has finished. `Owned` records how
            // each piece of memory must be given back.
            unsafe {
                match owned {
                    Owned::Pooled(allocation) => self.context.release(allocation),
                    Owned::FromDriver(kind, address, size) => _ = device.free(kind, address, size),
                    Owned::Heap(address, layout) => alloc::dealloc(address as *mut u8, layout),
                    Owned::Lock(address) => _ = device.unpin(address as *mut u8),
                }
            }
        }
    }
}
