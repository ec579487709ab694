//! The shape of a model, and the names of its parameters.

pub(crate) mod fields;
mod generation;
mod json;
mod parameters;
mod rope;

pub use generation::GenerationConfig;
pub use parameters::{Linear, Norm, Parameter};
pub use rope::{Rope, RopeScaling};

use crate::error::{Error, Result};

/// The longest side of a matrix, the largest vocabulary and the longest context.
pub(crate) const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;

/// The architectures that are one decoder with small differences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 1 to 3, SmolLM and their like.
    Llama,
    /// Llama with a bias on queries, keys and values.
    Qwen2,
    /// Llama with an RMSNorm on each head of queries and keys.
    Qwen3,
}

impl Family {
    /// The `model_type` of `config.json`, which is also GGUF's name for the architecture.
    pub(crate) fn model_type(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
        }
    }

    fn class_name(self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
        }
    }
}

/// Everything that decides what a model computes, apart from its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The architecture.
    pub family: Family,
    /// Rows of the embedding. A tokenizer may have fewer ids.
    pub vocab: usize,
    /// Width of the residual stream (`hidden_size`).
    pub width: usize,
    /// Width inside the feed-forward block (`intermediate_size`).
    pub hidden: usize,
    /// Number of layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key/value heads. Query head `h` uses number `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Size of a head, which need not be `width / heads`.
    pub head_dim: usize,
    /// The longest sequence (`max_position_embeddings`).
    pub context: usize,
    /// The epsilon of every RMSNorm.
    pub norm_eps: f64,
    /// Rotary position embedding.
    pub rope: Rope,
    /// Whether the classifier is the embedding.
    pub tied: bool,
    /// Whether all four attention projections have a bias. Qwen2's three always do.
    pub attention_bias: bool,
    /// Whether the feed-forward projections have a bias.
    pub mlp_bias: bool,
    /// Standard deviation of random weights (`initializer_range`).
    pub init_std: f64,
    /// The token that begins a text.
    pub bos: Option<u32>,
    /// The tokens that end one.
    pub eos: Vec<u32>,
}

impl Config {
    /// The names that [`Config::preset`] knows.
    pub const PRESETS: [&str; 4] = ["tiny", "stories15m", "stories110m", "qwen3-0.6b"];

    /// A tied Llama with llama2.c's constants, for presets and files that state only sizes.
    pub fn llama(
        vocab: usize,
        width: usize,
        hidden: usize,
        layers: usize,
        (heads, kv_heads): (usize, usize),
        context: usize,
    ) -> Self {
        Self {
            family: Family::Llama,
            vocab,
            width,
            hidden,
            layers,
            heads,
            kv_heads,
            head_dim: width / heads.max(1),
            context,
            norm_eps: 1e-5,
            rope: Rope::plain(1e4),
            tied: true,
            attention_bias: false,
            mlp_bias: false,
            init_std: 0.02,
            bos: None,
            eos: Vec::new(),
        }
    }

    /// The built-in shape of this name.
    pub fn preset(name: &str) -> Option<Self> {
        Some(match name {
            "tiny" => Self::llama(2048, 128, 384, 4, (4, 2), 1024),
            "stories15m" => Self::llama(32000, 288, 768, 6, (6, 6), 256),
            "stories110m" => Self::llama(32000, 768, 2048, 12, (12, 12), 1024),
            "qwen3-0.6b" => Self {
                family: Family::Qwen3,
                head_dim: 128,
                norm_eps: 1e-6,
                rope: Rope::plain(1e6),
                ..Self::llama(151_936, 1024, 3072, 28, (16, 8), 40960)
            },
            _ => return None,
        })
    }

    /// Whether each head of queries and keys is normalized before RoPE.
    pub(crate) fn has_qk_norm(&self) -> bool {
        self.family == Family::Qwen3
    }

    /// Whether this projection adds a bias.
    pub(crate) fn has_bias(&self, linear: Linear) -> bool {
        match linear {
            Linear::Query | Linear::Key | Linear::Value => {
                self.attention_bias || self.family == Family::Qwen2
            }
            Linear::Output => self.attention_bias,
            Linear::Gate | Linear::Up | Linear::Down => self.mlp_bias,
        }
    }

    /// Refuses a shape that no model can have, naming the field as `config.json` does.
    pub fn validate(&self) -> Result<()> {
        let refuse = |cause: String| Err(Error::Invalid(cause));
        let query_width = self.heads.saturating_mul(self.head_dim);
        for (name, value, limit) in [
            ("vocab_size", self.vocab, MAX_SIZE),
            ("hidden_size", self.width, MAX_SIZE),
            ("intermediate_size", self.hidden, MAX_SIZE),
            ("num_hidden_layers", self.layers, MAX_LAYERS),
            ("num_attention_heads", self.heads, MAX_SIZE),
            ("num_key_value_heads", self.kv_heads, MAX_SIZE),
            ("head_dim", self.head_dim, MAX_SIZE),
            ("num_attention_heads × head_dim", query_width, MAX_SIZE),
            ("max_position_embeddings", self.context, MAX_SIZE),
        ] {
            if !(1..=limit).contains(&value) {
                return refuse(format!("{name} is {value}, but must be from 1 to {limit}"));
            }
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return refuse(format!(
                "num_attention_heads ({}) is not a multiple of num_key_value_heads ({})",
                self.heads, self.kv_heads
            ));
        }
        if !self.head_dim.is_multiple_of(2) {
            let size = self.head_dim;
            return refuse(format!("head_dim is {size}, but RoPE needs an even size"));
        }
        if self.family == Family::Llama && !self.width.is_multiple_of(self.heads) {
            return refuse(format!(
                "hidden_size ({}) is not a multiple of num_attention_heads ({})",
                self.width, self.heads
            ));
        }
        positive("rms_norm_eps", self.norm_eps)?;
        positive("initializer_range", self.init_std)?;
        self.rope.validate()
    }
}

/// Requires a number that is still positive and finite as an f32.
fn positive(name: &str, value: f64) -> Result<()> {
    if value > 0.0 && (value as f32).is_normal() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} is {value:?}, but must be a positive number in float32's range"
    )))
}
