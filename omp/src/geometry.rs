//! How many teams and threads a kernel gets.
//!
//! The choice depends only on the kernel, the device and the request, and never on the load. That
//! makes floating-point reductions give the same result from run to run.

use core::fmt;

use offramp_core::Settings;
use offramp_core::hal::DeviceInfo;
use offramp_core::image::Machine;

/// How a kernel was compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The kernel has no device runtime, and gets exactly the shape that the program asks for.
    #[default]
    Bare,
    /// One thread of a team runs the region, and wakes the others for parallel parts.
    Generic,
    /// Every thread runs the region.
    Spmd,
    /// Written as generic and optimised to run as SPMD.
    GenericSpmd,
    /// SPMD with the loop removed: each iteration needs a thread of its own.
    SpmdNoLoop,
    /// Code for the CPU, which makes its own teams.
    Host,
    /// A loop from AMD's compilers, in which each thread steps by the size of the whole grid.
    BigJumpLoop,
    /// Such a loop with a reduction. A team's threads must be a power of two.
    CrossTeamReduction,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bare => "bare",
            Self::Generic => "generic",
            Self::Spmd => "SPMD",
            Self::GenericSpmd => "generic-SPMD",
            Self::SpmdNoLoop => "SPMD-no-loop",
            Self::Host => "host",
            Self::BigJumpLoop => "SPMD-big-jump-loop",
            Self::CrossTeamReduction => "cross-team-reduction",
        })
    }
}

/// What a region asks for. A zero leaves that number to the runtime.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// `num_teams`; one for a region with no teams construct.
    pub teams: [u32; 3],
    /// `thread_limit` or `num_threads`.
    pub threads: [u32; 3],
    /// The iterations of the distributed loop.
    pub trip_count: u64,
    /// Dynamic shared memory for each team.
    pub shared_bytes: u32,
    /// Whether the kernel has LLVM's launch environment as a hidden first parameter. If this is
    /// `None`, the kernel's [entry](crate::Entry::takes_environment) decides.
    pub takes_environment: Option<bool>,
    /// The launch environment is the kernel's last parameter, and also describes the dynamic shared
    /// memory.
    pub environment_is_last: bool,
    /// What to do if the dynamic shared memory does not fit.
    pub shared_fallback: SharedFallback,
    /// The teams and threads must be exactly those asked for, whatever the kernel's mode.
    pub is_exact: bool,
}

/// What a kernel gets in place of dynamic shared memory that does not fit. These are the `fallback`
/// modifiers of the `dyn_groupprivate` clause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SharedFallback {
    /// The launch fails.
    #[default]
    Abort,
    /// The kernel gets a null pointer and a size of zero.
    Null,
    /// Each team gets that much ordinary device memory.
    DeviceMemory,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// Teams in each dimension.
    pub teams: [u32; 3],
    /// Threads of a team in each dimension.
    pub threads: [u32; 3],
    /// Dynamic shared memory for each team.
    pub shared_bytes: u32,
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.teams, self.threads) {
            ([teams, 1, 1], [threads, 1, 1]) => write!(f, "{teams} teams and {threads} threads"),
            (teams, threads) => write!(f, "{teams:?} teams and {threads:?} threads"),
        }
    }
}

/// What the compiler and the back end say about a kernel.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KernelProperties {
    pub(crate) mode: Mode,
    /// The fewest threads for a team that the kernel was compiled for.
    pub(crate) min_threads: u32,
    /// The most threads for a team, or zero for no limit.
    pub(crate) max_threads: u32,
    /// The most teams, whatever the program asks for, or zero for no limit.
    pub(crate) max_teams: u32,
    /// The size of the buffer for the partial results of a reduction across teams, or zero for
    /// none. If the environment is last, each team needs this much.
    pub(crate) reduction_bytes: usize,
    /// See [`Request::environment_is_last`]. It is `None` for kernels that do not say, such as host
    /// and bare ones.
    pub(crate) environment_is_last: Option<bool>,
    /// The shared memory that each team has apart from the dynamic part, if the image says.
    pub(crate) static_shared_bytes: u32,
    /// The kernel has a hidden first parameter, as those of clang 18 and later do.
    pub(crate) takes_environment: bool,
    /// It uses a reduction buffer that the whole image shares, so no two such kernels may overlap.
    pub(crate) shares_reduction_buffer: bool,
    /// A smaller team would only take longer over the same iterations, because the compiler has
    /// built [`max_threads`](Self::max_threads) into the kernel as each team's chunk of a loop.
    pub(crate) has_fixed_chunk: bool,
    /// It may call `malloc`, as it does for variables that nested parallel regions share.
    pub(crate) may_allocate: bool,
}

/// Once the device is full, further teams help the hardware to balance the load, but each takes
/// time to start. So they are added only while every thread still has this many iterations.
const ITERATIONS_PER_THREAD: u64 = 4;
/// The most teams for a long loop, as a multiple of the number that the device runs at once.
const MAX_ROUNDS: u64 = 32;
/// More teams shorten a reduction's loop, but their partial results are combined nearly one by one.
/// The total time is least with `sqrt(needed * REDUCTION_BALANCE)` teams, where `needed` teams
/// would give each iteration a thread.
const REDUCTION_BALANCE: u64 = 32;
/// A reduction gets at least this many teams for each compute unit, in case its iterations are
/// slow.
const MIN_REDUCING_TEAMS_PER_UNIT: u64 = 2;
/// The most teams that LLVM's runtime picks on an NVIDIA GPU.
const LLVM_TEAMS_ON_NVIDIA: u64 = 3200;

/// Chooses the shape of a launch. `resident` says how many teams the device runs at once, given a
/// team's threads and shared memory.
pub(crate) fn choose(
    request: &Request,
    kernel: &KernelProperties,
    device: &DeviceInfo,
    settings: &Settings,
    resident: impl FnOnce(u32, u32) -> Option<u32>,
) -> Geometry {
    let shared_bytes = request.shared_bytes.max(settings.shared_memory_size);
    let flat = |teams, threads: u32| {
        let needs_power_of_two = kernel.mode == Mode::CrossTeamReduction;
        let threads = if needs_power_of_two { 1 << threads.ilog2() } else { threads };
        let teams = lower_limit(teams, kernel.max_teams);
        Geometry { teams: [teams, 1, 1], threads: [threads, 1, 1], shared_bytes }
    };
    if kernel.mode == Mode::Host {
        return flat(1, 1);
    }
    if kernel.mode == Mode::Bare || request.is_exact {
        // A bare kernel works out its indices from the shape, so a smaller shape would skip work.
        let at_least_one = |sizes: [u32; 3]| sizes.map(|size| size.max(1));
        let teams = at_least_one(request.teams);
        let threads = at_least_one(request.threads);
        return Geometry { teams, threads, shared_bytes };
    }

    // First, the threads. A generic team's main thread has a wave to itself, on top of the limit.
    let main_wave = if kernel.mode == Mode::Generic { device.wave_size } else { 0 };
    let wanted = match request.threads[0] {
        0 => {
            let limit = lower_limit(device.max_threads, settings.teams_thread_limit.unwrap_or(0));
            device.default_threads.max(kernel.min_threads).min(limit + main_wave)
        }
        limit => limit.saturating_add(main_wave),
    };
    let mut threads = wanted.min(lower_limit(device.max_threads, kernel.max_threads)).max(1);

    // Then the teams. A flat loop gives each iteration to a thread, and any other loop gives it to
    // a team.
    let trips = request.trip_count;
    let units = u64::from(device.compute_units);
    let flat_loop = !matches!(kernel.mode, Mode::Generic | Mode::GenericSpmd);
    if kernel.mode == Mode::SpmdNoLoop && trips > 0 {
        // Fewer teams would skip iterations. If there cannot be enough, ask for a grid that the
        // back end will refuse.
        return match u32::try_from(trips.div_ceil(threads.into())) {
            Ok(teams) => flat(teams, threads),
            Err(_) => Geometry { teams: [u32::MAX; 3], ..flat(1, threads) },
        };
    }
    if request.teams[0] > 0 {
        return flat(request.teams[0].min(device.max_groups[0]), threads);
    }
    // LLVM 16, whose kernels take no environment, never spreads a loop over more teams. Its
    // programs may not work with more.
    // A kernel that allocates keeps the small teams that LLVM's runtime gives it, since more threads
    // at once could exhaust the heap.
    let may_spread = kernel.takes_environment && (!kernel.has_fixed_chunk || kernel.may_allocate);
    if flat_loop && trips > 0 && request.threads[0] == 0 && may_spread {
        // Spread a short loop over the compute units, in smaller teams.
        let spread = trips.div_ceil(units).min(threads.into()).next_power_of_two() as u32;
        let least = settings.min_threads_for_low_trip_count.max(kernel.min_threads);
        threads = threads.min(spread.max(least));
    }
    let needed = if flat_loop { trips.div_ceil(threads.into()) } else { trips };
    let safe = max_safe_teams(trips, device);
    let teams = if (1..=units.min(safe)).contains(&needed) || (trips > 0 && !settings.reuse_blocks)
    {
        needed
    } else {
        // `full` teams fill the device once.
        let (full, rounds) = match resident(threads, shared_bytes) {
            Some(teams) => (u64::from(teams), MAX_ROUNDS),
            None => (u64::from(device.default_groups), 1),
        };
        let wanted = if trips == 0 {
            full
        } else if kernel.reduction_bytes == 0 {
            needed.min((needed / ITERATIONS_PER_THREAD).max(full)).min(full * rounds)
        } else if flat_loop {
            let balanced = needed.saturating_mul(REDUCTION_BALANCE).isqrt();
            balanced.max(units * MIN_REDUCING_TEAMS_PER_UNIT).min(full).min(needed)
        } else {
            needed.min(full)
        };
        // A last round that fills only part of the device takes as long as a full one, so leave it
        // out.
        let teams = wanted.min(safe);
        if teams > full { teams - teams % full } else { teams }
    };
    let max_total = max_total_threads(trips);
    if flat_loop {
        threads = u64::from(threads).min(max_total) as u32;
    }
    let limit = lower_limit(device.max_groups[0], settings.num_teams.unwrap_or(0));
    flat(teams.min(max_total / u64::from(threads)).clamp(1, limit.max(1).into()) as u32, threads)
}

/// The most teams with which the loop's index is known not to overflow.
///
/// The device multiplies the number of teams by the `dist_schedule` chunk, in the type of the
/// loop's index. The runtime sees neither. So a program is known to work only with as many teams as
/// LLVM's runtime would pick, unless the trip count shows that the index has 64 bits.
fn max_safe_teams(trips: u64, device: &DeviceInfo) -> u64 {
    match device.target.machine {
        _ if trips > u32::MAX.into() => u64::MAX,
        Machine::Nvptx => LLVM_TEAMS_ON_NVIDIA,
        _ => device.default_groups.into(),
    }
}

/// The most threads that a loop may have in all teams together.
///
/// A thread's index passes the trip count by up to that number before the loop ends. It must not
/// overflow even the narrowest type that could hold the trip count.
fn max_total_threads(trips: u64) -> u64 {
    let limits = [i32::MAX as u64, u32::MAX.into()];
    let limit = limits.into_iter().find(|&limit| trips <= limit).unwrap_or(u64::MAX);
    (limit - trips).max(1)
}

/// `limit`, lowered to `other` unless that is zero.
pub(crate) fn lower_limit(limit: u32, other: u32) -> u32 {
    if other == 0 { limit } else { limit.min(other) }
}

#[cfg(test)]
mod tests {
    use offramp_core::hal::QueueModel;
    use offramp_core::image::{Machine, Target};

    use super::*;

    struct Case {
        request: Request,
        kernel: KernelProperties,
        settings: Settings,
    }

    fn case(mode: Mode, trip_count: u64) -> Case {
        let request = Request { trip_count, ..Request::default() };
        Case {
            request,
            kernel: KernelProperties {
                mode,
                takes_environment: true,
                ..KernelProperties::default()
            },
            settings: Settings::default(),
        }
    }

    impl Case {
        fn shape(&self) -> (u32, u32) {
            let target = Target::new(Machine::Nvptx, "sm_90");
            let mut device = DeviceInfo::new("test", target, QueueModel::InOrder);
            device.compute_units = 100;
            device.wave_size = 32;
            device.max_threads = 1024;
            device.max_groups = [1 << 30; 3];
            device.default_threads = 128;
            let resident = |threads, _| Some(100 * (2048 / threads));
            let chosen = choose(&self.request, &self.kernel, &device, &self.settings, resident);
            (chosen.teams[0], chosen.threads[0])
        }
    }

    #[test]
    fn a_loop_gets_a_thread_for_each_iteration_until_the_device_is_full() {
        assert_eq!(case(Mode::Spmd, 1000).shape(), (32, 32));
        assert_eq!(case(Mode::Spmd, 200_000).shape(), (1563, 128));
        assert_eq!(case(Mode::Spmd, 1 << 21).shape(), (3200, 128));
        assert_eq!(case(Mode::Spmd, 1 << 40).shape(), (1600 * MAX_ROUNDS as u32, 128));
        assert_eq!(case(Mode::Spmd, 0).shape(), (1600, 128));
        assert_eq!(case(Mode::GenericSpmd, 77).shape(), (77, 128));
    }

    #[test]
    fn a_team_is_no_smaller_than_a_built_in_chunk_unless_the_kernel_allocates() {
        let mut case = case(Mode::Spmd, 200);
        case.kernel.has_fixed_chunk = true;
        assert_eq!(case.shape(), (2, 128));
        case.kernel.may_allocate = true;
        assert_eq!(case.shape(), (7, 32));
    }

    #[test]
    fn a_full_device_is_followed_by_no_partial_round() {
        assert_eq!(case(Mode::Spmd, 128 * 4 * 1900).shape(), (1600, 128));
    }

    #[test]
    fn a_reduction_gets_fewer_teams() {
        for (trips, teams) in [(20_000, 157), (100_000, 200), (1 << 20, 512), (1 << 30, 1600)] {
            let mut case = case(Mode::Spmd, trips);
            case.kernel.reduction_bytes = 8192;
            assert_eq!(case.shape(), (teams, 128));
        }
    }

    #[test]
    fn a_cross_team_reduction_keeps_within_its_buffer_in_teams_of_a_power_of_two() {
        let mut case = case(Mode::CrossTeamReduction, 1 << 24);
        case.kernel = KernelProperties { min_threads: 512, max_teams: 400, ..case.kernel };
        assert_eq!(case.shape(), (400, 512));
        case.request.teams[0] = 9000;
        case.request.threads[0] = 200;
        assert_eq!(case.shape(), (400, 128));
        case.request = Request { trip_count: i32::MAX as u64 - 100, ..Request::default() };
        assert_eq!(case.shape(), (1, 64));
    }

    #[test]
    fn a_generic_team_has_a_wave_for_its_main_thread() {
        let mut case = case(Mode::Generic, 50);
        case.request.threads[0] = 64;
        assert_eq!(case.shape(), (50, 96));
        case.request.threads[0] = 0;
        case.settings.teams_thread_limit = Some(8);
        assert_eq!(case.shape(), (50, 40));
    }

    #[test]
    fn settings_lower_only_what_no_clause_fixes() {
        let mut case = case(Mode::Spmd, 0);
        case.settings.num_teams = Some(7);
        case.settings.teams_thread_limit = Some(48);
        assert_eq!(case.shape(), (7, 48));
        case.request.teams[0] = 500;
        case.request.threads[0] = 4000;
        assert_eq!(case.shape(), (500, 1024));
    }

    #[test]
    fn a_loop_that_may_have_a_32_bit_index_gets_no_more_teams_than_under_llvm() {
        assert_eq!(case(Mode::Spmd, 1 << 25).shape(), (3200, 128));
        assert_eq!(case(Mode::GenericSpmd, 1 << 25).shape(), (3200, 128));
        let mut small_teams = case(Mode::Spmd, 0);
        small_teams.request.threads[0] = 32;
        assert_eq!(small_teams.shape(), (3200, 32));
        let mut clang_16 = case(Mode::Spmd, 1000);
        clang_16.kernel.takes_environment = false;
        assert_eq!(clang_16.shape(), (8, 128));
    }

    #[test]
    fn no_index_passes_the_limit_of_its_type() {
        for limit in [i32::MAX as u64, u32::MAX.into()] {
            assert_eq!(case(Mode::Spmd, limit - 1_000_000).shape(), (3200, 128));
            assert_eq!(case(Mode::Spmd, limit - 1000).shape(), (7, 128));
            assert_eq!(case(Mode::Spmd, limit - 100).shape(), (1, 100));
            assert_eq!(case(Mode::Spmd, limit).shape(), (1, 1));
            assert_eq!(case(Mode::Generic, limit - 1000).shape(), (7, 128));
        }
    }

    #[test]
    fn kernels_that_index_by_their_shape_keep_it() {
        let mut no_loop = case(Mode::SpmdNoLoop, 1 << 30);
        no_loop.settings.num_teams = Some(7);
        assert_eq!(no_loop.shape(), (1 << 23, 128));
        assert_eq!(case(Mode::SpmdNoLoop, 1 << 38).shape(), (1 << 31, 128));
        assert_eq!(case(Mode::SpmdNoLoop, 1 << 40).shape(), (u32::MAX, 128));
        let mut bare = case(Mode::Bare, 0);
        bare.request.teams[0] = 9;
        bare.request.threads[0] = 5;
        bare.settings.num_teams = Some(7);
        assert_eq!(bare.shape(), (9, 5));
    }
}
