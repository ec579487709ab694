//! The shape of a micro-batch, and how a step is made to fit memory.

use milane::{Context, Graph, Precision, Role, Saving};

use super::graphs::{Block, Graphs};
use super::network::lowest_trained_layer;
use super::settings::Conduct;
use crate::data::{Dataset, Packing};
use crate::error::Result;
use crate::model::{Model, Staging, Window};
use crate::{hardware, memory};

/// Rows are packed into lines of up to this many tokens, or of the longest row.
const LINE_TOKENS: usize = 1024;
/// A larger micro-batch takes more memory and is no faster. With no gradients of the model's own
/// to sum, a line is enough.
const AMPLE_TOKENS: usize = 4096;
/// A packed line's length is a multiple of this.
const GRANULE: usize = 16;
/// The process, the tokenizer and the data, roughly.
const BASE_BYTES: u64 = 64 << 20;
/// The rows of logits that exist at one time, roughly.
const LOGIT_ROWS: usize = 256;
/// The logits that a device beside the CPU holds at one time, roughly.
const DEVICE_LOGITS: usize = 1 << 27;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub packing: Packing,
    /// Whether a line may hold several rows.
    pub packed: bool,
    /// What the forward pass keeps for the backward pass.
    pub saving: Saving,
}

impl Plan {
    /// Micro-batches of `rows` windows of text, or of one line that packs about as many examples.
    pub fn new(context: &Context, dataset: &Dataset, rows: usize) -> Self {
        let (longest, packed) = (dataset.longest(), dataset.has_rows());
        let packing = if packed {
            let seq = (rows * longest)
                .min(LINE_TOKENS)
                .max(longest)
                .next_multiple_of(GRANULE);
            Packing {
                lines: 1,
                seq,
                round_to: if hardware::wants_few_shapes(context) {
                    seq
                } else {
                    GRANULE
                },
            }
        } else {
            Packing {
                lines: rows,
                seq: longest,
                round_to: longest,
            }
        };
        Self {
            packing,
            packed,
            saving: Saving::default(),
        }
    }

    /// The window of a micro-batch whose lines have `seq` tokens.
    pub fn window(self, seq: usize) -> Window {
        Window {
            lines: self.packing.lines,
            seq,
            packed: self.packed,
            cache: None,
        }
    }
}

/// A plan that fits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    pub plan: Plan,
    /// Into how many micro-batches each batch is split.
    pub split: usize,
    pub bytes: u64,
}

/// What a run's memory depends on.
pub(super) struct Demand<'a> {
    pub context: &'a Context,
    pub model: &'a Model,
    pub staging: Staging,
    pub dataset: &'a Dataset,
    pub batch: usize,
}

impl Demand<'_> {
    /// The fastest plan that leaves half of the machine to its user, or else most of the rest. It
    /// splits the batch if `split` is open, and only then recomputes.
    pub fn fit(&self, split: Option<usize>, conduct: &Conduct) -> Result<Fit> {
        let total = memory::total();
        let require = |bytes, advice| match conduct.max_memory {
            Some(limit) => memory::require_within(bytes, limit, "--max-memory is", advice),
            None => memory::require(bytes, advice),
        };
        let advice = if self.model.lora.is_some() {
            "choose a smaller model"
        } else {
            "try --lora 8, or a smaller model"
        };
        require(
            BASE_BYTES.saturating_add(self.staging.bytes(self.model)),
            advice,
        )?;

        let ample = if self.model.lora.is_some() {
            LINE_TOKENS
        } else {
            AMPLE_TOKENS
        };
        let least = self.batch.div_ceil((ample / self.dataset.longest()).max(1));
        let least = if self.dataset.has_rows() { 1 } else { least };
        let divisors = || {
            (least..=self.batch)
                .filter(|&it| self.batch.is_multiple_of(it))
                .collect()
        };
        let splits: Vec<usize> = split.map_or_else(divisors, |it| vec![it]);
        let savings = match conduct.recompute {
            None => &[Saving::default(), Saving::Nothing][..],
            Some(true) => &[Saving::Nothing],
            Some(false) => &[Saving::default()],
        };
        let mut fits = Vec::new();
        for &saving in savings {
            for &split in &splits {
                let plan = Plan {
                    saving,
                    ..Plan::new(self.context, self.dataset, self.batch / split)
                };
                fits.push(Fit {
                    plan,
                    split,
                    bytes: self.estimate(plan)?,
                });
            }
        }
        let budgets = conduct
            .max_memory
            .map_or([total / 2, total / 4 * 3], |limit| [limit; 2]);
        let within = budgets
            .iter()
            .find_map(|&budget| fits.iter().find(|fit| fit.bytes <= budget));
        let fit = *within.unwrap_or(&fits[fits.len() - 1]);
        require(
            fit.bytes,
            "lower --batch (and raise --accum to keep the step) or --seq",
        )?;
        Ok(fit)
    }

    fn estimate(&self, plan: Plan) -> Result<u64> {
        let (config, window) = (&self.model.config, plan.window(plan.packing.seq));
        // One line is measured, since a graph of them all may be beyond any tensor's size.
        let (lines, line) = (window.lines as u64, Window { lines: 1, ..window });
        let forward = |saving| {
            Graphs {
                model: self.model,
                staging: self.staging,
                window: line,
                saving,
            }
            .build(Block::Forward(config.layers - 1))
        };
        let kept = lines * self.output_bytes(&forward(plan.saving)?);
        // A backward pass holds one layer's values, and their gradients.
        let working = 2 * lines * self.output_bytes(&forward(Saving::Everything)?);
        let layers = config.layers - lowest_trained_layer(self.model, self.staging);
        let logits = if hardware::wants_few_shapes(self.context) {
            // Two f16 blocks of them, and the f32 classifier that a new program is checked against.
            4 * ((config.vocab * window.tokens()).min(DEVICE_LOGITS) + config.vocab * config.width)
        } else {
            4 * config.vocab * window.tokens().min(LOGIT_ROWS)
        };
        Ok(BASE_BYTES
            + self.staging.bytes(self.model)
            + layers as u64 * kept
            + working
            + logits as u64)
    }

    fn output_bytes(&self, graph: &Graph) -> u64 {
        let is_narrow = self.context.options().precision != Precision::F32
            || hardware::wants_few_shapes(self.context);
        let width = |role| {
            if role == Role::Saved && is_narrow {
                2
            } else {
                4
            }
        };
        graph
            .outputs()
            .iter()
            .map(|port| graph.ty(port.value).count() as u64 * width(port.role))
            .sum()
    }
}
