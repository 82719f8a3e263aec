//! Names the processor that code was built for, and decides which devices can run that code.

use alloc::format;
use alloc::string::{String, ToString};
use core::fmt;

use crate::{Result, error};

/// A family of instruction sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(all(feature = "defmt", target_os = "none"), derive(defmt::Format))]
#[non_exhaustive]
pub enum Machine {
    /// x86-64 CPUs.
    X86_64,
    /// NVIDIA GPUs.
    Nvptx,
    /// AMD GPUs.
    Amdgcn,
    /// 64-bit Arm CPUs.
    Aarch64,
}

impl Machine {
    /// The CPU that the process runs on.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// Whether this is the CPU that the process runs on, and not a GPU.
    pub fn is_cpu(self) -> bool {
        self == Self::HOST
    }
}

/// The state of a mode of AMD GPUs, on which the code and the device must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// The code works either way, or the processor has no such mode.
    Any,
    /// Off.
    Off,
    /// On.
    On,
}

/// A processor and its modes: `x86_64`, `sm_90`, `gfx90a:xnack-`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Target {
    /// The family.
    pub machine: Machine,
    /// The processor, as `--offload-arch` names it.
    pub processor: String,
    /// Whether a memory access is retried after a page fault.
    pub xnack: Feature,
    /// Whether on-chip memory has error correction.
    pub sramecc: Feature,
    /// The code is PTX, which later generations can compile too.
    portable: bool,
}

/// The name of the process's own CPU, and its number in an ELF header.
const HOST_PROCESSOR: (&str, u16) = match Machine::HOST {
    Machine::Aarch64 => ("aarch64", 183),
    _ => ("x86_64", 62),
};

/// AMD processors by the low byte of an ELF header's flags.
#[rustfmt::skip]
const AMD_PROCESSORS: &[(u8, &str)] = &[
    (0x28, "gfx801"), (0x29, "gfx802"), (0x2a, "gfx803"), (0x2b, "gfx810"), (0x2c, "gfx900"),
    (0x2d, "gfx902"), (0x2e, "gfx904"), (0x2f, "gfx906"), (0x30, "gfx908"), (0x31, "gfx909"),
    (0x32, "gfx90c"), (0x33, "gfx1010"), (0x34, "gfx1011"), (0x35, "gfx1012"), (0x36, "gfx1030"),
    (0x37, "gfx1031"), (0x38, "gfx1032"), (0x39, "gfx1033"), (0x3c, "gfx805"), (0x3d, "gfx1035"),
    (0x3e, "gfx1034"), (0x3f, "gfx90a"), (0x40, "gfx940"), (0x41, "gfx1100"), (0x42, "gfx1013"),
    (0x43, "gfx1150"), (0x44, "gfx1103"), (0x45, "gfx1036"), (0x46, "gfx1101"), (0x47, "gfx1102"),
    (0x48, "gfx1200"), (0x49, "gfx1250"), (0x4a, "gfx1151"), (0x4b, "gfx941"), (0x4c, "gfx942"),
    (0x4e, "gfx1201"), (0x4f, "gfx950"), (0x51, "gfx9-generic"), (0x52, "gfx10-1-generic"),
    (0x53, "gfx10-3-generic"), (0x54, "gfx11-generic"), (0x55, "gfx1152"), (0x58, "gfx1153"),
    (0x59, "gfx12-generic"), (0x5a, "gfx1251"), (0x5f, "gfx9-4-generic"),
];

/// The processors that run each generic AMD target.
const AMD_GENERICS: &[(&str, &[&str])] = &[
    ("gfx9-generic", &["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
    ("gfx9-4-generic", &["gfx940", "gfx941", "gfx942", "gfx950"]),
    ("gfx10-1-generic", &["gfx101"]),
    ("gfx10-3-generic", &["gfx103"]),
    ("gfx11-generic", &["gfx110", "gfx115"]),
    ("gfx12-generic", &["gfx120"]),
];

impl Target {
    /// The `e_machine` of an ELF file for [`Target::host`].
    #[doc(hidden)]
    pub const HOST_ELF_MACHINE: u16 = HOST_PROCESSOR.1;

    /// The CPU that the process runs on.
    pub fn host() -> Self {
        Self::new(Machine::HOST, HOST_PROCESSOR.0)
    }

    /// A target that leaves both AMD modes open.
    pub fn new(machine: Machine, processor: impl Into<String>) -> Self {
        let xnack = Feature::Any;
        let sramecc = Feature::Any;
        Self { machine, processor: processor.into(), xnack, sramecc, portable: false }
    }

    /// Reads an AMD target id such as `amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-`.
    #[doc(hidden)]
    pub fn from_amd_id(id: &str) -> Self {
        let mut parts = id.split_once("--").map_or(id, |(_, rest)| rest).split(':');
        let mut target = Self::new(Machine::Amdgcn, parts.next().unwrap_or_default());
        for part in parts {
            match part {
                "xnack+" => target.xnack = Feature::On,
                "xnack-" => target.xnack = Feature::Off,
                "sramecc+" => target.sramecc = Feature::On,
                "sramecc-" => target.sramecc = Feature::Off,
                _ => {}
            }
        }
        target
    }

    /// Reads the target from the `e_machine`, ABI version and `e_flags` of an ELF header.
    pub(super) fn of_elf(machine: u64, abi_version: u8, flags: u32) -> Result<Self> {
        let [low, high, ..] = flags.to_le_bytes();
        match machine {
            _ if machine == Self::HOST_ELF_MACHINE.into() => Ok(Self::host()),
            190 => {
                let number = if abi_version >= 8 { high } else { low };
                Ok(Self::new(Machine::Nvptx, format!("sm_{number}")))
            }
            224 => {
                let feature = |bits: u8| match bits & 3 {
                    2 => Feature::Off,
                    3 => Feature::On,
                    _ => Feature::Any,
                };
                let processor = match AMD_PROCESSORS.iter().find(|(code, _)| *code == low) {
                    Some((_, name)) => name.to_string(),
                    None => format!("an unknown AMD processor ({low:#x})"),
                };
                let xnack = feature(high);
                let sramecc = feature(high >> 2);
                Ok(Self { xnack, sramecc, ..Self::new(Machine::Amdgcn, processor) })
            }
            _ => Err(error!(
                Unsupported,
                "the device image is for ELF machine {machine}; offramp runs {}, nvptx64 and \
                 amdgcn images",
                HOST_PROCESSOR.0
            )),
        }
    }

    /// Reads the target from the `.target` directive of PTX text.
    pub(super) fn of_ptx(bytes: &[u8]) -> Option<Self> {
        let mut words = core::str::from_utf8(bytes)
            .ok()?
            .lines()
            .flat_map(|line| line.split("//").next())
            .flat_map(|line| line.split([' ', '\t', ',']))
            .filter(|word| !word.is_empty());
        words.find(|&word| word == ".target")?;
        let processor = words.next().filter(|word| word.starts_with("sm_"))?;
        // A suffix, as in sm_90a, ties the code to one generation.
        let portable = processor.ends_with(|last: char| last.is_ascii_digit());
        Some(Self { portable, ..Self::new(Machine::Nvptx, processor) })
    }

    /// Whether a device of this target runs code built for `code`.
    pub fn runs(&self, code: &Self) -> bool {
        let agrees = |device, code| code == Feature::Any || code == device;
        self.machine == code.machine
            && agrees(self.xnack, code.xnack)
            && agrees(self.sramecc, code.sramecc)
            && (self.processor == code.processor || self.runs_other_processor(code))
    }

    /// Ranks code that this device [runs](Self::runs), in the order that
    /// [`best_image`](crate::hal::check::best_image) describes. The greatest is best.
    pub(crate) fn suitability(&self, code: &Self) -> impl Ord + use<> {
        let modes = [code.xnack, code.sramecc].iter().filter(|&&it| it != Feature::Any).count();
        (self.processor == code.processor, code.sm_number(), !code.portable, modes)
    }

    /// Whether this device runs code for a different processor. On NVIDIA that is older PTX, or an
    /// older cubin of the same major version. On AMD it is code for the family's generic target.
    fn runs_other_processor(&self, code: &Self) -> bool {
        match (self.sm_number(), code.sm_number()) {
            (Some(ours), Some(its)) => its <= ours && (code.portable || its / 10 == ours / 10),
            _ => AMD_GENERICS.iter().any(|(generic, members)| {
                *generic == code.processor
                    && members.iter().any(|member| self.processor.starts_with(member))
            }),
        }
    }

    fn sm_number(&self) -> Option<u32> {
        self.processor.strip_prefix("sm_")?.trim_end_matches(char::is_alphabetic).parse().ok()
    }

    /// The clang flag that builds for this target.
    pub fn build_flag(&self) -> String {
        match self.machine {
            Machine::X86_64 => "-fopenmp-targets=x86_64-pc-linux-gnu".into(),
            Machine::Aarch64 => "-fopenmp-targets=aarch64-unknown-linux-gnu".into(),
            Machine::Nvptx | Machine::Amdgcn => format!("--offload-arch={}", self.processor),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.processor)?;
        for (name, feature) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            match feature {
                Feature::Any => {}
                Feature::Off => write!(f, ":{name}-")?,
                Feature::On => write!(f, ":{name}+")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cubin_needs_the_same_generation_and_ptx_any_later_one() {
        let device = Target::new(Machine::Nvptx, "sm_86");
        let cubin = |number: u32| Target::of_elf(190, 7, 0x0050_0500 | number).unwrap();
        assert!(device.runs(&cubin(80)) && device.runs(&cubin(86)));
        assert!(!device.runs(&cubin(89)) && !device.runs(&cubin(75)));
        let ptx = |name| Target::of_ptx(format!(".version 7.0\n.target {name}\n").as_bytes());
        assert!(device.runs(&ptx("sm_70").unwrap()) && !device.runs(&ptx("sm_90").unwrap()));
        assert!(!Target::new(Machine::Nvptx, "sm_100").runs(&ptx("sm_90a").unwrap()));
        assert_eq!(Target::of_elf(190, 8, 0x0600_6402).unwrap().processor, "sm_100");
    }

    #[test]
    fn only_this_cpus_images_are_accepted() {
        let (own, other) = if cfg!(target_arch = "aarch64") { (183, 62) } else { (62, 183) };
        assert_eq!(Target::of_elf(own, 0, 0).unwrap().processor, std::env::consts::ARCH);
        let refusal = Target::of_elf(other, 0, 0).unwrap_err().to_string();
        assert!(refusal.contains(&format!("runs {},", std::env::consts::ARCH)), "{refusal}");
    }

    #[test]
    fn amd_modes_must_agree_unless_the_code_takes_any() {
        let device = Target::from_amd_id("amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-");
        let code = |flags| Target::of_elf(224, 3, flags).unwrap();
        assert!(device.runs(&code(0x54c)) && device.runs(&code(0xe4c)));
        assert!(!device.runs(&code(0x74c)) && !device.runs(&code(0x94c)));
        assert!(device.runs(&code(0x55f)) && !device.runs(&code(0x53f)));
        assert_eq!(device.to_string(), "gfx942:sramecc+:xnack-");
    }
}
