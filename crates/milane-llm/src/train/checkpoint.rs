//! Saves and restores a run's state.
//!
//! The state file holds the weights too, so that a checkpoint is replaced by one rename. The
//! model's own file is written after it, and again on resume if a crash came between.

use std::collections::BTreeMap;
use std::path::Path;

use crc32fast::Hasher;
use milane::GradientScale;
use serde::{Deserialize, Serialize};

use super::events::Validation;
use super::folder::STATE;
use super::network::Network;
use super::optimizer::MOMENTS;
use crate::adapter::Adapter;
use crate::error::{At, Error, Result};
use crate::files;
use crate::model::{Model, Slot, master_name};
use crate::weights::{self, Dtype, Entry, Stored, Weights};

const VERSION: u32 = 1;
/// Keys of the files' metadata.
const VERSION_KEY: &str = "milane_state_version";
const PROGRESS_KEY: &str = "progress";
const CHECKSUM_KEY: &str = "crc32";
const STEP_KEY: &str = "step";

/// How far a run has come. The data's order and the rate follow from the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub step: usize,
    /// The last step's loss.
    pub loss: Option<f64>,
    pub validation: Option<Validation>,
    pub best: Option<Validation>,
    /// What the next step multiplies its loss by, where gradients need scaling.
    pub scale: GradientScale,
}

/// A saved state, mapped.
pub(super) struct Checkpoint {
    pub progress: Progress,
    /// The trained weights under their own names, and their moments.
    pub tensors: Weights,
}

impl Checkpoint {
    /// The state in a run folder, if the run has saved yet.
    pub fn open(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(STATE);
        if !path.exists() {
            let is_trained = [true, false]
                .into_iter()
                .any(|lora| dir.join(weights_file(lora)).exists());
            let cause = "is missing, so the run cannot be resumed; start a new one from its weights with --model";
            return if is_trained {
                Err(Error::file(path, cause))
            } else {
                Ok(None)
            };
        }
        let tensors = Weights::open(&path)?;
        let version = tensors.metadata(VERSION_KEY).and_then(|it| it.parse().ok());
        files::check_version(
            &path,
            version.ok_or_else(|| Error::file(&path, "is not a run's state"))?,
            VERSION,
        )?;
        let progress = tensors.metadata(PROGRESS_KEY).unwrap_or_default();
        let found = checksum(progress, tensors.names(), |name, hasher| {
            let tensor = tensors.get(name)?;
            hasher.update(&tensor.bytes);
            tensor.release();
            Ok(())
        })?;
        if tensors.metadata(CHECKSUM_KEY) != Some(&found) {
            let cause = "is damaged: it does not match its checksum; restore it from a copy, or start a new run from this one's weights with --model";
            return Err(Error::file(path, cause));
        }
        let progress = serde_json::from_str(progress);
        Ok(Some(Self {
            progress: progress.map_err(|cause| Error::file(&path, cause))?,
            tensors,
        }))
    }

    /// Refuses a state that is not this model's.
    pub fn check(&self, model: &Model) -> Result<()> {
        let shapes = state_tensors(model)
            .into_iter()
            .map(|(name, (shape, _))| (name, shape));
        self.tensors.expect(&shapes.collect(), "this run's model")
    }

    pub fn moment(&self, slot: Slot, order: usize) -> Result<Stored> {
        self.tensors.get(format!("{slot}{}", MOMENTS[order]))
    }

    /// Brings the model's own file up to this state.
    pub fn publish(&self, dir: &Path, is_lora: bool) -> Result<()> {
        let (path, step) = (
            dir.join(weights_file(is_lora)),
            self.progress.step.to_string(),
        );
        if Weights::open(&path).is_ok_and(|it| it.metadata(STEP_KEY) == Some(&step)) {
            return Ok(());
        }
        let names = self
            .tensors
            .names()
            .filter(|name| !MOMENTS.iter().any(|it| name.ends_with(it)));
        let entries = names
            .map(|name| self.tensors.entry(name))
            .collect::<Result<Vec<_>>>()?;
        weights::write(&path, &entries, &[(STEP_KEY, step)], |at| {
            self.tensors.get(&entries[at].name)
        })
    }
}

/// Replaces the state in `dir`, and then the weights.
pub(super) fn save(dir: &Path, network: &Network, progress: Progress) -> Result<()> {
    let text = serde_json::to_string(&progress).map_err(Error::invalid)?;
    let contents = state_tensors(&network.model);
    let sum = checksum(
        &text,
        contents.keys().map(String::as_str),
        |name, hasher| {
            let tensor = network.tensors.get(&contents[name].1);
            Ok(tensor.with_bytes(|bytes| hasher.update(bytes))?)
        },
    )?;
    let metadata = [
        (VERSION_KEY, VERSION.to_string()),
        (PROGRESS_KEY, text),
        (CHECKSUM_KEY, sum),
    ];
    write(&dir.join(STATE), network, contents, &metadata)?;
    save_weights(dir, network, progress.step)
}

/// The CRC-32 of the progress, and then of each tensor's name and of the bytes that `add` adds.
fn checksum<'a>(
    progress: &str,
    names: impl Iterator<Item = &'a str>,
    add: impl Fn(&str, &mut Hasher) -> Result<()>,
) -> Result<String> {
    let mut hasher = Hasher::new();
    hasher.update(progress.as_bytes());
    for name in names {
        hasher.update(name.as_bytes());
        add(name, &mut hasher)?;
    }
    Ok(format!("{:08x}", hasher.finalize()))
}

/// Writes the trained weights as transformers or PEFT reads them.
pub(super) fn save_weights(dir: &Path, network: &Network, step: usize) -> Result<()> {
    let path = dir.join(weights_file(network.model.lora.is_some()));
    write(
        &path,
        network,
        weight_tensors(&network.model),
        &[(STEP_KEY, step.to_string())],
    )
}

/// The disk that a run still needs: a second state while the first is replaced, and for a run that
/// has not saved yet, the first state, the weights and the best weights.
pub(super) fn space_needed(model: &Model, has_saved: bool) -> u64 {
    let weights: u64 = model
        .trained()
        .map(|slot| 4 * model.elements(slot) as u64)
        .sum();
    weights * if has_saved { 3 } else { 3 + 3 + 1 + 1 }
}

fn weights_file(is_lora: bool) -> &'static str {
    if is_lora {
        Adapter::WEIGHTS
    } else {
        Weights::FILE
    }
}

/// By its name in a file, each tensor's shape and its name in the network.
type Contents = BTreeMap<String, (Vec<usize>, String)>;

fn weight_tensors(model: &Model) -> Contents {
    let weight = |slot: Slot| {
        (
            slot.to_string(),
            (model.shape(slot), master_name(&slot.name())),
        )
    };
    model.trained().map(weight).collect()
}

fn state_tensors(model: &Model) -> Contents {
    let moments = model.trained().flat_map(|slot| {
        MOMENTS.map(|it| (format!("{slot}{it}"), (model.shape(slot), slot.name() + it)))
    });
    moments.chain(weight_tensors(model)).collect()
}

/// Writes tensors straight from the device's memory.
fn write(
    path: &Path,
    network: &Network,
    contents: Contents,
    metadata: &[(&str, String)],
) -> Result<()> {
    let dtype = Dtype::F32;
    let (entries, names): (Vec<_>, Vec<_>) = contents
        .into_iter()
        .map(|(name, (shape, tensor))| (Entry { name, dtype, shape }, tensor))
        .unzip();
    weights::write_streamed(path, &entries, metadata, |at, out| {
        network
            .tensors
            .get(&names[at])
            .with_bytes(|bytes| out.write_all(bytes))?
            .at(path)
    })
}
