//! Gives each node a side.

use std::cmp::Reverse;
use std::sync::Arc;

use milane_graph::{Accelerator, Node, NodeId, Reason};

use super::work::flops;
use crate::devices::Devices;
use crate::{DataType, Graph, Op, Port, Result, Update, Value};

const NOT_WORTH_IT: &str = "moving its data would cost more than computing it here";
const TOO_MANY_TURNS: &str = "the graph goes back and forth too often, and other parts are larger";
/// The most times that one dispatch goes to the device. Each takes a program of its own, with a
/// compile and an open file, and a process gets few of both.
const MAX_TURNS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Host,
    Device,
}

/// Who computes a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Worker {
    Cpu,
    Device,
    /// A copy between the sides that is the whole op: rows of a table, or a state's new contents.
    Transfer,
}

/// What a graph is planned for.
pub(super) enum Choice {
    Device(Arc<dyn Accelerator>),
    /// With the reason. Tensors still live where they did.
    Cpu(&'static str),
}

impl Choice {
    pub fn device(&self) -> Option<&Arc<dyn Accelerator>> {
        match self {
            Self::Device(device) => Some(device),
            Self::Cpu(_) => None,
        }
    }
}

pub(super) struct Placement<'a> {
    pub graph: &'a Graph,
    pub readers: Vec<Vec<NodeId>>,
    /// For each node that computes on the host, the reason.
    pub reasons: Vec<Option<Reason>>,
    /// For each value, where its input or state tensor lives.
    homes: Vec<Option<Side>>,
    /// For each value, where its output tensor lives.
    pub destinations: Vec<Option<Side>>,
    /// For each node, whether it must wait until no program of the device can fail any more.
    pub is_irrevocable: Vec<bool>,
}

/// Where the tensor at a user's port lives.
pub(super) fn home(devices: &Devices, graph: &Graph, port: &Port) -> Side {
    if devices.is_held(graph.ty(port.value), port.role) {
        Side::Device
    } else {
        Side::Host
    }
}

/// Spells each addition to a state on the device as a replacement, which is a copy.
pub(super) fn without_device_sums(devices: &Devices, graph: &Graph) -> Result<Graph> {
    graph.rewrite(|site| {
        let Op::Update(how @ (Update::Add | Update::AddRows)) = site.node.op else {
            return Ok(None);
        };
        let port = graph
            .state_of(site.node.output())
            .map(|at| &graph.states()[at]);
        if port.is_none_or(|port| home(devices, graph, port) == Side::Host) {
            return Ok(None);
        }
        let (state, value) = (site.input(0), site.input(1));
        let sum = if how == Update::Add {
            (state + value)?
        } else {
            let count = site.input(2).ty().count();
            let width = (value.ty().count() / count.max(1)).max(1);
            let operands = [
                state.reshape([state.ty().count() / width, width])?,
                site.input(2).reshape([count, 1])?,
                value.reshape([count, width])?,
            ];
            site.builder
                .apply(crate::ops::ScatterNd { add: true }, operands)?
                .reshape(state.dims())?
        };
        Ok(Some(vec![state.update(Update::Set, sum)?]))
    })
}

impl<'a> Placement<'a> {
    /// Puts on the device all that it takes, but for work that does not repay the journey.
    pub fn new(devices: &Devices, graph: &'a Graph, choice: &Choice) -> Self {
        let (mut homes, mut destinations) = (
            vec![None; graph.value_count()],
            vec![None; graph.value_count()],
        );
        for port in graph.inputs().iter().chain(graph.states()) {
            homes[port.value.index()] = Some(home(devices, graph, port));
        }
        for port in graph.outputs() {
            destinations[port.value.index()] = Some(home(devices, graph, port));
        }
        let may_fail = choice
            .device()
            .is_some_and(|device| device.needs_checking());
        let refusals = match choice {
            Choice::Cpu(reason) => vec![Some((*reason).into()); graph.nodes().len()],
            Choice::Device(device) => device.refusals(graph),
        };
        let (mut reasons, mut is_irrevocable) = (Vec::new(), Vec::<bool>::new());
        for (id, (node, refusal)) in graph.nodes().iter().zip(refusals).enumerate() {
            let is_update = matches!(node.op, Op::Update(_));
            if is_update {
                homes[node.output().index()] = homes[node.input(0).index()];
            }
            is_irrevocable.push(
                may_fail
                    && (is_update
                        || node
                            .inputs()
                            .any(|value| is_irrevocable[graph.source(value)])),
            );
            reasons.push(match () {
                () if node.op.is_source() => None,
                () if is_update => Some("the host updates state".into()),
                () if is_irrevocable[id] => Some("it reads a state after its update".into()),
                () => refusal,
            });
        }
        let mut placement = Self {
            graph,
            readers: graph.readers(),
            reasons,
            homes,
            destinations,
            is_irrevocable,
        };
        if let Some(device) = choice.device() {
            placement.settle(&**device);
        }
        placement
    }

    fn settle(&mut self, device: &dyn Accelerator) {
        self.keep_lookups_on_host();
        let costs = device
            .costs()
            .filter(|_| self.reasons.iter().any(Option::is_some));
        if costs.is_some() {
            self.keep_detours_on_host();
        }
        // Moving a group may join the stages around it, so the rest are judged again.
        while let Some(nodes) = self.idle_groups(device, costs.is_some()) {
            nodes
                .into_iter()
                .for_each(|id| self.reasons[id] = Some(NOT_WORTH_IT.into()));
        }
        self.keep_small_turns_on_host();
        if let Some(costs) = costs {
            self.share_weight_gradients(device, costs);
        }
    }

    /// The nodes that compute something.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = (NodeId, &'a Node)> + use<'a> {
        self.graph
            .nodes()
            .iter()
            .enumerate()
            .filter(|(_, node)| !node.op.is_source())
    }

    pub fn is_on_device(&self, id: NodeId) -> bool {
        self.reasons[id].is_none() && !self.graph.nodes()[id].op.is_source()
    }

    /// Where a value first is. A constant is wherever it is read.
    pub fn side(&self, value: Value) -> Option<Side> {
        let computed = if self.is_on_device(self.graph.source(value)) {
            Side::Device
        } else {
            Side::Host
        };
        self.homes[value.index()].or(self.graph.constant(value).is_none().then_some(computed))
    }

    pub fn worker(&self, id: NodeId) -> Worker {
        let (graph, node) = (self.graph, &self.graph.nodes()[id]);
        let is_there = |slot| self.side(node.input(slot)) == Some(Side::Device);
        match &node.op {
            _ if self.is_on_device(id) => Worker::Device,
            Op::Update(_) if is_there(0) => Worker::Transfer,
            Op::Update(Update::Set) if is_there(1) => Worker::Transfer,
            Op::Gather(gather) if gather.axis == 0 && is_there(0) => {
                let table = graph.ty(node.input(0));
                let is_plain = table.dtype.is_float()
                    && table.count() > 0
                    && graph.ty(node.input(1)).dtype == DataType::I32;
                if is_plain {
                    Worker::Transfer
                } else {
                    Worker::Cpu
                }
            }
            _ => Worker::Cpu,
        }
    }

    /// Keeps on the host each look-up in a table that lives there, and the cast of what it finds.
    /// Otherwise every dispatch would copy the whole table.
    fn keep_lookups_on_host(&mut self) {
        let graph = self.graph;
        let is_lookup = |node: &Node| {
            matches!(node.op, Op::Gather(_))
                && self.homes[node.input(0).index()] == Some(Side::Host)
                && graph.constant(node.input(1)).is_none()
                && graph.ty(node.output()).count() < graph.ty(node.input(0)).count()
        };
        for (id, node) in self.ops() {
            let is_cast = matches!(node.op, Op::Cast(_));
            if is_lookup(node) || (is_cast && is_lookup(graph.producer(node.input(0)))) {
                self.reasons[id].get_or_insert_with(|| NOT_WORTH_IT.into());
            }
        }
    }

    /// Keeps on the host the cheap nodes whose data starts there and is wanted there again.
    fn keep_detours_on_host(&mut self) {
        let graph = self.graph;
        let mut is_local = vec![false; graph.nodes().len()];
        for (id, node) in self.ops() {
            let starts_on_host =
                |value| self.side(value) != Some(Side::Device) || is_local[graph.source(value)];
            is_local[id] = self.is_on_device(id)
                && flops(graph, node) == 0
                && node.inputs().all(starts_on_host);
        }
        for (id, node) in self.ops().rev().filter(|&(id, _)| is_local[id]) {
            let mut readers = node
                .outputs
                .iter()
                .flat_map(|value| &self.readers[value.index()]);
            if readers.any(|&reader| !self.is_on_device(reader)) {
                self.reasons[id] = Some(NOT_WORTH_IT.into());
            }
        }
    }

    /// Leaves the device only its largest turns.
    fn keep_small_turns_on_host(&mut self) {
        let (graph, mut turns) = (self.graph, self.device_turns());
        turns.sort_by_cached_key(|turn| {
            let work = turn.iter().map(|&id| flops(graph, &graph.nodes()[id]));
            Reverse((work.sum::<u64>(), turn.len()))
        });
        for id in turns.into_iter().skip(MAX_TURNS).flatten() {
            self.reasons[id] = Some(TOO_MANY_TURNS.into());
        }
    }

    /// The nodes of the connected groups that are better off on the host, if there are any: those
    /// that read only constants, unless they only fill outputs of a device without costs, and if
    /// `weighs_traffic`, those with no product that add to it.
    fn idle_groups(&self, device: &dyn Accelerator, weighs_traffic: bool) -> Option<Vec<NodeId>> {
        let graph = self.graph;
        let is_idle = |group: &Vec<NodeId>| {
            let nodes = || group.iter().map(|&id| &graph.nodes()[id]);
            let is_inside = |id: &NodeId| group.binary_search(id).is_ok();
            let mut read: Vec<Value> = nodes()
                .flat_map(Node::inputs)
                .filter(|&value| !is_inside(&graph.source(value)))
                .collect();
            read.sort_unstable();
            read.dedup();
            if read.iter().all(|&value| self.side(value).is_none()) {
                let made = nodes().flat_map(|node| &node.outputs);
                let mut readers = made.flat_map(|value| &self.readers[value.index()]);
                return device.costs().is_some() || !readers.all(is_inside);
            }
            if !weighs_traffic || nodes().any(|node| flops(graph, node) > 0) {
                return false;
            }
            // The bytes that the group exchanges with each side.
            let traffic = |side: Side| {
                let is_wanted = |value: &&Value| {
                    let is_there = |id: &NodeId| {
                        !is_inside(id) && self.is_on_device(*id) == (side == Side::Device)
                    };
                    self.destinations[value.index()] == Some(side)
                        || self.readers[value.index()].iter().any(is_there)
                };
                let made = nodes().flat_map(|node| &node.outputs).filter(is_wanted);
                let crossing = read
                    .iter()
                    .filter(|&&value| self.side(value) == Some(side))
                    .chain(made);
                crossing
                    .map(|&value| device.bytes(graph.ty(value)))
                    .sum::<usize>()
            };
            traffic(Side::Host) >= traffic(Side::Device)
        };
        let idle: Vec<NodeId> = self
            .device_groups()
            .into_iter()
            .filter(is_idle)
            .flatten()
            .collect();
        (!idle.is_empty()).then_some(idle)
    }
}
