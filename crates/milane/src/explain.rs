//! Where each op of a compiled graph runs, and why.

use std::fmt;
use std::ops::Add;

use milane_graph::Node;
use serde::Serialize;

use crate::{Context, Counters, Graph};

/// What [`Executable::explain`](crate::Executable::explain) found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The device, in words.
    pub device: String,
    /// The parts of the graph, in the order in which they run.
    pub pieces: Vec<Piece>,
    /// Each failure that led to a simpler plan or to the CPU.
    pub fallbacks: Vec<String>,
    /// What one dispatch adds to [`Context::counters`].
    pub counts: Option<Counters>,
    /// Its time by the cost model, where the device has one.
    pub estimate: Option<Estimate>,
}

/// Ops that run together.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Piece {
    /// Whether they run on the device beside the CPU.
    pub on_device: bool,
    /// Whether the CPU runs them while the device starts on the next dispatch.
    pub overlapped: bool,
    /// The ops.
    pub ops: Vec<Placed>,
}

/// One op of a [`Piece`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Placed {
    /// The WebNN name.
    pub op: &'static str,
    /// The user's label, or an empty one.
    pub label: String,
    /// Why it is not on the device.
    pub reason: Option<String>,
}

/// Seconds by a cost model. It is never a measurement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The device's programs.
    pub device_seconds: f64,
    /// The CPU's products that the device waits for.
    pub host_seconds: f64,
    /// The CPU's products that run beside the device.
    pub overlapped_seconds: f64,
    /// All three together, if each dispatch overlaps another like it.
    pub seconds: f64,
    /// The host's passes over the device's memory, which are not in that total.
    pub transfer_seconds: f64,
}

impl Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            device_seconds: self.device_seconds + other.device_seconds,
            host_seconds: self.host_seconds + other.host_seconds,
            overlapped_seconds: self.overlapped_seconds + other.overlapped_seconds,
            seconds: self.seconds + other.seconds,
            transfer_seconds: self.transfer_seconds + other.transfer_seconds,
        }
    }
}

impl Placed {
    pub(crate) fn new(node: &Node, reason: Option<String>) -> Self {
        Self {
            op: node.op.name(),
            label: node.label.to_string(),
            reason,
        }
    }
}

impl Explanation {
    pub(crate) fn on_cpu(context: &Context, graph: &Graph) -> Self {
        let ops = graph
            .nodes()
            .iter()
            .filter(|node| !node.op.is_source())
            .map(|node| Placed::new(node, None));
        let pieces = vec![Piece {
            on_device: false,
            overlapped: false,
            ops: ops.collect(),
        }];
        Self {
            device: context.description().into(),
            pieces,
            fallbacks: Vec::new(),
            counts: None,
            estimate: None,
        }
    }

    /// Whether no op runs on the CPU, and nothing has failed.
    pub fn is_all_on_device(&self) -> bool {
        self.fallbacks.is_empty() && self.pieces.iter().all(|piece| piece.on_device)
    }

    /// The ops that run on the CPU.
    pub fn on_host(&self) -> impl Iterator<Item = &Placed> {
        self.pieces
            .iter()
            .filter(|piece| !piece.on_device)
            .flat_map(|piece| &piece.ops)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan for the {}", self.device)?;
        for (index, piece) in self.pieces.iter().enumerate() {
            let place = match (piece.on_device, piece.overlapped) {
                (true, _) => "on the device",
                (false, false) => "on the CPU",
                (false, true) => "on the CPU, overlapped with the next dispatch",
            };
            write!(f, "\n  {}. {place}", index + 1)?;
            for (reason, ops) in grouped(&piece.ops, |op| op.reason.as_deref()) {
                let kinds = grouped(ops, |op| op.op)
                    .into_iter()
                    .map(|(name, ops)| match ops[..] {
                        [one] if !one.label.is_empty() => {
                            format!("{name} [{}]", one.label.escape_debug())
                        }
                        [_] => name.to_owned(),
                        _ => format!("{} {name}", ops.len()),
                    });
                write!(f, "\n       {}", kinds.collect::<Vec<_>>().join(", "))?;
                reason.map_or(Ok(()), |reason| write!(f, ": {reason}"))?;
            }
        }
        for fallback in &self.fallbacks {
            write!(f, "\n  fallback: {fallback}")?;
        }
        if let Some(Counters {
            dispatches,
            host_bytes,
            device_flops,
            host_flops,
            ..
        }) = self.counts
        {
            let [megabytes, device, host] = [
                host_bytes as f64 / 1e6,
                device_flops as f64 / 1e9,
                host_flops as f64 / 1e9,
            ];
            write!(
                f,
                "\n  dispatches {dispatches}, host bytes {megabytes:.2} MB, GFLOP {device:.3} on the device and {host:.3} on the CPU"
            )?;
        }
        self.estimate.map_or(Ok(()), |estimate| {
            let [total, passes] =
                [estimate.seconds, estimate.transfer_seconds].map(|seconds| seconds * 1e3);
            write!(
                f,
                "\n  estimated, not measured: {total:.2} ms, and {passes:.2} ms of host passes"
            )
        })
    }
}

/// The ops by key, in order of first appearance.
fn grouped<'a, K: PartialEq>(
    ops: impl IntoIterator<Item = &'a Placed>,
    key: impl Fn(&'a Placed) -> K,
) -> Vec<(K, Vec<&'a Placed>)> {
    let mut groups: Vec<(K, Vec<&Placed>)> = Vec::new();
    for op in ops {
        match groups.iter_mut().find(|(known, _)| *known == key(op)) {
            Some((_, members)) => members.push(op),
            None => groups.push((key(op), vec![op])),
        }
    }
    groups
}
