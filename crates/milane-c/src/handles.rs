//! Handles. Each is a number that is never used twice, and is looked up rather than dereferenced,
//! so a stale one is an error.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::status::{Failure, MILANE_CLOSED, MilaneStatus, Result, guard, invalid};

/// What a kind of handle stands for.
pub(crate) trait Handle: Any + Send + Sync {
    /// Its name in messages.
    const KIND: &str;
    /// Whether other handles end with it. Only then does freeing it search the table.
    const IS_OWNER: bool = false;
}

struct Entry {
    object: Arc<dyn Any + Send + Sync>,
    /// The handle whose end is also this one's.
    owner: Option<usize>,
}

struct Table {
    entries: BTreeMap<usize, Entry>,
    last: usize,
}

static TABLE: RwLock<Table> = RwLock::new(Table {
    entries: BTreeMap::new(),
    last: 0,
});

/// Handles look like aligned addresses, which Swift requires of a pointer.
const STEP: usize = 4096;

pub(crate) fn create<T: Handle>(object: T, owner: Option<usize>) -> Result<*mut T> {
    let mut table = TABLE.write();
    if owner.is_some_and(|owner| !table.entries.contains_key(&owner)) {
        return Err(Failure(
            MILANE_CLOSED,
            "its owner was closed during the call".into(),
        ));
    }
    table.last += STEP;
    let id = table.last;
    table.entries.insert(
        id,
        Entry {
            object: Arc::new(object),
            owner,
        },
    );
    Ok(ptr::without_provenance_mut(id))
}

/// The object, which stays alive during the call even if another thread frees its handle.
pub(crate) fn get<T: Handle>(handle: *const T) -> Result<Arc<T>> {
    if handle.is_null() {
        return Err(invalid(format!("the {} is null", T::KIND)));
    }
    let object = TABLE
        .read()
        .entries
        .get(&handle.addr())
        .map(|entry| entry.object.clone());
    let object = object.ok_or_else(|| {
        Failure(
            MILANE_CLOSED,
            format!("the {} has been closed or freed", T::KIND),
        )
    })?;
    object
        .downcast()
        .map_err(|_| invalid(format!("the handle is not that of a {}", T::KIND)))
}

/// Ends a handle, and those that it owns. Null is ignored, as by `free`.
pub(crate) fn free<T: Handle>(handle: *mut T) -> MilaneStatus {
    guard(|| {
        if !handle.is_null() {
            get(handle)?;
            let is_ended = |id: &usize, entry: &mut Entry| {
                *id == handle.addr() || entry.owner == Some(handle.addr())
            };
            let last = if T::IS_OWNER {
                usize::MAX
            } else {
                handle.addr()
            };
            // Collected first, so that the objects are dropped with the table unlocked.
            let ended: Vec<_> = TABLE
                .write()
                .entries
                .extract_if(handle.addr()..=last, is_ended)
                .collect();
            drop(ended);
        }
        Ok(())
    })
}
