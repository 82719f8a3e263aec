//! The `OFFRAMP_SIM_*` settings, read once.

use std::path::PathBuf;
use std::sync::LazyLock;

use offramp_testing_support::start_up;

/// How many GPUs the simulated machine has.
pub(crate) const GPUS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Processor {
    Gfx90a,
    Gfx942,
}

impl Processor {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Gfx90a => "gfx90a",
            Self::Gfx942 => "gfx942",
        }
    }

    /// The rate of `s_memrealtime`.
    pub(crate) fn clock_hz(self) -> u64 {
        match self {
            Self::Gfx90a => 25_000_000,
            Self::Gfx942 => 100_000_000,
        }
    }
}

/// The ROCr release to imitate.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V5_2,
    V6_3,
    V7,
}

pub(crate) struct Config {
    pub(crate) processor: Processor,
    /// With XNACK, kernels reach ordinary host memory.
    pub(crate) xnack: bool,
    pub(crate) sramecc: bool,
    pub(crate) apu: bool,
    pub(crate) visible_gpus: usize,
    pub(crate) peers: bool,
    /// Without SDMA engines, kernels do every copy.
    pub(crate) sdma: bool,
    /// With shared virtual memory, the runtime keeps no record of locks.
    pub(crate) svm: bool,
    pub(crate) release: Release,
    pub(crate) compute_units: u32,
    /// A GPU that reports 32 still runs code that was built for 64, as RDNA does.
    pub(crate) reported_wave_size: u32,
    /// Bytes on each GPU.
    pub(crate) memory: u64,
    pub(crate) seed: u64,
    pub(crate) lazy_copies: bool,
    pub(crate) failing_call: Option<u64>,
    pub(crate) failing_copy: Option<u64>,
    pub(crate) counts_file: Option<PathBuf>,
}

pub(crate) static CONFIG: LazyLock<Config> = LazyLock::new(Config::from_environment);

impl Config {
    fn from_environment() -> Self {
        let apu = number("OFFRAMP_SIM_APU").is_some_and(|value| value != 0);
        let default_target = if apu { "gfx942" } else { "gfx90a" };
        // An `sm_` name is meant for the CUDA stand-in, which shares the variable.
        let target = text("OFFRAMP_SIM_ARCH").filter(|name| !name.starts_with("sm_"));
        let target = target.unwrap_or_else(|| default_target.into());
        let mut parts = target.split(':');
        let processor = match parts.next() {
            Some("gfx90a") => Processor::Gfx90a,
            Some("gfx942") => Processor::Gfx942,
            _ => violation!("OFFRAMP_SIM_ARCH={target}: the processor must be gfx90a or gfx942"),
        };
        let mut xnack = text("HSA_XNACK").map_or(apu, |value| value == "1");
        let mut sramecc = true;
        for feature in parts {
            match feature {
                "xnack+" | "xnack-" => xnack = feature.ends_with('+'),
                "sramecc+" | "sramecc-" => sramecc = feature.ends_with('+'),
                _ => violation!("OFFRAMP_SIM_ARCH={target}: use xnack or sramecc, with + or -"),
            }
        }
        let release = match text("OFFRAMP_SIM_ROCR").as_deref() {
            Some("5.2") => Release::V5_2,
            Some("6.3") | None => Release::V6_3,
            Some("7") => Release::V7,
            Some(other) => violation!("OFFRAMP_SIM_ROCR={other}: use 5.2, 6.3 or 7"),
        };
        if release == Release::V5_2 && processor == Processor::Gfx942 {
            violation!("OFFRAMP_SIM_ROCR=5.2 does not know gfx942: use 6.3 or 7");
        }
        Self {
            processor,
            xnack,
            sramecc,
            apu,
            visible_gpus: start_up::visible_gpus("ROCR_VISIBLE_DEVICES", GPUS),
            peers: number("OFFRAMP_SIM_PEERS") != Some(0),
            sdma: text("HSA_ENABLE_SDMA").as_deref() != Some("0"),
            svm: text("HSA_USE_SVM").as_deref() == Some("1"),
            release,
            compute_units: number("OFFRAMP_SIM_CUS").unwrap_or(4).clamp(1, 304) as u32,
            reported_wave_size: if number("OFFRAMP_SIM_WAVE") == Some(32) { 32 } else { 64 },
            memory: number("OFFRAMP_SIM_MEMORY").unwrap_or(4 << 30),
            seed: number("OFFRAMP_SIM_SEED").unwrap_or(1),
            lazy_copies: number("OFFRAMP_SIM_LAZY_COPIES").unwrap_or(0u64) != 0,
            failing_call: number("OFFRAMP_SIM_FAIL"),
            failing_copy: number("OFFRAMP_SIM_FAIL_COPY"),
            counts_file: std::env::var_os("OFFRAMP_SIM_COUNTS").map(PathBuf::from),
        }
    }
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A whole number, which may end in K, M or G.
fn number(name: &str) -> Option<u64> {
    let value = text(name)?;
    let (digits, scale) = [('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((value.strip_suffix(suffix)?, scale)))
        .unwrap_or((&value, 1));
    let parsed = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(scale));
    Some(parsed.unwrap_or_else(|| violation!("{name}={value}: expected a whole number")))
}
