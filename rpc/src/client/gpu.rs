//! The [`Wave`] operations on NVIDIA and AMD GPUs, through LLVM's intrinsics.

use super::Wave;

/// The warp or wavefront that runs this code. Needs sm_70 or later on NVPTX.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gpu;

/// A reply usually comes within this many polls. After that the wave sleeps longer between polls,
/// to leave the bus free.
const EAGER_ATTEMPTS: u32 = 8;

#[cfg(target_arch = "nvptx64")]
mod nvptx {
    use super::{EAGER_ATTEMPTS, Gpu, Wave};

    unsafe extern "C" {
        #[link_name = "llvm.nvvm.read.ptx.sreg.laneid"]
        safe fn lane_id() -> u32;
        #[link_name = "llvm.nvvm.read.ptx.sreg.warpid"]
        safe fn warp_id() -> u32;
        #[link_name = "llvm.nvvm.read.ptx.sreg.nwarpid"]
        safe fn warps_per_multiprocessor() -> u32;
        #[link_name = "llvm.nvvm.read.ptx.sreg.smid"]
        safe fn multiprocessor_id() -> u32;
        #[link_name = "llvm.nvvm.activemask"]
        safe fn active_mask() -> u32;
        #[link_name = "llvm.nvvm.bar.warp.sync"]
        safe fn sync(mask: u32);
        #[link_name = "llvm.nvvm.vote.ballot.sync"]
        safe fn ballot(mask: u32, vote: bool) -> u32;
        #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
        safe fn shuffle(mask: u32, value: u32, lane: u32, clamp: u32) -> u32;
        #[link_name = "llvm.nvvm.nanosleep"]
        safe fn sleep(nanoseconds: u32);
    }

    impl Wave for Gpu {
        #[inline(always)]
        fn lane(&self) -> u32 {
            lane_id()
        }

        #[inline(always)]
        fn converged(&self) -> u64 {
            active_mask().into()
        }

        #[inline(always)]
        fn ballot(&self, mask: u64, vote: bool) -> u64 {
            sync(mask as u32);
            u64::from(ballot(mask as u32, vote)) & mask
        }

        #[inline(always)]
        fn broadcast(&self, mask: u64, value: u32) -> u32 {
            shuffle(mask as u32, value, mask.trailing_zeros(), 31)
        }

        #[inline(always)]
        fn home(&self, _: u32) -> u32 {
            multiprocessor_id() * warps_per_multiprocessor() + warp_id()
        }

        #[inline(always)]
        fn pause(&self, attempts: u32) {
            if let Some(late) = attempts.checked_sub(EAGER_ATTEMPTS) {
                sleep(64 << (late / 2).min(14));
            }
        }
    }
}

#[cfg(target_arch = "amdgpu")]
mod amdgpu {
    use core::sync::atomic::{Ordering::SeqCst, compiler_fence};

    use super::{EAGER_ATTEMPTS, Gpu, Wave};

    unsafe extern "C" {
        #[link_name = "llvm.amdgcn.mbcnt.lo"]
        safe fn lanes_below_low(mask: u32, base: u32) -> u32;
        #[link_name = "llvm.amdgcn.mbcnt.hi"]
        safe fn lanes_below_high(mask: u32, base: u32) -> u32;
        #[link_name = "llvm.amdgcn.ballot.i64"]
        safe fn ballot(vote: bool) -> u64;
        #[link_name = "llvm.amdgcn.wave.barrier"]
        safe fn wave_barrier();
        #[link_name = "llvm.amdgcn.wavefrontsize"]
        safe fn wave_size() -> u32;
        #[link_name = "llvm.amdgcn.workgroup.id.x"]
        safe fn group_id() -> u32;
        #[link_name = "llvm.amdgcn.workitem.id.x"]
        safe fn item_id() -> u32;
        #[link_name = "llvm.amdgcn.ds.bpermute"]
        safe fn from_lane(lane_times_4: u32, value: u32) -> u32;
        #[link_name = "llvm.amdgcn.s.sleep"]
        safe fn sleep(units_of_64_cycles: u32);
    }

    impl Wave for Gpu {
        #[inline(always)]
        fn lane(&self) -> u32 {
            lanes_below_high(!0, lanes_below_low(!0, 0))
        }

        #[inline(always)]
        fn converged(&self) -> u64 {
            wave_barrier();
            ballot(true)
        }

        #[inline(always)]
        fn ballot(&self, mask: u64, vote: bool) -> u64 {
            compiler_fence(SeqCst);
            wave_barrier();
            ballot(vote) & mask
        }

        #[inline(always)]
        fn broadcast(&self, mask: u64, value: u32) -> u32 {
            from_lane(mask.trailing_zeros() * 4, value)
        }

        #[inline(always)]
        fn home(&self, ports: u32) -> u32 {
            // We do not know how many waves the work-group has. Reversing the bits of the wave's
            // number spreads them evenly over the ports in any case.
            let wave = item_id() / wave_size();
            group_id().wrapping_add((wave.reverse_bits() >> 27) * ports / 32)
        }

        #[inline(always)]
        fn pause(&self, attempts: u32) {
            if attempts < EAGER_ATTEMPTS { sleep(1) } else { sleep(127) }
        }
    }
}
