//! Runs a kernel: a launch's blocks take turns, as do a block's warps and a warp's lanes, so a
//! thread that spins never starves the one it waits for.

mod access;
mod block;
mod builtin;
mod group;
mod printf;
mod step;
mod warp;

use std::sync::Arc;

use self::access::Globals;
use self::block::Block;
use crate::ptx::{Function, Program};
use crate::settings::{multiprocessors, resident_blocks};
use crate::status::Result;

pub(crate) use access::Scratch;

#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) program: Arc<Program>,
    pub(crate) kernel: Arc<Function>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) dynamic_shared: u32,
    pub(crate) parameters: Arc<Scratch>,
    /// The value of [`crate::memory::frees_so_far`] when this was queued.
    pub(crate) queued_at: u64,
}

impl Launch {
    pub(crate) fn run(&self) -> Result {
        let capacity = (multiprocessors() * resident_blocks(self.block_threads())) as usize;
        let mut unstarted = 0..self.grid.iter().map(|&size| u64::from(size)).product();
        let mut globals = Globals::new(self);
        let mut resident: Vec<Block> = Vec::new();
        let mut spare = None;
        while self.program.context.fault.get().is_none() {
            // One more block a round: short blocks then run one by one in the same storage.
            if resident.len() < capacity
                && let Some(index) = unstarted.next()
            {
                let mut block = spare.take().unwrap_or_else(|| Block::new(self));
                block.start(index);
                resident.push(block);
            } else if resident.is_empty() {
                break;
            }
            for block in &mut resident {
                block.take_turn(&mut globals)?;
            }
            spare = resident.extract_if(.., |block| block.is_finished()).last();
        }
        Ok(())
    }

    fn block_threads(&self) -> u32 {
        self.block.iter().product()
    }
}

/// The coordinates of the `index`th cell of `shape`, with x varying fastest.
fn coordinates(index: u64, shape: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = shape.map(u64::from);
    if index < x { [index, 0, 0] } else { [index % x, index / x % y, index / x / y] }
}
