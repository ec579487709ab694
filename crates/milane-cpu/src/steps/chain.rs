//! Gathers element-wise nodes of one shape into one pass over memory.

use milane_graph::{NodeId, Result, Value};
use milane_kernels::Chain;

use super::elementwise::{self, is_elementwise};
use crate::plan::Planner;

const MAX_NODES: usize = 32;
/// More streams than this overwhelm the prefetcher.
const MAX_INPUTS: usize = 12;

/// Lowers an element-wise node together with the later ones that can run now.
pub(super) fn lower(plan: &mut Planner<'_>, first: NodeId) -> Result<()> {
    let nodes = plan.graph.nodes();
    let shape = plan.shape(nodes[first].output());
    let mut group = Group {
        plan,
        shape,
        members: vec![first],
    };
    let mut visited = 0;
    while let Some(&member) = group.members.get(visited) {
        for reader in group.plan.readers(nodes[member].output()).to_vec() {
            let before = group.members.len();
            if !(group.add(reader, 0)? && group.fits()) {
                group.members.truncate(before);
            }
        }
        visited += 1;
    }
    let mut members = group.members;
    members.sort_unstable();
    members.iter().for_each(|&member| plan.absorb(member));
    elementwise::lower(plan, &members);
    Ok(())
}

struct Group<'p, 'g> {
    plan: &'p mut Planner<'g>,
    shape: Vec<usize>,
    members: Vec<NodeId>,
}

impl Group<'_, '_> {
    /// Adds a node and the element-wise nodes that it waits for, or says that it cannot.
    fn add(&mut self, id: NodeId, depth: usize) -> Result<bool> {
        if self.members.contains(&id) {
            return Ok(true);
        }
        let graph = self.plan.graph;
        let node = &graph.nodes()[id];
        let has_room = self.members.len() + depth < MAX_NODES;
        if !has_room
            || self.plan.is_done(id)
            || !is_elementwise(graph, id)
            || self.plan.shape(node.output()) != self.shape
        {
            return Ok(false);
        }
        for value in node.inputs() {
            if !self.plan.make_ready(value)? && !self.add(graph.source(value), depth + 1)? {
                return Ok(false);
            }
        }
        self.members.push(id);
        Ok(true)
    }

    fn fits(&self) -> bool {
        let (plan, graph) = (&*self.plan, self.plan.graph);
        let nodes = || self.members.iter().map(|&id| &graph.nodes()[id]);
        let is_stream =
            |value: &Value| !self.members.contains(&graph.source(*value)) && plan.count(*value) > 1;
        let mut inputs: Vec<_> = nodes()
            .flat_map(|node| node.inputs())
            .filter(is_stream)
            .collect();
        inputs.sort_unstable();
        inputs.dedup();
        let outputs = nodes().filter(|node| plan.is_needed_outside(&self.members, node.output()));
        inputs.len() <= MAX_INPUTS && outputs.count() <= Chain::MAX_OUTPUTS
    }
}
