//! Compares a device with the CPU, and finds the op at which they part.

use std::collections::HashSet;
use std::fmt;

use milane_graph::NodeId;
use serde::Serialize;

use crate::copy::copy_nodes;
use crate::partition::Arithmetic;
use crate::{
    Array, Builder, Context, Device, Difference, Executable, Explanation, Graph, Options,
    Precision, Result, Value,
};

/// The relative error that passes. It keeps the cosine above 0.999.
const TOLERANCE: f64 = 0.04;

/// What [`Executable::check`] found.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The device, in words.
    pub device: String,
    /// Whether every output is within 4% of the CPU's, with no fallback on the way.
    pub passed: bool,
    /// Each output.
    pub outputs: Vec<OutputCheck>,
    /// Why the device's first plan was given up, if it was.
    pub fallbacks: Vec<String>,
    /// Where a failed check goes wrong.
    pub culprit: Option<Culprit>,
}

/// One output of a [`Check`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputCheck {
    /// The port's name.
    pub name: String,
    /// How far it is from the CPU's.
    #[serde(flatten)]
    pub difference: Difference,
}

/// The first op whose result on the device is wrong.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Culprit {
    /// Its name and label.
    pub op: String,
    /// Its position in the graph.
    pub node: usize,
    /// What is wrong.
    pub cause: String,
}

impl Check {
    /// `results` and `explanation` are those of the static `graph` on `context`.
    pub(crate) fn run(
        context: &Context,
        graph: &Graph,
        inputs: &[(&str, &Array)],
        results: Vec<Array>,
        explanation: Explanation,
    ) -> Result<Self> {
        let threads = context.options().threads;
        let reference = Context::new(Options {
            threads,
            precision: Precision::F32,
            rewrites: false,
            ..Device::Cpu.into()
        })?;
        let expected = reference.build(graph)?.compute(inputs)?;
        let pairs = graph.outputs().iter().zip(results.iter().zip(&expected));
        let outputs: Vec<_> = pairs
            .map(|(port, (result, expected))| OutputCheck {
                name: port.name.clone(),
                difference: Difference::between(result, expected),
            })
            .collect();
        let Explanation {
            device, fallbacks, ..
        } = explanation;
        let passed = fallbacks.is_empty()
            && outputs
                .iter()
                .all(|output| output.difference.is_within(TOLERANCE));
        let search = Search {
            context,
            reference,
            graph,
            inputs,
        };
        let culprit = if passed { None } else { search.first_wrong()? };
        Ok(Self {
            device,
            passed,
            outputs,
            fallbacks,
            culprit,
        })
    }
}

/// Runs leading parts of a graph on both sides. It bisects, since a device allows few compiles.
struct Search<'a> {
    context: &'a Context,
    reference: Context,
    graph: &'a Graph,
    inputs: &'a [(&'a str, &'a Array)],
}

impl Search<'_> {
    fn first_wrong(&self) -> Result<Option<Culprit>> {
        let nodes = self.graph.nodes();
        let ops: Vec<NodeId> = (0..nodes.len())
            .filter(|&id| !nodes[id].op.is_source())
            .collect();
        let (mut low, mut high, mut culprit) = (0, ops.len(), None);
        while low < high {
            let middle = low.midpoint(high);
            let node = ops[middle];
            match self.fault_up_to(node)? {
                Some(cause) => {
                    (high, culprit) = (
                        middle,
                        Some(Culprit {
                            op: nodes[node].to_string(),
                            node,
                            cause,
                        }),
                    )
                }
                None => low = middle + 1,
            }
        }
        Ok(culprit)
    }

    /// What is wrong with the values that are still needed after node `last`, if anything.
    fn fault_up_to(&self, last: NodeId) -> Result<Option<String>> {
        let part = self.up_to(last)?;
        let expected = self.reference.build(&part)?.compute(self.inputs)?;
        let on_device = Executable::new(self.context.clone(), &part, Arithmetic::Unguarded);
        Ok(
            match on_device.and_then(|executable| executable.compute(self.inputs)) {
                Ok(results) => {
                    let mut differences = results
                        .iter()
                        .zip(&expected)
                        .map(|(result, expected)| Difference::between(result, expected));
                    differences
                        .find(|difference| !difference.is_within(TOLERANCE))
                        .map(|difference| difference.to_string())
                }
                Err(cause) => Some(cause.to_string()),
            },
        )
    }

    fn up_to(&self, last: NodeId) -> Result<Graph> {
        let (graph, builder, readers) = (
            self.graph,
            Builder::allowing_empty_tensors(),
            self.graph.readers(),
        );
        let copies = copy_nodes(&builder, graph, last + 1)?;
        let outputs: HashSet<_> = graph.outputs().iter().map(|port| port.value).collect();
        let is_needed =
            |value: &&Value| readers[value.index()].last() > Some(&last) || outputs.contains(value);
        let made = graph.nodes()[..=last]
            .iter()
            .filter(|node| !node.op.is_source())
            .flat_map(|node| &node.outputs);
        builder.build(
            made.filter(is_needed)
                .map(|value| (value.index().to_string(), copies[value])),
        )
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.passed { "passed" } else { "FAILED" };
        write!(f, "check of the {} against the CPU: {verdict}", self.device)?;
        for OutputCheck { name, difference } in &self.outputs {
            write!(f, "\n  {name:?}: {difference}")?;
        }
        for fallback in &self.fallbacks {
            write!(f, "\n  fallback: {fallback}")?;
        }
        match &self.culprit {
            Some(Culprit { op, node, cause }) => write!(
                f,
                "\n  the first op that differs is {op}, node {node}: {cause}"
            ),
            None => Ok(()),
        }
    }
}
