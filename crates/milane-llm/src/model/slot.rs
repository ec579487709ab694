//! The names of a model's tensors, in files and at ports.

use std::fmt;

use crate::adapter;
use crate::config::{Linear, Norm, Parameter};

/// One tensor of a model or of its adapter. It displays as its name in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Base(Parameter),
    /// `[rank, inputs]`, in the given layer.
    LoraA(usize, Linear),
    /// `[outputs, rank]`, in the given layer.
    LoraB(usize, Linear),
}

impl Slot {
    pub const EMBEDDING: Self = Self::Base(Parameter::Embedding);

    pub fn layer(self) -> Option<usize> {
        use Parameter::{Bias, Gain, Weight};
        match self {
            Self::Base(Gain(layer, _) | Weight(layer, _) | Bias(layer, _))
            | Self::LoraA(layer, _)
            | Self::LoraB(layer, _) => Some(layer),
            Self::Base(_) => None,
        }
    }

    /// The name of its tensor.
    pub fn name(self) -> String {
        self.port(0)
    }

    /// The name of its port in a graph that starts at layer `first`.
    pub fn port(self, first: usize) -> String {
        let name = match self {
            Self::Base(Parameter::Embedding) => "embedding".to_owned(),
            Self::Base(Parameter::Classifier) => "classifier".to_owned(),
            Self::Base(Parameter::FinalGain) => "final_norm".to_owned(),
            Self::Base(Parameter::Gain(_, Norm::Attention)) => "attention_norm".to_owned(),
            Self::Base(Parameter::Gain(_, Norm::FeedForward)) => "ffn_norm".to_owned(),
            Self::Base(Parameter::Gain(_, Norm::Query)) => "q_norm".to_owned(),
            Self::Base(Parameter::Gain(_, Norm::Key)) => "k_norm".to_owned(),
            Self::Base(Parameter::Weight(_, linear)) => linear.name().to_owned(),
            Self::Base(Parameter::Bias(_, linear)) => format!("{}.bias", linear.name()),
            Self::LoraA(_, linear) => format!("{}.lora_a", linear.name()),
            Self::LoraB(_, linear) => format!("{}.lora_b", linear.name()),
        };
        match self.layer() {
            Some(layer) => layer_port(layer - first, &name),
            None => name,
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Base(parameter) => parameter.fmt(f),
            Self::LoraA(layer, linear) => f.write_str(&adapter::tensor_names(layer, linear)[0]),
            Self::LoraB(layer, linear) => f.write_str(&adapter::tensor_names(layer, linear)[1]),
        }
    }
}

/// The name of something that each layer has for itself.
pub(crate) fn layer_port(layer: usize, name: &str) -> String {
    format!("layer{layer}.{name}")
}

/// The tensor for a port of a graph that runs from layer `first`.
pub(crate) fn in_layer(port: &str, first: usize) -> String {
    let parts = port
        .strip_prefix("layer")
        .and_then(|rest| rest.split_once('.'));
    let own = parts
        .and_then(|(layer, name)| Some(layer_port(first + layer.parse::<usize>().ok()?, name)));
    own.unwrap_or_else(|| port.to_owned())
}

/// The name of a weight's plain form: the one that is updated, saved and looked up.
pub(crate) fn master_name(name: &str) -> String {
    format!("{name}.master")
}
