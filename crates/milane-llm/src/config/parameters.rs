//! The parameters of a model, with their Hugging Face names and shapes.

use std::fmt;
use std::str::FromStr;

use super::Config;
use crate::error::Error;

/// One of a layer's seven projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Linear {
    /// `q_proj`
    Query,
    /// `k_proj`
    Key,
    /// `v_proj`
    Value,
    /// `o_proj`
    Output,
    /// `gate_proj`
    Gate,
    /// `up_proj`
    Up,
    /// `down_proj`
    Down,
}

impl Linear {
    /// All of them, in the order in which a layer runs them.
    pub const ALL: [Self; 7] = [
        Self::Query,
        Self::Key,
        Self::Value,
        Self::Output,
        Self::Gate,
        Self::Up,
        Self::Down,
    ];

    /// The name that PEFT's `target_modules` uses, such as `q_proj`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Query => "q_proj",
            Self::Key => "k_proj",
            Self::Value => "v_proj",
            Self::Output => "o_proj",
            Self::Gate => "gate_proj",
            Self::Up => "up_proj",
            Self::Down => "down_proj",
        }
    }

    /// The module's full name, such as `model.layers.0.self_attn.q_proj`.
    pub(crate) fn module(self, layer: usize) -> String {
        let block = match self {
            Self::Query | Self::Key | Self::Value | Self::Output => "self_attn",
            Self::Gate | Self::Up | Self::Down => "mlp",
        };
        format!("model.layers.{layer}.{block}.{}", self.name())
    }

    /// The weight's shape: `[outputs, inputs]`.
    pub fn shape(self, config: &Config) -> [usize; 2] {
        match self {
            Self::Query => [config.heads * config.head_dim, config.width],
            Self::Key | Self::Value => [config.kv_heads * config.head_dim, config.width],
            Self::Output => [config.width, config.heads * config.head_dim],
            Self::Gate | Self::Up => [config.hidden, config.width],
            Self::Down => [config.width, config.hidden],
        }
    }
}

impl FromStr for Linear {
    type Err = Error;

    /// Takes `q_proj`, or `q` for short.
    fn from_str(name: &str) -> Result<Self, Error> {
        let short = |name: &'static str| name.trim_end_matches("_proj");
        let found = Self::ALL
            .into_iter()
            .find(|it| it.name() == name || short(it.name()) == name);
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("{name:?} is not a projection (they are {known})"))
        })
    }
}

/// One of a layer's RMSNorms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Norm {
    /// Before attention.
    Attention,
    /// Before the feed-forward block.
    FeedForward,
    /// On each query head (Qwen3).
    Query,
    /// On each key head (Qwen3).
    Key,
}

/// One tensor of a model. It displays as its name in `model.safetensors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Parameter {
    /// The token embedding, `[vocab, width]`.
    Embedding,
    /// The gain of a norm in the given layer.
    Gain(usize, Norm),
    /// The matrix of a projection in the given layer.
    Weight(usize, Linear),
    /// The bias of a projection in the given layer.
    Bias(usize, Linear),
    /// The gain of the last norm.
    FinalGain,
    /// The classifier of a model that does not tie it, `[vocab, width]`.
    Classifier,
}

impl Parameter {
    /// Its shape in a model of this configuration.
    pub fn shape(self, config: &Config) -> Vec<usize> {
        match self {
            Self::Embedding | Self::Classifier => vec![config.vocab, config.width],
            Self::Gain(_, Norm::Query | Norm::Key) => vec![config.head_dim],
            Self::Gain(..) | Self::FinalGain => vec![config.width],
            Self::Weight(_, linear) => linear.shape(config).to_vec(),
            Self::Bias(_, linear) => vec![linear.shape(config)[0]],
        }
    }

    /// How many numbers it holds.
    pub fn elements(self, config: &Config) -> usize {
        self.shape(config).iter().product()
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Embedding => f.write_str("model.embed_tokens.weight"),
            Self::Gain(layer, norm) => {
                let module = match norm {
                    Norm::Attention => "input_layernorm",
                    Norm::FeedForward => "post_attention_layernorm",
                    Norm::Query => "self_attn.q_norm",
                    Norm::Key => "self_attn.k_norm",
                };
                write!(f, "model.layers.{layer}.{module}.weight")
            }
            Self::Weight(layer, linear) => write!(f, "{}.weight", linear.module(layer)),
            Self::Bias(layer, linear) => write!(f, "{}.bias", linear.module(layer)),
            Self::FinalGain => f.write_str("model.norm.weight"),
            Self::Classifier => f.write_str("lm_head.weight"),
        }
    }
}

impl Config {
    /// The parameters of one layer.
    pub(crate) fn layer_parameters(&self, layer: usize) -> Vec<Parameter> {
        let mut norms = vec![Norm::Attention, Norm::FeedForward];
        if self.has_qk_norm() {
            norms.extend([Norm::Query, Norm::Key]);
        }
        let gains = norms.into_iter().map(|norm| Parameter::Gain(layer, norm));
        let biased = Linear::ALL.into_iter().filter(|&it| self.has_bias(it));
        gains
            .chain(Linear::ALL.map(|it| Parameter::Weight(layer, it)))
            .chain(biased.map(|it| Parameter::Bias(layer, it)))
            .collect()
    }

    /// Every parameter once: the embedding, the layers in turn, then the head.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut all = vec![Parameter::Embedding];
        all.extend((0..self.layers).flat_map(|layer| self.layer_parameters(layer)));
        all.push(Parameter::FinalGain);
        all.extend((!self.tied).then_some(Parameter::Classifier));
        all
    }

    /// How many numbers the model holds.
    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(|it| it.elements(self)).sum()
    }
}
