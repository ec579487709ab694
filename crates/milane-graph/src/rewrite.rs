//! Copies a graph node by node, changing some on the way. Every pass is built on this.

use crate::ops::Args;
use crate::{
    Builder, DataType, Error, Graph, Node, NodeId, Op, Operand, Port, Result, Sizes, Value,
};

/// A node of the old graph, at the moment when it is copied into the new one.
pub struct Site<'a, 'b> {
    /// The new graph's builder.
    pub builder: &'b Builder,
    /// The node's place in the old graph.
    pub id: NodeId,
    /// The node, with the old graph's values.
    pub node: &'a Node,
    copies: &'a [Option<Operand<'b>>],
}

impl<'b> Site<'_, 'b> {
    /// The copy of any earlier value of the old graph.
    pub fn copy_of(&self, value: Value) -> Operand<'b> {
        self.copies[value.index()].expect("a node reads only earlier values")
    }

    /// The copy of a required operand of the node.
    pub fn input(&self, slot: usize) -> Operand<'b> {
        self.copy_of(self.node.input(slot))
    }

    /// The copies of the node's operands.
    pub fn slots(&self) -> Vec<Option<Operand<'b>>> {
        self.node
            .slots
            .iter()
            .map(|slot| slot.map(|value| self.copy_of(value)))
            .collect()
    }
}

impl Graph {
    /// A copy in which `replace` may give other results for a node, or `None` to keep it. It is
    /// not asked about ports. The copy is validated, and nodes that nothing needs are dropped.
    pub fn rewrite(
        &self,
        replace: impl for<'b> FnMut(&Site<'_, 'b>) -> Result<Option<Vec<Operand<'b>>>>,
    ) -> Result<Self> {
        self.copy(&Sizes::new(), replace)
    }

    /// The graph with the named dimensions of `sizes` fixed, and validated for them.
    pub fn bind(&self, sizes: &Sizes) -> Result<Self> {
        self.copy(sizes, |site| {
            let mut op = site.node.op.clone();
            op.bind(sizes)?;
            site.builder.op(op, &site.slots()).map(Some)
        })
    }

    /// Spells out each composite op that `keep` declines, and so on with the ops that this gives.
    pub fn decompose(&self, keep: impl Fn(&Self, NodeId) -> bool) -> Result<Self> {
        let mut changed = false;
        let graph = self.rewrite(|site| {
            if keep(self, site.id) {
                return Ok(None);
            }
            let results = site.builder.decompose(&site.node.op, &site.slots())?;
            changed |= results.is_some();
            Ok(results)
        })?;
        if changed {
            graph.decompose(keep)
        } else {
            Ok(graph)
        }
    }

    fn copy(
        &self,
        sizes: &Sizes,
        replace: impl for<'b> FnMut(&Site<'_, 'b>) -> Result<Option<Vec<Operand<'b>>>>,
    ) -> Result<Self> {
        let builder = Builder::allowing_empty_tensors();
        let ty = |port: &Port| self.ty(port.value).bind(sizes);
        let mut copies = vec![None; self.value_count()];
        for port in self.inputs() {
            copies[port.value.index()] = Some(builder.input_as(&port.name, ty(port), port.role)?);
        }
        for port in self.states() {
            copies[port.value.index()] = Some(builder.state(&port.name, ty(port), port.role)?);
        }
        let outputs = builder.replay(self, &mut copies, replace)?;
        builder.build_as(
            self.outputs()
                .iter()
                .zip(outputs)
                .map(|(port, copy)| (&port.name, copy, port.role)),
        )
    }
}

impl Builder {
    /// Adds a copy of `graph`, reading `inputs` and `states` at its ports, and gives its outputs.
    pub fn inline<'b>(
        &'b self,
        graph: &Graph,
        inputs: &[Operand<'b>],
        states: &[Operand<'b>],
    ) -> Result<Vec<Operand<'b>>> {
        let mut copies = vec![None; graph.value_count()];
        for (ports, operands) in [(graph.inputs(), inputs), (graph.states(), states)] {
            let wanted: Vec<_> = ports
                .iter()
                .map(|port| graph.ty(port.value).clone())
                .collect();
            let given: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
            if wanted != given {
                return Err(self.refusal("inline", format!("expected {wanted:?}, not {given:?}")));
            }
            ports
                .iter()
                .zip(operands)
                .for_each(|(port, &operand)| copies[port.value.index()] = Some(operand));
        }
        self.replay(graph, &mut copies, |_| Ok(None))
    }

    /// Copies every node but the ports, which `copies` already holds, and gives the outputs.
    pub(crate) fn replay<'b>(
        &'b self,
        graph: &Graph,
        copies: &mut [Option<Operand<'b>>],
        mut replace: impl FnMut(&Site<'_, 'b>) -> Result<Option<Vec<Operand<'b>>>>,
    ) -> Result<Vec<Operand<'b>>> {
        for (id, node) in graph.nodes().iter().enumerate() {
            if matches!(node.op, Op::Input(_) | Op::State(_)) {
                continue;
            }
            let site = Site {
                builder: self,
                id,
                node,
                copies,
            };
            let results = self.labeled(&node.label, || match replace(&site)? {
                Some(results) => Ok::<_, Error>(results),
                None => self.op(node.op.clone(), &site.slots()),
            })?;
            for (value, result) in node.outputs.iter().zip(results) {
                copies[value.index()] = Some(result);
            }
        }
        let copy = |port: &Port| {
            copies[port.value.index()].expect("a rewrite gives each result that is read")
        };
        Ok(graph.outputs().iter().map(copy).collect())
    }

    /// Adds the definition of `op` in simpler ops, for operands that it accepts. A primitive op
    /// gives `None`. A float16 op is spelled in float32, so that it rounds only once.
    pub fn decompose<'b>(
        &'b self,
        op: &Op,
        slots: &[Option<Operand<'b>>],
    ) -> Result<Option<Vec<Operand<'b>>>> {
        let is_half = |operand: &Operand<'_>| operand.dtype() == DataType::F16;
        if !op.definition().rounds_once() || !slots.iter().flatten().any(is_half) {
            return op.definition().decompose(Args(slots));
        }
        let widen = |operand: Operand<'b>| {
            if is_half(&operand) {
                operand.cast(DataType::F32)
            } else {
                Ok(operand)
            }
        };
        let wide = slots
            .iter()
            .map(|slot| slot.map(widen).transpose())
            .collect::<Result<Vec<_>>>()?;
        let results = op.definition().decompose(Args(&wide))?;
        results
            .map(|results| {
                results
                    .into_iter()
                    .map(|result| result.cast(DataType::F16))
                    .collect()
            })
            .transpose()
    }
}
