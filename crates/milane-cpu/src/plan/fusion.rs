//! What a step asks before it absorbs the nodes that follow it.

use milane_graph::ops::Binary;
use milane_graph::{NodeId, Op, Result, Value};

use super::Planner;

/// The longest run of views that is lowered ahead of its turn.
const VIEW_DEPTH: usize = 4;

impl Planner<'_> {
    /// The nodes that read `value`, once for each slot.
    pub fn readers(&self, value: Value) -> &[NodeId] {
        &self.readers[value.index()]
    }

    /// Whether an output port takes `value`.
    pub fn is_output(&self, value: Value) -> bool {
        self.output_port[value.index()].is_some()
    }

    /// Whether anything reads `value`.
    pub fn is_needed(&self, value: Value) -> bool {
        self.is_output(value) || !self.readers(value).is_empty()
    }

    /// Whether anything but the nodes of `group` reads `value`.
    pub fn is_needed_outside(&self, group: &[NodeId], value: Value) -> bool {
        self.is_output(value)
            || self
                .readers(value)
                .iter()
                .any(|reader| !group.contains(reader))
    }

    /// The node that alone reads `value`, and reads it once.
    pub fn sole_reader(&self, value: Value) -> Option<NodeId> {
        match *self.readers(value) {
            [reader] if !self.is_output(value) => Some(reader),
            _ => None,
        }
    }

    /// Whether a node has been lowered or absorbed.
    pub fn is_done(&self, id: NodeId) -> bool {
        self.is_done[id]
    }

    /// Takes a later node into the step being made, which must then store those of its results
    /// that are needed.
    pub fn absorb(&mut self, id: NodeId) {
        self.is_done[id] = true;
    }

    /// Whether `value` can be read now. Views of ready values are lowered on the way.
    pub fn make_ready(&mut self, value: Value) -> Result<bool> {
        self.make_ready_within(value, VIEW_DEPTH, |_| false)
    }

    /// [`Self::make_ready`], which also lowers products and their scaling ahead of their turn.
    pub fn make_factor_ready(&mut self, value: Value) -> Result<bool> {
        self.make_ready_within(value, VIEW_DEPTH, |op| {
            matches!(op, Op::MatMul(_) | Op::Binary(Binary::Mul))
        })
    }

    fn make_ready_within(
        &mut self,
        value: Value,
        depth: usize,
        also: fn(&Op) -> bool,
    ) -> Result<bool> {
        let (id, node) = (self.graph.source(value), self.graph.producer(value));
        let is_view = matches!(
            node.op,
            Op::Reshape(_) | Op::Expand(_) | Op::Transpose(_) | Op::Slice(_)
        );
        let mut can_lower = (is_view || also(&node.op)) && depth > 0 && !self.is_done[id];
        for input in node.inputs() {
            can_lower = can_lower && self.make_ready_within(input, depth - 1, also)?;
        }
        if can_lower {
            self.lower(id)?;
        }
        Ok(self.stored[value.index()].is_some())
    }

    /// Whether an update can be made now, in the step being made: all else has read the old state.
    pub fn can_update_now(&self, update: NodeId) -> bool {
        let state = self.graph.nodes()[update].input(0);
        let has_read = |&reader: &NodeId| reader == update || self.is_done[reader];
        self.stored[state.index()].is_some() && self.readers(state).iter().all(has_read)
    }
}
