//! Every setting, with its type, default and environment variable, in one table.

mod forms;

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use bitflags::bitflags;

use crate::Result;
use crate::platform::{self, Level};

bitflags! {
    /// The back ends that may be used.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Backends: u32 {
        /// NVIDIA GPUs.
        const CUDA = 1;
        /// AMD GPUs.
        const AMDGPU = 2;
        /// The CPU.
        const HOST = 4;
    }

    /// What `LIBOMPTARGET_INFO` prints.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Info: u32 {
        /// Each construct's arguments.
        const ARGUMENTS = 0x1;
        /// Data that was found already mapped.
        const EXISTING = 0x2;
        /// The mapping table, after each kernel and on a failure.
        const TABLE = 0x4;
        /// Mappings made and removed.
        const CHANGES = 0x8;
        /// Launches and their geometry.
        const LAUNCHES = 0x10;
        /// Copies.
        const COPIES = 0x20;
    }
}

/// When the driver and the GPU may start before the program needs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EarlyStart {
    /// When the functions that the program imports show that this is safe.
    Auto,
    /// Before `main`, whatever the program imports.
    On,
    /// Never.
    Off,
}

/// One setting and its current value, for showing to a user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The environment variable.
    pub variable: &'static str,
    /// The value in force.
    pub value: String,
    /// What it means.
    pub meaning: &'static str,
}

macro_rules! settings {
    ($(#[doc = $doc:literal] $field:ident: $ty:ty as $form:ident = $default:expr, $name:literal;)*) => {
        /// The settings in force. Each field's variable is named in its description.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $(#[doc = $doc] #[doc = concat!("\n\n`", $name, "`")] pub $field: $ty,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        const VARIABLES: &[&str] = &[$($name),*];

        impl Settings {
            /// Sets `variable` from text. Empty text changes nothing. Returns whether the variable
            /// is one of the settings.
            pub fn set(&mut self, variable: &str, text: &str) -> Result<bool> {
                match variable {
                    $($name => forms::$form.assign(&mut self.$field, variable, text)?,)*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// Every setting with its value.
            pub fn describe(&self) -> Vec<Description> {
                Vec::from([$(Description {
                    variable: $name,
                    value: forms::$form.describe(self.$field.clone()),
                    meaning: $doc.trim(),
                }),*])
            }
        }
    };
}

// Each line gives a field, its type, the form of its text, its default and its variable.
settings! {
    /// The back ends that may be used: a list out of cuda, amdgpu and host.
    backends: Backends as BACKENDS = Backends::all(), "OFFRAMP_BACKENDS";
    /// How many devices the CPU appears as.
    host_devices: u32 as DEVICE_COUNT = 4, "OFFRAMP_HOST_DEVICES";
    /// This process's rank on its node; its default device is the rank modulo the device count.
    local_rank: Option<u32> as COUNT = None, "OFFRAMP_LOCAL_RANK";
    /// Start the GPU while the program begins: on, off, or auto for where that is known to be safe.
    early_start: EarlyStart as EARLY_START = EarlyStart::Auto, "OFFRAMP_EARLY_START";
    /// The most bytes of unused device memory kept for reuse; unset is 1/16 of the device, 0 is no pool.
    pool_limit: Option<usize> as POOL_SIZE = None, "OFFRAMP_POOL_LIMIT";
    /// Bytes of pinned memory for staging copies, per device.
    staging_limit: usize as MEMORY_LIMIT = 96 << 20, "OFFRAMP_STAGING_LIMIT";
    /// The most threads that share one large copy.
    copy_threads: u32 as POSITIVE = 16, "OFFRAMP_COPY_THREADS";
    /// Microseconds that a wait polls before it sleeps.
    spin_microseconds: u32 as COUNT_OR_OFF = 2000, "OFFRAMP_SPIN_MICROSECONDS";
    /// Operations that a stream holds before it grows.
    stream_depth: u32 as POSITIVE = 32, "OFFRAMP_STREAM_DEPTH";
    /// Replay kernels that are launched often as CUDA graphs.
    cuda_graphs: bool as SWITCH = true, "OFFRAMP_CUDA_GRAPHS";
    /// Queue a `nowait` region while the one that it depends on is still running.
    chain_regions: bool as SWITCH = true, "OFFRAMP_CHAIN_REGIONS";
    /// RPC ports for each resident wave, for clients whose lanes hold several at once.
    rpc_ports_per_wave: u32 as POSITIVE = 1, "OFFRAMP_RPC_PORTS_PER_WAVE";
    /// Run launches that have more waves than their image has RPC ports, and risk deadlock.
    rpc_oversubscribe: bool as SWITCH = false, "OFFRAMP_RPC_OVERSUBSCRIBE";
    /// Declares that no strided update has a step in a dimension other than its last.
    strided_outer_unit_steps: bool as SWITCH = false, "OFFRAMP_STRIDED_NO_OUTER_STEP";
    /// Report mistakes in the program's mapping of data, and fail its exit if one is certain.
    check: bool as SWITCH = false, "OFFRAMP_CHECK";
    /// Check, and also write the findings to this file as JSON.
    check_json: Option<String> as TEXT = None, "OFFRAMP_CHECK_JSON";
    /// Check only some of a construct's repeats, and sample large arrays, if all would take long.
    check_sampling: bool as SWITCH = true, "OFFRAMP_CHECK_SAMPLING";
    /// At exit, print where the time went, and what was wasted.
    profile: bool as SWITCH = false, "OFFRAMP_PROFILE";
    /// A file to write that report to, in place of standard error.
    profile_file: Option<String> as TEXT = None, "OFFRAMP_PROFILE_FILE";
    /// A file to write that report to as JSON.
    profile_json: Option<String> as TEXT = None, "OFFRAMP_PROFILE_JSON";
    /// Time only a sample of the short kernels and copies that are frequent.
    profile_sampling: bool as SWITCH = true, "OFFRAMP_PROFILE_SAMPLING";
    /// A file to write a timeline to, in the format that Perfetto opens.
    trace: Option<String> as TEXT = None, "LIBOMPTARGET_PROFILE";
    /// Bytes at which a timeline's file ends.
    trace_limit: u64 as FILE_LIMIT = 1 << 30, "OFFRAMP_TRACE_LIMIT";
    /// Names a run: processes with the same name never overwrite each other's profiles or timelines.
    trace_run: Option<String> as TEXT = None, "OFFRAMP_TRACE_RUN";
    /// The most teams in a launch that has no `num_teams` clause; 0 is no limit.
    num_teams: Option<u32> as COUNT_OR_OFF = None, "OMP_NUM_TEAMS";
    /// The most threads in a team that has no `thread_limit` clause; 0 is no limit.
    teams_thread_limit: Option<u32> as COUNT_OR_OFF = None, "OMP_TEAMS_THREAD_LIMIT";
    /// Bits for what to print: 1 arguments, 2 hits, 4 the table, 8 changes, 16 launches, 32 copies.
    info: Info as INFO = Info::empty(), "LIBOMPTARGET_INFO";
    /// Bytes above which allocations bypass the pool; unset pools every size, 0 is no pool.
    pool_threshold: Option<usize> as POOL_SIZE = None, "LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD";
    /// Bytes of stack for each device thread; unset is the device's own.
    stack_size: Option<usize> as BYTES = None, "LIBOMPTARGET_STACK_SIZE";
    /// Bytes of heap for `malloc` on the device; unset is the device's own.
    heap_size: Option<usize> as BYTES = None, "LIBOMPTARGET_HEAP_SIZE";
    /// Bytes of dynamic shared memory that every team gets at least.
    shared_memory_size: u32 as SMALL_BYTES = 0, "LIBOMPTARGET_SHARED_MEMORY_SIZE";
    /// Debug bits for the device runtime.
    device_rtl_debug: u32 as BITS = 0, "LIBOMPTARGET_DEVICE_RTL_DEBUG";
    /// Streams to make when a device starts.
    initial_streams: u32 as SMALL_COUNT = 1, "LIBOMPTARGET_NUM_INITIAL_STREAMS";
    /// Events to make when a device starts.
    initial_events: u32 as SMALL_COUNT = 1, "LIBOMPTARGET_NUM_INITIAL_EVENTS";
    /// The fewest threads that a team shrinks to when a loop is short.
    min_threads_for_low_trip_count: u32 as POSITIVE = 32, "LIBOMPTARGET_MIN_THREADS_FOR_LOW_TRIP_COUNT";
    /// Let each team take several chunks of a long loop.
    reuse_blocks: bool as SWITCH = true, "LIBOMPTARGET_REUSE_BLOCKS_FOR_HIGH_TRIP_COUNT";
    /// Attach pointers even when neither they nor their targets are newly mapped.
    attach_always: bool as SWITCH = false, "LIBOMPTARGET_TREAT_ATTACH_AUTO_AS_ALWAYS";
    /// The most HSA queues per device.
    amdgpu_queues: u32 as POSITIVE = 4, "LIBOMPTARGET_AMDGPU_NUM_HSA_QUEUES";
    /// Packets that an HSA queue holds, hence how many can be pushed without waiting.
    amdgpu_queue_size: u32 as POSITIVE = 512, "LIBOMPTARGET_AMDGPU_HSA_QUEUE_SIZE";
    /// Give a stream an idle HSA queue if there is one; off is round robin.
    amdgpu_busy_tracking: bool as SWITCH = true, "LIBOMPTARGET_AMDGPU_HSA_QUEUE_BUSY_TRACKING";
    /// Bytes from which copies of unpinned memory are synchronous.
    amdgpu_max_async_copy: usize as BYTES = 1 << 20, "LIBOMPTARGET_AMDGPU_MAX_ASYNC_COPY_BYTES";
    /// HSA signals to make when a device starts.
    amdgpu_initial_signals: u32 as SMALL_COUNT = 64, "LIBOMPTARGET_AMDGPU_NUM_INITIAL_HSA_SIGNALS";
    /// Microseconds that a wait on an AMD GPU polls before it sleeps; unset is as for others.
    amdgpu_busy_wait: Option<u32> as COUNT_OR_OFF = None, "LIBOMPTARGET_AMDGPU_STREAM_BUSYWAIT";
    /// Teams per compute unit where the program leaves it open.
    amdgpu_teams_per_unit: u32 as POSITIVE = 4, "LIBOMPTARGET_AMDGPU_TEAMS_PER_CU";
    /// Map without copying on a discrete AMD GPU that has XNACK on.
    apu_maps: bool as SWITCH = false, "OMPX_APU_MAPS";
}

impl Settings {
    /// Whether a profile or a timeline is asked for.
    #[doc(hidden)]
    pub fn is_profiling(&self) -> bool {
        let files = [&self.profile_file, &self.profile_json, &self.trace];
        self.profile || files.iter().any(|file| file.is_some())
    }

    /// Applies `variables` to the defaults, and fails at the first malformed value. An unknown name
    /// that starts with `OFFRAMP_` is logged, with the known name that is most like it.
    pub fn parse<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut settings = Self::default();
        for (variable, text) in variables {
            settings.set_or_suggest(variable, text, &mut log)?;
        }
        Ok(settings)
    }

    /// Applies this process's environment to the defaults. A malformed value or an unknown
    /// `OFFRAMP_` name is only logged as a warning.
    #[cfg(feature = "std")]
    pub fn from_env() -> Result<Self> {
        Ok(Self::from_env_with(log))
    }

    /// As [`from_env`](Self::from_env), and gives each warning to `warn`.
    #[cfg(feature = "std")]
    #[doc(hidden)]
    pub fn from_env_with(mut warn: impl FnMut(fmt::Arguments<'_>)) -> Self {
        let mut settings = Self::default();
        for (variable, text) in std::env::vars_os() {
            let variable = variable.to_string_lossy();
            let text = text.to_string_lossy();
            let Err(error) = settings.set_or_suggest(&variable, &text, &mut warn) else { continue };
            let number = number_that_llvm_reads(&variable, &text);
            match number.filter(|number| settings.set(&variable, number).is_ok()) {
                Some(number) => warn(format_args!("{error}. Using {number}")),
                None => warn(format_args!("{error}. Using the default")),
            }
        }
        settings
    }

    fn set_or_suggest(
        &mut self,
        variable: &str,
        text: &str,
        warn: &mut impl FnMut(fmt::Arguments<'_>),
    ) -> Result<()> {
        // OFFRAMP_SIM_* belongs to the simulated drivers.
        let is_ours = variable.starts_with("OFFRAMP_") && !variable.starts_with("OFFRAMP_SIM_");
        if !self.set(variable, text)? && is_ours {
            warn(format_args!("{variable} is not a setting; did you mean {}?", nearest(variable)));
        }
        Ok(())
    }
}

fn log(warning: fmt::Arguments<'_>) {
    platform::current().log(Level::Warning, warning);
}

/// What to use instead of a malformed value of one of LLVM's variables.
///
/// LLVM's runtime reads the digits at the start and ignores the rest, so we do too. The exception
/// is a value with a letter in it. The letter may be a unit, without which the number would be far
/// too small.
#[cfg(feature = "std")]
fn number_that_llvm_reads<'a>(variable: &str, text: &'a str) -> Option<&'a str> {
    let digits = text.trim().split(|it: char| !it.is_ascii_digit()).next()?;
    let is_plain = !digits.is_empty() && !text.contains(char::is_alphabetic);
    (is_plain && !variable.starts_with("OFFRAMP_")).then_some(digits)
}

/// The known variable that is most like `unknown`. Prefixes are ignored, since a wrong prefix is a
/// common mistake.
fn nearest(unknown: &str) -> &'static str {
    fn stem(name: &str) -> &[u8] {
        name.split_once('_').map_or(name, |(_, stem)| stem).as_bytes()
    }
    let distance = |known: &&str| edit_distance(stem(unknown), stem(known));
    VARIABLES.iter().copied().min_by_key(distance).unwrap_or_default()
}

fn edit_distance(a: &[u8], b: &[u8]) -> usize {
    let mut row: Vec<usize> = (0..=b.len()).collect();
    for (i, x) in a.iter().enumerate() {
        let mut diagonal = core::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.iter().enumerate() {
            let replace = diagonal + usize::from(!x.eq_ignore_ascii_case(y));
            diagonal = row[j + 1];
            row[j + 1] = replace.min(row[j] + 1).min(diagonal + 1);
        }
    }
    row[b.len()]
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    fn with(variable: &str, text: &str) -> Settings {
        Settings::parse([(variable, text)]).unwrap()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in [
            "64K", " 64k ", "64 KiB", "64KB", "65536", "0x10000", "+65536", "64Ki", ".0625M",
            "6.5536e4",
        ] {
            assert_eq!(with("LIBOMPTARGET_HEAP_SIZE", text).heap_size, Some(65536), "{text}");
        }
        assert_eq!(with("OFFRAMP_POOL_LIMIT", "1MiB").pool_limit, Some(1 << 20));
        assert_eq!(with("OFFRAMP_POOL_LIMIT", "1.5G").pool_limit, Some(3 << 29));
        assert_eq!(with("OFFRAMP_POOL_LIMIT", "Off").pool_limit, Some(0));
        assert_eq!(with("OFFRAMP_POOL_LIMIT", "unlimited").pool_limit, Some(usize::MAX));
        assert_eq!(with("OFFRAMP_TRACE_LIMIT", "off").trace_limit, u64::MAX);
        assert_eq!(with("OMP_NUM_TEAMS", "off").num_teams, Some(0));
        assert_eq!(with("OFFRAMP_BACKENDS", "ALL").backends, Backends::all());
        assert_eq!(with("LIBOMPTARGET_INFO", "all").info, Info::all());
        for text in ["on", "TRUE", " 1", "Yes", "Y"] {
            assert!(with("OMPX_APU_MAPS", text).apu_maps, "{text}");
        }
        for text in ["off", "False", "0 ", "no", "N"] {
            assert!(!with("OFFRAMP_CUDA_GRAPHS", text).cuda_graphs, "{text}");
        }
        assert_eq!(with("LIBOMPTARGET_PROFILE", "My Run.json").trace.unwrap(), "My Run.json");
        assert_eq!(with("LIBOMPTARGET_INFO", "-1").info, Info::all());
        assert_eq!(with("LIBOMPTARGET_INFO", "0x30").info, Info::LAUNCHES | Info::COPIES);
        assert_eq!(
            with("OFFRAMP_BACKENDS", "Host, CUDA").backends,
            Backends::HOST | Backends::CUDA
        );
    }

    #[test]
    fn an_empty_value_keeps_the_default() {
        for variable in VARIABLES {
            assert_eq!(with(variable, " "), Settings::default());
        }
    }

    #[test]
    fn a_malformed_value_names_its_variable_and_the_accepted_forms() {
        for (variable, text) in [
            ("OFFRAMP_POOL_LIMIT", "lots"),
            ("OFFRAMP_POOL_LIMIT", "99999999999999G"),
            ("LIBOMPTARGET_SHARED_MEMORY_SIZE", "4G"),
            ("OFFRAMP_POOL_LIMIT", "-2G"),
            ("OFFRAMP_HOST_DEVICES", "1025"),
            ("OFFRAMP_STREAM_DEPTH", "0"),
            ("OMP_NUM_TEAMS", "-3"),
            ("LIBOMPTARGET_NUM_INITIAL_STREAMS", "4000000000"),
            ("OFFRAMP_BACKENDS", "cuda,opencl"),
            ("OMPX_APU_MAPS", "maybe"),
        ] {
            let message = Settings::parse([(variable, text)]).unwrap_err().to_string();
            assert!(message.contains(variable) && message.contains("give "), "{message}");
        }
    }

    #[test]
    fn shown_values_read_back() {
        let settings = with("OFFRAMP_POOL_LIMIT", "3G");
        let shown = settings.describe();
        let set = shown.iter().filter(|setting| setting.value != "unset");
        assert_eq!(Settings::parse(set.map(|s| (s.variable, &*s.value))).unwrap(), settings);
    }

    #[test]
    fn a_misspelt_name_finds_the_variable_meant() {
        assert_eq!(nearest("OFFRAMP_POOL_LIMT"), "OFFRAMP_POOL_LIMIT");
        assert_eq!(nearest("OFFRAMP_backend"), "OFFRAMP_BACKENDS");
        assert_eq!(nearest("OFFRAMP_INFO"), "LIBOMPTARGET_INFO");
    }
}
