//! Settings, zero-copy and peers.

use offramp_core::ErrorKind::{OutOfMemory, Unsupported};
use offramp_core::hal::{Launch, MemoryKind, QueueModel};
use offramp_core::stream::Piece;

use crate::fixture::{Fixture, assert_fails, env_number, open, simulate};

#[test]
fn a_queue_size_that_hsa_would_reject_gives_way_to_the_nearest() {
    let runs = [4, 100, 1 << 18].map(|size| format!("LIBOMPTARGET_AMDGPU_HSA_QUEUE_SIZE={size}"));
    simulate(&runs, || {
        let fixture = Fixture::new();
        // SAFETY: the handle is an HSA queue's address, and no queue is ever destroyed.
        let size = unsafe { (*(fixture.stream().native() as *const hsa_sys::Queue)).size };
        let wanted = env_number("LIBOMPTARGET_AMDGPU_HSA_QUEUE_SIZE").unwrap();
        assert!([(4, 64), (100, 128), (1 << 18, 1 << 17)].contains(&(wanted, size)));
    });
}

#[test]
fn settings_shape_the_device() {
    let settings = "OFFRAMP_SIM_CUS=5 LIBOMPTARGET_AMDGPU_TEAMS_PER_CU=3 \
        LIBOMPTARGET_AMDGPU_NUM_HSA_QUEUES=100000 LIBOMPTARGET_AMDGPU_HSA_QUEUE_BUSY_TRACKING=0 \
        LIBOMPTARGET_AMDGPU_MAX_ASYNC_COPY_BYTES=77 LIBOMPTARGET_AMDGPU_STREAM_BUSYWAIT=9 \
        LIBOMPTARGET_AMDGPU_NUM_INITIAL_HSA_SIGNALS=11";
    simulate(&[settings], || {
        let info = open(0).unwrap().info().clone();
        assert_eq!((info.default_groups, info.synchronous_copy_bytes), (15, 77));
        assert_eq!((info.initial_signals, info.spin.unwrap().as_micros()), (11, 9));
        assert!(matches!(info.queues, QueueModel::Shared { limit: 2..1000, track_busy: false }));
        assert_ne!(info.uid, open(1).unwrap().info().uid);
    });
}

#[test]
fn zero_copy_needs_xnack_and_an_apu_or_the_users_word() {
    let runs = [
        "",
        "OMPX_APU_MAPS=1",
        "OFFRAMP_SIM_APU=1 HSA_XNACK=0",
        "HSA_XNACK=1 UNIFIED=1",
        "HSA_XNACK=1 UNIFIED=1 OFFRAMP_SIM_ARCH=gfx942 OFFRAMP_SIM_ROCR=7",
        "HSA_XNACK=1 UNIFIED=1 ZERO_COPY=1 OMPX_APU_MAPS=1 OFFRAMP_SIM_ROCR=5.2",
        "HSA_XNACK=1 UNIFIED=1 ZERO_COPY=1 OFFRAMP_SIM_APU=1",
    ];
    simulate(&runs, || {
        let info = open(0).unwrap().info().clone();
        assert_eq!(info.unified_memory, env_number("UNIFIED").is_some());
        assert_eq!(info.prefers_zero_copy, env_number("ZERO_COPY").is_some());
    });
}

#[test]
fn a_peers_variables_can_be_copied_and_its_allocations_used() {
    simulate(&["", "OFFRAMP_SIM_PEERS=0"], || {
        let fixture = Fixture::new();
        let peer = Fixture::start(1).unwrap();
        let table = peer.module.global("table").unwrap();
        let far = peer.context.device();
        let near = fixture.context.allocate(32, 8).unwrap().address();
        let mut stream = fixture.stream();
        // SAFETY: both ranges outlive the stream.
        let copied = unsafe { stream.copy_from_peer(near, far, table.address, 32) };
        assert_eq!(
            fixture.context.device().reaches(far),
            env_number("OFFRAMP_SIM_PEERS").is_none()
        );
        if !fixture.context.device().reaches(far) {
            return assert_fails(copied, Unsupported, "cannot reach");
        }
        copied.and_then(|()| stream.synchronize()).unwrap();
        peer.run(&Launch::new(&*peer.kernel("add"), &[near, 5], 1, 1)).unwrap();
        // SAFETY: as above.
        unsafe { stream.download(&[Piece::new(fixture.shared as _, near, 32)]) }.unwrap();
        stream.synchronize().unwrap();
        assert_eq!(fixture.words()[..4], [15, 20, 30, 40]);
    });
}

#[test]
fn exhaustion_is_out_of_memory() {
    simulate(&["OFFRAMP_SIM_MEMORY=16M"], || {
        // ROCr would not survive it if this destroyed a queue.
        drop(open(0).unwrap());
        let context = open(0).unwrap();
        let allocate = |size| context.device().allocate(MemoryKind::Device, size);
        assert_fails(allocate(1 << 40), OutOfMemory, "hsa_amd_memory_pool_allocate");
        allocate(10 << 20).unwrap();
        assert_fails(allocate(10 << 20), OutOfMemory, "10485760 bytes");
    });
}

#[test]
fn a_device_that_is_started_again_gets_its_old_queue() {
    let counts = simulate(&[""], || {
        for _ in 0..3 {
            let fixture = Fixture::new();
            let words =
                fixture.run(&Launch::new(&*fixture.kernel("add"), &[fixture.shared, 5], 1, 1));
            assert_eq!(words.unwrap()[0], 5);
        }
    });
    let Some([counts]) = counts.as_deref() else { return };
    assert_eq!(counts["live_queues"], 1);
}

#[test]
fn the_clock_has_its_rate_even_where_the_runtime_does_not_say() {
    let runs = ["MHZ=25", "MHZ=25 OFFRAMP_SIM_ROCR=5.2", "MHZ=100 OFFRAMP_SIM_ARCH=gfx942"];
    simulate(&runs, || {
        assert_eq!(open(0).unwrap().info().clock_hz, env_number("MHZ").unwrap() * 1_000_000);
    });
}
