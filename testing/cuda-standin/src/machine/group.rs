//! Lanes of one warp that are at the same point of the same chain of calls.

use crate::ptx::{Control, Function, Lanes, Op};

#[derive(Clone)]
pub(super) struct Group<'l> {
    pub(super) lanes: Lanes,
    pub(super) frame: Frame<'l>,
    /// Each is still at its call instruction.
    pub(super) callers: Vec<Frame<'l>>,
    pub(super) state: State,
}

#[derive(Clone, Copy)]
pub(super) struct Frame<'l> {
    pub(super) function: &'l Function,
    pub(super) pc: usize,
    /// Where the function's registers start among the warp's.
    pub(super) registers: usize,
    /// Where its local memory starts in each lane's stack.
    pub(super) stack: usize,
}

/// A group that waits stays at the instruction that it waits in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    /// In a shuffle or a vote, waiting for these lanes.
    Gathering(Lanes),
    AtBarrier(Barrier),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Barrier {
    pub(super) id: u32,
    /// `None` for the whole block.
    pub(super) threads: Option<usize>,
}

impl Group<'_> {
    /// Moves `lanes` to a group of their own.
    pub(super) fn split_off(&mut self, lanes: Lanes) -> Self {
        self.lanes &= !lanes;
        Self { lanes, ..self.clone() }
    }

    pub(super) fn can_join(&self, other: &Self) -> bool {
        self.frame == other.frame && self.state == other.state && self.callers == other.callers
    }

    pub(super) fn resume(&mut self) {
        self.state = State::Ready;
        self.frame.pc += 1;
    }
}

impl<'l> Frame<'l> {
    pub(super) fn control(&self) -> Option<&'l Control> {
        if let Op::Control(control) = &self.function.code[self.pc].op {
            Some(control)
        } else {
            None
        }
    }

    pub(super) fn stack_end(&self) -> usize {
        self.stack + self.function.frame_size
    }
}

impl PartialEq for Frame<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.pc == other.pc && std::ptr::eq(self.function, other.function)
    }
}
