//! Hugging Face's `config.json`. A field that changes the result is honoured or refused by name.

use std::path::Path;

use serde_json::{Value, json};

use super::fields::{Fields, ids_to_json};
use super::{Config, Family, Rope};
use crate::error::{Error, Result};
use crate::files;
use crate::weights::Dtype;

const FAMILIES: [Family; 3] = [Family::Llama, Family::Qwen2, Family::Qwen3];

impl Config {
    /// The file's name in a model folder.
    pub const FILE: &str = "config.json";

    /// Reads a `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_json(files::read_json(path)?).map_err(|e| Error::file(path, e))
    }

    /// Writes `config.json` into a folder whose weights have this type.
    pub fn save(&self, dir: &Path, dtype: Dtype) -> Result<()> {
        let mut json = self.to_json();
        json["torch_dtype"] = dtype.torch_name().into();
        files::write_json(&dir.join(Self::FILE), &json)
    }

    /// Reads the content of a `config.json`. Missing options take transformers' defaults.
    pub fn from_json(json: Value) -> Result<Self> {
        let Value::Object(fields) = json else {
            return Err(Error::invalid("a config must be a JSON object"));
        };
        let fields = Fields(fields);
        let family = family(&fields)?;
        let width: usize = fields.require("hidden_size")?;
        let heads: usize = fields.require("num_attention_heads")?;
        let (context, head_dim) = match family {
            Family::Llama => (2048, width / heads.max(1)),
            Family::Qwen2 => (32768, width / heads.max(1)),
            Family::Qwen3 => (32768, 128),
        };
        let context = fields.or("max_position_embeddings", context)?;
        // Qwen's default applies to a missing field only: `null` means one for each query head.
        let kv_default = family != Family::Llama && !fields.0.contains_key("num_key_value_heads");
        let config = Self {
            family,
            vocab: fields.require("vocab_size")?,
            width,
            hidden: fields.require("intermediate_size")?,
            layers: fields.require("num_hidden_layers")?,
            heads,
            kv_heads: fields.or("num_key_value_heads", if kv_default { 32 } else { heads })?,
            head_dim: fields.or("head_dim", head_dim)?,
            context,
            norm_eps: fields.or("rms_norm_eps", 1e-6)?,
            rope: Rope::from_config(&fields, context)?,
            tied: fields.or("tie_word_embeddings", false)?,
            attention_bias: family != Family::Qwen2 && fields.or("attention_bias", false)?,
            mlp_bias: family == Family::Llama && fields.or("mlp_bias", false)?,
            init_std: fields.or("initializer_range", 0.02)?,
            bos: fields.get("bos_token_id")?,
            eos: fields.ids("eos_token_id")?,
        };
        refuse_unsupported(&fields, &config)?;
        config.validate()?;
        Ok(config)
    }

    /// The content of `config.json`, in the spelling that transformers 4 and 5 both read.
    pub fn to_json(&self) -> Value {
        json!({
            "architectures": [self.family.class_name()],
            "model_type": self.family.model_type(),
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_eps,
            "rope_theta": self.rope.theta,
            "rope_scaling": self.rope.scaling_to_json(),
            "tie_word_embeddings": self.tied,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "initializer_range": self.init_std,
            "bos_token_id": self.bos,
            "eos_token_id": ids_to_json(&self.eos),
        })
    }
}

fn family(fields: &Fields) -> Result<Family> {
    let name: String = fields.require("model_type")?;
    let found = FAMILIES.into_iter().find(|it| it.model_type() == name);
    found.ok_or_else(|| {
        let known = FAMILIES.map(Family::model_type).join(", ");
        Error::Invalid(format!(
            "model_type {name:?} is not supported (supported: {known})"
        ))
    })
}

fn refuse_unsupported(fields: &Fields, config: &Config) -> Result<()> {
    let class = config.family.class_name();
    let old_spelling = class.replace("Llama", "LLaMA");
    let classes = [json!([class]), json!([old_spelling]), json!([])];
    fields.only("architectures", &classes)?;
    fields.only("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.only("attention_dropout", &[json!(0)])?;
    fields.only("is_causal", &[json!(true)])?;
    fields.only("rope_interleaved", &[json!(false)])?;
    fields.only("rope_traditional", &[json!(false)])?;
    for name in [
        "auto_map",
        "quantization",
        "quantization_config",
        "per_layer_config",
        "dual_chunk_attention_config",
    ] {
        fields.only(name, &[])?;
    }
    refuse_sliding_window(fields, config)
}

fn refuse_sliding_window(fields: &Fields, config: &Config) -> Result<()> {
    let layer_types: Option<Vec<String>> = fields.get("layer_types")?;
    if let Some(other) = layer_types
        .iter()
        .flatten()
        .find(|it| *it != "full_attention")
    {
        return Err(Error::Invalid(format!(
            "layer_types holds {other:?}, but only \"full_attention\" is supported"
        )));
    }
    if config.family == Family::Llama {
        let whole_context = fields.or("sliding_window", usize::MAX)? >= config.context;
        return if whole_context {
            Ok(())
        } else {
            fields.only("sliding_window", &[])
        };
    }
    // Qwen's window applies to the layers from `max_window_layers` on.
    if layer_types.is_none() && fields.or("max_window_layers", 28)? < config.layers {
        fields.only("use_sliding_window", &[json!(false)])?;
    }
    Ok(())
}
