//! A simulated GPU with the test kernels loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, slice};

use offramp_core::hal::{Address, Backend, Kernel, Launch, MemoryKind, Module};
use offramp_core::image::Image;
use offramp_core::{Context, ErrorKind, Result, Settings, Stream};
use offramp_hal_amdgpu::Amdgpu;

use crate::{child, compile};

/// The simulator's counters at the end of a run.
pub(crate) type Counts = BTreeMap<String, u64>;

/// Cargo builds it beside the test, as a dependency.
fn simulator() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libhsa_sim.so");
    assert!(library.exists(), "cargo did not build {}", library.display());
    library
}

/// Runs `body` on the simulator once for each list of settings. In such a run it returns `None`.
pub(crate) fn simulate<S: AsRef<str>>(runs: &[S], body: impl FnOnce()) -> Option<Vec<Counts>> {
    if child::is_child() {
        body();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("image");
    let counts = folder.path().join("counts");
    fs::write(&image, compile::kernels("gfx90a", 5)).unwrap();
    let run = |settings: &S| {
        fs::write(&counts, "").unwrap();
        child::rerun(settings.as_ref(), |command| {
            command
                .env("LD_PRELOAD", simulator())
                .env("OFFRAMP_SIM_COUNTS", &counts)
                .env("IMAGE", &image);
        });
        let lines = fs::read_to_string(&counts).unwrap();
        let pairs = lines.lines().filter_map(|line| line.split_once(' '));
        pairs.map(|(name, count)| (name.into(), count.parse().unwrap())).collect()
    };
    Some(runs.iter().map(run).collect())
}

/// A number that the test gave this run.
pub(crate) fn env_number(name: &str) -> Option<u64> {
    env::var(name).ok().map(|number| number.parse().unwrap())
}

/// The test kernels, as a code object of version `VERSION`, or else 5.
pub(crate) fn image() -> Vec<u8> {
    match env_number("VERSION") {
        Some(version) => compile::kernels("gfx90a", version as u32),
        None => fs::read(env::var_os("IMAGE").unwrap()).unwrap(),
    }
}

pub(crate) fn open(index: usize) -> Result<Context> {
    let settings = Settings::from_env()?;
    Context::new(Amdgpu::discover(&settings)?.open(index)?, &settings)
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it succeeded");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub(crate) struct Fixture {
    pub(crate) module: Box<dyn Module>,
    pub(crate) context: Context,
    /// Eight words of pinned memory.
    pub(crate) shared: Address,
}

impl Fixture {
    pub(crate) fn start(index: usize) -> Result<Self> {
        let context = open(index)?;
        // SAFETY: the image is the test's own, and its constructors are sound.
        let module = unsafe { context.device().load(&Image::parse(&image())?) }?;
        let shared = context.device().allocate(MemoryKind::Pinned, 64)?;
        let fixture = Self { module, context, shared };
        (0..8).for_each(|index| fixture.set(index, 0));
        Ok(fixture)
    }

    pub(crate) fn new() -> Self {
        Self::start(0).unwrap()
    }

    pub(crate) fn kernel(&self, name: &str) -> Box<dyn Kernel> {
        self.module.kernel(name).unwrap()
    }

    pub(crate) fn stream(&self) -> Box<dyn Stream> {
        self.context.stream().unwrap()
    }

    fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: the fixture owns these words.
        unsafe { slice::from_raw_parts(self.shared as *const AtomicU64, 8) }
    }

    pub(crate) fn set(&self, index: usize, value: u64) {
        self.atomics()[index].store(value, Ordering::SeqCst);
    }

    pub(crate) fn words(&self) -> [u64; 8] {
        std::array::from_fn(|index| self.atomics()[index].load(Ordering::SeqCst))
    }

    pub(crate) fn run(&self, launch: &Launch<'_>) -> Result<[u64; 8]> {
        let mut stream = self.context.stream()?;
        // SAFETY: the simulator checks every access, and the launch ends before this returns.
        unsafe { stream.launch(launch) }?;
        stream.synchronize().map(|()| self.words())
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        // SAFETY: the tests drop their streams first.
        unsafe { self.context.device().free(MemoryKind::Pinned, self.shared, 64) }.unwrap();
    }
}

/// Launches one thread of a kernel that outlives the stream.
pub(crate) fn launch(
    stream: &mut dyn Stream,
    kernel: &dyn Kernel,
    arguments: &[u64],
) -> Result<()> {
    // SAFETY: the simulator checks every access, and that the kernel is still loaded.
    unsafe { stream.launch(&Launch::new(kernel, arguments, 1, 1)) }
}
