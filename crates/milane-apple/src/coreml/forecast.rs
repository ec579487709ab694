//! Where Core ML expects to run each op, in the graph's own words.

use std::collections::HashMap;
use std::fmt;

use milane_graph::Graph;
use milane_mil::Function;
use serde::Serialize;

use super::driver::{Placement, Processor};

/// Core ML's forecast for one MIL op.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The graph's op that it is part of, with its label.
    pub node: String,
    /// The MIL op, and where it is expected to run.
    #[serde(flatten)]
    pub placement: Placement,
}

pub(super) fn by_node(
    graph: &Graph,
    function: &Function,
    placement: Vec<Placement>,
) -> Vec<Forecast> {
    let origins: HashMap<_, _> = function
        .values()
        .iter()
        .filter_map(|value| Some((&*value.name, graph.nodes().get(value.origin?)?)))
        .collect();
    let forecast = |placement: Placement| {
        let node = origins
            .get(&*placement.output)
            .map_or_else(|| "a port".into(), ToString::to_string);
        Forecast { node, placement }
    };
    placement.into_iter().map(forecast).collect()
}

/// One line for each processor, with its count of MIL ops and, where known, its share of the cost.
pub(super) fn summarize(forecasts: &[Forecast], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for processor in [Processor::Ane, Processor::Gpu, Processor::Cpu] {
        let here = || {
            forecasts
                .iter()
                .map(|forecast| &forecast.placement)
                .filter(|op| op.processor == processor)
        };
        if here().count() > 0 {
            write!(
                f,
                "\n  expected on the {processor}: {} MIL ops",
                here().count()
            )?;
            if let Some(cost) = here().filter_map(|op| op.cost).reduce(|a, b| a + b) {
                write!(f, ", {:.1}% of the cost", 100.0 * cost)?;
            }
        }
    }
    Ok(())
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:<13}  {:<20}  {}",
            self.placement.processor, self.placement.op, self.node
        )
    }
}
