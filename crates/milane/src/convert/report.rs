//! What a conversion tells its user.

use std::fmt::{self, Display, Formatter};

use milane_apple::coreml::Processor;
use milane_mil::lower::{self, Lowered};
use serde::Serialize;

use crate::{Difference, Graph, Port};

/// The most ops that miss the engine to list in text.
const MAX_MISSES: usize = 20;

/// A function's name and ports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Signature {
    /// What `MLModelConfiguration.functionName` takes.
    pub function: String,
    /// The inputs. One that nothing reads is left out.
    pub inputs: Vec<Feature>,
    /// The states.
    pub states: Vec<Feature>,
    /// The outputs.
    pub outputs: Vec<Feature>,
}

/// A port, as Core ML knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Feature {
    /// Its name in the graph.
    pub port: String,
    /// Its name in the package, which differs only if MIL does not allow the other.
    pub name: String,
    /// `fp16`, `fp32` or `int32`.
    pub dtype: &'static str,
    /// The length of each of 1 to 5 axes.
    pub shape: Vec<usize>,
}

/// A package's results beside the graph's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether Core ML was simulated.
    pub simulated: bool,
    /// The error of each output.
    pub outputs: Vec<OutputError>,
    /// How many MIL ops have a forecast.
    pub mil_ops: usize,
    /// Those that are not expected on the Neural Engine.
    pub off_engine: Vec<Miss>,
}

/// How far one output is from the CPU's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// The output's name in the graph.
    pub name: String,
    /// How far it is.
    #[serde(flatten)]
    pub difference: Difference,
}

/// An op of the graph that misses the Neural Engine, in whole or in part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Miss {
    /// The op, with its label.
    pub node: String,
    /// Where it is expected to run.
    pub processor: Processor,
    /// The MIL ops that run there.
    pub mil_ops: Vec<String>,
}

impl Signature {
    pub(super) fn of(graph: &Graph, lowered: &Lowered) -> Self {
        let features = |ports: &[Port], features: &[Option<lower::Feature>]| {
            let present = ports
                .iter()
                .zip(features)
                .filter_map(|(port, feature)| Some((port, feature.clone()?)));
            present
                .map(|(port, lower::Feature { name, ty })| Feature {
                    port: port.name.clone(),
                    name,
                    dtype: ty.dtype.name(),
                    shape: ty.shape,
                })
                .collect()
        };
        Self {
            function: lowered.function.name().into(),
            inputs: features(graph.inputs(), &lowered.inputs),
            states: features(graph.states(), &lowered.states),
            outputs: features(graph.outputs(), &lowered.outputs),
        }
    }
}

impl Display for Signature {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "function {}", self.function)?;
        for (kind, features) in [
            ("input", &self.inputs),
            ("state", &self.states),
            ("output", &self.outputs),
        ] {
            for Feature {
                port,
                name,
                dtype,
                shape,
            } in features
            {
                write!(f, "\n  {kind:<6} {name}: {dtype}{shape:?}")?;
                if port != name {
                    write!(f, ", which was {port:?}")?;
                }
            }
        }
        Ok(())
    }
}

impl Display for Comparison {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let simulated = if self.simulated { " (simulated)" } else { "" };
        write!(f, "Core ML{simulated} against the CPU in f32")?;
        for OutputError { name, difference } in &self.outputs {
            write!(f, "\n  {name:?}: {difference}")?;
        }
        if self.mil_ops == 0 {
            return Ok(());
        }
        let missing: usize = self.off_engine.iter().map(|miss| miss.mil_ops.len()).sum();
        write!(
            f,
            "\n{missing} of {} MIL ops would miss the Neural Engine{simulated}",
            self.mil_ops
        )?;
        for Miss {
            node,
            processor,
            mil_ops,
        } in self.off_engine.iter().take(MAX_MISSES)
        {
            write!(f, "\n  {node}: {} on the {processor}", mil_ops.join(", "))?;
        }
        match self.off_engine.len().saturating_sub(MAX_MISSES) {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more, which --json lists"),
        }
    }
}
