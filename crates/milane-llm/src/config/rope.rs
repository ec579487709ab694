//! Rotary position embedding: its settings and its angles.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::fields::Fields;
use super::positive;
use crate::error::{Error, Result};

/// How positions turn into angles. Element `i` of a head is paired with `i + head_dim / 2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies.
    pub theta: f64,
    /// How they are stretched for a longer context.
    pub scaling: RopeScaling,
}

/// A change to RoPE's frequencies.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// No change.
    None,
    /// Every frequency is divided by the factor.
    Linear(f64),
    /// Llama 3: slow frequencies are divided, fast ones kept, and those between blended.
    Llama3 {
        /// The divisor of the slow frequencies.
        factor: f64,
        /// A frequency with fewer turns than this in the original context is slow.
        low: f64,
        /// One with more turns than this is fast.
        high: f64,
        /// The context that the model was first trained with.
        original_context: usize,
    },
}

impl Rope {
    /// RoPE without scaling.
    pub(crate) fn plain(theta: f64) -> Self {
        let scaling = RopeScaling::None;
        Self { theta, scaling }
    }

    /// Radians per position for each of the `head_dim / 2` pairs.
    pub(crate) fn inverse_frequencies(&self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        (0..head_dim / 2)
            .map(|pair| self.scale(frequency(pair)) as f32)
            .collect()
    }

    fn scale(&self, frequency: f64) -> f64 {
        match self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::Linear(factor) => frequency / factor,
            RopeScaling::Llama3 {
                factor,
                low,
                high,
                original_context,
            } => {
                let turns = original_context as f64 * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        positive("rope_theta", self.theta)?;
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::Linear(factor) => positive("RoPE's factor", factor),
            RopeScaling::Llama3 {
                factor, low, high, ..
            } => {
                positive("RoPE's factor", factor)?;
                positive("low_freq_factor", low)?;
                positive("high_freq_factor - low_freq_factor", high - low)
            }
        }
    }

    /// Reads both spellings with transformers' priorities: `rope_scaling` replaces
    /// `rope_parameters`, and a `rope_theta` inside either wins over the top-level one.
    pub(super) fn from_config(config: &Fields, context: usize) -> Result<Self> {
        config.only("partial_rotary_factor", &[json!(1)])?;
        let old: Fields = config.or("rope_scaling", Fields::default())?;
        let (name, inner) = if old.0.is_empty() {
            ("rope_parameters", config.or("rope_parameters", old)?)
        } else {
            ("rope_scaling", old)
        };
        let theta = config.or("rope_theta", 1e4)?;
        Self::from_parameters(&inner, theta, context)
            .map_err(|e| Error::Invalid(format!("{name}: {e}")))
    }

    fn from_parameters(fields: &Fields, theta: f64, context: usize) -> Result<Self> {
        fields.only("partial_rotary_factor", &[json!(1)])?;
        if let Some((name, _)) = fields.0.iter().find(|(_, value)| value.is_object()) {
            return Err(Error::Invalid(format!(
                "settings for each kind of layer ({name:?}) are not supported"
            )));
        }
        let kind: String = fields.or("rope_type", fields.or("type", "default".into())?)?;
        let scaling = match kind.as_str() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear(fields.require("factor")?),
            "llama3" => RopeScaling::Llama3 {
                factor: fields.require("factor")?,
                low: fields.require("low_freq_factor")?,
                high: fields.require("high_freq_factor")?,
                original_context: fields.or("original_max_position_embeddings", context)?,
            },
            _ => {
                return Err(Error::Invalid(format!(
                    "type {kind:?} is not supported (supported: default, linear, llama3)"
                )));
            }
        };
        let theta = fields.or("rope_theta", theta)?;
        Ok(Self { theta, scaling })
    }

    pub(super) fn scaling_to_json(&self) -> Value {
        match self.scaling {
            RopeScaling::None => Value::Null,
            RopeScaling::Linear(factor) => json!({"rope_type": "linear", "factor": factor}),
            RopeScaling::Llama3 {
                factor,
                low,
                high,
                original_context,
            } => json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": original_context,
            }),
        }
    }
}
