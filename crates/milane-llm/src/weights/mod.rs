//! Named tensors in mapped files.

mod stored;
mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::{SafeTensorError, SafeTensors};
use serde::Deserialize;
use sha2::{Digest, Sha256};

pub use stored::{Dtype, Stored};
pub(crate) use write::write_streamed;
pub use write::{Entry, write};

use crate::config::{Config, Parameter};
use crate::error::{Error, Result};
use crate::files;
use crate::folder::Folder;

/// How many numbers from each end of a tensor go into a fingerprint.
const SAMPLE: usize = 256;

/// Turns a tensor of a foreign format into ours, keeping its type and shape.
pub(crate) type Edit = Arc<dyn Fn(&Stored) -> Stored + Send + Sync>;

#[derive(Clone)]
struct Slot {
    stored: Stored,
    edit: Option<Edit>,
}

/// The tensors of one file, or of a model's shards. Nothing is read until it is used.
#[derive(Clone)]
pub struct Weights {
    path: PathBuf,
    tensors: BTreeMap<String, Slot>,
    metadata: HashMap<String, String>,
}

impl Weights {
    /// The name of a model's weights in its folder.
    pub const FILE: &str = "model.safetensors";
    pub(crate) const INDEX: &str = "model.safetensors.index.json";

    pub(crate) fn empty(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            tensors: BTreeMap::new(),
            metadata: HashMap::new(),
        }
    }

    /// Maps one safetensors file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut weights = Self::empty(path);
        weights.add_file(path)?;
        Ok(weights)
    }

    /// Maps a folder's `model.safetensors`, or the shards that its index lists.
    pub(crate) fn open_folder(path: &Path) -> Result<Self> {
        let folder = Folder::open(path)?;
        if let Some(file) = folder.find(Self::FILE)? {
            return Self::open(&file);
        }
        let Some(index) = folder.find(Self::INDEX)? else {
            let cause = format!(
                "has no {} (pytorch_model.bin can run code and is not read: convert it with transformers' save_pretrained)",
                Self::FILE
            );
            return Err(Error::file(path, cause));
        };
        let mut weights = Self::empty(&index);
        for shard in shard_names(&index)? {
            weights.add_file(&folder.require(&shard)?)?;
        }
        Ok(weights)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let map = Arc::new(files::map(path)?);
        let (header_size, header) = SafeTensors::read_metadata(&map)
            .map_err(|error| Error::file(path, explain(&error, &map)))?;
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let dtype = match info.dtype {
                safetensors::Dtype::F32 => Dtype::F32,
                safetensors::Dtype::F16 => Dtype::F16,
                safetensors::Dtype::BF16 => Dtype::Bf16,
                other => {
                    let cause = format!(
                        "{name:?} has type {other}, but only F32, F16 and BF16 are supported"
                    );
                    return Err(Error::file(path, cause));
                }
            };
            if self.tensors.contains_key(&name) {
                return Err(Error::file(
                    path,
                    format!("{name:?} is also in another shard"),
                ));
            }
            let (start, end) = info.data_offsets;
            let at = 8 + header_size + start..8 + header_size + end;
            self.insert(
                name,
                Stored::mapped(dtype, info.shape.clone(), &map, at),
                None,
            );
        }
        self.metadata
            .extend(header.metadata().clone().unwrap_or_default());
        Ok(())
    }

    pub(crate) fn insert(&mut self, name: impl Display, stored: Stored, edit: Option<Edit>) {
        self.tensors.insert(name.to_string(), Slot { stored, edit });
    }

    /// The file that they came from.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The names of all tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A note in the file's header.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The tensor of this name, aligned for its type.
    pub fn get(&self, name: impl Display) -> Result<Stored> {
        let Slot { stored, edit } = self.slot(&name.to_string())?;
        let Some(edit) = edit else {
            return Ok(stored.clone().aligned());
        };
        let edited = edit(stored);
        stored.release();
        Ok(edited)
    }

    /// The type and shape of the tensor of this name.
    pub fn entry(&self, name: impl Display) -> Result<Entry> {
        let name = name.to_string();
        let Stored { dtype, shape, .. } = self.slot(&name)?.stored.clone();
        Ok(Entry { name, dtype, shape })
    }

    fn slot(&self, name: &str) -> Result<&Slot> {
        let missing = || Error::file(&self.path, format!("has no tensor {name}"));
        self.tensors.get(name).ok_or_else(missing)
    }

    /// Requires exactly these tensors, with these shapes, for the model that `owner` describes.
    pub(crate) fn expect(&self, wanted: &BTreeMap<String, Vec<usize>>, owner: &str) -> Result<()> {
        for (name, shape) in wanted {
            let found = &self.slot(name)?.stored.shape;
            if found != shape {
                let cause = format!("{name} has shape {found:?}, but {owner} needs {shape:?}");
                return Err(Error::file(&self.path, cause));
            }
        }
        match self.names().find(|name| !wanted.contains_key(*name)) {
            Some(name) => Err(Error::file(
                &self.path,
                format!("holds {name:?}, for which {owner} has no place"),
            )),
            None => Ok(()),
        }
    }

    /// Checks them against a configuration, and drops the copies that old writers add.
    pub(crate) fn for_model(mut self, config: &Config) -> Result<Self> {
        self.tensors
            .retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        if config.tied
            && let Some(classifier) = self.tensors.remove(&Parameter::Classifier.to_string())
        {
            let embedding = self.tensors.entry(Parameter::Embedding.to_string());
            if sample(&classifier.stored) != sample(&embedding.or_insert(classifier.clone()).stored)
            {
                let cause =
                    "lm_head.weight differs from the embedding, but tie_word_embeddings is true";
                return Err(Error::file(&self.path, cause));
            }
        }
        let shapes = config
            .parameters()
            .into_iter()
            .map(|it| (it.to_string(), it.shape(config)));
        self.expect(&shapes.collect(), Config::FILE)?;
        Ok(self)
    }

    /// Tells models apart at once, by the shape and both ends of every tensor. It stays the same
    /// when a model is moved, sharded differently or widened to f32.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for (name, slot) in &self.tensors {
            hash.update(format!("{name}{:?}", slot.stored.shape));
            hash.update(bytemuck::cast_slice::<f32, u8>(&sample(&slot.stored)));
        }
        files::hex(&hash.finalize()[..16])
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tensors in {:?}", self.tensors.len(), self.path)
    }
}

fn sample(tensor: &Stored) -> Vec<f32> {
    let (all, count) = (tensor.elements(), tensor.elements().min(SAMPLE));
    let ends = [0..count, all - count..all].map(|range| tensor.flat_slice(range).to_f32());
    tensor.release();
    ends.concat()
}

/// The files that a `model.safetensors.index.json` lists.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(files::read_json::<Index>(index)?
        .weight_map
        .into_values()
        .collect())
}

fn explain(error: &SafeTensorError, file: &[u8]) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if file.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the weights; run `git lfs pull`".to_owned()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => format!(
            "is cut off or damaged: its {} bytes are not what its header describes",
            file.len()
        ),
        _ => format!("is not a valid safetensors file: {error}"),
    }
}
