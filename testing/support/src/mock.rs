//! A mock device that finds mistakes of ordering.
//!
//! It runs a command as late as it may: only when somebody polls that command, or a later one that
//! depends on it. It panics when its caller breaks a rule of the HAL.

use std::alloc::{self, Layout};
use std::any::Any;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use offramp_core::hal::{
    ALLOCATION_ALIGNMENT, Address, Backend, Command, Device, DeviceInfo, Global, Kernel,
    MemoryKind, Module, Queue, QueueModel, Rows, Signal,
};
use offramp_core::image::{Image, Target};
use offramp_core::sync::{Mutex, MutexGuard};
use offramp_core::{Context, Result, Settings, error};

/// The model of a device whose streams share two queues.
pub const SHARED: QueueModel = QueueModel::Shared { limit: 2, track_busy: true };
/// The queue models under which work is asynchronous.
pub const MODELS: [QueueModel; 2] = [QueueModel::InOrder, SHARED];

/// A command that has been submitted and has not run.
#[derive(Default)]
struct Job {
    /// Destination, source and size.
    copies: Vec<(Address, Address, usize)>,
    /// A kernel's arguments.
    launch: Option<Vec<u64>>,
    /// Earlier jobs that must run first.
    after: Vec<usize>,
    signals: Vec<usize>,
    /// The next poll is told that the job has not finished.
    next_poll_is_pending: bool,
}

/// What the device has done, and the switches by which a test changes its behaviour.
#[derive(Default)]
pub struct State {
    /// The kind and size of each allocation, by its address.
    pub blocks: BTreeMap<Address, (MemoryKind, usize)>,
    /// Bytes of device memory, if they are limited.
    pub capacity: Option<usize>,
    /// How many allocations there have been.
    pub allocations: usize,
    /// The most bytes of pinned memory that were allocated at once.
    pub peak_pinned: usize,
    /// How many calls there have been that could fail.
    pub calls: usize,
    /// The number of the call that is to fail.
    pub failing_call: Option<usize>,
    /// No job runs any more, and every wait fails.
    pub faulted: bool,
    /// For each signal ever made, the job that last took it.
    pub signals: Vec<Option<usize>>,
    /// Each job's signal is pending when first polled.
    pub first_poll_is_pending: bool,
    /// What every kernel does with its arguments.
    pub kernel: Option<fn(&[u64])>,
    /// Runs within the next allocation of device memory, as another thread might.
    pub interruption: Option<Box<dyn FnOnce() + Send>>,
    /// How often foreign work has been waited for, if the device can have any.
    pub foreign_waits: Option<usize>,
    /// The device prefers to pin a large range for a copy's duration.
    pub pins_in_place: bool,
    pending: BTreeMap<usize, Job>,
    jobs: usize,
}

impl State {
    /// The bytes of this kind of memory that are allocated.
    pub fn held(&self, kind: MemoryKind) -> usize {
        self.blocks.values().filter(|block| block.0 == kind).map(|block| block.1).sum()
    }

    /// Runs every unfinished job, as an AMD GPU may do even after a fault.
    pub fn run_unfinished(&mut self) {
        while let Some(&job) = self.pending.keys().next() {
            self.run(job);
        }
    }

    fn call(&mut self) -> Result<()> {
        self.calls += 1;
        if self.failing_call == Some(self.calls) { Err(error!(Driver, "injected")) } else { Ok(()) }
    }

    fn contains(&self, address: Address, size: usize) -> bool {
        let block = self.blocks.range(..=address).next_back();
        block.is_some_and(|(start, block)| address + size as u64 <= start + block.1 as u64)
    }

    fn is_in_use(&self, signal: usize) -> bool {
        self.pending.values().any(|job| job.signals.contains(&signal))
    }

    fn run(&mut self, job: usize) {
        let Some(Job { copies, launch, after, .. }) = self.pending.remove(&job) else { return };
        after.into_iter().for_each(|earlier| self.run(earlier));
        if let Some(arguments) = launch {
            self.kernel.expect("the mock was given no kernel")(&arguments);
        }
        for (to, from, size) in copies {
            assert!(self.contains(to, size) && self.contains(from, size), "memory went too soon");
            // SAFETY: both ranges lie in live blocks.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, size) };
        }
    }

    fn finish(&mut self, job: Option<usize>) -> Result<bool> {
        self.call()?;
        if self.faulted {
            return Err(error!(DeviceFault, "the mock has faulted"));
        }
        job.into_iter().for_each(|job| self.run(job));
        Ok(true)
    }
}

/// A handle on the state of one mock device.
#[derive(Clone, Default)]
pub struct Mock(pub Arc<Mutex<State>>);

impl Mock {
    /// Locks the state.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// A context on this mock, with some variables set.
    pub fn context(&self, model: QueueModel, variables: &[(&str, &str)]) -> Result<Context> {
        Context::new(self.device(info(model)), &Settings::parse(variables.iter().copied())?)
    }

    /// A device on this mock that describes itself as `info`.
    pub fn device(&self, info: DeviceInfo) -> Box<dyn Device> {
        Box::new(MockDevice { mock: self.clone(), info })
    }
}

/// The description of a mock device with 1 GiB of memory.
pub fn info(model: QueueModel) -> DeviceInfo {
    let mut info = DeviceInfo::new("mock", Target::host(), model);
    info.memory_bytes = 1 << 30;
    info
}

struct MockDevice {
    mock: Mock,
    info: DeviceInfo,
}

// SAFETY: each allocation is a block of the heap of its own, and the mock's jobs reach any of them.
unsafe impl Device for MockDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        assert!(size > 0);
        let interruption = self.mock.state().interruption.take_if(|_| kind == MemoryKind::Device);
        interruption.into_iter().for_each(|interrupt| interrupt());
        let mut state = self.mock.state();
        state.call()?;
        let capacity = state.capacity.filter(|_| kind == MemoryKind::Device).unwrap_or(1 << 30);
        if state.held(kind).saturating_add(size) > capacity {
            return Err(error!(OutOfMemory, "the mock is full"));
        }
        let layout = Layout::from_size_align(size, ALLOCATION_ALIGNMENT).unwrap();
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) } as Address;
        state.blocks.insert(address, (kind, size));
        state.allocations += 1;
        state.peak_pinned = state.peak_pinned.max(state.held(MemoryKind::Pinned));
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, size: usize) -> Result<()> {
        assert_eq!(self.mock.state().blocks.remove(&address), Some((kind, size)));
        let layout = Layout::from_size_align(size, ALLOCATION_ALIGNMENT).unwrap();
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(address as *mut u8, layout) };
        Ok(())
    }

    unsafe fn load(&self, _: &Image<'_>) -> Result<Box<dyn Module>> {
        self.mock.state().call()?;
        Ok(Box::new(Code))
    }

    fn create_queue(&self) -> Result<Box<dyn Queue>> {
        self.mock.state().call()?;
        let mock = self.mock.clone();
        let info = self.info.clone();
        Ok(Box::new(MockQueue { mock, info, last: Mutex::new(None) }))
    }

    fn create_signal(&self) -> Result<Box<dyn Signal>> {
        let mut state = self.mock.state();
        state.call()?;
        state.signals.push(None);
        Ok(Box::new(MockSignal { mock: self.mock.clone(), id: state.signals.len() - 1 }))
    }

    fn may_have_foreign_work(&self) -> bool {
        self.mock.state().foreign_waits.is_some()
    }

    fn wait_for_foreign_work(&self) -> Result<()> {
        self.mock.state().foreign_waits.iter_mut().for_each(|waits| *waits += 1);
        Ok(())
    }

    fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        self.mock.state().contains(host as Address, size).then_some(host as Address)
    }

    unsafe fn while_pinned(
        &self,
        host: *mut u8,
        size: usize,
        copy: &mut dyn FnMut(Address) -> Result<()>,
    ) -> Option<Result<()>> {
        if !self.mock.state().pins_in_place {
            return None;
        }
        let host = host as Address;
        self.mock.state().blocks.insert(host, (MemoryKind::Pinned, size));
        // As on AMD, the range stays pinned after a failure.
        Some(copy(host).map(|()| _ = self.mock.state().blocks.remove(&host)))
    }
}

/// Any module, and any kernel of it.
struct Code;

// SAFETY: it has no variables, and its kernels need no module.
unsafe impl Module for Code {
    fn kernel(&self, _: &str) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Self))
    }

    fn global(&self, name: &str) -> Result<Global> {
        Err(error!(NotFound, "the mock has no variable {name}"))
    }
}

// SAFETY: the mock runs any launch once, and reports that limit.
unsafe impl Kernel for Code {
    fn max_threads(&self) -> u32 {
        1
    }
}

struct MockQueue {
    mock: Mock,
    info: DeviceInfo,
    last: Mutex<Option<usize>>,
}

fn id(signal: &dyn Signal) -> usize {
    (signal as &dyn Any).downcast_ref::<MockSignal>().unwrap().id
}

// SAFETY: a job runs after those that it depends on, and before it is reported as finished.
unsafe impl Queue for MockQueue {
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        after: &[&dyn Signal],
        done: Option<&dyn Signal>,
    ) -> Result<()> {
        let mut state = self.mock.state();
        let mut work = Job { next_poll_is_pending: state.first_poll_is_pending, ..Job::default() };
        match *command {
            Command::Marker => {}
            Command::Launch(launch) => work.launch = Some(launch.arguments.into()),
            Command::Copy { to, from, size, .. } if size > 0 => work.copies.push((to, from, size)),
            Command::CopyRows { to, from, size, rows, .. } if self.info.max_pitch > 0 => {
                let Rows { count, to_pitch, from_pitch } = rows;
                let row = |n| (to + (n * to_pitch) as u64, from + (n * from_pitch) as u64, size);
                work.copies.extend((0..count).map(row));
            }
            _ => panic!("the mock did not ask for this command"),
        }
        let in_order = self.info.queues == QueueModel::InOrder;
        let immediate = self.info.queues == QueueModel::Immediate;
        assert!(in_order || immediate || done.is_some(), "a shared queue's command has no signal");
        state.call()?;
        let mut signals: Vec<_> = after.iter().map(|&signal| id(signal)).collect();
        let mut after: Vec<_> = signals.iter().map(|&it| state.signals[it].unwrap()).collect();
        state.jobs += 1;
        let job = state.jobs;
        after.extend(self.last.lock().replace(job).filter(|_| in_order));
        if let Some(done) = done.map(id) {
            assert!(!state.is_in_use(done) && !signals.contains(&done), "a signal came too soon");
            state.signals[done] = Some(job);
            signals.push(done);
        }
        state.pending.insert(job, Job { after, signals, ..work });
        if immediate {
            state.run(job);
        }
        Ok(())
    }

    fn poll(&self) -> Result<bool> {
        assert_eq!(self.info.queues, QueueModel::InOrder, "only such a queue is polled");
        let last = *self.last.lock();
        self.mock.state().finish(last)
    }
}

struct MockSignal {
    mock: Mock,
    id: usize,
}

// SAFETY: it runs its job before it completes, and after a fault no job runs.
unsafe impl Signal for MockSignal {
    fn poll(&self) -> Result<bool> {
        let mut state = self.mock.state();
        let job = state.signals[self.id];
        let pending = job.and_then(|job| state.pending.get_mut(&job));
        if pending.is_some_and(|job| std::mem::take(&mut job.next_poll_is_pending)) {
            return Ok(false);
        }
        state.finish(job)
    }
}

impl Drop for MockSignal {
    fn drop(&mut self) {
        let in_use = self.mock.state().is_in_use(self.id);
        assert!(!in_use || std::thread::panicking(), "a signal went too soon");
    }
}

/// A back end whose devices have these descriptions, and all share one mock.
pub struct MockBackend(pub Mock, pub Vec<DeviceInfo>);

// SAFETY: a device is opened with the description that is listed for it.
unsafe impl Backend for MockBackend {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.1
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        Ok(self.0.device(self.1[index].clone()))
    }
}
