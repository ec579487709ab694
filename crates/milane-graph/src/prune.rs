//! Drops the nodes that nothing needs.

use crate::{Graph, Node, Op, Port, Value};

impl Graph {
    /// The nodes that `outputs`, the other ports and the updates need, renumbered.
    pub(crate) fn live_part(&self, outputs: Vec<Port>) -> Self {
        self.pruned(outputs, |node| {
            matches!(node.op, Op::Input(_) | Op::State(_) | Op::Update(_))
        })
    }

    /// Only the nodes that `outputs` need, with only the ports among them.
    pub(crate) fn ancestors(&self, outputs: Vec<Port>) -> Self {
        self.pruned(outputs, |_| false)
    }

    fn pruned(&self, outputs: Vec<Port>, always_stays: impl Fn(&Node) -> bool) -> Self {
        let mut live: Vec<_> = self.nodes.iter().map(always_stays).collect();
        for port in &outputs {
            live[self.source(port.value)] = true;
        }
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if live[id] {
                node.inputs()
                    .for_each(|value| live[self.source(value)] = true);
            }
        }
        let mut part = Self::default();
        let mut renamed = vec![None; self.values.len()];
        for (node, _) in self.nodes.iter().zip(live).filter(|(_, live)| *live) {
            let mut node = node.clone();
            for slot in &mut node.slots {
                *slot = slot.and_then(|value| renamed[value.0]);
            }
            for value in &mut node.outputs {
                let old = std::mem::replace(value, Value(part.values.len()));
                renamed[old.0] = Some(*value);
                part.values.push((self.ty(old).clone(), part.nodes.len()));
            }
            part.nodes.push(node);
        }
        let rename = |ports: &[Port]| {
            let kept = |port: &Port| {
                Some(Port {
                    value: renamed[port.value.0]?,
                    ..port.clone()
                })
            };
            ports.iter().filter_map(kept).collect()
        };
        Self {
            inputs: rename(&self.inputs),
            outputs: rename(&outputs),
            states: rename(&self.states),
            ..part
        }
    }
}
