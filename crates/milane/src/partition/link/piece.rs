//! Cuts a stage's nodes out as a graph of their own.

use std::collections::{HashMap, HashSet};

use milane_graph::NodeId;

use super::{Linker, Location};
use crate::copy::copy_node;
use crate::partition::place::Side;
use crate::partition::schedule::{Ports, Slot};
use crate::{Builder, Graph, Op, Result, Role, Update, Value};

impl Linker<'_> {
    /// The graph of `nodes`, and the tensors at its ports.
    pub(super) fn piece(&mut self, nodes: &[NodeId], side: Side) -> Result<(Graph, Ports)> {
        let (graph, builder) = (self.graph, Builder::allowing_empty_tensors());
        let is_inside = |id: &NodeId| nodes.binary_search(id).is_ok();
        let (mut copies, mut ports, mut taken) = (HashMap::new(), Ports::default(), HashSet::new());
        let updates = nodes
            .iter()
            .map(|&id| &graph.nodes()[id])
            .filter(|node| matches!(node.op, Op::Update(_)));
        for state in updates
            .map(|node| node.input(0))
            .filter(|&value| !is_inside(&graph.source(value)))
        {
            let Location { slot, role } = self.locate(state, side)?;
            copies.insert(
                state,
                builder.state(
                    &self.port_name(state, &mut taken),
                    graph.ty(state).clone(),
                    role,
                )?,
            );
            ports.states.push(slot);
        }
        for node in nodes.iter().map(|&id| &graph.nodes()[id]) {
            for value in node.inputs() {
                if copies.contains_key(&value) {
                    continue;
                }
                let copy = match graph.constant(value) {
                    Some(data) => builder.constant(data.clone())?,
                    None => {
                        let Location { slot, role } = self.locate(value, side)?;
                        ports.inputs.push(slot);
                        builder.input_as(
                            &self.port_name(value, &mut taken),
                            graph.ty(value).clone(),
                            role,
                        )?
                    }
                };
                copies.insert(value, copy);
            }
            copy_node(&builder, node, &mut copies)?;
        }
        let mut outputs = Vec::new();
        for node in nodes.iter().map(|&id| &graph.nodes()[id]) {
            if let Op::Update(_) = node.op {
                self.locations[node.output().index()][side as usize] =
                    self.locations[node.input(0).index()][side as usize];
                continue;
            }
            for &value in &node.outputs {
                let readers = &self.placement.readers[value.index()];
                if let Some(state) = self.state_holding(value, nodes) {
                    self.locations[value.index()][side as usize] = Some(state);
                } else if self.targets.contains_key(&value) || !readers.iter().all(is_inside) {
                    let Location { slot, role } = self.make_room(value, side);
                    ports.outputs.push(slot);
                    outputs.push((self.port_name(value, &mut taken), copies[&value], role));
                }
            }
        }
        Ok((builder.build_as(outputs)?, ports))
    }

    /// The plain state that `nodes` set to `value` for good, where later stages can read it.
    fn state_holding(&self, value: Value, nodes: &[NodeId]) -> Option<Location> {
        let (graph, readers) = (self.graph, &self.placement.readers);
        let inside = readers[value.index()]
            .iter()
            .filter(|id| nodes.binary_search(id).is_ok());
        let mut sets = inside
            .map(|&id| &graph.nodes()[id])
            .filter(|node| node.op == Update::Set.into());
        let set = sets.find(|node| {
            readers[node.output().index()].is_empty() && !self.targets.contains_key(&value)
        })?;
        let at = graph
            .state_of(set.output())
            .filter(|&at| graph.states()[at].role == Role::Plain)?;
        Some(Location {
            slot: Slot::State(at),
            role: Role::Plain,
        })
    }

    /// Names a port of one piece: as the user did, where the value is the user's port.
    fn port_name(&self, value: Value, taken: &mut HashSet<String>) -> String {
        let mut name = self.names.get(&value).map_or_else(
            || format!("value_{}", value.index()),
            |&name| name.to_owned(),
        );
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}
