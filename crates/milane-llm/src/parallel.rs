//! Spreads the preparation of data over the machine's cores.

use std::num::NonZero;
use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use crate::error::Result;

/// How many items each thread does, on average, before their results are handed on.
const ROUND: usize = 64;

/// Works on the items on all cores, and hands the results to `take` in order. Only a bounded
/// number are held at once. The error returned is that of the earliest item.
pub(crate) fn for_each<T, R: Send>(
    items: impl Iterator<Item = Result<T>> + Send,
    work: impl Fn(T) -> Result<R> + Sync,
    mut take: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let mut items = items.fuse();
    loop {
        let round = Mutex::new(items.by_ref().take(threads * ROUND).enumerate());
        let next = || round.lock().unwrap_or_else(PoisonError::into_inner).next();
        let run = || {
            let mut done: Vec<(usize, Result<R>)> = Vec::new();
            while done.last().is_none_or(|it| it.1.is_ok())
                && let Some((index, item)) = next()
            {
                done.push((index, item.and_then(&work)));
            }
            done
        };
        let mut done = thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(run)).collect();
            let mut done = run();
            for other in others {
                done.extend(other.join().unwrap_or_else(|it| panic::resume_unwind(it)));
            }
            done
        });
        let is_last = done.len() < threads * ROUND;
        done.sort_unstable_by_key(|it| it.0);
        done.into_iter().try_for_each(|it| take(it.1?))?;
        if is_last {
            return Ok(());
        }
    }
}
