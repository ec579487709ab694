//! LoRA adapters in PEFT's format.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::fields::Fields;
use crate::config::{Config, Linear};
use crate::error::{Error, Result};
use crate::files;
use crate::folder::Folder;
use crate::weights::{Dtype, Entry, Stored, Weights};

const BASE_VERSION: u32 = 1;

/// Settings of `adapter_config.json` that make an adapter more than `W + scale · B · A`.
const VARIANTS: [&str; 16] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "megatron_config",
];

/// The shape of an adapter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lora {
    /// The inner size of each pair of matrices.
    pub rank: usize,
    /// The numerator of [`Lora::scale`].
    pub alpha: f64,
    /// Whether the scale divides by the rank's square root (rsLoRA).
    pub rank_stabilized: bool,
    /// The adapted projections, each with its layer.
    pub targets: Vec<(usize, Linear)>,
}

impl Lora {
    /// Adapts the same projections in each of `layers`.
    pub fn new(rank: usize, alpha: f64, linears: &[Linear], layers: Range<usize>) -> Self {
        let linears: BTreeSet<Linear> = linears.iter().copied().collect();
        let targets = layers.flat_map(|layer| linears.iter().map(move |&it| (layer, it)));
        Self {
            rank,
            alpha,
            rank_stabilized: false,
            targets: targets.collect(),
        }
    }

    /// The factor on `B · A`.
    pub fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha
            / if self.rank_stabilized {
                rank.sqrt()
            } else {
                rank
            }
    }

    /// The f32 tensors of its file: `A[rank, inputs]` then `B[outputs, rank]` for each target.
    pub fn entries(&self, config: &Config) -> Vec<Entry> {
        let pair = |&(layer, linear): &(usize, Linear)| {
            let [outputs, inputs] = linear.shape(config);
            let shapes = [vec![self.rank, inputs], vec![outputs, self.rank]];
            let named = tensor_names(layer, linear).into_iter().zip(shapes);
            named.map(|(name, shape)| Entry {
                name,
                dtype: Dtype::F32,
                shape,
            })
        };
        self.targets.iter().flat_map(pair).collect()
    }

    /// Writes `adapter_config.json`, and beside it the record of the base model's weights.
    pub fn save(&self, dir: &Path, base: &Base) -> Result<()> {
        let layers: BTreeSet<_> = self.targets.iter().map(|it| it.0).collect();
        let linears: BTreeSet<_> = self.targets.iter().map(|it| it.1.name()).collect();
        let (modules, layers) = if layers.len() * linears.len() == self.targets.len() {
            (json!(linears), json!(layers))
        } else {
            let modules = self.targets.iter().map(|&(layer, it)| it.module(layer));
            (modules.collect(), Value::Null)
        };
        let whole_alpha = self.alpha.fract() == 0.0;
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": self.rank,
            "lora_alpha": if whole_alpha { json!(self.alpha as i64) } else { json!(self.alpha) },
            "use_rslora": self.rank_stabilized,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": modules,
            "layers_to_transform": layers,
            "inference_mode": true,
        });
        files::write_json(&dir.join(Adapter::CONFIG), &config)?;
        let record = json!({"version": BASE_VERSION, "fingerprint": base.fingerprint});
        files::write_json(&dir.join(Adapter::BASE), &record)
    }
}

pub(crate) fn tensor_names(layer: usize, linear: Linear) -> [String; 2] {
    ["A", "B"].map(|it| format!("base_model.model.{}.lora_{it}.weight", linear.module(layer)))
}

/// The model that an adapter belongs to.
#[derive(Clone, Debug)]
pub(crate) struct Base {
    /// Its Hub id or absolute path.
    pub name: String,
    /// Its commit on the Hub.
    pub revision: Option<String>,
    /// The [`Weights::fingerprint`] of its weights.
    pub fingerprint: Option<String>,
}

impl Base {
    /// What an adapter's folder says about its base.
    pub fn recorded(folder: &Folder) -> Result<Self> {
        #[derive(Deserialize)]
        struct Named {
            base_model_name_or_path: Option<String>,
            revision: Option<String>,
        }
        #[derive(Deserialize)]
        struct Record {
            fingerprint: Option<String>,
        }
        let named: Named = files::read_json(&folder.require(Adapter::CONFIG)?)?;
        let read = |path: PathBuf| files::read_versioned::<Record>(&path, BASE_VERSION);
        let record = folder.find(Adapter::BASE)?.map(read).transpose()?;
        let name = named.base_model_name_or_path.unwrap_or_default();
        Ok(Self {
            name,
            revision: named.revision,
            fingerprint: record.and_then(|it| it.fingerprint),
        })
    }

    /// Whether the two are known to be different models. Equal weights settle it, since a model
    /// may be moved, and a commit may change only its README.
    fn differs_from(&self, other: &Self) -> bool {
        if let (Some(ours), Some(theirs)) = (&self.fingerprint, &other.fingerprint) {
            return ours != theirs;
        }
        match (&self.revision, &other.revision) {
            (Some(ours), Some(theirs)) => crate::hub::is_commit(ours) && ours != theirs,
            _ => false,
        }
    }
}

impl std::fmt::Display for Base {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.name.escape_debug())?;
        if let Some(revision) = &self.revision {
            write!(f, "@{}", revision.escape_debug())?;
        }
        match &self.fingerprint {
            Some(fingerprint) => write!(f, " (weights {})", fingerprint.escape_debug()),
            None => Ok(()),
        }
    }
}

/// A trained adapter, checked against its base.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// Its shape.
    pub lora: Lora,
    /// Its matrices, under the names of [`Lora::entries`].
    pub weights: Weights,
}

impl Adapter {
    /// The name of the matrices' file in an adapter's folder.
    pub const WEIGHTS: &str = "adapter_model.safetensors";
    /// The name of the settings' file.
    pub const CONFIG: &str = "adapter_config.json";
    /// The name of our record of the base. PEFT warns of fields in its own file that it does not know.
    pub const BASE: &str = "adapter_base.json";

    pub fn open(folder: &Folder, config: &Config, base: &Base) -> Result<Self> {
        let path = folder.require(Self::CONFIG)?;
        let mut lora =
            read_settings(&files::read_json(&path)?).map_err(|e| Error::file(&path, e))?;
        let weights = Weights::open(&folder.require(Self::WEIGHTS)?)?;
        // The tensors say what is adapted; `target_modules` may be any regular expression.
        let names: BTreeSet<&str> = weights.names().collect();
        lora.targets = Lora::new(lora.rank, lora.alpha, &Linear::ALL, 0..config.layers).targets;
        lora.targets.retain(|&(layer, it)| {
            tensor_names(layer, it)
                .iter()
                .any(|it| names.contains(it.as_str()))
        });
        let shapes = lora
            .entries(config)
            .into_iter()
            .map(|it| (it.name, it.shape));
        let owner = format!("a rank-{} adapter of this model's projections", lora.rank);
        weights.expect(&shapes.collect(), &owner)?;
        if lora.targets.is_empty() {
            return Err(Error::file(weights.path(), "holds no tensors"));
        }
        let recorded = Base::recorded(folder)?;
        if recorded.differs_from(base) {
            let cause =
                format!("this adapter was trained on {recorded}, and cannot be used with {base}");
            return Err(Error::file(path, cause));
        }
        Ok(Self { lora, weights })
    }

    /// `A[rank, inputs]` and `B[outputs, rank]`, if this projection is adapted.
    fn pair(&self, layer: usize, linear: Linear) -> Result<Option<(Stored, Stored)>> {
        if !self.lora.targets.contains(&(layer, linear)) {
            return Ok(None);
        }
        let [a, b] = tensor_names(layer, linear);
        Ok(Some((self.weights.get(a)?, self.weights.get(b)?)))
    }

    /// `weight + scale · B · A` in f32, or `weight` itself if this projection is not adapted.
    pub fn merge(&self, layer: usize, linear: Linear, weight: Stored) -> Result<Stored> {
        let Some((a, b)) = self.pair(layer, linear)? else {
            return Ok(weight);
        };
        let (a, b, mut merged) = (a.to_f32(), b.to_f32(), weight.to_f32());
        weight.release();
        let (inputs, scale) = (weight.shape[1], self.lora.scale() as f32);
        for (row, factors) in merged
            .chunks_exact_mut(inputs)
            .zip(b.chunks_exact(self.lora.rank))
        {
            for (factor, a_row) in factors.iter().zip(a.chunks_exact(inputs)) {
                let factor = factor * scale;
                row.iter_mut()
                    .zip(a_row)
                    .for_each(|(sum, a)| *sum += factor * a);
            }
        }
        Ok(Stored::from_f32(weight.shape, merged))
    }
}

fn read_settings(fields: &Fields) -> Result<Lora> {
    fields.only("peft_type", &[json!("LORA")])?;
    fields.only("task_type", &[json!("CAUSAL_LM")])?;
    fields.only("bias", &[json!("none")])?;
    // The other initializations rewrite the base's weights.
    let plain = [
        json!(true),
        json!(false),
        json!("gaussian"),
        json!("eva"),
        json!("orthogonal"),
    ];
    fields.only("init_lora_weights", &plain)?;
    for name in VARIANTS {
        if fields
            .only(name, &[json!(false), json!({}), json!([])])
            .is_err()
        {
            fields.only(name, &[])?;
        }
    }
    let rank = fields.require("r")?;
    if rank == 0 {
        return Err(Error::invalid("r must be at least 1"));
    }
    Ok(Lora {
        rank,
        alpha: fields.or("lora_alpha", 8.0)?,
        rank_stabilized: fields.or("use_rslora", false)?,
        targets: Vec::new(),
    })
}
