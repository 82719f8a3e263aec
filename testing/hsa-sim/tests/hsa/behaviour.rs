//! What the simulator does for a program that keeps the rules.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::client::{COARSE, FINE, Hsa, QUEUE_ERROR, address, eventually, with, word};
use crate::image::{self, EMPTY, HANDSHAKE, INCREMENT, TRAP};
use crate::process::expect_success;

fn assert_counts(output: &str, expected: &[&str]) {
    for line in expected {
        assert!(output.lines().any(|it| it == *line), "no `{line}` in:\n{output}");
    }
}

/// Returns the address that the kernel's fault reports.
fn fault_of(hsa: &Hsa, pointer: u64) -> u64 {
    extern "C" fn record(event: &[u64; 3], faulted: &AtomicU64) -> u32 {
        faulted.store(event[2], SeqCst);
        0
    }
    let faulted = AtomicU64::new(0);
    hsa.ok("amd_register_system_event_handler", &[record as *const () as u64, address(&faulted)]);
    let kernel = hsa.kernel(INCREMENT, pointer);
    hsa.submit(&kernel.packet);
    eventually(|| faulted.load(SeqCst) != 0);
    assert_eq!(hsa.call("signal_load_scacquire", &[kernel.done]), 1);
    faulted.load(SeqCst)
}

#[test]
fn a_chain_of_copies_and_a_kernel_is_run_and_counted() {
    let output = expect_success("", |hsa| {
        let (host, device) = (hsa.host(FINE), hsa.device());
        word(host).store(100, SeqCst);
        let kernel = hsa.kernel(INCREMENT, device);
        hsa.submit(&crate::client::barrier(hsa.copy(device, host, &[]), 0));
        hsa.submit(&kernel.packet);
        assert_eq!(hsa.wait(hsa.copy(host, device, &[kernel.done])), 0);
        assert_eq!(word(host).load(SeqCst), 164);
        hsa.ok("amd_memory_pool_free", &[device]);
    });
    assert_counts(&output, &["packets 2", "copies 2", "copied_bytes 512", "instructions 5"]);
    assert_counts(&output, &["live_allocations 2", "live_bytes 512", "live_signals 3"]);
    assert_counts(&output, &["live_queues 1", "live_executables 1", "live_locks 0"]);
}

#[test]
fn only_resident_groups_run_and_they_see_fine_grained_memory() {
    expect_success("OFFRAMP_SIM_CUS=1", |hsa| {
        let shared = hsa.host(FINE);
        let kernel = hsa.kernel(HANDSHAKE, shared);
        word(kernel.arguments + 8).store(20, SeqCst);
        hsa.submit(&with(kernel.packet, 3, 20 * 64));
        eventually(|| word(shared).load(SeqCst) >= 16 * 64);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(word(shared).load(SeqCst), 16 * 64);
        word(shared + 4).store(1, SeqCst);
        hsa.wait(kernel.done);
        assert_eq!(word(shared).load(SeqCst), 20 * 64);
    });
}

#[test]
fn coarse_grained_host_memory_changes_only_at_a_system_release() {
    expect_success("", |hsa| {
        let memory = hsa.host(COARSE);
        let kernel = hsa.kernel(INCREMENT, memory);
        hsa.submit(&with(kernel.packet, 0, kernel.packet[0] & !(3 << 11)));
        hsa.wait(kernel.done);
        assert_eq!(word(memory).load(SeqCst), 0);
        hsa.run(&hsa.kernel(EMPTY, 0));
        assert_eq!(word(memory).load(SeqCst), 64);
    });
}

#[test]
fn copies_overtake_each_other_unless_the_seed_is_zero() {
    fn print_whether_one_overtakes(hsa: &Hsa) {
        let (source, target) = (hsa.host(FINE), hsa.host(FINE));
        word(source + 4).store(1, SeqCst);
        let overtaken = (0..200).any(|_| {
            let gate = hsa.signal();
            let copies =
                [0, 4].map(|at| hsa.copy_into(target, source + at, 4, &[gate], hsa.signal()));
            hsa.store(gate, 0);
            assert_eq!(copies.map(|copy| hsa.wait(copy)), [0, 0]);
            word(target).load(SeqCst) == 0
        });
        println!("\novertaken {overtaken}");
    }
    for (seed, line) in [(0, "overtaken false"), (7, "overtaken true")] {
        let output =
            expect_success(&format!("OFFRAMP_SIM_SEED={seed}"), print_whether_one_overtakes);
        assert_counts(&output, &[line]);
    }
}

#[test]
fn a_trap_reaches_the_queues_callback() {
    expect_success("", |hsa| {
        hsa.submit(&hsa.kernel(TRAP, 0).packet);
        eventually(|| QUEUE_ERROR.load(SeqCst) == 0x1016);
    });
}

#[test]
fn too_much_lds_reaches_the_queues_callback() {
    expect_success("", |hsa| {
        hsa.submit(&with(hsa.kernel(EMPTY, 0).packet, 7, 65540));
        eventually(|| QUEUE_ERROR.load(SeqCst) == 0x1003);
    });
}

#[test]
fn a_kernel_faults_past_the_end_of_an_allocation() {
    expect_success("", |hsa| {
        let past = hsa.device() + 256;
        assert_eq!(fault_of(hsa, past), past);
    });
}

#[test]
fn a_kernel_faults_on_memory_with_no_grant() {
    expect_success("", |hsa| {
        let closed = hsa.allocate(hsa.cpu, FINE);
        assert_eq!(fault_of(hsa, closed), closed);
    });
}

#[test]
fn ordinary_memory_faults_without_xnack() {
    expect_success("", |hsa| {
        let ordinary = AtomicU32::new(0);
        assert_eq!(fault_of(hsa, address(&ordinary)), address(&ordinary));
    });
}

#[test]
fn an_apu_reaches_ordinary_memory() {
    expect_success("OFFRAMP_SIM_APU=1 OFFRAMP_SIM_ARCH=gfx90a", |hsa| {
        let ordinary = AtomicU32::new(0);
        hsa.run(&hsa.kernel(INCREMENT, address(&ordinary)));
        assert_eq!(ordinary.load(SeqCst), 64);
    });
}

#[test]
fn failures_can_be_injected() {
    // Starting up makes two fallible calls.
    let settings = "OFFRAMP_SIM_FAIL=3 OFFRAMP_SIM_FAIL_COPY=2 OFFRAMP_SIM_MEMORY=8K";
    let output = expect_success(settings, |hsa| {
        assert_eq!(hsa.try_get("signal_create", &[1, 0, 0]), Err(0x1008));
        let (to, from) = (hsa.device(), hsa.device());
        let pool = hsa.pool(hsa.gpu, COARSE);
        assert_eq!(hsa.try_get("amd_memory_pool_allocate", &[pool, 1, 0]), Err(0x1008));
        assert_eq!([(); 3].map(|()| hsa.wait(hsa.copy(to, from, &[]))), [0, -1, 0]);
    });
    assert_counts(&output, &["fallible 12"]);
}

#[test]
fn bad_arguments_get_rocrs_status() {
    expect_success("OFFRAMP_SIM_ARCH=gfx90a:xnack-", |hsa| {
        for size in [4, 96, 1 << 18] {
            assert_eq!(hsa.try_get("queue_create", &[hsa.gpu, size, 0, 0, 0, 0, 0]), Err(0x1001));
        }
        let pool = hsa.pool(hsa.gpu, COARSE);
        assert_eq!(hsa.try_get("amd_memory_pool_allocate", &[pool, 0, 0]), Err(0x1001));
        let (to, from, done) = (hsa.device(), hsa.device(), hsa.signal());
        let copy = |agent, list| {
            hsa.status("amd_memory_async_copy", &[to, agent, from, agent, 8, 0, list, done])
        };
        assert_eq!([copy(hsa.gpu, address(&done)), copy(0, 0)], [0x1001, 0x1004]);
        // The image's flags become gfx942, and then xnack+.
        for (offset, byte) in [(48, 0x4C), (49, 7)] {
            let mut image = image::build(EMPTY);
            image[offset] = byte;
            assert_eq!(hsa.load(&image), Err(0x100D));
        }
        assert_eq!(hsa.load(&image::build(EMPTY)[..0x200]), Err(0x1010));
    });
}

#[test]
fn each_release_has_its_own_habits() {
    fn describe(hsa: &Hsa) {
        let symbol = hsa.symbol(hsa.kernel(EMPTY, 0).executable);
        let stack = hsa.get("executable_symbol_get_info", &[symbol, 15]);
        let clock = hsa.try_get("agent_get_info", &[hsa.gpu, 0xA016]).is_ok();
        let mut grid = [0u32; 3];
        hsa.ok("agent_get_info", &[hsa.gpu, 9, grid.as_mut_ptr() as u64]);
        let mut v6 = image::build(EMPTY);
        v6[8] = 4;
        println!(
            "\nstack {stack}, clock {clock}, grid {:x}, v6 {}",
            grid[1],
            hsa.load(&v6).is_ok()
        );
    }
    for (release, line) in [
        ("5.2", "stack 0, clock false, grid ffffffff, v6 false"),
        ("6.3", "stack 1, clock true, grid ffffffff, v6 true"),
        ("7", "stack 1, clock true, grid ffff, v6 true"),
    ] {
        assert_counts(&expect_success(&format!("OFFRAMP_SIM_ROCR={release}"), describe), &[line]);
    }
}

#[test]
fn exit_handlers_can_still_run_kernels() {
    extern "C" fn at_exit() {
        let hsa = Hsa::start();
        hsa.run(&hsa.kernel(EMPTY, 0));
    }
    // SAFETY: the handler is a plain function of this executable.
    let output = expect_success("", |_| assert_eq!(unsafe { libc::atexit(at_exit) }, 0));
    assert_counts(&output, &["dispatches 1"]);
}
