//! Packed constants, shared by the programs that one graph gives for different shapes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use milane_kernels::matmul::WeightLayout;

use crate::device::lock;
use crate::plan::{Matrices, Slot};

/// The address of a constant's data, the matrix in it, and how that is packed.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(usize, Matrices, WeightLayout);

impl Key {
    pub fn new(source: &Bytes, matrix: &Matrices, layout: WeightLayout) -> Self {
        let mut matrix = matrix.clone();
        matrix.slot = Slot::NONE;
        Self(source.as_ptr().addr(), matrix, layout)
    }
}

struct Entry {
    /// Keeps the key's address from being used for other data.
    _source: Bytes,
    packed: Bytes,
}

struct Shared(Arc<Entry>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.packed
    }
}

/// An entry lasts as long as some program uses it.
#[derive(Debug, Default)]
pub(crate) struct PackedConstants(Mutex<HashMap<Key, Weak<Entry>>>);

impl PackedConstants {
    pub fn get(&self, key: &Key) -> Option<Bytes> {
        lock(&self.0)
            .get(key)?
            .upgrade()
            .map(|entry| Bytes::from_owner(Shared(entry)))
    }

    /// Gives the handle that keeps the entry alive.
    pub fn insert(&self, key: Key, source: Bytes, packed: Bytes) -> Bytes {
        let (entry, mut entries) = (
            Arc::new(Entry {
                _source: source,
                packed,
            }),
            lock(&self.0),
        );
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&entry));
        Bytes::from_owner(Shared(entry))
    }
}
