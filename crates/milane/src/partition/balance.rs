//! Shares the weight gradients between the device and the CPU.
//!
//! A product that only updates host state is needed by no later program, so the CPU can compute it
//! while the device goes on. The dispatch then takes as long as the busier of the two, and the
//! CPU's time includes fetching what it needs.

use std::cmp::Reverse;
use std::collections::HashSet;

use milane_graph::{Accelerator, NodeId};

use super::place::{Placement, Side};
use super::work::{HOST, flops};
use crate::{Costs, Op, Value};

const OVERLAPPED: &str = "the CPU has time for it while the device works";

impl Placement<'_> {
    pub(super) fn share_weight_gradients(&mut self, device: &dyn Accelerator, costs: Costs) {
        let graph = self.graph;
        let (on_device, on_host): (Vec<_>, Vec<_>) =
            self.ops().partition(|&(id, _)| self.is_on_device(id));
        let [mut device_flops, mut host_flops] = [&on_device, &on_host].map(|nodes| {
            nodes
                .iter()
                .map(|(_, node)| flops(graph, node))
                .sum::<u64>()
        });
        let products = on_device
            .into_iter()
            .filter(|(_, node)| matches!(node.op, Op::MatMul(_)));
        let mut products: Vec<_> = products
            .filter_map(|(id, node)| Some((node, self.way_to_host_state(id)?)))
            .collect();
        products.sort_by_key(|(node, _)| Reverse(flops(graph, node)));
        let bytes = |value| device.bytes(graph.ty(value)) as u64;
        let seconds = |device_flops, host_flops, host_bytes| {
            let host = HOST.seconds(host_flops, 0) + HOST.seconds(0, host_bytes);
            costs.seconds(device_flops, 0).max(host)
        };
        // The host reads a product's result if the device computes it, and otherwise its operands.
        let mut host_bytes: u64 = products.iter().map(|(node, _)| bytes(node.output())).sum();
        let mut fetched = HashSet::new();
        for (node, chain) in products {
            let work = flops(graph, node);
            let operands = node.inputs().filter(|value| !fetched.contains(value));
            let traffic = host_bytes + operands.map(bytes).sum::<u64>() - bytes(node.output());
            let shared = (device_flops - work, host_flops + work, traffic);
            // Both sides draw on one memory, so more traffic must also save more than it takes.
            let repays = HOST.seconds(0, traffic.saturating_sub(host_bytes))
                < work as f64 / costs.flops_per_second;
            if repays
                && seconds(shared.0, shared.1, shared.2)
                    < seconds(device_flops, host_flops, host_bytes)
            {
                (device_flops, host_flops, host_bytes) = shared;
                fetched.extend(node.inputs());
                chain
                    .into_iter()
                    .for_each(|id| self.reasons[id] = Some(OVERLAPPED.into()));
            }
        }
    }

    /// The node and the reshapes after it, if they lead only to an update of host state.
    fn way_to_host_state(&self, mut id: NodeId) -> Option<Vec<NodeId>> {
        let (nodes, mut way) = (self.graph.nodes(), Vec::new());
        let readers = |value: Value| {
            self.destinations[value.index()]
                .is_none()
                .then(|| &self.readers[value.index()][..])
        };
        loop {
            way.push(id);
            let &[reader] = readers(nodes[id].output())? else {
                return None;
            };
            let result = nodes[reader].output();
            match nodes[reader].op {
                Op::Reshape(_) => id = reader,
                Op::Update(_)
                    if self.side(result) == Some(Side::Host) && readers(result)?.is_empty() =>
                {
                    return Some(way);
                }
                _ => return None,
            }
        }
    }
}
