//! Chooses the hardware queue that a stream borrows, on devices whose streams share a few queues.

use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::Result;

/// A queue that a stream has borrowed. It must go back to the set that lent it.
pub(super) struct Loan<Q: ?Sized> {
    pub(super) queue: Arc<Q>,
    index: usize,
}

/// A device's queues. They are made as they are needed, up to a limit.
pub(super) struct QueueSet<Q: ?Sized> {
    /// Each queue, with the number of streams that have unfinished work on it.
    queues: Vec<(Arc<Q>, usize)>,
    limit: usize,
    /// Lend the least used queue. Otherwise the queues take turns.
    track_busy: bool,
    /// Counts the loans, so that each search begins at a different queue.
    turn: usize,
}

impl<Q: ?Sized> QueueSet<Q> {
    pub(super) fn new(first: Arc<Q>, limit: usize, track_busy: bool) -> Self {
        Self { queues: Vec::from([(first, 0)]), limit: limit.max(1), track_busy, turn: 0 }
    }

    /// Lends a queue. It calls `create` for a new one only if no existing queue will do and the
    /// limit allows another.
    pub(super) fn borrow(&mut self, create: impl FnOnce() -> Result<Arc<Q>>) -> Loan<Q> {
        let made = self.queues.len();
        let start = self.turn;
        self.turn = self.turn.wrapping_add(1);
        let least_used = (0..made)
            .map(|step| start.wrapping_add(step) % made)
            .min_by_key(|&index| self.queues[index].1)
            .unwrap_or_default();
        let wanted = if !self.track_busy {
            start % self.limit
        } else if self.queues[least_used].1 > 0 && made < self.limit {
            made
        } else {
            least_used
        };
        let index = if wanted < made {
            wanted
        } else if let Ok(queue) = create() {
            self.queues.push((queue, 0));
            made
        } else {
            // The driver refused another queue, so make do with those that exist.
            self.limit = made;
            least_used
        };
        let (queue, users) = &mut self.queues[index];
        *users += 1;
        Loan { queue: Arc::clone(queue), index }
    }

    pub(super) fn give_back(&mut self, loan: Loan<Q>) {
        self.queues[loan.index].1 -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error;

    fn borrow(set: &mut QueueSet<usize>) -> Loan<usize> {
        let next = set.queues.len();
        set.borrow(|| Ok(Arc::new(next)))
    }

    #[test]
    fn no_queue_is_made_while_one_is_idle() {
        let mut set = QueueSet::new(Arc::new(0), 4, true);
        for _ in 0..10 {
            let loan = borrow(&mut set);
            assert_eq!(*loan.queue, 0);
            set.give_back(loan);
        }
        assert_eq!(set.queues.len(), 1);
    }

    #[test]
    fn past_the_limit_streams_spread_over_the_least_used() {
        let mut set = QueueSet::new(Arc::new(0), 4, true);
        let mut loans: Vec<_> = (0..12).map(|_| borrow(&mut set)).collect();
        assert_eq!(set.queues.iter().map(|(_, users)| *users).collect::<Vec<_>>(), [3; 4]);
        let position = loans.iter().position(|loan| *loan.queue == 2).unwrap();
        set.give_back(loans.remove(position));
        assert_eq!(*borrow(&mut set).queue, 2);
    }

    #[test]
    fn the_search_for_an_idle_queue_rotates() {
        let mut set = QueueSet::new(Arc::new(0), 3, true);
        let loans: Vec<_> = (0..3).map(|_| borrow(&mut set)).collect();
        loans.into_iter().for_each(|loan| set.give_back(loan));
        for expected in [0, 1, 2, 0] {
            let loan = borrow(&mut set);
            assert_eq!(*loan.queue, expected);
            set.give_back(loan);
        }
    }

    #[test]
    fn without_tracking_it_is_round_robin() {
        let mut set = QueueSet::new(Arc::new(0), 3, false);
        let _busy = borrow(&mut set);
        for expected in [1, 2, 0, 1] {
            let loan = borrow(&mut set);
            assert_eq!(*loan.queue, expected);
            set.give_back(loan);
        }
    }

    #[test]
    fn a_refused_queue_is_not_asked_for_again() {
        let mut set = QueueSet::new(Arc::new(0), 4, true);
        let _busy = borrow(&mut set);
        assert_eq!(*set.borrow(|| Err(error!(Driver, "no more"))).queue, 0);
        assert_eq!(*set.borrow(|| unreachable!()).queue, 0);
    }
}
