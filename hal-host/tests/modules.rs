//! Loading and unloading, on shared objects that `cc` builds.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs};

use offramp_core::hal::{Backend, Kernel, Launch, MemoryKind, Module};
use offramp_core::image::Image;
use offramp_core::{Context, ErrorKind, Result, Settings};
use offramp_hal_host::{Host, Placement, Workers};

const COUNTER: &str = "
    long counter, *destructor_calls;
    __attribute__((constructor)) static void construct(void) { counter = 41; }
    __attribute__((destructor)) static void destroy(void) {
        if (destructor_calls) ++*destructor_calls;
    }
    void bump(long *where) { counter++; destructor_calls = where; }
    void leave(void (*callback)(void)) { callback(); }";

fn compile(name: &str, source: &str, flags: &[&str]) -> Vec<u8> {
    let path = format!("{}/{name}-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-shared", "-fPIC", "-xc", "-", "-o", &path]).args(flags);
    let mut cc = cc.stdin(Stdio::piped()).spawn().unwrap();
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(cc.wait().unwrap().success());
    let bytes = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();
    bytes
}

fn host() -> Host {
    Host::discover(&Settings::default()).unwrap()
}

fn open(host: &Host) -> Context {
    Context::new(host.open(0).unwrap(), &Settings::default()).unwrap()
}

fn load(context: &Context, bytes: &[u8]) -> Result<Box<dyn Module>> {
    // SAFETY: the image is the test's own, and its constructors are sound.
    unsafe { context.device().load(&Image::parse(bytes)?) }
}

fn launch(context: &Context, kernel: &dyn Kernel, argument: u64) {
    // SAFETY: each kernel here takes one pointer, which its test keeps alive.
    unsafe { context.stream().unwrap().launch(&Launch::new(kernel, &[argument], 1, 1)) }.unwrap();
}

/// Loads the counter, bumps it and unloads it: it must start fresh and be destroyed once.
fn load_run_and_unload(context: &Context, bytes: &[u8]) {
    let module = load(context, bytes).unwrap();
    let destructor_calls = AtomicU64::new(0);
    launch(context, &*module.kernel("bump").unwrap(), destructor_calls.as_ptr() as u64);
    // SAFETY: the variable is a `long` of a loaded module.
    assert_eq!(unsafe { *(module.global("counter").unwrap().address as *const u64) }, 42);
    drop(module);
    assert_eq!(destructor_calls.load(Ordering::Relaxed), 1);
}

#[test]
fn a_thousand_rounds_leave_no_file_and_no_mapping() {
    if !is_alone() {
        return;
    }
    let context = open(&host());
    let bytes = compile("rounds", COUNTER, &[]);
    let mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains("offramp-image");
    let files = || fs::read_dir("/proc/self/fd").unwrap().count();
    let module = load(&context, &bytes).unwrap();
    let before = files();
    assert!(mapped());
    drop(module);
    (0..1000).for_each(|_| load_run_and_unload(&context, &bytes));
    assert!(!mapped() && files() == before - 1);
}

#[test]
fn a_reload_is_fresh_though_the_loader_keeps_the_old_object() {
    let context = open(&host());
    let bytes = compile("kept", COUNTER, &["-Wl,-z,nodelete"]);
    (0..5).for_each(|_| load_run_and_unload(&context, &bytes));
}

/// Whether this test has the process to itself. If not, it is run in a child, which must succeed.
fn is_alone() -> bool {
    if env::var_os("IN_CHILD").is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(["--exact", &test]).env("IN_CHILD", "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{output:?}");
    false
}

/// Sends every kernel that it is asked about to a worker, and counts them.
struct AlwaysOnWorker(Arc<AtomicU64>);

// SAFETY: `Workers::run` calls the kernel once, or fails without calling it.
unsafe impl Placement for AlwaysOnWorker {
    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        workers.run(kernel)
    }
}

extern "C" fn nothing() {}

#[test]
fn only_kernels_that_can_leave_their_image_are_placed() {
    let placed = Arc::new(AtomicU64::new(0));
    let context = open(&host().with_placement(AlwaysOnWorker(Arc::clone(&placed))));
    let source = "
        int getpid(void);
        void stay(long *x) { ++*x; }
        void call(long *x) { *x = getpid(); }
        void jump(void (*callback)(void)) { callback(); }";
    let module = load(&context, &compile("placed", source, &[])).unwrap();
    let word = AtomicU64::new(0);
    let x = word.as_ptr() as u64;
    let callback = nothing as *const () as u64;
    for (name, argument, total) in [("stay", x, 0), ("call", x, 1), ("jump", callback, 2)] {
        launch(&context, &*module.kernel(name).unwrap(), argument);
        assert_eq!(placed.load(Ordering::Relaxed), total, "{name}");
    }
    assert_eq!(word.into_inner(), u64::from(std::process::id()));
}

#[test]
fn modules_and_workers_start_inside_dlopen_and_dlclose() {
    static ROUNDS: AtomicU64 = AtomicU64::new(0);
    extern "C" fn work() {
        let context = open(&host().with_placement(AlwaysOnWorker(Arc::default())));
        let bytes = compile("inner", COUNTER, &[]);
        (0..3).for_each(|_| load_run_and_unload(&context, &bytes));
        let leave = load(&context, &bytes).unwrap().kernel("leave").unwrap();
        launch(&context, &*leave, nothing as *const () as u64);
        ROUNDS.fetch_add(1, Ordering::Relaxed);
    }
    if !is_alone() {
        return;
    }
    let source = format!(
        "__attribute__((constructor, destructor)) static void both(void) {{
             ((void (*)(void)){:p})();
         }}",
        work as *const ()
    );
    let path = format!("{}/outer-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    fs::write(&path, compile("outer", &source, &[])).unwrap();
    let name = std::ffi::CString::new(path.as_str()).unwrap();
    // SAFETY: the library only calls `work`.
    unsafe { libc::dlclose(libc::dlopen(name.as_ptr(), libc::RTLD_NOW)) };
    fs::remove_file(path).unwrap();
    assert_eq!(ROUNDS.load(Ordering::Relaxed), 2);
}

#[test]
fn exit_does_not_destroy_a_module_that_is_still_in_use() {
    if is_alone() {
        let source =
            "void _exit(int); __attribute__((destructor)) void destroy(void) { _exit(3); }";
        std::mem::forget(load(&open(&host()), &compile("exit", source, &[])).unwrap());
    }
}

#[test]
fn an_undefined_symbol_is_named() {
    let bytes = compile("undefined", "void absent(void); void f(void) { absent(); }", &[]);
    let error = load(&open(&host()), &bytes).err().unwrap();
    assert!(error.kind() == ErrorKind::InvalidImage && error.to_string().contains("absent"));
}

#[test]
fn large_blocks_are_unmapped_to_the_last_page() {
    if !is_alone() {
        return;
    }
    let device = host().open(0).unwrap();
    for size in (0..40).map(|step| (4 << 20) + step * 1000) {
        let address = device.allocate(MemoryKind::Device, size).unwrap();
        let ends = [address, address + size as u64 - 1].map(|at| (at & !4095) as *mut libc::c_void);
        // SAFETY: `msync` only fails on a page that is not mapped, and the block is unused.
        unsafe {
            let mapped = || ends.map(|page| libc::msync(page, 1, libc::MS_ASYNC) == 0);
            assert_eq!(mapped(), [true; 2]);
            device.free(MemoryKind::Device, address, size).unwrap();
            assert_eq!(mapped(), [false; 2]);
        }
    }
}
