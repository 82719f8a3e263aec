//! The device functions that the driver supplies.

use super::access::{Scratch, Surroundings};
use super::printf;
use crate::lock;

use crate::ptx::Space;
use crate::status::{Result, Status, abort};

/// Runs `name` for the thread that owns `stack`.
pub(super) fn call(
    name: &str,
    arguments: &[u64],
    stack: &Scratch,
    around: &mut Surroundings,
) -> Result<u64> {
    let context = &around.launch.program.context;
    let mut load =
        |address, size| Ok(around.place(stack, Space::Generic, address, size as u64)?.load(size));
    match (name, arguments) {
        ("malloc", &[size]) => Ok(lock(&context.heap).allocate(size).unwrap_or(0)),
        ("free", &[address]) => lock(&context.heap).free(address).map(|()| 0),
        ("vprintf", &[format, values]) => {
            let (text, count) = printf::render(format, values, &mut load)?;
            lock(&context.output).extend(text);
            Ok(count)
        }
        ("__assertfail", &[message, file, line, ..]) => {
            let mut text = |address| {
                printf::string_at(address, &mut load)
                    .map(|text| text.to_string_lossy().into_owned())
            };
            let complaint =
                format!("{}:{line}: assertion `{}` failed", text(file)?, text(message)?);
            Err(Status::ASSERT.because(complaint))
        }
        _ => abort(format_args!("the device function `{name}` is not defined")),
    }
}
