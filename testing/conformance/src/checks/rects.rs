//! Compares copies of strided blocks with what plain loops give.

use offramp_core::hal::{Direction, Rows};

use crate::fixture::{Fixture, HostKind};
use crate::memory::Random;
use crate::report::{CheckResult, ensure_equal};
use crate::stream::Shape;

const fn rows(count: usize, to_pitch: usize, from_pitch: usize) -> Rows {
    Rows { count, to_pitch, from_pitch }
}

const SHAPES: &[Shape<'static>] = &[
    Shape { row: 1, dimensions: &[rows(100, 3, 7)] },
    Shape { row: 13, dimensions: &[rows(5, 13, 17), rows(4, 101, 85)] },
    // A face of a grid, gathered and scattered.
    Shape { row: 8, dimensions: &[rows(16, 8, 128), rows(16, 128, 2048)] },
    Shape { row: 8, dimensions: &[rows(16, 128, 8), rows(16, 2048, 128)] },
    // Flat, though given as a block.
    Shape { row: 24, dimensions: &[rows(10, 24, 24), rows(3, 240, 240)] },
    Shape {
        row: 4,
        dimensions: &[rows(2, 8, 4), rows(3, 20, 9), rows(2, 64, 50), rows(3, 200, 111)],
    },
    // One row, read many times.
    Shape { row: 40, dimensions: &[rows(6, 48, 0)] },
    // More than one staged copy carries, and rows longer than a stream's own buffer.
    Shape { row: 9001, dimensions: &[rows(300, 9100, 9003)] },
    Shape { row: 70_001, dimensions: &[rows(3, 70_100, 80_000)] },
    Shape { row: 16, dimensions: &[rows(2, 3 << 20, 32)] },
];

/// Where a block starts in its buffer. It ends at the source's very end.
const TO: usize = 5;
const FROM: usize = 3;

/// Random contents for a destination and a source, and the destination after the copy.
fn make_buffers(random: &mut Random, shape: &Shape<'_>) -> [Vec<u8>; 3] {
    fn apply(to: &mut [u8], from: &[u8], row: usize, dimensions: &[Rows]) {
        let Some((outer, inner)) = dimensions.split_last() else {
            return to[..row].copy_from_slice(&from[..row]);
        };
        for i in 0..outer.count {
            apply(&mut to[i * outer.to_pitch..], &from[i * outer.from_pitch..], row, inner);
        }
    }
    let (to, from) = shape.extents();
    let before = random.bytes(TO + to + 64);
    let source = random.bytes(FROM + from);
    let mut after = before.clone();
    apply(&mut after[TO..], &source[FROM..], shape.row, shape.dimensions);
    [before, source, after]
}

pub(super) fn transfers(fixture: &Fixture<'_>, kind: HostKind) -> CheckResult {
    let mut random = Random(7);
    let mut stream = fixture.stream()?;
    for &shape in SHAPES {
        let [before, source, after] = make_buffers(&mut random, &shape);
        let (to, from) = shape.extents();

        let device = fixture.device(&before)?;
        let host = fixture.shared(kind, &source)?.0;
        stream.copy_rect(Direction::Upload, device.part(TO, to), host.part(FROM, from), shape)?;
        stream.inner.synchronize()?;
        ensure_equal(format_args!("up, {shape:?}"), &fixture.fetch(device)?, &after)?;

        let host = fixture.shared(kind, &before)?.0;
        let device = fixture.device(&source)?;
        stream.copy_rect(Direction::Download, host.part(TO, to), device.part(FROM, from), shape)?;
        stream.inner.synchronize()?;
        ensure_equal(format_args!("down, {shape:?}"), &host.read(), &after)?;
    }
    Ok(())
}

pub(super) fn within(fixture: &Fixture<'_>) -> CheckResult {
    let mut random = Random(8);
    let mut stream = fixture.stream()?;
    for &shape in SHAPES {
        let [before, source, after] = make_buffers(&mut random, &shape);
        let (to, from) = shape.extents();
        let target = fixture.device(&before)?;
        let origin = fixture.device(&source)?;
        stream.copy_rect(Direction::Within, target.part(TO, to), origin.part(FROM, from), shape)?;
        stream.inner.synchronize()?;
        ensure_equal(format_args!("{shape:?}"), &fixture.fetch(target)?, &after)?;
    }
    Ok(())
}
