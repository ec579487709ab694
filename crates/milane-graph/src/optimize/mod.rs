//! Portable rewrites, which every backend gains from.
//!
//! A rule looks at an operand that has just been copied into the new graph, and may offer another
//! of the same type. Rules only add nodes; building drops those that nothing reads any more.

mod attention;
mod fold;
mod fuse;
mod narrow;
mod pattern;
mod scaling;
mod shapes;

use std::collections::HashMap;

use crate::{Backend, Graph, NodeId, Op, Operand, Result, Site, Value};

/// Gives a cheaper form of an operand, or `None`.
type Rule = for<'b> fn(Operand<'b>) -> Option<Operand<'b>>;

/// Constants up to this size are compared, so that equal ones become one.
const SMALL_CONSTANT_BYTES: usize = 64;

impl Graph {
    /// The same function, made cheaper: constants are folded on `backend`, repeated and needless
    /// nodes go, attention, norms and activations that were spelled out become single ops, batch
    /// normalization joins the convolution before it, and rows that a slice drops are not
    /// computed. The ports stay as they are.
    pub fn optimize(&self, backend: &dyn Backend) -> Result<Self> {
        self.optimize_keeping(backend, |_, _| false)
    }

    /// [`Self::optimize`], but a node for which `stays` holds is not folded into a constant.
    pub fn optimize_keeping(
        &self,
        backend: &dyn Backend,
        stays: impl Fn(&Self, NodeId) -> bool,
    ) -> Result<Self> {
        let plain = self
            .apply_rules(shapes::RULES)?
            .fold_constants(backend, &stays)?;
        let fused = plain
            .apply_rules(&[fuse::RULES, attention::RULES].concat())?
            .fold_scaling()?;
        let narrowed = fused.apply_rules(shapes::RULES)?.narrow_to_slices()?;
        narrowed.fold_constants(backend, &stays)
    }

    fn apply_rules(&self, rules: &[Rule]) -> Result<Self> {
        let mut seen = Seen::default();
        self.rewrite(|site| {
            let mut results = seen.copy(site)?;
            while let Some(better) = improve(results[0], rules) {
                results[0] = better;
            }
            Ok(Some(results))
        })
    }
}

fn improve<'b>(operand: Operand<'b>, rules: &[Rule]) -> Option<Operand<'b>> {
    let is_usable = |better: &Operand<'b>| {
        better.value() != operand.value() && better.ty() == operand.ty() && !better.is_state()
    };
    rules
        .iter()
        .filter_map(|rule| rule(operand))
        .find(is_usable)
}

/// The nodes copied so far, so that one that repeats another is not copied.
#[derive(Default)]
struct Seen(HashMap<Read, Vec<Copied>>);

/// A node's operands, or a constant's bytes.
type Read = (Vec<Option<Value>>, Vec<u8>);
type Copied = (Op, Vec<Value>);

impl Seen {
    fn copy<'b>(&mut self, site: &Site<'_, 'b>) -> Result<Vec<Operand<'b>>> {
        let (op, slots) = (&site.node.op, site.slots());
        let data = match op {
            Op::Constant(data) if data.0.ty().bytes() <= SMALL_CONSTANT_BYTES => {
                data.0.bytes().to_vec()
            }
            Op::Constant(_) | Op::Update(_) => return site.builder.op(op.clone(), &slots),
            _ => Vec::new(),
        };
        let alike = self
            .0
            .entry((
                slots.iter().map(|slot| slot.map(Operand::value)).collect(),
                data,
            ))
            .or_default();
        // The latest few only, so that a thousand slices of one tensor stay linear.
        if let Some((_, values)) = alike.iter().rev().take(16).find(|(other, _)| other == op) {
            return Ok(values
                .iter()
                .map(|&value| site.builder.operand(value))
                .collect());
        }
        let results = site.builder.op(op.clone(), &slots)?;
        alike.push((
            op.clone(),
            results.iter().map(|result| result.value()).collect(),
        ));
        Ok(results)
    }
}
