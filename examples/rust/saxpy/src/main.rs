//! Saxpy on the first NVIDIA GPU. Only `Cuda` and the image are particular to that vendor.

use offramp_core::hal::Backend;
use offramp_core::typed::{Buffer, Module};
use offramp_core::{Context, Result, Settings};
use offramp_hal_cuda::Cuda;

fn main() -> Result<()> {
    let settings = Settings::from_env()?;
    let context = Context::new(Cuda::discover(&settings)?.open(0)?, &settings)?;
    // SAFETY: the image is our own, and has no constructors.
    let module = unsafe { Module::load(&context, &[include_bytes!("saxpy.ptx")]) }?;
    let saxpy = module.kernel("saxpy")?;

    let x: Vec<f32> = (0..10_000).map(|i| i as f32).collect();
    let mut y = vec![1.0f32; x.len()];
    let xs = Buffer::from_slice(&context, &x)?;
    let ys = Buffer::from_slice(&context, &y)?;
    context.scope(|stream| {
        // SAFETY: the kernel takes these four, and touches `x.len()` elements of each buffer.
        unsafe { stream.launch(&saxpy, saxpy.grid_for(x.len()), (x.len(), 2.0f32, &xs, &ys)) }?;
        stream.download(&mut y, &ys).map(drop)
    })?;

    assert!(x.iter().zip(&y).all(|(x, y)| *y == 2.0 * x + 1.0));
    println!("ok");
    Ok(())
}
