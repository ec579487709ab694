//! The one decoder behind Llama and Qwen, as blocks over the graph builder.
//!
//! A block's graph names its ports; [`Tensors`] holds a tensor for each name. Layers of the same
//! shape share one compiled graph, which is bound to each layer's tensors in turn.

mod blocks;
mod frozen;
mod init;
mod rotary;
mod slot;
mod staging;
mod tensors;

pub(crate) use blocks::{Blocks, Window, port};
pub(crate) use frozen::Frozen;
pub(crate) use rotary::Rotary;
pub(crate) use slot::{Slot, in_layer, layer_port, master_name};
pub(crate) use staging::{Constants, Staging, Values, array};
pub(crate) use tensors::{Call, Program, Tensors};

use crate::adapter::Lora;
use crate::config::{Config, Linear, Parameter};

/// What a model computes, apart from the values of its weights.
#[derive(Clone, Debug)]
pub(crate) struct Model {
    pub config: Config,
    pub lora: Option<Lora>,
}

impl Model {
    /// Every tensor, the adapter's last.
    pub fn slots(&self) -> Vec<Slot> {
        let base = self.config.parameters().into_iter().map(Slot::Base);
        let adapted = self.lora.iter().flat_map(|lora| &lora.targets);
        let adapter =
            adapted.flat_map(|&(layer, it)| [Slot::LoraA(layer, it), Slot::LoraB(layer, it)]);
        base.chain(adapter).collect()
    }

    /// Whether training changes this tensor.
    pub fn trains(&self, slot: Slot) -> bool {
        self.lora.is_none() || !matches!(slot, Slot::Base(_))
    }

    /// The tensors that training changes.
    pub fn trained(&self) -> impl Iterator<Item = Slot> {
        self.slots().into_iter().filter(|&slot| self.trains(slot))
    }

    pub fn shape(&self, slot: Slot) -> Vec<usize> {
        let rank = self.lora.as_ref().map_or(0, |lora| lora.rank);
        match slot {
            Slot::Base(parameter) => parameter.shape(&self.config),
            Slot::LoraA(_, linear) => vec![rank, linear.shape(&self.config)[1]],
            Slot::LoraB(_, linear) => vec![linear.shape(&self.config)[0], rank],
        }
    }

    pub fn elements(&self, slot: Slot) -> usize {
        self.shape(slot).iter().product()
    }

    /// The matrix that gives the logits.
    pub fn classifier(&self) -> Slot {
        Slot::Base(if self.config.tied {
            Parameter::Embedding
        } else {
            Parameter::Classifier
        })
    }

    /// Whether a product or a norm reads this tensor; an untied embedding is only looked up.
    pub fn is_staged(&self, slot: Slot) -> bool {
        slot != Slot::EMBEDDING || self.config.tied
    }

    fn is_adapted(&self, layer: usize, linear: Linear) -> bool {
        self.lora
            .as_ref()
            .is_some_and(|lora| lora.targets.contains(&(layer, linear)))
    }

    /// For each layer, the first one whose graph is the same.
    pub fn prototypes(&self) -> Vec<usize> {
        let adapted = |layer| Linear::ALL.map(|linear| self.is_adapted(layer, linear));
        let kinds: Vec<_> = (0..self.config.layers).map(adapted).collect();
        let first_like = |kind| kinds.iter().take_while(|other| *other != kind).count();
        kinds.iter().map(first_like).collect()
    }
}
