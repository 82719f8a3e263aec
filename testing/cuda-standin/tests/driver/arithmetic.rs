//! Instructions whose edge cases are easy to get wrong, with the values that the PTX ISA defines.

use crate::cuda::*;
use crate::process::{Ending::Quiet, expect};

/// Each leaves its result in `%r0`.
const NARROW: &[(&str, u32)] = &[
    ("shr.s32 %r0, 0x80000000, 40;", u32::MAX),
    ("shr.u32 %r0, -1, 28;", 15),
    ("shl.b32 %r0, 1, 32;", 0),
    ("div.s32 %r0, -7, 2;", -3i32 as u32),
    ("rem.s32 %r0, -7, 2;", u32::MAX),
    ("div.u32 %r0, -2, 2;", 0x7FFF_FFFF),
    ("min.s32 %r0, -1, 1;", u32::MAX),
    ("min.u32 %r0, -1, 1;", 1),
    ("mul.hi.s32 %r0, -2, 0x40000001;", u32::MAX),
    ("mul.hi.u32 %r0, -1, -1;", 0xFFFF_FFFE),
    ("bfe.s32 %r0, 0xA0, 4, 4;", -6i32 as u32),
    ("bfe.u32 %r0, -1, 28, 8;", 15),
    ("bfi.b32 %r0, 0xF5, 0x1111, 4, 4;", 0x1151),
    ("clz.b32 %r0, 1;", 31),
    ("brev.b32 %r0, 3;", 0xC000_0000),
    ("prmt.b32 %r0, 0x03020180, 0x07060504, 0x8417;", 0xFF04_0107),
    ("shf.l.wrap.b32 %r0, 0xAB000000, 0xCD, 40;", 0xCDAB),
    ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 1, 2;", 4),
    ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 2;", 2),
    ("mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, 4, 10;", 14),
    ("cvt.s32.s8 %r0, 0x180;", -128i32 as u32),
    ("cvt.sat.u8.s32 %r0, -4;", 0),
    ("cvt.rzi.s32.f64 %r0, -2.9;", -2i32 as u32),
    ("cvt.rni.s32.f32 %r0, 2.5;", 2),
    ("cvt.rzi.s32.f64 %r0, 10000000000.0;", 0x7FFF_FFFF),
    ("cvt.rz.f32.u32 %r0, -1;", 0x4F7F_FFFF),
    ("cvt.sat.f32.f32 %r0, 1.5;", 0x3F80_0000),
    ("div.rn.f32 %r0, 1.0, 3.0;", 0x3EAA_AAAB),
    ("div.rz.f32 %r0, 1.0, 3.0;", 0x3EAA_AAAA),
    ("fma.rm.f32 %r0, -1.0, 1.0, 0f80000001;", 0xBF80_0001),
    ("setp.ne.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 1, 0, %p0;", 0),
    ("setp.neu.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 1, 0, %p0;", 1),
    ("setp.lt.s32 %p0|%p1, -1, 0; setp.eq.and.u32 %p2, 1, 1, !%p1; selp.u32 %r0, 1, 0, %p2;", 1),
    ("mov.b64 {_, %r0}, 0x500000006;", 5),
    ("st.u32 [%arg], 3; atom.inc.u32 %r1, [%arg], 3; ld.u32 %r0, [%arg];", 0),
    ("st.u8 [%arg], 0xFE; ld.s8 %r0, [%arg];", -2i32 as u32),
];

/// Each leaves its result in `%d0`.
const WIDE: &[(&str, u64)] = &[
    ("mul.wide.s32 %d0, -2, 3;", -6i64 as u64),
    ("mul.wide.u32 %d0, -1, 2;", 0x1_FFFF_FFFE),
    ("mul.hi.u64 %d0, -1, -1;", u64::MAX - 1),
    ("add.s32 %r0, -1, -1; cvt.u64.u32 %d0, %r0;", 0xFFFF_FFFE),
    ("mov.b64 %d0, {-1, 2};", 0x2_FFFF_FFFF),
    ("add.rp.f64 %d0, 1.0, 0d0000000000000001;", 0x3FF0_0000_0000_0001),
    ("sub.rz.f64 %d0, 1.0, 0d0000000000000001;", 0x3FEF_FFFF_FFFF_FFFF),
    ("cvt.rmi.f64.f64 %d0, -0.5;", (-1f64).to_bits()),
    ("cvt.rn.f64.u64 %d0, -1;", 0x43F0_0000_0000_0000),
    ("copysign.f64 %d0, -1.0, 2.0;", (-2f64).to_bits()),
];

#[test]
fn edge_cases_give_the_defined_values() {
    expect(Quiet, || {
        open(0);
        let buffer = allocate(8);
        let run = |code, store| ok(Kernel::new(&format!("{code} {store}")).run(ONE_THREAD, buffer));
        for &(code, expected) in NARROW {
            run(code, "st.u32 [%arg], %r0;");
            assert_eq!(read::<u32>(buffer, 1), [expected], "{code}");
        }
        for &(code, expected) in WIDE {
            run(code, "st.u64 [%arg], %d0;");
            assert_eq!(read::<u64>(buffer, 1), [expected], "{code}");
        }
    });
}
