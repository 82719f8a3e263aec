//! The `OFFRAMP_SIM_*` variables, and the fixed traits of the simulated GPU.

use std::path::PathBuf;
use std::sync::LazyLock;

use offramp_testing_support::start_up;

use crate::status::abort;

pub(crate) const MAX_DEVICES: usize = 16;
pub(crate) const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
pub(crate) const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
pub(crate) const MAX_BLOCK_THREADS: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(crate) const SHARED_PER_BLOCK: u32 = 48 << 10;
pub(crate) const SHARED_PER_BLOCK_OPT_IN: u32 = 227 << 10;
pub(crate) const MAX_STACK: usize = 512 << 10;
pub(crate) const MAX_PITCH: usize = i32::MAX as usize;

/// How the GPUs are shared out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Default,
    /// The devices are instances of one GPU.
    Mig,
    Prohibited,
    /// Exclusive to one process, and free.
    Exclusive,
    /// Exclusive to one process, and another has it.
    Taken,
}

pub(crate) struct Settings {
    pub(crate) devices: usize,
    /// The compute capability, as in `sm_90`.
    pub(crate) arch: u32,
    /// Bytes of memory on each device.
    pub(crate) memory: u64,
    pub(crate) mode: Mode,
    /// The GPUs have an H100's multiprocessors, and hand out memory in its units.
    pub(crate) is_h100: bool,
    /// Each kernel is loaded when it is first looked up.
    pub(crate) loads_lazily: bool,
    pub(crate) seed: u64,
    /// The longest that an operation is held back, in microseconds.
    pub(crate) delay: u64,
    /// Which fallible call fails, counting from 1.
    pub(crate) fail: Option<u64>,
    pub(crate) counts: Option<PathBuf>,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let number = |name| read(name, "a whole number", |text| text.parse::<u64>().ok());
    let devices = |text: &str| text.parse().ok().filter(|&count| count <= MAX_DEVICES);
    // The variable is shared with the simulated AMD GPU, whose names leave this one as it is.
    let arch = |text: &str| if text.starts_with("gfx") { Some(90) } else { parse_arch(text) };
    let devices = read("OFFRAMP_SIM_DEVICES", "a number from 0 to 16", devices).unwrap_or(2);
    Settings {
        devices: start_up::visible_gpus("CUDA_VISIBLE_DEVICES", devices),
        arch: read("OFFRAMP_SIM_ARCH", "a name such as sm_80", arch).unwrap_or(90),
        memory: read("OFFRAMP_SIM_MEMORY", "a size such as 64M", parse_size).unwrap_or(2 << 30),
        mode: read("OFFRAMP_SIM_MODE", "mig, exclusive, prohibited or taken", parse_mode)
            .unwrap_or(Mode::Default),
        is_h100: read("OFFRAMP_SIM_SHAPE", "h100", |text| (text == "h100").then_some(())).is_some(),
        loads_lazily: std::env::var_os("CUDA_MODULE_LOADING").is_none_or(|mode| mode != "EAGER"),
        seed: number("OFFRAMP_SIM_SEED").unwrap_or(0),
        delay: number("OFFRAMP_SIM_DELAY").unwrap_or(500),
        fail: number("OFFRAMP_SIM_FAIL"),
        counts: std::env::var_os("OFFRAMP_SIM_COUNTS")
            .filter(|path| !path.is_empty())
            .map(Into::into),
    }
});

pub(crate) fn multiprocessors() -> u32 {
    if SETTINGS.is_h100 { 132 } else { 4 }
}

fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase();
    let refuse = || abort(format_args!("{name} is `{text}`; set it to {expected}"));
    (!text.is_empty()).then(|| parse(&text).unwrap_or_else(refuse))
}

/// The number in `sm_90` or `sm_90a`.
pub(crate) fn parse_arch(name: &str) -> Option<u32> {
    name.strip_prefix("sm_")?.trim_end_matches(['a', 'f']).parse().ok()
}

fn parse_mode(text: &str) -> Option<Mode> {
    match text {
        "mig" => Some(Mode::Mig),
        "prohibited" => Some(Mode::Prohibited),
        "exclusive" => Some(Mode::Exclusive),
        "taken" => Some(Mode::Taken),
        _ => None,
    }
}

fn parse_size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[digits.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    digits.trim_end().parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// How many blocks of `threads` threads fit on one multiprocessor.
pub(crate) fn resident_blocks(threads: u32) -> u32 {
    (THREADS_PER_MULTIPROCESSOR / threads.max(1).next_multiple_of(32))
        .min(BLOCKS_PER_MULTIPROCESSOR)
}
