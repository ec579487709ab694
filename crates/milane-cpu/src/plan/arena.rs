//! Turns lifetimes into offsets in one block of memory.

use std::collections::{BTreeMap, BTreeSet};

/// Blocks start on cache lines.
const ALIGNMENT: usize = 64;

/// A best-fit allocator over offsets. Each call takes logarithmic time.
#[derive(Default)]
pub(super) struct Arena {
    /// The length of each hole, by its start.
    holes: BTreeMap<usize, usize>,
    /// The same holes, as `(length, start)`.
    by_len: BTreeSet<(usize, usize)>,
    /// Where the last live block ends.
    top: usize,
    /// The highest that `top` has been.
    pub peak: usize,
}

impl Arena {
    pub fn allocate(&mut self, len: usize) -> usize {
        let len = len.next_multiple_of(ALIGNMENT);
        let Some(&(room, start)) = self.by_len.range((len, 0)..).next() else {
            self.top += len;
            self.peak = self.peak.max(self.top);
            return self.top - len;
        };
        self.close(start);
        if room > len {
            self.open(start + len, room - len);
        }
        start
    }

    pub fn free(&mut self, mut start: usize, len: usize) {
        let mut end = start + len.next_multiple_of(ALIGNMENT);
        end += self.close(end);
        if let Some((&before, &room)) = self.holes.range(..start).next_back()
            && before + room == start
        {
            start -= self.close(before);
        }
        if end == self.top {
            self.top = start;
        } else {
            self.open(start, end - start);
        }
    }

    fn open(&mut self, start: usize, len: usize) {
        self.holes.insert(start, len);
        self.by_len.insert((len, start));
    }

    /// Removes the hole at `start`, if any, and gives its length.
    fn close(&mut self, start: usize) -> usize {
        let len = self.holes.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_blocks_never_overlap_and_all_memory_comes_back() {
        let (mut rng, mut arena) = (fastrand::Rng::with_seed(1), Arena::default());
        let mut live: Vec<(usize, usize)> = Vec::new();
        for _ in 0..2000 {
            if live.len() > rng.usize(..16) {
                let (start, len) = live.swap_remove(rng.usize(..live.len()));
                arena.free(start, len);
            } else {
                let len = rng.usize(1..1000);
                let start = arena.allocate(len);
                assert!(
                    live.iter()
                        .all(|&(other, size)| start + len <= other || other + size <= start)
                );
                live.push((start, len));
            }
        }
        live.into_iter()
            .for_each(|(start, len)| arena.free(start, len));
        assert!(arena.top == 0 && arena.holes.is_empty() && arena.peak < 16 * 1024);
    }
}
