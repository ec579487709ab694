//! Shares the weight gradients between the device and the CPU.
//!
//! A product that only updates host state is needed by no later program, so the CPU can compute it
//! while the device goes on. The dispatch then takes as long as the busier of the two.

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
        let mut products: Vec<_> = on_device
            .into_iter()
            .filter(|(_, node)| matches!(node.op, Op::MatMul(_)))
            .collect();
        products.sort_by_key(|(_, node)| Reverse(flops(graph, node)));
        let seconds = |device_flops, host_flops| {
            costs
                .seconds(device_flops, 0)
                .max(HOST.seconds(host_flops, 0))
        };
        let (bytes, mut fetched) = (|value| device.bytes(graph.ty(value)), HashSet::new());
        for (id, node) in products {
            let Some(chain) = self.way_to_host_state(id) else {
                continue;
            };
            let work = flops(graph, node);
            let operands: usize = node
                .inputs()
                .filter(|value| !fetched.contains(value))
                .map(bytes)
                .sum();
            let more_traffic =
                HOST.seconds(0, operands.saturating_sub(bytes(node.output())) as u64);
            if seconds(device_flops - work, host_flops + work) + more_traffic
                < seconds(device_flops, host_flops)
            {
                (device_flops, host_flops) = (device_flops - work, host_flops + work);
                fetched.extend(node.inputs());
                chain
                    .into_iter()
                    .for_each(|id| self.reasons[id] = Some(OVERLAPPED.into()));
            }
        }
    }

    /// The node and the reshapes after it, if they lead only to an update of host state.
    fn way_to_host_state(&self, id: NodeId) -> Option<Vec<NodeId>> {
        let nodes = self.graph.nodes();
        let readers = |value: Value| {
            self.destinations[value.index()]
                .is_none()
                .then(|| &self.readers[value.index()][..])
        };
        let &[reader] = readers(nodes[id].output())? else {
            return None;
        };
        let result = nodes[reader].output();
        match nodes[reader].op {
            Op::Reshape(_) => Some([vec![id], self.way_to_host_state(reader)?].concat()),
            Op::Update(_)
                if self.side(result) == Some(Side::Host) && readers(result)?.is_empty() =>
            {
                Some(vec![id])
            }
            _ => None,
        }
    }
}
