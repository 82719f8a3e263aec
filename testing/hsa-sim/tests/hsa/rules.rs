//! Each misuse of HSA stops the process with its own message.

use std::sync::atomic::Ordering::SeqCst;

use crate::client::{COARSE, FINE, Hsa, KERNARG, Kernel, LESS, SYSTEM_FENCES};
use crate::client::{address, barrier, eventually, with, with_quad, word};
use crate::image::{self, EMPTY, GRAPHICS, INCREMENT, TRAP};
use crate::process::expect_violation_with;

static ORDINARY: [u8; 256] = [1; 256];

fn copy_from(hsa: &Hsa, source: u64) {
    hsa.copy(hsa.device(), source, &[]);
}

/// A copy that waits for ever. Returns its signal.
fn stuck_copy(hsa: &Hsa, source: u64) -> u64 {
    hsa.copy(hsa.device(), source, &[hsa.signal()])
}

/// A kernel behind a gate.
fn stuck_kernel(hsa: &Hsa) -> (Kernel, u64) {
    let (kernel, gate) = (hsa.kernel(EMPTY, 0), hsa.gate());
    hsa.submit(&kernel.packet);
    (kernel, gate)
}

fn submit_with(hsa: &Hsa, index: usize, value: u32) {
    hsa.submit(&with(hsa.kernel(EMPTY, 0).packet, index, value));
}

fn submit_with_arguments(hsa: &Hsa, arguments: u64) {
    hsa.submit(&with_quad(hsa.kernel(EMPTY, 0).packet, 10, arguments));
}

fn lock(hsa: &Hsa) -> u64 {
    hsa.get("amd_memory_lock", &[address(&ORDINARY), 256, 0, 0])
}

fn wait_for_zero(hsa: &Hsa, signal: u64) {
    eventually(|| hsa.call("signal_wait_scacquire", &[signal, 0, 0, u64::MAX]) == 0);
}

// Memory.
rejects! {
    unpinned_copy, "unpinned", |hsa| copy_from(hsa, address(&ORDINARY));
    copy_by_a_locks_host_address, "use the address that the lock returned", |hsa| {
        lock(hsa);
        copy_from(hsa, address(&ORDINARY));
    };
    host_access_to_device_memory, "the host touched device memory", |hsa| word(hsa.device()).store(1, SeqCst);
    host_pool_without_grant, "no access grant", |hsa| copy_from(hsa, hsa.allocate(hsa.cpu, FINE));
    peer_memory_without_grant, "no access grant", |hsa| copy_from(hsa, hsa.allocate(hsa.peer, COARSE));
    grant_that_was_replaced, "no access grant", |hsa| copy_from(hsa, hsa.allow(hsa.peer, hsa.host(FINE)));
    grant_that_is_never_allowed, "never allowed", |hsa| _ = hsa.allow(hsa.cpu, hsa.device());
    copy_past_the_end, "overrun", |hsa| copy_from(hsa, hsa.device() + 1);
    fill_counted_in_bytes, "overrun", |hsa| hsa.ok("amd_memory_fill", &[hsa.device(), 0, 256]);
    overlapping_copy, "overlap", |hsa| {
        let memory = hsa.device();
        hsa.copy_into(memory, memory + 8, 16, &[], hsa.signal());
    };
    double_free, "no live allocation", |hsa| {
        [hsa.device(); 2].iter().for_each(|&memory| hsa.ok("amd_memory_pool_free", &[memory]));
    };
    free_under_a_copy, "freed while a copy", |hsa| {
        let memory = hsa.host(FINE);
        stuck_copy(hsa, memory);
        hsa.ok("amd_memory_pool_free", &[memory]);
    };
    unlock_under_a_copy, "unlocked while a copy", |hsa| {
        stuck_copy(hsa, lock(hsa));
        hsa.ok("amd_memory_unlock", &[address(&ORDINARY)]);
    };
    unlock_of_unlike_locks, "would undo none", |hsa| {
        lock(hsa);
        hsa.get("amd_memory_lock", &[address(&ORDINARY), 128, 0, 0]);
        hsa.ok("amd_memory_unlock", &[address(&ORDINARY)]);
    };
    unlock_by_the_device_address, "not a host address", |hsa| hsa.ok("amd_memory_unlock", &[lock(hsa)]);
}

// Signals.
rejects! {
    copy_without_a_signal, "needs a completion signal", |hsa| _ = hsa.copy_into(hsa.device(), hsa.device(), 8, &[], 0);
    wait_for_an_empty_copy, "copy of 0 bytes", |hsa| {
        hsa.wait(hsa.copy_into(hsa.device(), hsa.device(), 0, &[], hsa.signal()));
    };
    dependency_on_a_later_copy, "submitted later", |hsa| {
        let later = hsa.signal();
        hsa.copy(hsa.device(), hsa.device(), &[later]);
        hsa.copy_into(hsa.device(), hsa.device(), 8, &[], later);
    };
    reset_before_completion, "reset before its operation", |hsa| hsa.store(stuck_copy(hsa, hsa.device()), 1);
    destroy_before_completion, "destroyed before its operation", |hsa| {
        hsa.ok("signal_destroy", &[stuck_kernel(hsa).0.done]);
    };
    destroy_under_a_barrier, "while a barrier packet depends", |hsa| hsa.ok("signal_destroy", &[hsa.gate()]);
    reset_before_a_barrier_saw_zero, "before a barrier packet saw", |hsa| {
        let [_, second] = [hsa.gate(), hsa.gate()];
        hsa.store(second, 0);
        hsa.store(second, 1);
    };
    reset_before_a_handler_saw_zero, "before a handler saw", |hsa| {
        extern "C" fn block(_value: i64, entered: u64) -> bool {
            word(entered).store(1, SeqCst);
            loop {
                std::thread::park();
            }
        }
        let (signals, entered) = ([hsa.signal(), hsa.signal()], hsa.host(FINE));
        for signal in signals {
            hsa.ok("amd_signal_async_handler", &[signal, LESS, 1, block as *const () as u64, entered]);
            hsa.store(signal, 0);
            eventually(|| word(entered).load(SeqCst) == 1);
        }
        hsa.store(signals[1], 1);
    };
    one_signal_for_two_packets, "reused too soon", |hsa| hsa.submit(&stuck_kernel(hsa).0.packet);
    destroyed_signal, "not a live signal", |hsa| {
        let signal = hsa.signal();
        hsa.ok("signal_destroy", &[signal]);
        hsa.wait(signal);
    };
}

#[test]
fn wait_for_exactly_zero_on_a_failed_copy() {
    expect_violation_with("OFFRAMP_SIM_FAIL_COPY=1", "would hang on a failed signal", |hsa| {
        wait_for_zero(hsa, hsa.copy(hsa.device(), hsa.device(), &[]));
    });
}

#[test]
fn full_copy_queue_behind_a_trap() {
    expect_violation_with("HSA_ENABLE_SDMA=0", "wait for ever for its copy queue", |hsa| {
        let kernel = hsa.kernel(TRAP, 0);
        hsa.submit(&kernel.packet);
        (0..33).for_each(|_| _ = hsa.copy(hsa.device(), hsa.device(), &[kernel.done]));
    });
}

#[test]
fn load_behind_a_copy_behind_a_trap() {
    expect_violation_with("HSA_ENABLE_SDMA=0", "wait for ever for its copy queue", |hsa| {
        let kernel = hsa.kernel(TRAP, 0);
        hsa.submit(&kernel.packet);
        hsa.copy(hsa.device(), hsa.device(), &[kernel.done]);
        hsa.kernel(EMPTY, 0);
    });
}

// Queues.
rejects! {
    doorbell_before_the_header, "half-published", |hsa| hsa.submit(&[]);
    header_before_the_body, "half-published", |hsa| hsa.submit(&barrier(0, 0)[..14]);
    reserved_field, "reserved field", |hsa| submit_with(hsa, 12, 1);
    doorbell_past_the_packet, "not a reserved packet", |hsa| hsa.ring(hsa.queue, hsa.reserve(hsa.queue) + 1);
    falling_doorbell_on_a_single_queue, "went back", |hsa| {
        let queue = hsa.new_queue(1);
        for index in [hsa.reserve(queue), hsa.reserve(queue)].into_iter().rev() {
            hsa.write(queue, index, &barrier(0, 0));
            hsa.ring(queue, index);
        }
    };
    full_queue, "full queue", |hsa| {
        let packet = barrier(hsa.gate(), 0);
        (0..64).for_each(|_| hsa.submit(&packet));
    };
    overwritten_packet, "overwritten after it was published", |hsa| {
        let (kernel, gate) = stuck_kernel(hsa);
        hsa.write(hsa.queue, 1, &barrier(0, 0));
        hsa.store(gate, 0);
        hsa.wait(kernel.done);
    };
    barrier_on_a_later_packet, "deadlock", |hsa| hsa.submit(&barrier(0, hsa.gate()));
    queue_destroyed_with_work, "with work in it", |hsa| {
        hsa.gate();
        hsa.ok("queue_destroy", &[hsa.queue]);
    };
    exhaustion_after_a_destroyed_queue, "would use the freed queue", |hsa| {
        hsa.ok("queue_destroy", &[hsa.queue]);
        hsa.device();
        hsa.get("amd_memory_pool_allocate", &[hsa.pool(hsa.gpu, COARSE), 4 << 30, 0]);
    };
    copy_after_a_kernel_without_release, "no system-scope release", |hsa| {
        let kernel = hsa.kernel(EMPTY, 0);
        hsa.submit(&with(kernel.packet, 0, kernel.packet[0] & !SYSTEM_FENCES));
        hsa.wait(hsa.copy(hsa.device(), hsa.device(), &[kernel.done]));
    };
    kernel_after_a_copy_without_acquire, "no system-scope acquire", |hsa| {
        let kernel = hsa.kernel(EMPTY, 0);
        hsa.submit(&barrier(hsa.copy(hsa.device(), hsa.device(), &[]), 0));
        hsa.submit(&with(kernel.packet, 0, kernel.packet[0] & !SYSTEM_FENCES));
        hsa.wait(kernel.done);
    };
}

// Dispatches and code.
rejects! {
    arguments_reused_too_soon, "arguments changed", |hsa| {
        let (kernel, gate) = stuck_kernel(hsa);
        word(kernel.arguments).store(7, SeqCst);
        hsa.store(gate, 0);
        hsa.wait(kernel.done);
    };
    arguments_freed_too_soon, "holds a kernel's arguments", |hsa| {
        hsa.ok("amd_memory_pool_free", &[stuck_kernel(hsa).0.arguments]);
    };
    arguments_from_another_pool, "not in the kernarg pool", |hsa| submit_with_arguments(hsa, hsa.host(FINE));
    arguments_without_grant, "no access grant", |hsa| submit_with_arguments(hsa, hsa.allocate(hsa.cpu, KERNARG));
    misaligned_arguments, "not aligned", |hsa| submit_with_arguments(hsa, hsa.host(KERNARG) + 8);
    wrong_hidden_argument, "block_count_x is 1, but should be 2", |hsa| submit_with(hsa, 3, 128);
    grid_counted_in_groups, "counts work-items", |hsa| submit_with(hsa, 3, 1);
    group_beyond_the_kernels_limit, "max_flat_workgroup_size", |hsa| {
        hsa.submit(&with(with(hsa.kernel(EMPTY, 0).packet, 1, 1 << 16 | 512), 3, 512));
    };
    static_lds_left_out, "below the static", |hsa| submit_with(hsa, 7, 0);
    private_bytes_left_out, "private bytes", |hsa| submit_with(hsa, 6, 0);
    dynamic_stack_left_out, "dynamic stack", |hsa| submit_with(hsa, 6, 16);
    unknown_kernel_object, "not a kernel object", |hsa| submit_with(hsa, 8, 64);
    unknown_instruction, "unimplemented instruction v_cubeid_f32", |hsa| hsa.run(&hsa.kernel(GRAPHICS, 0));
    fault_without_a_handler, "memory fault at 0x40", |hsa| hsa.run(&hsa.kernel(INCREMENT, 0x40));
    lookup_before_freeze, "before its executable was frozen", |hsa| {
        hsa.symbol(hsa.load(&image::build(EMPTY)).unwrap());
    };
    unload_under_a_kernel, "is in flight", |hsa| hsa.ok("executable_destroy", &[stuck_kernel(hsa).0.executable]);
    image_gone_before_its_reader, "before its reader", |hsa| {
        let bytes = hsa.host(FINE);
        let reader = hsa.get("code_object_reader_create_from_memory", &[bytes, 256]);
        word(bytes).store(1, SeqCst);
        hsa.ok("code_object_reader_destroy", &[reader]);
    };
}
