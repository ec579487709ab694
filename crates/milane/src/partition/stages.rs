//! Orders the placed nodes into few, large stages.

use std::collections::{BTreeMap, HashMap, HashSet};

use milane_graph::{Limits, NodeId};

use super::place::{Placement, Side, Worker};
use super::work::flops;
use crate::{Op, Value};

/// The workers take turns in this order. Each node goes in the first turn that its operands allow.
const ROUND: [Worker; 4] = [Worker::Cpu, Worker::Transfer, Worker::Cpu, Worker::Device];

/// Nodes that one worker runs together.
pub(super) struct Stage {
    pub worker: Worker,
    pub nodes: Vec<NodeId>,
    /// Whether it may run after the dispatch has returned.
    pub is_deferred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Main,
    /// After the device's last program.
    Irrevocable,
    /// Only host state depends on it.
    Deferred,
}

impl Placement<'_> {
    pub(super) fn stages(&self, limits: Limits) -> Vec<Stage> {
        let (phases, mut by_turn) = (self.phases(), BTreeMap::<usize, Vec<NodeId>>::new());
        let turns = self.turns(&phases);
        self.ops()
            .for_each(|(id, _)| by_turn.entry(turns[id]).or_default().push(id));
        let mut stages: Vec<Stage> = Vec::new();
        for (turn, nodes) in by_turn {
            let (worker, is_deferred) = (
                ROUND[turn % ROUND.len()],
                phases[nodes[0]] == Phase::Deferred,
            );
            match stages.last_mut() {
                Some(last)
                    if (last.worker, last.is_deferred) == (worker, is_deferred)
                        && worker != Worker::Device =>
                {
                    last.nodes.extend(nodes)
                }
                _ if worker == Worker::Device => {
                    stages.extend(self.cut(&nodes, limits).into_iter().map(|nodes| Stage {
                        worker,
                        nodes,
                        is_deferred,
                    }))
                }
                _ => stages.push(Stage {
                    worker,
                    nodes,
                    is_deferred,
                }),
            }
        }
        stages
            .iter_mut()
            .for_each(|stage| stage.nodes.sort_unstable());
        stages
    }

    /// The device's nodes, by the turn in which they run.
    pub(super) fn device_turns(&self) -> Vec<Vec<NodeId>> {
        let (turns, mut by_turn) = (self.turns(&self.phases()), BTreeMap::<_, Vec<_>>::new());
        for (id, _) in self.ops().filter(|&(id, _)| self.is_on_device(id)) {
            by_turn.entry(turns[id]).or_default().push(id);
        }
        by_turn.into_values().collect()
    }

    /// The device's nodes, in groups that are connected within one turn.
    pub(super) fn device_groups(&self) -> Vec<Vec<NodeId>> {
        let (turns, nodes) = (self.turns(&self.phases()), self.graph.nodes());
        let (mut is_grouped, mut groups) = (vec![false; nodes.len()], Vec::new());
        for (first, _) in self.ops().filter(|&(id, _)| self.is_on_device(id)) {
            let (mut group, mut waiting) = (Vec::new(), vec![first]);
            while let Some(id) = waiting.pop() {
                if self.is_on_device(id)
                    && turns[id] == turns[first]
                    && !std::mem::replace(&mut is_grouped[id], true)
                {
                    group.push(id);
                    waiting.extend(nodes[id].inputs().map(|value| self.graph.source(value)));
                    waiting.extend(
                        nodes[id]
                            .outputs
                            .iter()
                            .flat_map(|value| &self.readers[value.index()]),
                    );
                }
            }
            group.sort_unstable();
            groups.extend((!group.is_empty()).then_some(group));
        }
        groups
    }

    /// The nodes that must come before `id`: those that it reads, and for an update, those that
    /// read what it replaces.
    fn earlier(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let node = &self.graph.nodes()[id];
        let replaced =
            matches!(node.op, Op::Update(_)).then(|| &self.readers[node.input(0).index()]);
        let sources = node.inputs().map(|value| self.graph.source(value));
        sources
            .chain(replaced.into_iter().flatten().copied())
            .filter(move |&other| other != id)
    }

    fn phases(&self) -> Vec<Phase> {
        let count = self.graph.nodes().len();
        if !(0..count).any(|id| self.is_on_device(id)) {
            return vec![Phase::Main; count];
        }
        let mut is_urgent = vec![false; count];
        for (id, node) in self.ops().rev() {
            let is_output = node
                .outputs
                .iter()
                .any(|value| self.destinations[value.index()].is_some());
            is_urgent[id] |= is_output
                || self.is_on_device(id)
                || self.side(node.output()) == Some(Side::Device);
            if is_urgent[id] {
                self.earlier(id)
                    .for_each(|earlier| is_urgent[earlier] = true);
            }
        }
        // Another thread's dispatch may come between the two parts, so no state may span both.
        let reads_state = |id: NodeId| {
            self.graph.nodes()[id]
                .inputs()
                .any(|value| matches!(self.graph.producer(value).op, Op::State(_) | Op::Update(_)))
        };
        let defers = !self.ops().any(|(id, _)| is_urgent[id] && reads_state(id));
        let phase = |id: NodeId| match () {
            () if defers && !is_urgent[id] => Phase::Deferred,
            () if self.is_irrevocable[id] => Phase::Irrevocable,
            () => Phase::Main,
        };
        (0..count).map(phase).collect()
    }

    /// For each node, its turn, counted through all rounds.
    fn turns(&self, phases: &[Phase]) -> Vec<usize> {
        let (mut turns, mut start) = (vec![0; phases.len()], 0);
        for phase in [Phase::Main, Phase::Irrevocable, Phase::Deferred] {
            for (id, _) in self.ops().filter(|&(id, _)| phases[id] == phase) {
                let (ready, worker) = (
                    self.earlier(id)
                        .map(|earlier| turns[earlier])
                        .fold(start, usize::max),
                    self.worker(id),
                );
                turns[id] = (ready..)
                    .find(|turn| ROUND[turn % ROUND.len()] == worker)
                    .unwrap_or(ready);
            }
            start = turns
                .iter()
                .max()
                .map_or(0, |last| (last + 1).next_multiple_of(ROUND.len()));
        }
        turns
    }

    /// Cuts a device's stage wherever one more node would pass a limit.
    fn cut(&self, nodes: &[NodeId], limits: Limits) -> Vec<Vec<NodeId>> {
        let (mut pieces, mut load) = (vec![Vec::new()], Load::default());
        for &id in nodes {
            load.add(self, id);
            if !load.is_within(limits) && pieces.last().is_some_and(|piece| !piece.is_empty()) {
                pieces.push(Vec::new());
                load = Load::default();
                load.add(self, id);
            }
            pieces
                .last_mut()
                .into_iter()
                .for_each(|piece| piece.push(id));
        }
        pieces
    }
}

/// The size of a piece, if it were to end now.
#[derive(Default)]
struct Load {
    inputs: HashSet<Value>,
    /// The values made inside that are wanted outside, each with the number of reads to come.
    outputs: HashMap<Value, usize>,
    constants: HashSet<Value>,
    constant_elements: usize,
    products: usize,
}

impl Load {
    fn add(&mut self, placement: &Placement<'_>, id: NodeId) {
        let (graph, node) = (placement.graph, &placement.graph.nodes()[id]);
        for value in node.inputs() {
            match self.outputs.get_mut(&value) {
                Some(1) => _ = self.outputs.remove(&value),
                Some(reads) => *reads -= 1,
                None if graph.constant(value).is_none() => _ = self.inputs.insert(value),
                None if self.constants.insert(value) => {
                    self.constant_elements += graph.ty(value).count()
                }
                None => {}
            }
        }
        let reads = |value: Value| {
            placement.readers[value.index()].len()
                + usize::from(placement.destinations[value.index()].is_some())
        };
        self.outputs.extend(
            node.outputs
                .iter()
                .map(|&value| (value, reads(value)))
                .filter(|&(_, reads)| reads > 0),
        );
        self.products += usize::from(flops(graph, node) > 0);
    }

    fn is_within(&self, limits: Limits) -> bool {
        self.inputs.len().max(self.outputs.len()) <= limits.ports
            && self.products <= limits.products
            && self.constant_elements <= limits.constants
    }
}
