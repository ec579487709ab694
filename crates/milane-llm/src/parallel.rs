//! Spreads the preparation of data over the machine's cores.

use std::num::NonZero;
use std::{panic, thread};

use crate::error::Result;

/// Maps every item, in order. The error returned is that of the earliest item.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let run = |share: &[T]| share.iter().map(&work).collect::<Result<Vec<R>>>();
    thread::scope(|scope| {
        let mut shares = items.chunks(items.len().div_ceil(threads).max(1));
        let own = shares.next().unwrap_or_default();
        let others: Vec<_> = shares.map(|it| scope.spawn(move || run(it))).collect();
        let mut results = run(own)?;
        for other in others {
            results.extend(other.join().unwrap_or_else(|it| panic::resume_unwind(it))?);
        }
        Ok(results)
    })
}
