//! One step of training: gradients over micro-batches, then one update.

use std::sync::atomic::AtomicBool;

use milane::{GradientScale, Role};

use super::graphs::Sum;
use super::network::Network;
use super::optimizer::{MOMENTS, Optimizer, Stride};
use crate::data::{Row, pack};
use crate::error::Result;
use crate::model::{Slot, array};
use crate::weights::Stored;

/// What a step's backward passes found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gradients {
    /// The mean over target tokens.
    pub loss: f64,
    pub norm: f64,
    /// The factor that the sums carry.
    pub scale: f32,
    /// The one for the next step.
    pub next_scale: GradientScale,
}

/// Reads the first or the second moment of a weight.
pub(super) type Moments<'a> = &'a dyn Fn(Slot, usize) -> Result<Stored>;

pub(super) struct Trainer {
    pub network: Network,
    optimizer: Optimizer,
}

impl Trainer {
    pub fn new(mut network: Network, moments: Option<Moments>) -> Result<Self> {
        if let Some(read) = moments {
            for slot in network.model.trained() {
                for (order, ending) in MOMENTS.iter().enumerate() {
                    let stored = read(slot, order)?;
                    network.tensors.add_variable(
                        &(slot.name() + ending),
                        &array(&stored)?,
                        Role::Plain,
                    )?;
                    stored.release();
                }
            }
        }
        let optimizer = Optimizer::new(&mut network)?;
        Ok(Self { network, optimizer })
    }

    /// Sums the gradients of these rows, or gives `None` once `stop` is set. It changes no weight,
    /// so it can be done again.
    pub fn gradients(
        &mut self,
        rows: &[Row],
        mut next_scale: GradientScale,
        stop: &AtomicBool,
    ) -> Result<Option<Gradients>> {
        let (batches, context) = (
            pack(rows, self.network.plan.packing),
            self.network.tensors.context().clone(),
        );
        let (loss, scale) = next_scale.run(&context, |scale| -> Result<_> {
            let (mut loss, mut sum) = (0.0, Sum::Start);
            for batch in &batches {
                let Some(part) = self.network.backpropagate(batch, scale, sum, stop)? else {
                    return Ok(None);
                };
                (loss, sum) = (loss + part, Sum::Continue);
            }
            Ok(Some(loss))
        })?;
        let Some(loss) = loss else { return Ok(None) };
        let norm = self.optimizer.norm(&self.network.tensors)? / f64::from(scale);
        Ok(Some(Gradients {
            loss,
            norm,
            scale,
            next_scale,
        }))
    }

    /// Applies the last [`Self::gradients`], cut down to the norm `clip` unless that is 0.
    pub fn update(
        &mut self,
        gradients: Gradients,
        step: usize,
        rate: f64,
        weight_decay: f64,
        clip: f64,
    ) -> Result<()> {
        // PyTorch's `clip_grad_norm_` adds the same small number.
        let clipping = if clip > 0.0 {
            (clip / (gradients.norm + 1e-6)).min(1.0)
        } else {
            1.0
        };
        let factor = clipping / f64::from(gradients.scale);
        self.optimizer.update(
            &self.network.tensors,
            Stride {
                step,
                rate,
                weight_decay,
                factor,
            },
        )
    }

    /// The mean loss of these rows, or `None` once `stop` is set.
    pub fn loss(&mut self, rows: &[Row], stop: &AtomicBool) -> Result<Option<f64>> {
        let batches = pack(rows, self.network.plan.packing);
        batches
            .iter()
            .map(|batch| self.network.loss(batch, stop))
            .sum()
    }
}
