//! Statuses, attributes and other enumerations.

enumerations! {
    /// What a call returns.
    Status: "hsa_status_t" {
        "HSA_STATUS_" {
            SUCCESS = 0,
            INFO_BREAK = 1,
            ERROR_MEMORY_APERTURE_VIOLATION = 41,
            ERROR_ILLEGAL_INSTRUCTION = 42,
            ERROR_MEMORY_FAULT = 43,
            ERROR = 0x1000,
            ERROR_INVALID_ARGUMENT = 0x1001,
            ERROR_INVALID_ALLOCATION = 0x1003,
            ERROR_OUT_OF_RESOURCES = 0x1008,
            ERROR_INCOMPATIBLE_ARGUMENTS = 0x100D,
            ERROR_INVALID_ISA = 0x100F,
            ERROR_INVALID_CODE_OBJECT = 0x1010,
            ERROR_INVALID_SYMBOL_NAME = 0x1013,
            ERROR_VARIABLE_UNDEFINED = 0x1015,
            ERROR_EXCEPTION = 0x1016,
            ERROR_INVALID_ISA_NAME = 0x1017,
        }
    }

    /// An attribute of the system.
    SystemInfo: "hsa_system_info_t" {
        "HSA_SYSTEM_INFO_" { TIMESTAMP = 2, TIMESTAMP_FREQUENCY = 3 }
    }

    /// An attribute of an agent. None is longer than 64 bytes.
    AgentInfo: "hsa_agent_info_t" {
        "HSA_AGENT_INFO_" {
            FEATURE = 2,
            WAVEFRONT_SIZE = 6,
            WORKGROUP_MAX_SIZE = 8,
            GRID_MAX_DIM = 9,
            QUEUES_MAX = 12,
            QUEUE_MIN_SIZE = 13,
            QUEUE_MAX_SIZE = 14,
            NODE = 16,
            DEVICE = 17,
        }
        "HSA_AMD_AGENT_INFO_" {
            CHIP_ID = 0xA000,
            COMPUTE_UNIT_COUNT = 0xA002,
            BDFID = 0xA006,
            PRODUCT_NAME = 0xA009,
            MAX_WAVES_PER_CU = 0xA00A,
            DOMAIN = 0xA00F,
            UUID = 0xA011,
        }
        "HSA_AMD_AGENT_INFO_" since 6 {
            TIMESTAMP_FREQUENCY = 0xA016,
            NEAREST_CPU = 0xA113,
            MEMORY_PROPERTIES = 0xA114,
        }
    }

    /// The number of a bit in [`AgentInfo::MEMORY_PROPERTIES`].
    MemoryProperty: "uint32_t" {
        "HSA_AMD_MEMORY_PROPERTY_" since 6 { AGENT_IS_APU = 1 }
    }

    /// A mask for [`AgentInfo::FEATURE`].
    AgentFeature: "hsa_agent_feature_t" {
        "HSA_AGENT_FEATURE_" { KERNEL_DISPATCH = 1 }
    }

    /// What an agent is.
    DeviceType: "hsa_device_type_t" {
        "HSA_DEVICE_TYPE_" { CPU = 0, GPU = 1 }
    }

    /// An attribute of an instruction set.
    IsaInfo: "hsa_isa_info_t" {
        "HSA_ISA_INFO_" { NAME_LENGTH = 0, NAME = 1 }
    }

    /// An attribute of a memory pool.
    PoolInfo: "hsa_amd_memory_pool_info_t" {
        "HSA_AMD_MEMORY_POOL_INFO_" {
            SEGMENT = 0,
            GLOBAL_FLAGS = 1,
            SIZE = 2,
            RUNTIME_ALLOC_ALLOWED = 5,
        }
    }

    /// The address space of a pool.
    Segment: "hsa_amd_segment_t" {
        "HSA_AMD_SEGMENT_" { GLOBAL = 0, GROUP = 3 }
    }

    /// A mask for [`PoolInfo::GLOBAL_FLAGS`].
    PoolFlag: "hsa_amd_memory_pool_global_flag_t" {
        "HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_" { KERNARG_INIT = 1, FINE_GRAINED = 2, COARSE_GRAINED = 4 }
    }

    /// An attribute of the link between an agent and a pool.
    AgentPoolInfo: "hsa_amd_agent_memory_pool_info_t" {
        "HSA_AMD_AGENT_MEMORY_POOL_INFO_" { ACCESS = 0 }
    }

    /// Whether an agent may use a pool.
    PoolAccess: "hsa_amd_memory_pool_access_t" {
        "HSA_AMD_MEMORY_POOL_ACCESS_" {
            NEVER_ALLOWED = 0,
            ALLOWED_BY_DEFAULT = 1,
            DISALLOWED_BY_DEFAULT = 2,
        }
    }

    /// How the runtime knows an address.
    PointerType: "hsa_amd_pointer_type_t" {
        "HSA_EXT_POINTER_TYPE_" { UNKNOWN = 0, HSA = 1, LOCKED = 2 }
    }

    /// Whether a queue may have several producers.
    QueueType: "hsa_queue_type32_t" {
        "HSA_QUEUE_TYPE_" { MULTI = 0, SINGLE = 1 }
    }

    /// The kind of an AQL packet.
    PacketType: "hsa_packet_type_t" {
        "HSA_PACKET_TYPE_" { INVALID = 1, KERNEL_DISPATCH = 2, BARRIER_AND = 3 }
    }

    /// The first bit of a field in a packet's header.
    HeaderField: "hsa_packet_header_t" {
        "HSA_PACKET_HEADER_" {
            TYPE = 0,
            BARRIER = 8,
            SCACQUIRE_FENCE_SCOPE = 9,
            SCRELEASE_FENCE_SCOPE = 11,
        }
    }

    /// How far a packet's memory fence reaches.
    FenceScope: "hsa_fence_scope_t" {
        "HSA_FENCE_SCOPE_" { NONE = 0, AGENT = 1, SYSTEM = 2 }
    }

    /// What a wait waits for.
    Condition: "hsa_signal_condition_t" {
        "HSA_SIGNAL_CONDITION_" { EQ = 0, NE = 1, LT = 2, GTE = 3 }
    }

    /// Whether a wait may sleep.
    WaitState: "hsa_wait_state_t" {
        "HSA_WAIT_STATE_" { BLOCKED = 0, ACTIVE = 1 }
    }

    /// The HSA profile of an executable.
    Profile: "hsa_profile_t" {
        "HSA_PROFILE_" { BASE = 0, FULL = 1 }
    }

    /// The rounding mode of an executable.
    Rounding: "hsa_default_float_rounding_mode_t" {
        "HSA_DEFAULT_FLOAT_ROUNDING_MODE_" { DEFAULT = 0 }
    }

    /// An attribute of a symbol.
    SymbolInfo: "hsa_executable_symbol_info_t" {
        "HSA_EXECUTABLE_SYMBOL_INFO_" { VARIABLE_ADDRESS = 21, KERNEL_OBJECT = 22 }
    }

    /// The kind of a system event.
    EventType: "hsa_amd_event_type_t" {
        "HSA_AMD_GPU_" { MEMORY_FAULT_EVENT = 0 }
        "HSA_AMD_GPU_" since 6 { HW_EXCEPTION_EVENT = 1 }
    }

    /// A mask for [`MemoryFault::fault_reason_mask`](crate::MemoryFault::fault_reason_mask).
    FaultReason: "hsa_amd_memory_fault_reason_t" {
        "HSA_AMD_MEMORY_FAULT_" {
            PAGE_NOT_PRESENT = 1,
            READ_ONLY = 1 << 1,
            NX = 1 << 2,
            HOST_ONLY = 1 << 3,
            DRAMECC = 1 << 4,
            IMPRECISE = 1 << 5,
            SRAMECC = 1 << 6,
            HANG = 1 << 31,
        }
    }
}
