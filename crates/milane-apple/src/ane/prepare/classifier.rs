//! A classifier and its loss, as an attention whose keys and values are both the weight.
//!
//! With `p = softmax(h·Wᵀ)`, attention gives `p·W` and the log-sum-exp, and its gradient gives
//! `pᵀ·(w h)`. What is left concerns only each row's target, whose id fp16 could not hold:
//!
//! ```text
//! loss = Σ w (lse - h·W[t])     dh = w (p·W - W[t])     dW = pᵀ·(w h), less w h in the rows t
//! ```

use std::collections::HashMap;

use milane_graph::ops::{Attention, AttentionGrad, ScatterNd};
use milane_graph::{Graph, NodeId, Op, Operand, Result, Site, Update, Value};

use super::on_host;
use crate::ane::emit::CONTRACTION;
use crate::ane::layout::{MAX_AXIS, largest_divisor};

/// The most logits that exist at a time: 256 MiB.
const MAX_LOGITS: usize = 1 << 27;
/// The largest row weight inside the engine. A frequent token's gradient sums hundreds of rows.
const LARGEST_WEIGHT: f64 = 0.25;

pub(super) struct Classifiers<'g> {
    graph: &'g Graph,
    readers: &'g [Vec<NodeId>],
    /// For each weight gradient that goes straight to an update, its target rows and their ids.
    pending: HashMap<Value, [Value; 2]>,
}

/// The parts of the loss that need every class.
struct Softmax<'b> {
    /// `[rows]`
    log_sum: Operand<'b>,
    /// `p·W`, `[rows, d]`
    expected: Operand<'b>,
    /// `pᵀ·weighted`, `[classes, d]`
    spread: Operand<'b>,
}

impl<'g> Classifiers<'g> {
    pub fn new(graph: &'g Graph, readers: &'g [Vec<NodeId>]) -> Self {
        Self {
            graph,
            readers,
            pending: HashMap::new(),
        }
    }

    pub fn rewrite<'b>(&mut self, site: &Site<'_, 'b>) -> Result<Option<Vec<Operand<'b>>>> {
        let [hidden, classifier, targets, weights] = [0, 1, 2, 3].map(|slot| site.input(slot));
        let (rows, classes) = (targets.ty().count(), classifier.ty().sizes()[0]);
        if rows == 0 || (classes > MAX_AXIS && largest_divisor(classes, MAX_AXIS) < CONTRACTION / 8)
        {
            return Ok(None);
        }
        let column = weights.reshape([rows, 1])?;
        let (unit, relative) = on_host(site, || {
            let largest = weights
                .abs()?
                .reduce_max([0], false)?
                .max(weights.scalar(f32::MIN_POSITIVE)?)?;
            let unit = (largest / LARGEST_WEIGHT)?;
            Ok((unit, (column / unit)?))
        })?;
        let (chosen, weighted) = (classifier.gather(targets, 0)?, (hidden * relative)?);
        let softmax = softmax(hidden, classifier, weighted)?;
        let losses = (softmax.log_sum - (hidden * chosen)?.reduce_sum([1], false))?;
        let loss = on_host(site, || (losses * weights)?.reduce_sum([0], false))?;
        let Some(&gradient) = site.node.outputs.get(2) else {
            return Ok(Some(vec![loss]));
        };

        let (mut dense, target_rows) =
            on_host(site, || Ok(((softmax.spread * unit)?, (weighted * -unit)?)))?;
        if self.goes_only_to_an_update(gradient) {
            self.pending
                .insert(gradient, [target_rows.value(), targets.value()]);
        } else {
            dense = site.builder.apply(
                ScatterNd { add: true },
                [dense, targets.reshape([rows, 1])?, target_rows],
            )?;
        }
        Ok(Some(vec![
            loss,
            ((softmax.expected - chosen) * column)?,
            dense,
        ]))
    }

    /// Follows the update of a weight's gradient with that of its target rows.
    pub fn finish_update<'b>(
        &mut self,
        site: &Site<'_, 'b>,
        how: Update,
    ) -> Result<Option<Vec<Operand<'b>>>> {
        let Some(pending) = self.pending.remove(&site.node.input(1)) else {
            return Ok(None);
        };
        let [rows, ids] = pending.map(|value| site.builder.operand(value));
        Ok(Some(vec![
            site.input(0)
                .update(how, site.input(1))?
                .update_rows(Update::AddRows, rows, ids)?,
        ]))
    }

    fn goes_only_to_an_update(&self, value: Value) -> bool {
        let is_update = |&reader: &NodeId| {
            matches!(
                self.graph.nodes()[reader].op,
                Op::Update(Update::Set | Update::Add)
            )
        };
        let is_output = self.graph.outputs().iter().any(|port| port.value == value);
        !is_output && matches!(&self.readers[value.index()][..], [reader] if is_update(reader))
    }
}

/// Works through the rows in chunks, so that the logits stay within [`MAX_LOGITS`].
fn softmax<'b>(
    hidden: Operand<'b>,
    classifier: Operand<'b>,
    weighted: Operand<'b>,
) -> Result<Softmax<'b>> {
    let (builder, shape, classes) = (
        hidden.builder(),
        hidden.ty().sizes(),
        classifier.ty().sizes()[0],
    );
    let (rows, width) = (shape[0], shape[1]);
    let table = Some(classifier.reshape([1, classes, 1, width])?);
    let chunk = rows.div_ceil(rows.div_ceil((MAX_LOGITS / classes).clamp(1, MAX_AXIS)));
    let attention = Attention {
        scale: 1.0,
        causal: false,
    };
    let (mut log_sums, mut expected, mut spread) = (Vec::new(), Vec::new(), None);
    for start in (0..rows).step_by(chunk) {
        let len = chunk.min(rows - start);
        let part = |x: Operand<'b>| {
            x.narrow(0, start, len)?
                .reshape([1, len, 1, width])
                .map(Some)
        };
        let operands = [part(hidden)?, table, table];
        let forward = builder.op(attention, &operands)?;
        let results = [part(weighted)?, Some(forward[0]), Some(forward[1])];
        let term = builder.op(AttentionGrad(attention), &[results, operands].concat())?[2]
            .reshape([classes, width])?;
        spread = Some(spread.map_or(Ok(term), |sum: Operand<'b>| sum + term)?);
        expected.push(forward[0].reshape([len, width])?);
        log_sums.push(forward[1].reshape([len])?);
    }
    let spread = spread.expect("there is a row");
    Ok(Softmax {
        log_sum: builder.concat(log_sums, 0)?,
        expected: builder.concat(expected, 0)?,
        spread,
    })
}
