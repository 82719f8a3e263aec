//! offramp's CUDA back end, beside a program that uses the driver itself and on unusual machines.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::thread;

use offramp_core::hal::{self, Address, Backend, Direction, Launch, MemoryKind, Module, Rows};
use offramp_core::image::Image;
use offramp_core::platform::{self, Library, Platform};
use offramp_core::stream::{Piece, Rect};
use offramp_core::{Context, Error, ErrorKind, Result, Settings};
use offramp_hal_cuda::Cuda;

use crate::cuda::*;
use crate::process::{Ending::*, expect, expect_with};

/// The names that came with CUDA 11.0 or later, by `cudaTypedefs.h`.
const SINCE: [(&CStr, u32); 3] = [
    (c"cuDevicePrimaryCtxRelease_v2", 11_000),
    (c"cuDeviceGetUuid_v2", 11_040),
    (c"cuGraphInstantiateWithFlags", 11_040),
];

/// What `cuInit` fails with, unless zero.
static INIT_STATUS: AtomicI32 = AtomicI32::new(0);

/// Whether the next upload fails.
static UPLOAD_FAILS: AtomicBool = AtomicBool::new(false);

/// The stand-in that is linked into this test, as the driver of a release of CUDA.
#[derive(Clone, Copy)]
struct Release(u32);

// SAFETY: the only library that it opens stands in for the driver.
unsafe impl Platform for Release {
    fn yield_now(&self) {
        thread::yield_now();
    }

    unsafe fn open_library(&self, _name: &CStr) -> Result<Box<dyn Library>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: each address is that of the stand-in driver's function of that name.
unsafe impl Library for Release {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        extern "C" fn init(flags: u32) -> i32 {
            Some(INIT_STATUS.load(Relaxed)).filter(|&it| it != 0).unwrap_or_else(|| cuInit(flags))
        }
        extern "C" fn upload(to: u64, from: u64, size: usize, stream: Handle) -> i32 {
            match UPLOAD_FAILS.swap(false, Relaxed) {
                true => 999,
                false => cuMemcpyHtoDAsync_v2(to, from, size, stream),
            }
        }
        if SINCE.iter().any(|&(late, since)| late == name && since > self.0) {
            return None;
        } else if name == c"cuInit" {
            return NonNull::new(init as *mut c_void);
        } else if name == c"cuMemcpyHtoDAsync_v2" {
            return NonNull::new(upload as *mut c_void);
        }
        // SAFETY: the name ends in a NUL.
        NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
    }
}

fn discover_release(version: u32) -> Result<Cuda> {
    // A scenario has one release, however often it asks.
    let _ = platform::install(Box::leak(Box::new(Release(version))));
    Cuda::discover(&Settings::default())
}

fn discover() -> Cuda {
    discover_release(12_090).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error: Error = result.err().expect("it should fail");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

const INCREMENT: &str = ".version 6.0\n.target sm_35\n.address_size 64
    .global .u32 counter;
    .entry increment(.param .u64 argument) {
        .reg .b32 %word; .reg .b64 %at;
        ld.param.u64 %at, [argument];
        ld.u32 %word, [%at]; add.u32 %word, %word, 1; st.u32 [%at], %word;
    }";

/// Rounds after which a sequence is replayed as a graph, and then copies by kernel.
const UNTIL_GRAPH: u32 = 40;
const UNTIL_COPY_KERNEL: u32 = 1100;
const AT_ONCE: (&str, &str) = ("OFFRAMP_SIM_DELAY", "0");
const COUNTED: (&str, &str) = ("OFFRAMP_SIM_COUNTS", "/dev/stdout");

struct Gpu {
    kernel: Box<dyn hal::Kernel>,
    module: Box<dyn Module>,
    context: Context,
}

impl Gpu {
    fn open(cuda: &Cuda, index: usize) -> Self {
        let context = Context::new(cuda.open(index).unwrap(), &Settings::default()).unwrap();
        // SAFETY: the image is the test's own, and its constructors are sound.
        let module =
            unsafe { context.device().load(&Image::parse(INCREMENT.as_bytes()).unwrap()) }.unwrap();
        Self { kernel: module.kernel("increment").unwrap(), module, context }
    }

    fn allocate(&self, size: usize) -> Address {
        self.context.device().allocate(MemoryKind::Device, size).unwrap()
    }

    /// Uploads `words` words to `at`, adds one to the first and downloads them, `rounds` times.
    fn count(&self, at: Address, words: usize, rounds: u32) {
        let (mut stream, mut host) = (self.context.stream().unwrap(), vec![0u32; words]);
        let pieces = [Piece::new(host.as_mut_ptr().cast(), at, 4 * words)];
        for _ in 0..rounds {
            // SAFETY: both sides have that size, and outlive the wait.
            unsafe {
                stream.upload(&pieces).unwrap();
                stream.launch(&Launch::new(&*self.kernel, &[at], 1, 1)).unwrap();
                stream.download(&pieces).unwrap();
            }
            stream.synchronize().unwrap();
        }
        assert_eq!(host[0], rounds);
    }

    /// Allocates, launches, replays, waits in each way, and frees.
    fn work(&self) {
        let (device, at) = (self.context.device(), self.allocate(2048));
        self.count(at, 512, UNTIL_COPY_KERNEL);
        let (queue, done) = (device.create_queue().unwrap(), device.create_signal().unwrap());
        // SAFETY: the memory is freed once the queue is idle.
        unsafe {
            let fill = hal::Command::Fill { to: at, value: 1, size: 4 };
            queue.submit(&fill, &[], Some(&*done)).unwrap();
            queue.wait().unwrap();
            assert!(done.poll().unwrap());
            device.free(MemoryKind::Device, at, 2048).unwrap();
        }
    }
}

fn current() -> Handle {
    get(|context| cuCtxGetCurrent(context))
}

#[test]
fn the_programs_own_context_is_put_back() {
    expect_with(&[AT_ONCE], Quiet, || {
        let own = open(1);
        Gpu::open(&discover(), 0).work();
        assert_eq!(current(), own);
    });
}

#[test]
fn otherwise_the_gpu_last_used_stays_current() {
    expect(Quiet, || {
        let cuda = discover();
        let gpus = [0, 1].map(|index| Gpu::open(&cuda, index));
        ok(cuCtxSetCurrent(0));
        for gpu in [&gpus[0], &gpus[1], &gpus[0]] {
            gpu.count(gpu.allocate(4), 1, 1);
            assert_eq!(current(), gpu.context.device().native().context);
        }
    });
}

#[test]
fn the_programs_capture_is_not_spoiled() {
    expect_with(&[AT_ONCE], Quiet, || {
        open(0);
        let (cuda, captured) = (discover(), new_stream());
        ok(cuStreamBeginCapture_v2(captured, 0));
        thread::scope(|scope| _ = scope.spawn(|| Gpu::open(&cuda, 0).work()));
        Gpu::open(&cuda, 0).work();
        assert_eq!(get(|mode| cuThreadExchangeStreamCaptureMode(mode)), 0);
        ok(cuStreamEndCapture(captured, &mut 0));
    });
}

#[test]
fn a_graph_copies_only_memory_whose_end_the_back_end_sees() {
    expect_with(&[COUNTED], Prints("graph_launches 0\n"), || {
        let gpu = Gpu::open(&discover(), 0);
        gpu.count(allocate(4), 1, UNTIL_GRAPH);
    });
    expect_with(&[COUNTED], Prints("graph_launches 8\n"), || {
        let gpu = Gpu::open(&discover(), 0);
        gpu.count(gpu.allocate(64) + 60, 1, UNTIL_GRAPH);
    });
    expect_with(&[COUNTED], Prints("graph_launches 8\n"), || {
        let gpu = Gpu::open(&discover(), 0);
        gpu.count(gpu.module.global("counter").unwrap().address, 1, UNTIL_GRAPH);
    });
}

#[test]
fn an_event_after_the_upload_goes_into_the_graph() {
    expect_with(&[COUNTED], Prints("graph_launches 8\n"), || {
        let gpu = Gpu::open(&discover(), 0);
        let (mut stream, at) = (gpu.context.stream().unwrap(), gpu.allocate(4));
        for mut word in 0..UNTIL_GRAPH {
            let pieces = [Piece::new((&raw mut word).cast(), at, 4)];
            // SAFETY: both sides have a word, and outlive the wait.
            unsafe {
                stream.upload(&pieces).unwrap();
                let uploaded = stream.record().unwrap();
                stream.launch(&Launch::new(&*gpu.kernel, &[at], 1, 1)).unwrap();
                stream.download(&pieces).unwrap();
                stream.flush().unwrap();
                uploaded.wait().unwrap();
            }
            stream.synchronize().unwrap();
        }
    });
}

#[test]
fn a_command_that_was_accepted_and_then_lost_fails_the_next_wait() {
    expect(Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        let (queue, to) = (gpu.context.device().create_queue().unwrap(), gpu.allocate(4));
        let from = gpu.context.device().allocate(MemoryKind::Pinned, 4).unwrap();
        let upload = hal::Command::Copy { direction: Direction::Upload, to, from, size: 4 };
        let fill = hal::Command::Fill { to, value: 1, size: 4 };
        UPLOAD_FAILS.store(true, Relaxed);
        // SAFETY: the memory is never freed.
        unsafe {
            queue.submit(&upload, &[], None).unwrap();
            assert!(queue.submit(&fill, &[], None).is_err());
            assert!(queue.submit(&upload, &[], None).is_err());
        }
        assert!(queue.wait().is_err());
    });
}

#[test]
fn frequent_small_uploads_before_a_launch_become_one_kernel() {
    expect_with(&[AT_ONCE], Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        let (mut stream, at) = (gpu.context.stream().unwrap(), gpu.allocate(4096));
        let mut host = [7u32; 10];
        let host = host.as_mut_ptr().cast();
        let pieces = Vec::from_iter((0..12).map(|index| Piece::new(host, at + 64 * index, 40)));
        let mut copies = |launches: bool| {
            let before = count(c"copies");
            // SAFETY: both sides have those sizes, and outlive the wait.
            unsafe {
                stream.upload(&pieces).unwrap();
                if launches {
                    stream.launch(&Launch::new(&*gpu.kernel, &[at], 1, 1)).unwrap();
                }
            }
            stream.synchronize().unwrap();
            count(c"copies") - before
        };
        let counts = Vec::from_iter((0..250).map(|_| copies(true)));
        assert_eq!((counts[0], counts[249], copies(false)), (12, 0, 12));
        assert!(count(c"graph_launches") > 0);
    });
}

/// One of the stand-in's counts.
fn count(name: &CStr) -> i64 {
    unsafe extern "C" {
        fn offramp_sim_count(name: *const std::ffi::c_char) -> i64;
    }
    // SAFETY: the name ends in a NUL.
    unsafe { offramp_sim_count(name.as_ptr()) }
}

#[test]
fn a_driver_before_11_4_works_without_graphs() {
    expect_with(&[AT_ONCE, COUNTED], Prints("graph_launches 0\n"), || {
        Gpu::open(&discover_release(11_000).unwrap(), 0).work();
    });
}

#[test]
fn a_driver_before_11_is_refused() {
    expect(Quiet, || assert_fails(discover_release(10_020), ErrorKind::Unsupported, "CUDA 11"));
}

#[test]
fn a_gpu_too_old_for_the_copying_kernel_does_without() {
    expect_with(&[AT_ONCE, ("OFFRAMP_SIM_ARCH", "sm_37")], Complains("sm_50 is newer"), || {
        Gpu::open(&discover(), 0).work();
    });
}

#[test]
fn statuses_have_a_kind_and_a_cause() {
    expect(Quiet, || {
        for (status, kind, words) in [
            (34, ErrorKind::Unavailable, "stub, not a driver (cuInit returned 34)"),
            (100, ErrorKind::Unavailable, "[CUDA_ERROR_NO_DEVICE]"),
            (3, ErrorKind::Driver, "forked"),
            (802, ErrorKind::Driver, "fabric manager"),
            (803, ErrorKind::Driver, "does not match"),
            (804, ErrorKind::Driver, "forward-compatibility"),
            (807, ErrorKind::Driver, "MPS"),
            (221, ErrorKind::IncompatibleImage, "PTX compiler"),
            (222, ErrorKind::IncompatibleImage, "newer than the driver"),
        ] {
            INIT_STATUS.store(status, Relaxed);
            assert_fails(discover_release(12_090), kind, words);
        }
        // All after which `cuda.h` says that the process or the context cannot go on.
        for status in [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911] {
            INIT_STATUS.store(status, Relaxed);
            assert_fails(discover_release(12_090), ErrorKind::DeviceFault, "");
        }
    });
}

#[test]
fn a_compute_mode_that_shuts_the_process_out_is_named() {
    expect_with(&[("OFFRAMP_SIM_MODE", "prohibited")], Quiet, || {
        assert_fails(discover().open(0), ErrorKind::Driver, "compute mode is Prohibited");
    });
    expect_with(&[("OFFRAMP_SIM_MODE", "taken")], Quiet, || {
        assert_fails(discover().open(0), ErrorKind::Driver, "one process at a time");
    });
}

#[test]
fn mig_instances_have_ids_of_their_own() {
    let uids = || [0, 1].map(|index| discover().devices()[index].uid.clone());
    expect_with(&[("OFFRAMP_SIM_MODE", "mig")], Quiet, || {
        let [first, second] = uids();
        assert!(first != second && first.starts_with("MIG-"), "{first} {second}");
    });
    expect(Quiet, || assert_eq!(uids()[1], "GPU-63756461-2d73-7461-6e64-696e00000001"));
}

#[test]
fn a_group_that_is_too_deep_is_refused_at_once() {
    expect(Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        let (mut stream, arguments) = (gpu.context.stream().unwrap(), [gpu.allocate(4)]);
        let mut launch = Launch::new(&*gpu.kernel, &arguments, 1, 1);
        launch.threads = [1, 1, 65];
        // SAFETY: the argument is a word of the device.
        assert_fails(unsafe { stream.launch(&launch) }, ErrorKind::InvalidArgument, "1024, 64]");
        stream.synchronize().unwrap();
    });
}

#[test]
fn occupancy_is_known_before_the_first_launch_with_much_shared_memory() {
    expect(Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        assert_eq!(gpu.kernel.resident_groups(128, 100 << 10), Some(2 * 4));
        assert_eq!(gpu.kernel.resident_groups(128, 228 << 10), None);
    });
}

#[test]
fn pinned_memory_that_kernels_know_by_another_address_is_not_offered() {
    expect(Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        let offered = |flags| {
            let host = get(|address| cuMemHostAlloc(address, 64, flags));
            gpu.context.device().pinned_address(host as *const u8, 64) == Some(host)
        };
        assert!(offered(0) && !offered(WRITE_COMBINED));
    });
}

#[test]
fn a_range_stays_pinned_until_every_device_has_let_go() {
    expect(Quiet, || {
        let (cuda, mut bytes) = (discover(), [0u8; 64]);
        let [first, second] = [0, 1].map(|index| cuda.open(index).unwrap());
        let (whole, part) = (bytes.as_mut_ptr(), bytes.as_mut_ptr().wrapping_add(8));
        // SAFETY: the bytes outlive the pins, and no work uses them.
        unsafe {
            first.pin(whole, 32).unwrap();
            assert_fails(second.pin(part, 56), ErrorKind::InvalidArgument, "pinned already");
            assert_eq!(second.pin(part, 8).unwrap(), part as Address);
            assert_fails(second.pin(part, 56), ErrorKind::InvalidArgument, "partly pinned");
            first.unpin(whole).unwrap();
            drop(first);
            assert!(second.pinned_address(part, 8).is_some());
            second.unpin(part).unwrap();
        }
        assert_eq!(second.pinned_address(part, 8), None);
    });
}

#[test]
fn what_the_program_pinned_stays_pinned() {
    expect(Quiet, || {
        open(0);
        let (device, mut bytes) = (discover().open(0).unwrap(), [0u8; 64]);
        let host = bytes.as_mut_ptr();
        ok(cuMemHostRegister_v2(host as u64, 64, 0));
        // SAFETY: the bytes outlive the pin, and no work uses them.
        unsafe { device.pin(host, 64).and_then(|_| device.unpin(host)) }.unwrap();
        ok(cuMemHostUnregister(host as u64));
    });
}

#[test]
fn rows_go_one_by_one_if_the_driver_refuses_their_pitch() {
    expect(Quiet, || {
        let gpu = Gpu::open(&discover(), 0);
        let (mut stream, to, from) = (gpu.context.stream().unwrap(), allocate(6), allocate(4));
        let mut rect = Rect::new(to, from, 2);
        rect.repeat(Rows { count: 2, to_pitch: 3, from_pitch: 2 }).unwrap();
        // SAFETY: the rows lie within the two allocations.
        unsafe {
            stream.upload(&[Piece::new([1, 2, 3, 4].as_mut_ptr(), from, 4)]).unwrap();
            stream.copy_rect(Direction::Within, &rect).unwrap();
        }
        stream.synchronize().unwrap();
        assert_eq!(read::<u8>(to, 6), [1, 2, 0xA5, 3, 4, 0xA5]);
    });
}
