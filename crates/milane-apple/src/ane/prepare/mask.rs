//! Attention's positions and segments become a bias, which the host computes.

use std::collections::HashMap;

use milane_graph::ops::{Attention, AttentionGrad};
use milane_graph::{DataType, Op, Operand, Result, Site, Value};

use super::on_host;
use crate::ane::lower::HIDDEN;

/// The biases made so far, by their ids and number of keys, so that all layers share one.
#[derive(Default)]
pub(super) struct Masks(HashMap<([Option<Value>; 2], usize, DataType), Value>);

impl Masks {
    pub fn rewrite<'b>(&mut self, site: &Site<'_, 'b>) -> Result<Option<Vec<Operand<'b>>>> {
        let (attention, first) = match site.node.op {
            Op::AttentionGrad(AttentionGrad(attention)) => (attention, 3),
            Op::Attention(attention) => (attention, 0),
            _ => return Ok(None),
        };
        let mut slots = site.slots();
        slots.resize(first + 6, None);
        let (ids, keys) = (
            [slots[first + 3].take(), slots[first + 4].take()],
            site.input(first + 1),
        );
        let key = (
            ids.map(|ids| ids.map(Operand::value)),
            keys.ty().sizes()[1],
            keys.dtype(),
        );
        let mask = match self.0.get(&key) {
            Some(&known) => site.builder.operand(known),
            None => match on_host(site, || bias(ids, key.1, key.2))? {
                Some(mask) => mask,
                None => return Ok(None),
            },
        };
        self.0.insert(key, mask.value());
        slots[first + 5] = Some(slots[first + 5].map_or(Ok(mask), |bias| bias + mask)?);
        let attention = Attention {
            causal: attention.causal && ids[0].is_none(),
            ..attention
        };
        let op: Op = if first == 0 {
            attention.into()
        } else {
            AttentionGrad(attention).into()
        };
        site.builder.op(op, &slots).map(Some)
    }
}

/// `[batch, 1, tokens, keys]`: 0 where a query sees a key.
fn bias(
    [positions, segments]: [Option<Operand<'_>>; 2],
    keys: usize,
    dtype: DataType,
) -> Result<Option<Operand<'_>>> {
    let Some(ids) = positions.or(segments) else {
        return Ok(None);
    };
    let (builder, shape) = (ids.builder(), ids.ty().sizes());
    let per_query = [shape[0], 1, shape[1], 1];
    let earlier = positions.map(|last| {
        builder
            .iota(keys)?
            .lesser_or_equal(last.reshape(per_query)?)
    });
    let own = segments.map(|ids| {
        ids.reshape(per_query)?
            .equal(ids.reshape([shape[0], 1, 1, keys])?)
    });
    let visible = earlier
        .into_iter()
        .chain(own)
        .reduce(|a, b| a?.logical_and(b?))
        .transpose()?;
    visible
        .map(|visible| visible.select(builder.scalar(dtype, 0.0)?, builder.scalar(dtype, HIDDEN)?))
        .transpose()
}
