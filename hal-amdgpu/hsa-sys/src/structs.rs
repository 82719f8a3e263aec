//! Handles, packets and other structures.

use core::ffi::c_void;

use crate::{EventType, PointerType, QueueType};

structures! {
    /// A CPU node or a GPU.
    Agent: "hsa_agent_t" { handle: u64 }
    /// An instruction set.
    Isa: "hsa_isa_t" { handle: u64 }
    /// Memory of one kind that belongs to one agent.
    MemoryPool: "hsa_amd_memory_pool_t" { handle: u64 }
    /// A counter that the host and the GPUs can wait on. In a packet, a handle of 0 means no
    /// signal.
    Signal: "hsa_signal_t" { handle: u64 }
    /// A code object that is ready to be loaded.
    CodeObjectReader: "hsa_code_object_reader_t" { handle: u64 }
    /// A code object within an executable.
    LoadedCodeObject: "hsa_loaded_code_object_t" { handle: u64 }
    /// A set of loaded code objects.
    Executable: "hsa_executable_t" { handle: u64 }
    /// A kernel or variable of an executable.
    Symbol: "hsa_executable_symbol_t" { handle: u64 }

    /// The public part of a queue.
    Queue: "hsa_queue_t" {
        kind as "type": QueueType,
        features: u32,
        base_address: *mut c_void,
        doorbell_signal: Signal,
        size: u32,
        reserved1: u32,
        id: u64,
    }

    /// A packet that runs a kernel. Its grid size counts threads ("work-items"), not groups.
    DispatchPacket: "hsa_kernel_dispatch_packet_t" {
        header: u16,
        setup: u16,
        workgroup_size_x: u16,
        workgroup_size_y: u16,
        workgroup_size_z: u16,
        reserved0: u16,
        grid_size_x: u32,
        grid_size_y: u32,
        grid_size_z: u32,
        private_segment_size: u32,
        group_segment_size: u32,
        kernel_object: u64,
        kernarg_address: *mut c_void,
        reserved2: u64,
        completion_signal: Signal,
    }

    /// A packet that holds up its queue until each of its dependencies has been seen at 0.
    BarrierAndPacket: "hsa_barrier_and_packet_t" {
        header: u16,
        reserved0: u16,
        reserved1: u32,
        dep_signal: [Signal; 5],
        reserved2: u64,
        completion_signal: Signal,
    }

    /// What the runtime knows of an address. Set `size` before asking.
    PointerInfo: "hsa_amd_pointer_info_t" {
        size: u32,
        kind as "type": PointerType,
        agent_base as "agentBaseAddress": *mut c_void,
        host_base as "hostBaseAddress": *mut c_void,
        bytes as "sizeInBytes": usize,
        user_data as "userData": *mut c_void,
        owner as "agentOwner": Agent,
        global_flags: u32,
    }

    /// When a kernel ran, in ticks of the runtime's clock.
    DispatchTime: "hsa_amd_profiling_dispatch_time_t" { start: u64, end: u64 }
    /// When a copy ran, in ticks of the runtime's clock.
    CopyTime: "hsa_amd_profiling_async_copy_time_t" { start: u64, end: u64 }

    /// A bad access by a GPU.
    MemoryFault: "hsa_amd_gpu_memory_fault_info_t" {
        agent: Agent,
        virtual_address: u64,
        fault_reason_mask: u32,
    }

    /// A system event. In C the second field is a union, each of whose members starts with the
    /// agent.
    Event: "hsa_amd_event_t" {
        event_type: EventType,
        memory_fault: MemoryFault,
    }
}
