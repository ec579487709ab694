//! Runs batches through a model, forward for the loss and backward for the gradients.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};

use milane::{Context, gradient_name};

use super::graphs::{Block, Graphs, LOSS, Sum, TARGETS, WEIGHTS};
use super::plan::Plan;
use crate::data::Batch;
use crate::error::Result;
use crate::model::{
    Call, Frozen, Model, Program, Rotary, Slot, Staging, Tensors, Values, in_layer, layer_port,
    master_name, port,
};

/// A model on a device, with its activations and its sums of gradients.
pub(crate) struct Network {
    pub(super) model: Model,
    pub(super) staging: Staging,
    pub(super) tensors: Tensors,
    pub(super) plan: Plan,
    /// If it has this, the whole model is one graph, which gives only the loss.
    frozen: Option<Frozen>,
    rotary: Rotary,
    /// By the length of a line.
    programs: HashMap<(Block, usize), Program>,
    /// The length that the activations have now.
    seq: usize,
    /// The passes that are bound for that length; `None` is the one with no gradients.
    passes: HashMap<Option<Sum>, Vec<Call>>,
}

impl Network {
    /// Given a `sample` to calibrate on, it is a whole model in int8, as generation runs it.
    pub fn new(
        context: &Context,
        values: &Values,
        staging: Staging,
        plan: Plan,
        sample: Option<&[u32]>,
    ) -> Result<Self> {
        let (model, mut tensors) = (values.model, Tensors::new(context));
        let frozen = sample
            .map(|_| Frozen::new(context, values, staging, sample))
            .transpose()?;
        match frozen {
            Some(_) => staging.load_table(values, &mut tensors)?,
            None => staging.load(values, &mut tensors)?,
        }
        let rotary = Rotary::new(&model.config);
        Ok(Self {
            model: model.clone(),
            staging,
            tensors,
            plan,
            frozen,
            rotary,
            programs: HashMap::new(),
            seq: 0,
            passes: HashMap::new(),
        })
    }

    /// The weighted sum of the batch's losses, or `None` once `stop` is set.
    pub fn loss(&mut self, batch: &Batch, stop: &AtomicBool) -> Result<Option<f64>> {
        self.run(batch, &batch.weights, None, stop)
    }

    /// The same, and `scale` times its gradients, summed into each trained weight's `.grad`.
    pub(super) fn backpropagate(
        &mut self,
        batch: &Batch,
        scale: f32,
        sum: Sum,
        stop: &AtomicBool,
    ) -> Result<Option<f64>> {
        let weights: Vec<f32> = batch.weights.iter().map(|weight| weight * scale).collect();
        Ok(self
            .run(batch, &weights, Some(sum), stop)?
            .map(|loss| loss / f64::from(scale)))
    }

    fn run(
        &mut self,
        batch: &Batch,
        weights: &[f32],
        sum: Option<Sum>,
        stop: &AtomicBool,
    ) -> Result<Option<f64>> {
        if batch.seq != self.seq {
            self.seq = batch.seq;
            self.passes.clear();
        }
        if !self.passes.contains_key(&sum) {
            let blocks = match self.frozen {
                Some(_) => vec![(Block::Loss, 0)],
                None => blocks(&self.model, self.staging, sum),
            };
            let calls = blocks.into_iter().map(|(block, at)| self.bind(block, at));
            let calls = calls.collect::<Result<_>>()?;
            self.passes.insert(sum, calls);
        }
        self.tensors.write(port::TOKENS, &batch.tokens)?;
        self.tensors.write(TARGETS, &batch.targets)?;
        self.tensors.write(WEIGHTS, weights)?;
        self.rotary.write(&batch.positions, &self.tensors)?;
        if self.plan.packed {
            self.tensors.write(port::SEGMENTS, &batch.segments)?;
        }
        for call in &self.passes[&sum] {
            if stop.load(Ordering::Relaxed) {
                return Ok(None);
            }
            call.run()?;
        }
        Ok(Some(self.tensors.read(LOSS)?[0].into()))
    }

    fn bind(&mut self, block: Block, at: usize) -> Result<Call> {
        let (model, staging) = (&self.model, self.staging);
        let program = match self.programs.entry((block, self.seq)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let graphs = Graphs {
                    model,
                    staging,
                    window: self.plan.window(self.seq),
                    saving: self.plan.saving,
                };
                let graph = self
                    .frozen
                    .as_ref()
                    .map_or_else(|| graphs.build(block), |it| graphs.whole(it))?;
                new.insert(self.tensors.compile(&graph)?)
            }
        };
        let is_embedding = self.frozen.is_some()
            || matches!(block, Block::Embedding | Block::EmbeddingBackward(_));
        let after = if is_embedding { 0 } else { at + 1 };
        // The backward pass reads each layer's input again. Two tensors in turn carry the rest.
        let stream =
            |at: usize| format!("stream.{}", if staging.is_training { at } else { at % 2 });
        let stream_gradient = |at: usize| format!("stream.grad.{}", at % 2);
        self.tensors.bind(program, |name| match name {
            port::X => stream(at),
            port::Y => stream(after),
            _ if name == gradient_name(port::X) => stream_gradient(at),
            _ if name == gradient_name(port::Y) => stream_gradient(after),
            _ if name.starts_with("saved.") => layer_port(at, name),
            _ if is_embedding && name == Slot::EMBEDDING.name() => master_name(name),
            _ => in_layer(name, at),
        })
    }
}

/// The dispatches of a pass, each with the number of layers before it.
pub(super) fn blocks(model: &Model, staging: Staging, sum: Option<Sum>) -> Vec<(Block, usize)> {
    let (prototypes, layers) = (model.prototypes(), model.config.layers);
    let lowest = lowest_trained_layer(model, staging);
    let forward = |at: usize| {
        if at < lowest {
            Block::Layer(prototypes[at])
        } else {
            Block::Forward(prototypes[at])
        }
    };
    let mut blocks = vec![(Block::Embedding, 0)];
    blocks.extend((0..layers).map(|at| (forward(at), at)));
    blocks.push((sum.map_or(Block::Loss, Block::Head), layers));
    if let Some(sum) = sum {
        blocks.extend(
            (lowest..layers)
                .rev()
                .map(|at| (Block::Backward(prototypes[at], sum), at)),
        );
        if model.trains(Slot::EMBEDDING) {
            // A tied embedding's sum already holds the classifier's part.
            let sum = if model.config.tied {
                Sum::Continue
            } else {
                sum
            };
            blocks.push((Block::EmbeddingBackward(sum), 0));
        }
    }
    blocks
}

/// The first layer that needs a backward pass, or the number of layers if none does.
pub(super) fn lowest_trained_layer(model: &Model, staging: Staging) -> usize {
    let lowest = match &model.lora {
        _ if !staging.is_training => None,
        Some(lora) => lora.targets.iter().map(|&(layer, _)| layer).min(),
        None => Some(0),
    };
    lowest.unwrap_or(model.config.layers)
}
