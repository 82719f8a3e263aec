//! The simulated machine: two NUMA nodes, two GPUs, and their memory pools.

use crate::config::{CONFIG, Release};
use crate::status::Error;

pub(crate) const WAVES_PER_CU: u32 = 16;
pub(crate) const LDS_BYTES: u32 = 64 << 10;
pub(crate) const MAX_GROUP_SIZE: u32 = 1024;
pub(crate) const MAX_QUEUES: u32 = 128;
pub(crate) const QUEUE_SIZES: std::ops::RangeInclusive<u32> = 64..=131_072;

/// ROCr 7 reports HIP's limits on groups. The hardware still takes any 32-bit count of work-items.
pub(crate) fn reported_grid() -> [u32; 3] {
    if CONFIG.release == Release::V7 { [i32::MAX as u32, 65535, 65535] } else { [u32::MAX; 3] }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Agent {
    Cpu(usize),
    Gpu(usize),
}

impl Agent {
    pub(crate) const ALL: [Self; 4] = [Self::Cpu(0), Self::Cpu(1), Self::Gpu(0), Self::Gpu(1)];

    pub(crate) fn node(self) -> u32 {
        match self {
            Self::Cpu(index) => index as u32,
            Self::Gpu(index) => 2 + index as u32,
        }
    }

    pub(crate) fn handle(self) -> u64 {
        0xA6E0_0000 + 0x1000 * u64::from(self.node())
    }

    pub(crate) fn from_handle(handle: u64) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|agent| agent.handle() == handle).ok_or(Error::INVALID_AGENT)
    }

    pub(crate) fn gpu(self) -> Option<usize> {
        match self {
            Self::Cpu(_) => None,
            Self::Gpu(index) => Some(index),
        }
    }

    pub(crate) fn pools(self) -> impl Iterator<Item = Pool> {
        use Grain::{Coarse, ExtendedFine, Fine, Group, Kernarg};
        let grains: &[Grain] = match (self, CONFIG.release) {
            (Self::Cpu(_), Release::V5_2) => &[Fine, Kernarg, Coarse],
            (Self::Cpu(_), _) => &[Fine, ExtendedFine, Kernarg, Coarse],
            (Self::Gpu(_), Release::V5_2) => &[Coarse, Group],
            (Self::Gpu(_), _) => &[Coarse, ExtendedFine, Fine, Group],
        };
        grains.iter().map(move |&grain| Pool { owner: self, grain })
    }
}

/// A set of GPUs.
#[derive(Clone, Copy, Default)]
pub(crate) struct GpuSet(u8);

impl GpuSet {
    pub(crate) fn contains(self, gpu: usize) -> bool {
        self.0 & 1 << gpu != 0
    }
}

impl FromIterator<Agent> for GpuSet {
    fn from_iter<I: IntoIterator<Item = Agent>>(agents: I) -> Self {
        Self(agents.into_iter().filter_map(Agent::gpu).fold(0, |set, gpu| set | 1 << gpu))
    }
}

/// The kind of a pool, numbered by its global flags.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grain {
    Group = 0,
    Fine = 2,
    Kernarg = 3,
    Coarse = 4,
    ExtendedFine = 8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Never = 0,
    ByDefault = 1,
    OnRequest = 2,
}

#[derive(Clone, Copy)]
pub(crate) struct Pool {
    pub(crate) owner: Agent,
    pub(crate) grain: Grain,
}

impl Pool {
    pub(crate) fn handle(self) -> u64 {
        self.owner.handle() + 0x100 + 0x10 * self.grain as u64
    }

    pub(crate) fn from_handle(handle: u64) -> Result<Self, Error> {
        let mut pools = Agent::ALL.into_iter().flat_map(Agent::pools);
        pools.find(|pool| pool.handle() == handle).ok_or(Error::INVALID_MEMORY_POOL)
    }

    pub(crate) fn size(self) -> u64 {
        match (self.owner, self.grain) {
            (_, Grain::Group) => LDS_BYTES.into(),
            (Agent::Gpu(_), _) => CONFIG.memory,
            (Agent::Cpu(_), _) => 64 << 30,
        }
    }

    pub(crate) fn access(self, agent: Agent) -> Access {
        match (self.owner, agent) {
            _ if self.owner == agent => Access::ByDefault,
            (Agent::Cpu(_), Agent::Cpu(_)) => Access::ByDefault,
            (Agent::Cpu(_), Agent::Gpu(_)) => Access::OnRequest,
            (_, Agent::Gpu(_)) if CONFIG.peers && self.grain != Grain::Group => Access::OnRequest,
            _ => Access::Never,
        }
    }
}
