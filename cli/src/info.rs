//! `offramp info`: the devices of this machine, and the settings in force.

use std::io::{self, Write};

use anyhow::Result;
use offramp_core::Settings;
use offramp_core::hal::{self, DeviceInfo};
use offramp_omp::rpc_layout;
use offramp_rpc::Generation;
use serde::Serialize;

use crate::report::{Report, size};

/// The back end whose devices are the CPU.
const HOST: &str = "host";
/// How the names of the settings begin that only one back end reads.
const VENDOR_SETTINGS: [(&str, &str); 3] =
    [("cuda", "OFFRAMP_CUDA_"), ("amdgpu", "LIBOMPTARGET_AMDGPU_"), ("amdgpu", "OMPX_APU_")];

#[derive(Serialize)]
pub(crate) struct Info {
    version: &'static str,
    backends: Vec<Backend>,
    settings: Vec<Setting>,
    /// The text leaves nothing out. The JSON never does.
    #[serde(skip)]
    shows_all: bool,
}

#[derive(Serialize)]
struct Backend {
    name: &'static str,
    devices: Vec<Device>,
    /// Why there are no devices, if there are none.
    reason: Option<String>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    uid: String,
    arch: String,
    build_flag: String,
    memory_bytes: u64,
    unified_memory: bool,
    compute_units: u32,
    waves_per_unit: u32,
    wave_size: u32,
    max_threads: u32,
    max_teams: [u32; 3],
    max_shared_bytes: u32,
    rpc: Option<Rpc>,
}

/// The ports that an image gets if it calls the host through `offramp/rpc.h`.
#[derive(Serialize)]
struct Rpc {
    ports: u32,
    buffer_bytes: usize,
    /// The most waves that a launch may have with LLVM 19's or 22's RPC client. It is `None` if
    /// that client has a port for every wave that the device can hold.
    llvm_wave_limit: Option<u32>,
}

#[derive(Serialize)]
struct Setting {
    variable: &'static str,
    value: String,
    is_default: bool,
    meaning: &'static str,
}

impl Info {
    pub(crate) fn collect(shows_all: bool) -> Result<Self> {
        let settings = Settings::from_env()?;
        let device = |info: &DeviceInfo| Device::new(info, &settings);
        let backend = |(name, found): (_, offramp_core::Result<Box<dyn hal::Backend>>)| Backend {
            name,
            devices: found.iter().flat_map(|it| it.devices()).map(device).collect(),
            reason: found.err().map(|error| error.to_string()),
        };
        let described = settings.describe().into_iter().zip(Settings::default().describe());
        Ok(Self {
            version: env!("CARGO_PKG_VERSION"),
            backends: offramp_omp_abi::backends(&settings).into_iter().map(backend).collect(),
            settings: described
                .map(|(setting, default)| Setting {
                    variable: setting.variable,
                    is_default: setting.value == default.value,
                    value: setting.value,
                    meaning: setting.meaning,
                })
                .collect(),
            shows_all,
        })
    }

    /// Whether the setting is at its default, and is for a kind of GPU that is not here.
    fn is_for_absent_gpu(&self, setting: &Setting) -> bool {
        let is_absent =
            |name| self.backends.iter().any(|it| it.name == name && it.devices.is_empty());
        let mut vendors = VENDOR_SETTINGS.into_iter();
        setting.is_default
            && vendors.any(|(name, prefix)| setting.variable.starts_with(prefix) && is_absent(name))
    }
}

impl Device {
    fn new(info: &DeviceInfo, settings: &Settings) -> Self {
        let layout = |generation| rpc_layout(generation, info, settings).ok();
        let llvm = layout(Generation::Llvm22).filter(|it| it.bounds_launches());
        let rpc = layout(Generation::Offramp).map(|ours| Rpc {
            ports: ours.ports(),
            buffer_bytes: ours.buffer_bytes(),
            llvm_wave_limit: llvm.map(|it| it.ports() / settings.rpc_ports_per_wave),
        });
        Self {
            name: info.name.clone(),
            uid: info.uid.clone(),
            arch: info.target.to_string(),
            build_flag: info.target.build_flag(),
            memory_bytes: info.memory_bytes,
            unified_memory: info.unified_memory,
            compute_units: info.compute_units,
            waves_per_unit: info.waves_per_unit,
            wave_size: info.wave_size,
            max_threads: info.max_threads,
            max_teams: info.max_groups,
            max_shared_bytes: info.max_shared_bytes,
            rpc,
        }
    }

    fn write_text(&self, index: usize, out: &mut dyn Write) -> io::Result<()> {
        let Self { compute_units, waves_per_unit, wave_size, max_threads, .. } = self;
        let [x, y, z] = self.max_teams;
        let unified = if self.unified_memory { "reaches" } else { "cannot reach" };
        let shared = size(self.max_shared_bytes.into());
        writeln!(out, "  {index}: {} ({}), {}", self.name, self.arch, self.uid)?;
        writeln!(out, "     build with  {}", self.build_flag)?;
        writeln!(
            out,
            "     memory      {}; {unified} ordinary host memory",
            size(self.memory_bytes)
        )?;
        writeln!(
            out,
            "     units       {compute_units}, each {waves_per_unit} waves of {wave_size}"
        )?;
        writeln!(
            out,
            "     limits      {x} x {y} x {z} teams, {max_threads} threads, {shared} shared"
        )?;
        if let Some(Rpc { ports, buffer_bytes, llvm_wave_limit }) = self.rpc {
            writeln!(out, "     RPC         {ports} ports in {}", size(buffer_bytes as u64))?;
            if let Some(waves) = llvm_wave_limit {
                writeln!(out, "                 with LLVM's GPU libc, {waves} waves a launch")?;
            }
        }
        Ok(())
    }
}

impl Backend {
    fn write_text(&self, shows_all: bool, out: &mut dyn Write) -> io::Result<()> {
        let Self { name, devices, reason } = self;
        match (reason, &devices[..]) {
            (Some(reason), _) => writeln!(out, "{name}: no devices: {reason}"),
            // The host's devices are all alike.
            (None, [first, ..]) if *name == HOST && !shows_all => {
                let count = devices.len();
                let plural = if count == 1 { "" } else { "s" };
                let flag = &first.build_flag;
                writeln!(out, "{name}: the CPU as {count} device{plural}; build with {flag}")
            }
            (None, _) => {
                writeln!(out, "{name}:")?;
                devices.iter().enumerate().try_for_each(|(index, it)| it.write_text(index, out))
            }
        }
    }
}

impl Report for Info {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "offramp {}\n", self.version)?;
        let mut backends = Vec::from_iter(&self.backends);
        backends.sort_by_key(|it| (it.name == HOST, it.devices.is_empty()));
        backends.iter().try_for_each(|it| it.write_text(self.shows_all, out))?;

        writeln!(out, "\nSettings (* is not the default; --json has the meanings):")?;
        let (hidden, shown): (Vec<_>, Vec<_>) =
            self.settings.iter().partition(|it| !self.shows_all && self.is_for_absent_gpu(it));
        for Setting { variable, value, is_default, .. } in shown {
            writeln!(out, "{} {variable}={value}", if *is_default { ' ' } else { '*' })?;
        }
        if !hidden.is_empty() {
            writeln!(out, "--all adds {} more, for kinds of GPU that are not here.", hidden.len())?;
        }
        Ok(())
    }
}
