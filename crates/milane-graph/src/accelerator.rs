//! What a device beside the CPU tells the partitioner.

use std::any::Any;
use std::ops::{Add, Sub};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Backend, Graph, Node, NodeId, Reason, Result, Role, Type};

/// A backend that shares graphs with the CPU.
///
/// It is only given pieces that it [takes](Backend::takes), with no state port: updates run on the
/// host. A piece's port has the role of the user's tensor if the device [holds](Self::holds) that,
/// and [`Role::Plain`] otherwise. A piece is a pure function, so after any error it may be run
/// again, here or on the CPU. A run that fails with [`Error::NotSupported`](crate::Error) declines
/// only those values, and one that fails with [`Error::Range`](crate::Error) asks the user for a
/// smaller scale on the loss.
pub trait Accelerator: Backend + Any {
    /// Whether a user's tensor lives on this device, and not on the host.
    fn holds(&self, ty: &Type, role: Role) -> bool;

    /// For each node, why the device does not take it. A device that must study the whole graph to
    /// say so does that once here.
    fn refusals(&self, graph: &Graph) -> Vec<Option<Reason>> {
        let refusal = |(id, node): (NodeId, &Node)| match node.op.is_source() {
            true => None,
            false => self.takes(graph, id).err(),
        };
        graph.nodes().iter().enumerate().map(refusal).collect()
    }

    /// The memory that the elements of a tensor take on this device.
    fn bytes(&self, ty: &Type) -> usize {
        ty.bytes()
    }

    /// Rewrites a static graph, keeping its ports, so that the device takes more of it.
    fn prepare(&self, graph: &Graph) -> Result<Graph> {
        Ok(graph.clone())
    }

    /// What work costs here. Without costs, the device gets every node that it takes.
    fn costs(&self) -> Option<Costs> {
        None
    }

    /// The largest piece that it compiles well.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// The same device with a more careful plan, which shares this one's tensors.
    fn simpler(&self) -> Option<Arc<dyn Accelerator>> {
        None
    }

    /// Whether programs must be compared with the CPU before their results are used.
    fn needs_checking(&self) -> bool {
        false
    }

    /// From now on, keeps a readable copy of each new program under `directory`, if it can.
    fn write_programs_to(&self, _directory: &Path) -> bool {
        false
    }

    /// What it has done since it was opened.
    fn counters(&self) -> Counters {
        Counters::default()
    }

    /// The largest magnitude among the gradients computed since the last call, if they are kept in
    /// a type so narrow that they need scaling.
    fn take_gradient_peak(&self) -> Option<f32> {
        None
    }
}

/// A dispatch takes `dispatch_seconds + max(flops / flops_per_second, bytes / bytes_per_second)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// The time of a dispatch that does next to nothing.
    pub dispatch_seconds: f64,
    /// The rate of matrix products.
    pub flops_per_second: f64,
    /// The rate at which ports and constants are read and written.
    pub bytes_per_second: f64,
}

impl Costs {
    /// The time of one dispatch.
    pub fn seconds(&self, flops: u64, bytes: u64) -> f64 {
        let compute = flops as f64 / self.flops_per_second;
        self.dispatch_seconds + compute.max(bytes as f64 / self.bytes_per_second)
    }
}

/// The bounds on one piece. A single node may exceed them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Inputs, and also outputs.
    pub ports: usize,
    /// Matrix products and convolutions.
    pub products: usize,
    /// Elements of constants.
    pub constants: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            ports: usize::MAX,
            products: usize::MAX,
            constants: usize::MAX,
        }
    }
}

/// Running totals. Subtract two readings to count what lies between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Programs run on the device.
    pub dispatches: u64,
    /// Programs compiled for the device.
    pub compiles: u64,
    /// Bytes of the device's memory that the host has read or written.
    pub host_bytes: u64,
    /// Bytes of ports and constants that the device has read or written.
    pub device_bytes: u64,
    /// Multiplications and additions in the device's products.
    pub device_flops: u64,
    /// The same for the products that the CPU computes.
    pub host_flops: u64,
    /// Nanoseconds spent waiting for the device.
    pub device_nanos: u64,
    /// Nanoseconds that the host spent copying to and from it.
    pub transfer_nanos: u64,
}

impl Counters {
    fn zip(self, other: Self, op: fn(u64, u64) -> u64) -> Self {
        Self {
            dispatches: op(self.dispatches, other.dispatches),
            compiles: op(self.compiles, other.compiles),
            host_bytes: op(self.host_bytes, other.host_bytes),
            device_bytes: op(self.device_bytes, other.device_bytes),
            device_flops: op(self.device_flops, other.device_flops),
            host_flops: op(self.host_flops, other.host_flops),
            device_nanos: op(self.device_nanos, other.device_nanos),
            transfer_nanos: op(self.transfer_nanos, other.transfer_nanos),
        }
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.zip(earlier, u64::saturating_sub)
    }
}
