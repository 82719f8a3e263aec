//! Agents, their instruction sets and their memory pools.

use std::ffi::c_void;

use super::{Attribute, Visitor, enter, visit};
use crate::config::{CONFIG, Processor, Release};
use crate::events::UserData;
use crate::pages::PAGE;
use crate::status::{Error, Status};
use crate::topology::{self, Agent, Grain, Pool};

versioned!(
    hsa_iterate_agents,
    hsa_agent_get_info,
    hsa_agent_iterate_isas,
    hsa_isa_get_info_alt,
    hsa_amd_agent_iterate_memory_pools,
    hsa_amd_memory_pool_get_info,
    hsa_amd_agent_memory_pool_get_info,
);

const NATIVE_ISA: u64 = 0x15A0_0000;
const GENERIC_ISA: u64 = 0x15A0_1000;

#[unsafe(no_mangle)]
extern "C" fn hsa_iterate_agents(visitor: Visitor, data: UserData) -> Status {
    drop(enter()?);
    let is_visible = |agent: &Agent| agent.gpu().is_none_or(|gpu| gpu < CONFIG.visible_gpus);
    visit(Agent::ALL.into_iter().filter(is_visible).map(Agent::handle), visitor, data)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_agent_get_info(agent: u64, attribute: u32, value: *mut c_void) -> Status {
    let state = enter()?;
    let agent = Agent::from_handle(agent)?;
    let answer = agent_attribute(agent, attribute, state.memory.available(agent));
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.ok_or(Error::INVALID_ARGUMENT)?.write(value) }
}

fn agent_attribute(agent: Agent, attribute: u32, available_memory: u64) -> Option<Attribute> {
    let is_gpu = agent.gpu().is_some();
    let on_gpu = |value: u32| Attribute::from(if is_gpu { value } else { 0 });
    let name = |gpu: &str| Attribute::text(if is_gpu { gpu } else { "Simulated CPU" }, 64);
    let recent = CONFIG.release > Release::V5_2;
    Some(match attribute {
        0 /* NAME */ => name(CONFIG.processor.name()),
        1 /* VENDOR_NAME */ => name("AMD"),
        2 /* FEATURE */ => on_gpu(1),
        3 /* MACHINE_MODEL */ => 1u32.into(),
        4 /* PROFILE */ => u32::from(!is_gpu).into(),
        6 /* WAVEFRONT_SIZE */ => on_gpu(CONFIG.reported_wave_size),
        7 /* WORKGROUP_MAX_DIM */ => [topology::MAX_GROUP_SIZE as u16; 3].into(),
        8 /* WORKGROUP_MAX_SIZE */ => on_gpu(topology::MAX_GROUP_SIZE),
        9 /* GRID_MAX_DIM */ => topology::reported_grid().into(),
        10 /* GRID_MAX_SIZE */ => on_gpu(u32::MAX),
        11 /* FBARRIER_MAX_SIZE */ => on_gpu(32),
        12 /* QUEUES_MAX */ => on_gpu(topology::MAX_QUEUES),
        13 /* QUEUE_MIN_SIZE */ => on_gpu(*topology::QUEUE_SIZES.start()),
        14 /* QUEUE_MAX_SIZE */ => on_gpu(*topology::QUEUE_SIZES.end()),
        15 /* QUEUE_TYPE */ => 0u32.into(),
        16 /* NODE */ | 0xA004 /* DRIVER_NODE_ID */ => agent.node().into(),
        17 /* DEVICE */ => on_gpu(1),
        18 /* CACHE_SIZE */ => [16u32 << 10, 8 << 20, 0, 0].into(),
        19 /* ISA */ => (if is_gpu { NATIVE_ISA } else { 0 }).into(),
        21 | 22 /* VERSION_MAJOR, VERSION_MINOR */ => 1u16.into(),
        24 /* FAST_F16_OPERATION */ => is_gpu.into(),
        0xA000 /* CHIP_ID */ => on_gpu(match CONFIG.processor {
            Processor::Gfx90a => 0x740F,
            Processor::Gfx942 if CONFIG.apu => 0x74A0,
            Processor::Gfx942 => 0x74A1,
        }),
        0xA001 /* CACHELINE_SIZE */ => 64u32.into(),
        0xA002 /* COMPUTE_UNIT_COUNT */ => CONFIG.compute_units.into(),
        0xA003 /* MAX_CLOCK_FREQUENCY */ => 1700u32.into(),
        0xA006 /* BDFID */ => on_gpu(agent.node() << 8),
        0xA009 /* PRODUCT_NAME */ => name("Simulated AMD GPU"),
        0xA00A /* MAX_WAVES_PER_CU */ => on_gpu(topology::WAVES_PER_CU),
        0xA00B /* NUM_SIMDS_PER_CU */ => on_gpu(4),
        0xA00F /* DOMAIN */ => 0u32.into(),
        0xA010 /* COOPERATIVE_QUEUES */ => false.into(),
        0xA011 /* UUID */ if is_gpu => Attribute::text(&format!("GPU-{:016x}", agent.handle()), 21),
        0xA011 => Attribute::text("CPU-XX", 7),
        0xA015 /* MEMORY_AVAIL */ if recent => available_memory.into(),
        0xA016 /* TIMESTAMP_FREQUENCY */ if recent => CONFIG.processor.clock_hz().into(),
        // The enumerator for "is an APU" is 1, and ROCr uses it as a bit's number.
        0xA114 /* MEMORY_PROPERTIES */ if recent => (u64::from(is_gpu && CONFIG.apu) << 1).into(),
        _ => return None,
    })
}

#[unsafe(no_mangle)]
extern "C" fn hsa_agent_iterate_isas(agent: u64, visitor: Visitor, data: UserData) -> Status {
    drop(enter()?);
    let isas: &[u64] = match (Agent::from_handle(agent)?, CONFIG.processor, CONFIG.release) {
        (Agent::Cpu(_), ..) => &[],
        (_, Processor::Gfx942, Release::V7) => &[NATIVE_ISA, GENERIC_ISA],
        _ => &[NATIVE_ISA],
    };
    visit(isas.iter().copied(), visitor, data)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_isa_get_info_alt(isa: u64, attribute: u32, value: *mut c_void) -> Status {
    drop(enter()?);
    let processor = match isa {
        NATIVE_ISA => CONFIG.processor.name(),
        GENERIC_ISA => "gfx9-4-generic",
        _ => return Err(Error::INVALID_ISA),
    };
    let [sramecc, xnack] = [CONFIG.sramecc, CONFIG.xnack].map(|on| if on { '+' } else { '-' });
    let name = format!("amdgcn-amd-amdhsa--{processor}:sramecc{sramecc}:xnack{xnack}\0");
    let answer = match attribute {
        0 /* NAME_LENGTH */ => (name.len() as u32).into(),
        1 /* NAME */ => Attribute(name.into()),
        _ => return Err(Error::INVALID_ARGUMENT),
    };
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.write(value) }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_agent_iterate_memory_pools(
    agent: u64,
    visitor: Visitor,
    data: UserData,
) -> Status {
    drop(enter()?);
    visit(Agent::from_handle(agent)?.pools().map(Pool::handle), visitor, data)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_pool_get_info(
    pool: u64,
    attribute: u32,
    value: *mut c_void,
) -> Status {
    drop(enter()?);
    let pool = Pool::from_handle(pool)?;
    let global = pool.grain != Grain::Group;
    let answer: Attribute = match attribute {
        0 /* SEGMENT */ => (if global { 0u32 } else { 3 }).into(),
        1 /* GLOBAL_FLAGS */ => (pool.grain as u32).into(),
        2 /* SIZE */ => pool.size().into(),
        5 /* RUNTIME_ALLOC_ALLOWED */ => global.into(),
        6 | 7 /* RUNTIME_ALLOC_GRANULE, _ALIGNMENT */ => (if global { PAGE } else { 0 }).into(),
        15 /* ACCESSIBLE_BY_ALL */ => pool.owner.gpu().is_none().into(),
        16 /* ALLOC_MAX_SIZE */ => (if global { pool.size() } else { 0 }).into(),
        _ => return Err(Error::INVALID_ARGUMENT),
    };
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.write(value) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_agent_memory_pool_get_info(
    agent: u64,
    pool: u64,
    attribute: u32,
    value: *mut c_void,
) -> Status {
    drop(enter()?);
    let access = Pool::from_handle(pool)?.access(Agent::from_handle(agent)?);
    let answer: Attribute = match attribute {
        0 /* ACCESS */ => (access as u32).into(),
        1 /* NUM_LINK_HOPS */ => u32::from(access == topology::Access::OnRequest).into(),
        _ => return Err(Error::INVALID_ARGUMENT),
    };
    // SAFETY: the caller gives room for the attribute that it asks for.
    unsafe { answer.write(value) }
}
