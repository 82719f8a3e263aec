//! Finds the GPUs, their properties and their memory pools. Nothing here changes afterwards.

use alloc::format;
use alloc::vec::Vec;
use core::ops::RangeInclusive;

use hsa_sys::{
    Agent, AgentFeature, AgentInfo, DeviceType, MemoryPool, MemoryProperty, PoolFlag, PoolInfo,
    Segment,
};
use offramp_core::hal::{DeviceInfo, QueueModel};
use offramp_core::image::{Feature, Target};
use offramp_core::{Error, Result, error};

use crate::hsa::Hsa;
use crate::no_gpu;

/// The chip id of the MI300A. Some releases of ROCr support it, but do not report that it is an
/// APU.
const MI300A: u32 = 0x74A0;
const DEFAULT_THREADS: u32 = 256;

/// A NUMA node that has memory. HSA presents it as a CPU agent.
#[derive(Clone, Copy)]
pub(crate) struct NumaNode {
    pub(crate) agent: Agent,
    /// Fine-grained memory, which the host and a GPU see coherently even while a kernel runs.
    pub(crate) fine_pool: MemoryPool,
    /// Memory for kernel arguments.
    pub(crate) kernarg_pool: MemoryPool,
}

/// What the runtime says about one GPU.
pub(crate) struct Gpu {
    pub(crate) agent: Agent,
    /// The description for `offramp-core`, before the settings are applied to it.
    pub(crate) info: DeviceInfo,
    /// The NUMA node that is nearest to the GPU.
    pub(crate) host: NumaNode,
    /// The pool for device memory.
    pub(crate) pool: MemoryPool,
    pub(crate) limits: DispatchLimits,
    pub(crate) max_queues: u32,
    pub(crate) queue_sizes: RangeInclusive<u32>,
}

/// The limits on a launch.
#[derive(Clone, Copy)]
pub(crate) struct DispatchLimits {
    /// The most threads in a group.
    pub(crate) threads: u32,
    /// The most groups that the hardware can number along each axis.
    groups: [u32; 3],
    /// The most shared memory ("local data share") for a group.
    pub(crate) lds_bytes: u32,
}

impl DispatchLimits {
    /// The most groups of this shape along each axis. A packet holds the number of threads along an
    /// axis in 32 bits, so larger groups mean fewer of them.
    ///
    /// We ignore the largest grid that ROCr reports. That attribute is meant to count threads, but
    /// from release 7 on it repeats HIP's limits on groups, although the hardware has not changed.
    pub(crate) fn max_groups(&self, threads: [u32; 3]) -> [u32; 3] {
        [0, 1, 2].map(|axis| self.groups[axis].min(u32::MAX / threads[axis].max(1)))
    }

    /// These limits, for a kernel whose groups have at most `threads` threads.
    pub(crate) fn narrowed(self, threads: u32) -> Self {
        Self { threads: self.threads.min(threads), ..self }
    }
}

/// The most groups that a processor can number along each axis. From gfx12 on, a group's y and z
/// indices share one 32-bit register.
fn hardware_group_limits(processor: &str) -> [u32; 3] {
    let version = processor.strip_prefix("gfx").and_then(|number| number.parse::<u32>().ok());
    let y_and_z = if version >= Some(1200) { u16::MAX.into() } else { u32::MAX };
    [u32::MAX, y_and_z, y_and_z]
}

/// Describes every GPU that can run kernels. Fails with the likely reason if there is none.
pub(crate) fn find_gpus(hsa: &Hsa) -> Result<Vec<Gpu>> {
    let mut hosts = Vec::new();
    let mut gpus = Vec::new();
    for agent in hsa.agents()? {
        match DeviceType(hsa.agent_info(agent, AgentInfo::DEVICE)?) {
            DeviceType::CPU => hosts.extend(NumaNode::describe(hsa, agent)?),
            DeviceType::GPU => {
                let features: u32 = hsa.agent_info(agent, AgentInfo::FEATURE)?;
                gpus.extend((features & AgentFeature::KERNEL_DISPATCH.0 != 0).then_some(agent));
            }
            _ => {}
        }
    }
    if gpus.is_empty() {
        let (kind, why) = no_gpu::explain();
        return Err(Error::new(kind, format_args!("the HSA runtime sees no GPU: {why}")));
    }
    gpus.into_iter().map(|agent| Gpu::describe(hsa, agent, &hosts)).collect()
}

/// An agent's pools by purpose. ROCr lists them in an order that differs between releases, so we
/// tell them apart by their flags.
#[derive(Default)]
struct Pools {
    coarse: Option<MemoryPool>,
    fine: Option<MemoryPool>,
    kernarg: Option<MemoryPool>,
    group: Option<MemoryPool>,
}

impl Pools {
    fn of(hsa: &Hsa, agent: Agent) -> Result<Self> {
        let mut pools = Self::default();
        for pool in hsa.pools(agent)? {
            let field = match Segment(hsa.pool_info(pool, PoolInfo::SEGMENT)?) {
                Segment::GROUP => &mut pools.group,
                Segment::GLOBAL
                    if hsa.pool_info::<u8>(pool, PoolInfo::RUNTIME_ALLOC_ALLOWED)? != 0 =>
                {
                    match hsa.pool_info::<u32>(pool, PoolInfo::GLOBAL_FLAGS)? {
                        flags if flags & PoolFlag::KERNARG_INIT.0 != 0 => &mut pools.kernarg,
                        flags if flags & PoolFlag::FINE_GRAINED.0 != 0 => &mut pools.fine,
                        flags if flags & PoolFlag::COARSE_GRAINED.0 != 0 => &mut pools.coarse,
                        _ => continue,
                    }
                }
                _ => continue,
            };
            field.get_or_insert(pool);
        }
        Ok(pools)
    }
}

impl NumaNode {
    fn describe(hsa: &Hsa, agent: Agent) -> Result<Option<Self>> {
        let Pools { fine, kernarg, .. } = Pools::of(hsa, agent)?;
        // The kernarg pool is fine-grained too, so it serves if there is no other such pool.
        Ok(kernarg.map(|pool| Self { agent, fine_pool: fine.unwrap_or(pool), kernarg_pool: pool }))
    }
}

impl Gpu {
    fn describe(hsa: &Hsa, agent: Agent, hosts: &[NumaNode]) -> Result<Self> {
        let number = |what| hsa.agent_info::<u32>(agent, what);
        // Older releases of ROCr lack some attributes, and answer with an error.
        let optional = |what| hsa.agent_info::<u64>(agent, what).ok();
        let target = native_target(hsa, agent)?;
        let lacks = |what| error!(Driver, "the HSA runtime offers {target} no {what}");

        let nearest = optional(AgentInfo::NEAREST_CPU);
        let host = hosts.iter().find(|host| Some(host.agent.handle) == nearest).or(hosts.first());
        let host = *host.ok_or_else(|| lacks("host memory"))?;
        let pools = Pools::of(hsa, agent)?;
        let pool = pools.coarse.or(pools.fine).unwrap_or(host.fine_pool);
        let lds = pools.group.ok_or_else(|| lacks("local data share"))?;

        let name = hsa.agent_text(agent, AgentInfo::PRODUCT_NAME)?;
        let name = if name.is_empty() { format!("AMD {}", target.processor) } else { name };
        let properties = optional(AgentInfo::MEMORY_PROPERTIES).unwrap_or_default();
        let queues = QueueModel::Shared { limit: 1, track_busy: false };
        let mut info = DeviceInfo::new(name, target, queues);
        info.uid = hsa.agent_text(agent, AgentInfo::UUID)?;
        // All GPUs without a serial number report this same UUID.
        if info.uid == "GPU-XX" {
            info.uid = format!("GPU-node{}", number(AgentInfo::NODE)?);
        }
        let is_apu = properties >> MemoryProperty::AGENT_IS_APU.0 & 1 != 0
            || number(AgentInfo::CHIP_ID)? == MI300A;
        info.unified_memory = info.target.xnack == Feature::On;
        info.prefers_zero_copy = info.unified_memory && is_apu;
        info.memory_bytes = hsa.pool_info(pool, PoolInfo::SIZE)?;
        info.compute_units = number(AgentInfo::COMPUTE_UNIT_COUNT)?;
        info.waves_per_unit = number(AgentInfo::MAX_WAVES_PER_CU)?;
        info.wave_size = number(AgentInfo::WAVEFRONT_SIZE)?;
        let clock_hz = optional(AgentInfo::TIMESTAMP_FREQUENCY).filter(|&rate| rate > 0);
        info.clock_hz = clock_hz.unwrap_or_else(|| default_clock_hz(&info.target.processor));

        let limits = DispatchLimits {
            // A packet holds a group's size in 16 bits.
            threads: number(AgentInfo::WORKGROUP_MAX_SIZE)?.clamp(1, u16::MAX.into()),
            groups: hardware_group_limits(&info.target.processor),
            lds_bytes: hsa.pool_info::<u64>(lds, PoolInfo::SIZE)? as u32,
        };
        info.max_threads = limits.threads;
        info.default_threads = DEFAULT_THREADS.min(limits.threads);
        info.max_shared_bytes = limits.lds_bytes;
        info.max_groups = limits.max_groups([limits.threads; 3]);
        // A `num_teams` clause is capped to the most groups along x. Like LLVM's runtime, derive
        // that from the most threads along x that ROCr reports.
        let [width, ..]: [u32; 3] = hsa.agent_info(agent, AgentInfo::GRID_MAX_DIM)?;
        info.max_groups[0] = (width / limits.threads).max(1);
        let max_queues = number(AgentInfo::QUEUES_MAX)?;
        let queue_sizes = number(AgentInfo::QUEUE_MIN_SIZE)?..=number(AgentInfo::QUEUE_MAX_SIZE)?;
        Ok(Self { agent, info, host, pool, limits, max_queues, queue_sizes })
    }
}

/// The rate of the clock that kernels read, for releases of ROCr that do not report it.
fn default_clock_hz(processor: &str) -> u64 {
    if processor.starts_with("gfx90") { 25_000_000 } else { 100_000_000 }
}

/// The GPU's own processor. The agent also lists generic targets, but those follow from this one.
fn native_target(hsa: &Hsa, agent: Agent) -> Result<Target> {
    for isa in hsa.isas(agent)? {
        let target = Target::from_amd_id(&hsa.isa_name(isa)?);
        if !target.processor.ends_with("-generic") {
            return Ok(target);
        }
    }
    Err(error!(Driver, "the HSA runtime names no processor for one of its GPUs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gfx12_and_later_limit_groups_along_y_and_z() {
        for (processor, most) in [("gfx90a", 1 << 26), ("gfx1100", 1 << 26), ("gfx1201", 1 << 16)] {
            let limits = DispatchLimits {
                threads: 1024,
                groups: hardware_group_limits(processor),
                lds_bytes: 0,
            };
            assert_eq!(limits.max_groups([1, 64, 64]), [u32::MAX, most - 1, most - 1]);
        }
    }
}
