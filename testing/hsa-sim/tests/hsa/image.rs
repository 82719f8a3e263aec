//! A minimal gfx90a code object with one kernel, `k`, so that these tests need no compiler.
//!
//! The kernel's arguments are a pointer and `hidden_block_count_x`. It has 64 bytes of LDS, and
//! 16 private bytes and a dynamic stack.

use rmpv::Value;

const END: u32 = 0xBF81_0000;
/// `s_load_dwordx2 s[0:1], s[0:1], 0`, then `v_mov_b32 v1, 0` and `v_mov_b32 v2, 1`.
const PROLOGUE: [u32; 4] = [0xC006_0000, 0, 0x7E02_0280, 0x7E04_0281];
/// `global_atomic_add v1, v2, s[0:1]`.
const ADD: [u32; 2] = [0xDD08_8000, 0x0201];

pub(crate) const EMPTY: &[u32] = &[];
/// Every work-item adds 1 to the pointer's word.
pub(crate) const INCREMENT: &[u32] = &ADD;
/// Adds 1 to the first word, then polls the second until it is not 0.
pub(crate) const HANDSHAKE: &[u32] = &[
    ADD[0],
    ADD[1],
    0xDC51_8004, // global_load_dword v3, v1, s[0:1] offset:4 glc
    0x0300_0001,
    0x7D94_0680, // v_cmp_eq_u32 vcc, 0, v3
    0xBF87_FFFC, // s_cbranch_vccnz, back to the load
];
/// `s_trap 2`.
pub(crate) const TRAP: &[u32] = &[0xBF92_0002];
/// `v_cubeid_f32 v0, v0, v0, v0`.
pub(crate) const GRAPHICS: &[u32] = &[0xD1C4_0000, 0x0402_0100];

fn metadata() -> Vec<u8> {
    let map = |pairs: &[(&str, Value)]| {
        Value::Map(pairs.iter().map(|(key, value)| ((*key).into(), value.clone())).collect())
    };
    let hidden = map(&[
        (".value_kind", "hidden_block_count_x".into()),
        (".offset", 8.into()),
        (".size", 4.into()),
    ]);
    let kernel = map(&[
        (".symbol", "k.kd".into()),
        (".kernarg_segment_size", 16.into()),
        (".max_flat_workgroup_size", 256.into()),
        (".args", vec![hidden].into()),
    ]);
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &map(&[("amdhsa.kernels", vec![kernel].into())]))
        .unwrap();
    bytes
}

pub(crate) fn build(body: &[u32]) -> Vec<u8> {
    let [sections, symbols, names, note, descriptor, text] =
        [0x100, 0x200, 0x280, 0x300, 0x400, 0x500];
    let metadata = metadata();
    let mut file = vec![0; 0x600];
    let mut put = |at: u32, words: &[u32]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        file[at as usize..][..bytes.len()].copy_from_slice(&bytes);
    };
    // The header: code object v5, a shared object for gfx90a with any xnack and sramecc.
    put(0, &[0x464C_457F, 0x4001_0102, 3, 0, 224 << 16 | 3, 1, 0, 0, 64, 0, sections, 0, 0x53F]);
    put(52, &[56 << 16 | 64, 64 << 16 | 2, 3]);
    let note_size = 20 + metadata.len().next_multiple_of(4) as u32;
    put(64, &[1, 5, 0, 0, 0, 0, 0, 0, 0x600, 0, 0x600, 0, 0x1000, 0]);
    put(120, &[4, 4, note, 0, note, 0, note, 0, note_size, 0, note_size, 0, 4, 0]);
    put(sections + 64, &[0, 11, 2, 0, symbols, 0, symbols, 0, 48, 0, 2, 1, 8, 0, 24, 0]);
    put(sections + 128, &[0, 3, 2, 0, names, 0, names, 0, 8, 0, 0, 0, 1, 0, 0, 0]);
    put(symbols + 24, &[1, 1 << 16 | 0x11, descriptor, 0, 64, 0]);
    put(note, &[7, metadata.len() as u32, 32]);
    put(
        descriptor,
        &[64, 16, 16, 0, text - descriptor, 0, 0, 0, 0, 0, 0, 0, 0, 2 << 1, 1 << 11 | 1 << 3],
    );
    put(text, &[&PROLOGUE, body, &[END]].concat());
    for (at, bytes) in [(names + 1, &b"k.kd"[..]), (note + 12, b"AMDGPU"), (note + 20, &metadata)] {
        file[at as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    file
}
