//! Element-wise ops.

use milane_graph::{Graph, NodeId};

use crate::plan::Planner;

pub(super) fn is_elementwise(_graph: &Graph, _id: NodeId) -> bool {
    false
}

/// Lowers element-wise nodes of one shape, given in the graph's order, as one step.
pub(super) fn lower(_plan: &mut Planner<'_>, _group: &[NodeId]) {}
