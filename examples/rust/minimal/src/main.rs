//! Saxpy on an NVIDIA GPU with no `std`, no threads of its own, and a fixed arena for a heap.
#![no_std]
#![no_main]

mod arena;
mod system;

use core::ffi::c_int;
use core::panic::PanicInfo;

use libc::{EXIT_FAILURE, EXIT_SUCCESS, STDERR_FILENO, STDOUT_FILENO};
use offramp_core::hal::Backend;
use offramp_core::typed::{Buffer, Module};
use offramp_core::{Context, Result, Settings, error, platform};
use offramp_hal_cuda::Cuda;

use crate::arena::Arena;
use crate::system::{System, print_line};

const PTX: &[u8] = include_bytes!("../../saxpy/src/saxpy.ptx");
const COUNT: usize = 1000;

#[global_allocator]
static HEAP: Arena<{ 256 << 10 }> = Arena::new();

fn run() -> Result<()> {
    platform::install(&System)?;
    let settings = Settings::default();
    let context = Context::new(Cuda::discover(&settings)?.open(0)?, &settings)?;
    // SAFETY: the image is our own, and has no constructors.
    let kernel = unsafe { Module::load(&context, &[PTX]) }?.kernel("saxpy")?;
    let x: [f32; COUNT] = core::array::from_fn(|i| i as f32);
    let mut y = [1.0f32; COUNT];
    let xs = Buffer::from_slice(&context, &x)?;
    let ys = Buffer::from_slice(&context, &y)?;
    context.scope(|stream| {
        // SAFETY: the kernel takes these four, and touches `COUNT` elements of each buffer.
        unsafe { stream.launch(&kernel, kernel.grid_for(COUNT), (COUNT, 2.0f32, &xs, &ys)) }?;
        stream.download(&mut y, &ys).map(drop)
    })?;
    match (0..COUNT).find(|&i| y[i] != 2.0 * x[i] + 1.0) {
        Some(i) => Err(error!(DeviceFault, "element {i} is wrong")),
        None => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    match run() {
        Ok(()) => {
            print_line(STDOUT_FILENO, format_args!("ok"));
            EXIT_SUCCESS
        }
        Err(error) => {
            print_line(STDERR_FILENO, format_args!("error: {error}"));
            EXIT_FAILURE
        }
    }
}

#[panic_handler]
fn panic(panic: &PanicInfo<'_>) -> ! {
    print_line(STDERR_FILENO, format_args!("{panic}"));
    // SAFETY: `abort` may be called at any time.
    unsafe { libc::abort() }
}

/// The precompiled `core` names this, though nothing unwinds.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
