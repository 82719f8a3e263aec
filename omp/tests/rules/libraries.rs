//! Libraries that have `declare target` variables.

use std::sync::Arc;

use offramp_core::hal::{
    self, Address, Backend, DeviceInfo, Global, Kernel, MemoryKind, Module, Queue, QueueModel,
    Signal,
};
use offramp_core::image::Image;
use offramp_core::{Result, Settings, error};
use offramp_omp::observe::Site;
use offramp_omp::{Entry, EntryKind, Library, MapType, Runtime};
use offramp_testing_support::mock::{self, Mock};

use crate::fixture::{ConstructKind, IMAGE, whole};

const VARIABLE_SIZE: usize = 16;
const VARIABLES: [&str; 2] = ["first", "second"];

/// The mock device, with images that each have [`VARIABLES`].
#[derive(Clone)]
struct DeviceWithVariables(Arc<dyn hal::Device>);

// SAFETY: the one device is opened with the description that is listed for it.
unsafe impl Backend for DeviceWithVariables {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn devices(&self) -> &[DeviceInfo] {
        std::slice::from_ref(self.0.info())
    }

    fn open(&self, _: usize) -> Result<Box<dyn hal::Device>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: the mock device does all the work.
unsafe impl hal::Device for DeviceWithVariables {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        self.0.allocate(kind, size)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(kind, address, size) }
    }

    unsafe fn load(&self, _: &Image<'_>) -> Result<Box<dyn Module>> {
        let start = self.0.allocate(MemoryKind::Device, VARIABLES.len() * VARIABLE_SIZE)?;
        Ok(Box::new(Variables { device: Arc::clone(&self.0), start }))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        self.0.create_queue()
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        self.0.create_signal()
    }
}

/// A loaded image. Its memory is freed with it, so the mock panics at any later copy.
struct Variables {
    device: Arc<dyn hal::Device>,
    start: Address,
}

// SAFETY: each variable is device memory that lasts as long as the module.
unsafe impl Module for Variables {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        Err(error!(NotFound, "there is no kernel {name}"))
    }

    fn global(&self, name: &str) -> Result<Global> {
        let index = VARIABLES.iter().position(|&variable| variable == name);
        let index = index.ok_or_else(|| error!(NotFound, "there is no variable {name}"))?;
        Ok(Global { address: self.start + (index * VARIABLE_SIZE) as u64, size: VARIABLE_SIZE })
    }
}

impl Drop for Variables {
    fn drop(&mut self) {
        let size = VARIABLES.len() * VARIABLE_SIZE;
        // SAFETY: `load` allocated this memory.
        unsafe { self.device.free(MemoryKind::Device, self.start, size) }.unwrap();
    }
}

#[test]
fn a_library_with_one_conflicting_variable_keeps_the_memory_of_its_others() {
    let mut own = [7];
    let mut common = [0; 2];
    let own_item = whole(&mut own, MapType::TO);
    let common_address = whole(&mut common, MapType::TO).begin;
    let discover = |_, _: &Settings| -> Result<Box<dyn Backend>> {
        let device = Mock::default().device(mock::info(QueueModel::InOrder));
        Ok(Box::new(DeviceWithVariables(device.into())))
    };
    let runtime = Runtime::new(Settings::default(), discover, Vec::new());
    let variable = |name, host, size| Entry::new(EntryKind::Variable, name, host, size);
    let libraries = [
        vec![variable("second", common_address, 8)],
        vec![variable("first", own_item.begin, 8), variable("second", common_address, 16)],
    ];
    for (identity, entries) in libraries.into_iter().enumerate() {
        // SAFETY: the image is static and has no code, and the variables outlive the runtime.
        runtime.register(unsafe { Library::new(identity, vec![&IMAGE], entries) });
    }

    let device = runtime.device(0).unwrap();
    let mut update = device.construct(Site::default()).unwrap();
    update.list().push(own_item);
    ConstructKind::Update.complete(&mut update).unwrap();
    let address = device.mapped_address(own_item.begin).unwrap().unwrap();
    // SAFETY: the mock's memory is the host's, and the word is mapped.
    assert_eq!(unsafe { (address as *const u64).read() }, 7);
}
