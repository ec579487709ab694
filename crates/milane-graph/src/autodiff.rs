//! Reverse-mode differentiation. A gradient is more nodes in the same graph.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::ops::{Args, Backward, CrossEntropyGrad};
use crate::{Builder, Error, Node, NodeId, Op, Operand, Result, Value};

impl Builder {
    /// The gradient of the sum of `loss` with respect to each of `parameters`.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type};
    /// let builder = Builder::new();
    /// let w = builder.input("w", Type::f32([4, 3]))?;
    /// let loss = w.tanh()?.reduce_sum_square(w.axes(), false)?;
    /// let dw = builder.gradients(loss, &[w])?[0];
    /// assert_eq!(dw.ty(), w.ty());
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn gradients<'b>(
        &'b self,
        loss: Operand<'b>,
        parameters: &[Operand<'b>],
    ) -> Result<Vec<Operand<'b>>> {
        let mut sweep = Sweep::new(self, &[loss], parameters)?;
        if !sweep.seed_fused_loss(loss)? {
            sweep.add(loss.value(), self.full(&loss.ty(), 1)?);
        }
        sweep.finish()?.totals(parameters)
    }
}

/// A walk from results back to parameters.
pub(crate) struct Sweep<'b> {
    builder: &'b Builder,
    /// How many nodes there were before it added any.
    forward_len: usize,
    /// The float values that depend on a parameter.
    varying: HashSet<Value>,
    /// The terms of each value's gradient.
    terms: HashMap<Value, Vec<Operand<'b>>>,
}

impl<'b> Sweep<'b> {
    fn new(
        builder: &'b Builder,
        results: &[Operand<'b>],
        parameters: &[Operand<'b>],
    ) -> Result<Self> {
        for operand in results.iter().chain(parameters) {
            builder
                .check_readable(*operand)
                .map_err(|cause| builder.refusal("gradients", cause))?;
            if !operand.dtype().is_float() {
                return Err(
                    builder.refusal("gradients", format!("{} is not a float type", operand.ty()))
                );
            }
        }
        let varying = parameters
            .iter()
            .map(|parameter| parameter.value())
            .collect();
        let mut sweep = Self {
            builder,
            forward_len: builder.graph().nodes.len(),
            varying,
            terms: HashMap::new(),
        };
        sweep.mark_varying(0..sweep.forward_len);
        Ok(sweep)
    }

    pub fn seeded(
        builder: &'b Builder,
        seeds: &[(Operand<'b>, Operand<'b>)],
        parameters: &[Operand<'b>],
    ) -> Result<Self> {
        let operands: Vec<_> = seeds
            .iter()
            .flat_map(|&(result, gradient)| [result, gradient])
            .collect();
        let mut sweep = Self::new(builder, &operands, parameters)?;
        for (result, gradient) in seeds {
            if result.ty() != gradient.ty() {
                return Err(builder.refusal(
                    "gradients",
                    format!("{} is no gradient for {}", gradient.ty(), result.ty()),
                ));
            }
            sweep.add(result.value(), *gradient);
        }
        Ok(sweep)
    }

    /// Turns a cross-entropy that is the loss itself into the op that also gives its gradients,
    /// so that the logits are computed once.
    fn seed_fused_loss(&mut self, loss: Operand<'b>) -> Result<bool> {
        let node = loss.producer().clone();
        if !matches!(node.op, Op::CrossEntropy(_)) || self.varying.contains(&node.input(3)) {
            return Ok(false);
        }
        for operand in [node.input(0), node.input(1)] {
            let mut graph = self.builder.graph_mut();
            let (id, gradient, ty) = (
                graph.source(loss.value()),
                Value(graph.values.len()),
                graph.ty(operand).clone(),
            );
            graph.values.push((ty, id));
            graph.nodes[id].op = CrossEntropyGrad.into();
            graph.nodes[id].outputs.push(gradient);
            self.add(operand, self.builder.operand(gradient));
        }
        Ok(true)
    }

    pub fn finish(mut self) -> Result<Self> {
        self.walk_back(0..self.forward_len)?;
        Ok(self)
    }

    /// The terms of a gradient, for a caller that sums them itself.
    pub fn terms(&self, value: Value) -> &[Operand<'b>] {
        self.terms.get(&value).map_or(&[], Vec::as_slice)
    }

    pub fn totals(&mut self, parameters: &[Operand<'b>]) -> Result<Vec<Operand<'b>>> {
        parameters
            .iter()
            .map(|parameter| {
                self.total(parameter.value())?
                    .map_or_else(|| parameter.zeros_like(), Ok)
            })
            .collect()
    }

    fn total(&mut self, value: Value) -> Result<Option<Operand<'b>>> {
        let Some((first, rest)) = self.terms(value).split_first() else {
            return Ok(None);
        };
        let sum = rest.iter().try_fold(*first, |sum, &term| term + sum)?;
        self.terms.insert(value, vec![sum]);
        Ok(Some(sum))
    }

    fn add(&mut self, value: Value, term: Operand<'b>) {
        if self.varying.contains(&value) {
            self.terms.entry(value).or_default().push(term);
        }
    }

    fn mark_varying(&mut self, nodes: Range<NodeId>) {
        let graph = self.builder.graph();
        for node in &graph.nodes[nodes] {
            if node.inputs().any(|value| self.varying.contains(&value)) {
                self.varying.extend(
                    node.outputs
                        .iter()
                        .filter(|&&value| graph.ty(value).dtype.is_float()),
                );
            }
        }
    }

    fn walk_back(&mut self, nodes: Range<NodeId>) -> Result<()> {
        let builder = self.builder;
        for id in nodes.rev() {
            let node = builder.graph().nodes[id].clone();
            let is_reached = node
                .outputs
                .iter()
                .any(|value| self.terms.contains_key(value));
            if is_reached && node.inputs().any(|value| self.varying.contains(&value)) {
                builder.labeled(&node.label, || self.step(&node))?;
            }
        }
        Ok(())
    }

    /// Passes a node's gradients to its operands, by its own rule or through its decomposition.
    fn step(&mut self, node: &Node) -> Result<()> {
        let builder = self.builder;
        let slots: Vec<_> = node
            .slots
            .iter()
            .map(|slot| slot.map(|value| builder.operand(value)))
            .collect();
        let given = node
            .outputs
            .iter()
            .map(|&value| self.total(value))
            .collect::<Result<Vec<_>>>()?;
        if let (Some(dy), true) = (given[0], given[1..].iter().all(Option::is_none)) {
            let results: Vec<_> = node
                .outputs
                .iter()
                .map(|&value| builder.operand(value))
                .collect();
            let wanted: Vec<_> = node
                .slots
                .iter()
                .map(|slot| slot.is_some_and(|value| self.varying.contains(&value)))
                .collect();
            let at = Backward {
                args: Args(&slots),
                results: &results,
                dy,
                wanted: &wanted,
            };
            if let Some(gradients) = node.op.definition().gradient(at)? {
                for (value, gradient) in node
                    .slots
                    .iter()
                    .zip(gradients)
                    .filter_map(|(slot, gradient)| slot.zip(gradient))
                {
                    self.add(value, gradient);
                }
                return Ok(());
            }
        }
        let start = builder.graph().nodes.len();
        let results = builder
            .decompose(&node.op, &slots)?
            .ok_or_else(|| Error::NotSupported(format!("{node} has no gradient")))?;
        let spelled = start..builder.graph().nodes.len();
        self.mark_varying(spelled.clone());
        for (result, gradient) in results.iter().zip(given) {
            gradient
                .into_iter()
                .for_each(|gradient| self.add(result.value(), gradient));
        }
        self.walk_back(spelled)
    }
}
