//! Reading and writing the variables of a loaded image.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Address, Global, Module};
use offramp_core::stream::Piece;
use offramp_core::{Allocation, Context, ErrorKind, Result};

/// A loaded image, and the device memory that lasts as long as it does.
pub(super) struct ImageMemory {
    pub(super) module: Box<dyn Module>,
    /// The arrays that [`store`](Self::store) has put on the device.
    arrays: Vec<Allocation>,
    pub(super) context: Arc<Context>,
}

impl ImageMemory {
    pub(super) fn new(context: &Arc<Context>, module: Box<dyn Module>) -> Self {
        Self { module, arrays: Vec::new(), context: Arc::clone(context) }
    }

    /// The address and size of a variable, if the image has it.
    pub(super) fn global(&self, name: &str) -> Result<Option<Global>> {
        match self.module.global(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    /// The pointer that a variable holds.
    pub(super) fn read_pointer(&self, name: &str) -> Result<Address> {
        read_word(&self.context, self.module.global(name)?)
    }

    /// Writes as much of `words` as fits into a variable, if the image has it.
    pub(super) fn write_global(&self, name: &str, words: &[u64]) -> Result<()> {
        let Some(global) = self.global(name)? else { return Ok(()) };
        write(&self.context, global.address, words, global.size)
    }

    /// Copies an array to new device memory, and returns its address.
    pub(super) fn store(&mut self, words: &[u64]) -> Result<Address> {
        let array = self.context.allocate(size_of_val(words), 16)?;
        let address = array.address();
        self.arrays.push(array);
        write(&self.context, address, words, usize::MAX).map(|()| address)
    }
}

impl Drop for ImageMemory {
    fn drop(&mut self) {
        for array in self.arrays.drain(..) {
            // SAFETY: only the image's kernels use the array, and each keeps the image loaded until
            // it has finished.
            unsafe { self.context.release(array) };
        }
    }
}

/// Reads `size` bytes of a loaded image's memory, and waits.
pub(crate) fn read(context: &Context, from: Address, size: usize) -> Result<Vec<u8>> {
    let mut bytes = alloc::vec![0; size];
    let mut stream = context.stream()?;
    // SAFETY: callers pass only an image's own variables, and `bytes` outlives the stream.
    unsafe { stream.download(&[Piece::new(bytes.as_mut_ptr(), from, size)]) }?;
    stream.synchronize().map(|()| bytes)
}

/// Reads the first 64-bit word of a variable, or as much of it as there is, and waits.
pub(super) fn read_word(context: &Context, variable: Global) -> Result<u64> {
    let bytes = read(context, variable.address, variable.size.min(8))?;
    Ok(bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// Writes up to `size` bytes of `words` to a loaded image's memory or to mapped data, and waits.
pub(crate) fn write(context: &Context, to: Address, words: &[u64], size: usize) -> Result<()> {
    let mut stream = context.stream()?;
    let piece = Piece::new(words.as_ptr().cast_mut().cast(), to, size.min(size_of_val(words)));
    // SAFETY: callers pass only an image's own memory or a mapping of the table that they have
    // locked, and `words` outlives the stream.
    unsafe { stream.upload(&[piece]) }?;
    stream.synchronize()
}
