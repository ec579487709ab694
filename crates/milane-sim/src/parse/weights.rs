//! Reading tensors from weight files.

use std::collections::HashMap;

use bytemuck::pod_read_unaligned;
use bytes::Bytes;
use milane_mil::{Tensor, Type, blob};

use crate::{Result, require};

/// The weight files of one program, by name.
#[derive(Default)]
pub(crate) struct Weights(HashMap<String, Bytes>);

impl Weights {
    pub fn insert(&mut self, name: &str, file: Bytes) {
        self.0.insert(name.into(), file);
    }

    /// The tensor whose record lies at `offset` of the file that the program calls `path`.
    pub fn tensor(&self, path: &str, offset: u64, ty: Type) -> Result<Tensor> {
        let file = path
            .strip_prefix(blob::PATH_PREFIX)
            .and_then(|name| self.0.get(name));
        let file = file.ok_or_else(|| format!("there is no weight file {path:?}"))?;
        let data =
            record_data(file, offset, &ty).map_err(|why| format!("{path:?} at {offset}: {why}"))?;
        Tensor::new(ty, data).map_err(|error| error.to_string())
    }
}

/// The header's count is not checked: files that leave it at 1 have run on hardware.
fn record_data(file: &Bytes, offset: u64, ty: &Type) -> Result<Bytes> {
    let (len, record_len) = (file.len() as u64, blob::RECORD_LEN as u64);
    require!(
        offset >= record_len && offset.saturating_add(record_len) <= len,
        "no record lies there in a file of {len} bytes"
    );
    let word = |at: u64| pod_read_unaligned::<u32>(&file[at as usize..][..4]);
    let long = |at: u64| pod_read_unaligned::<u64>(&file[at as usize..][..8]);
    require!(
        word(4) == blob::VERSION,
        "the storage version is {}, not {}",
        word(4),
        blob::VERSION
    );
    require!(
        word(offset) == blob::SENTINEL,
        "the record lacks its sentinel"
    );
    let (code, size, start) = (word(offset + 4), long(offset + 8), long(offset + 16));
    require!(
        Some(code) == blob::type_code(ty.dtype),
        "the record's type {code} is not {}",
        ty.dtype
    );
    require!(
        size == ty.byte_len() as u64,
        "the record holds {size} bytes, but {ty} takes {}",
        ty.byte_len()
    );
    let fits = start == offset + record_len && start.saturating_add(size) <= len;
    require!(
        fits,
        "the record puts {size} bytes at {start} in a file of {len}"
    );
    Ok(file.slice(start as usize..(start + size) as usize))
}
