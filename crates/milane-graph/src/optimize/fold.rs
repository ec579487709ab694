//! Computes at compile time what depends only on constants.

use std::collections::HashMap;

use crate::error::require;
use crate::{Array, Backend, Error, Graph, Node, NodeId, Op, Port, Result, Role, Value};

/// A folded result may be this much larger than its operands (as dequantized 4-bit weights are),
/// or any size up to [`ALWAYS_FOLDED_BYTES`]. Larger ones are cheaper to compute than to keep.
const MAX_GROWTH: usize = 8;
const ALWAYS_FOLDED_BYTES: usize = 1 << 24;

impl Graph {
    /// Replaces each value that depends only on constants by its data, computed on `backend`, unless
    /// its node `stays`.
    pub(super) fn fold_constants(
        &self,
        backend: &dyn Backend,
        stays: impl Fn(&Self, NodeId) -> bool,
    ) -> Result<Self> {
        let mut is_known = vec![false; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            is_known[id] = self.is_foldable(node)
                && node.inputs().all(|value| is_known[self.source(value)])
                && !stays(self, id);
        }
        let readers = self
            .nodes
            .iter()
            .zip(&is_known)
            .filter(|(_, is_known)| !**is_known);
        let read = readers
            .flat_map(|(node, _)| node.inputs())
            .chain(self.outputs.iter().map(|port| port.value));
        let mut wanted = Vec::new();
        for mut value in read.filter(|&value| is_known[self.source(value)]) {
            // A broadcast is free where it is read, so only what it spreads is folded.
            while let Op::Expand(_) = self.producer(value).op {
                value = self.producer(value).input(0);
            }
            wanted.extend(
                self.producer(value)
                    .outputs
                    .iter()
                    .filter(|&&value| self.constant(value).is_none()),
            );
        }
        wanted.sort_unstable();
        wanted.dedup();
        if wanted.is_empty() {
            return Ok(self.clone());
        }
        let folded: HashMap<_, _> = wanted
            .iter()
            .copied()
            .zip(self.evaluate(&wanted, backend)?)
            .collect();
        self.rewrite(|site| {
            let constants = site
                .node
                .outputs
                .iter()
                .map(|value| Some(site.builder.constant(folded.get(value)?.clone())));
            constants.collect::<Option<Result<_>>>().transpose()
        })
    }

    fn is_foldable(&self, node: &Node) -> bool {
        let bytes = |values: &mut dyn Iterator<Item = Value>| {
            values
                .map(|value| self.ty(value).bytes())
                .fold(0, usize::saturating_add)
        };
        let limit = bytes(&mut node.inputs())
            .saturating_mul(MAX_GROWTH)
            .max(ALWAYS_FOLDED_BYTES);
        match node.op {
            Op::Constant(_) => true,
            Op::Input(_) | Op::State(_) | Op::Lengths(_) => false,
            _ => {
                node.outputs.iter().all(|&value| self.ty(value).is_static())
                    && bytes(&mut node.outputs.iter().copied()) <= limit
            }
        }
    }

    /// The data of distinct values that are computed from constants alone.
    pub fn evaluate(&self, values: &[Value], backend: &dyn Backend) -> Result<Vec<Array>> {
        let ports = values.iter().map(|&value| Port {
            name: value.index().to_string(),
            value,
            role: Role::Plain,
        });
        let part = self.ancestors(ports.collect());
        if let Some(port) = part.inputs.iter().chain(&part.states).next() {
            return Err(Error::Type(format!(
                "it depends on the input {:?}",
                port.name
            )));
        }
        let is_open = |node: &Node| matches!(node.op, Op::Lengths(_));
        require!(
            part.is_static() && !part.nodes.iter().any(is_open),
            "it depends on a named dimension: give that a size"
        );
        let program = backend.compile(&part)?;
        let mut buffers = values
            .iter()
            .map(|&value| backend.alloc(self.ty(value), Role::Plain))
            .collect::<Result<Vec<_>>>()?;
        program.run(&[], &mut buffers.iter_mut().collect::<Vec<_>>(), &mut [])?;
        let types = values.iter().map(|&value| self.ty(value));
        types
            .zip(buffers)
            .map(|(ty, buffer)| Array::filled_by(ty.clone(), |bytes| buffer.read(ty.dtype, bytes)))
            .collect()
    }
}
