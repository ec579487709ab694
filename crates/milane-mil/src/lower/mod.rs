//! From a graph to an ML Program for Core ML.
//!
//! [`refusals`] says whether Core ML computes a node exactly, and [`lower`] writes a static graph
//! as one [`Function`]. An op with no MIL form of its own is written as its decomposition.
//!
//! ```
//! use milane_graph::{Builder, Type};
//! use milane_mil::{Program, lower};
//!
//! let builder = Builder::new();
//! let x = builder.input("my input", Type::f32([2, 3]))?;
//! let graph = builder.build([("y", x.softmax(1)?)])?;
//! assert_eq!(lower::refusals(&graph)(1), None);
//!
//! let lowered = lower::lower(&graph, &lower::Options::default())?;
//! assert_eq!(lowered.inputs[0].as_ref().unwrap().name, "my_input");
//! let package = Program::from(lowered.function).to_package()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod along;
mod elementwise;
mod exact;
mod index;
mod movement;
mod names;
mod product;
mod quantize;
mod range;
mod shape;
mod site;
mod window;

use std::collections::HashSet;

use milane_graph::{DataType, Graph, Port};

pub use self::exact::refusals;
use self::shape::legal;
use self::site::{Halves, Walk, carrier};
pub use self::window::pool_window;
use crate::error::require;
use crate::{Builder, DType, Function, Result, Tensor, Type};

/// How a graph is lowered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Options {
    /// The function's name.
    pub function: String,
    /// Whether a float16 op that takes several MIL ops computes in float16, so that it can run on
    /// the Neural Engine. Otherwise it computes in float32, and rounds once.
    pub stay_half: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            function: "main".into(),
            stay_half: false,
        }
    }
}

/// What Core ML binds for one port of the graph.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Feature {
    /// The port's name if MIL allows it, else the nearest that it does.
    pub name: String,
    /// The port's elements in the same order, at rank 1 to 5. Every integer type travels as int32,
    /// to which the host saturates its inputs, and bfloat16 as fp32.
    pub ty: Type,
}

/// A graph as a function. Each list follows the graph's ports, with `None` for a port that the
/// function lacks: an empty tensor, or one that nothing reads.
#[derive(Debug, Clone, PartialEq)]
pub struct Lowered {
    /// The function. Each value's origin is the node that it helps to compute.
    pub function: Function,
    /// The inputs.
    pub inputs: Vec<Option<Feature>>,
    /// The outputs.
    pub outputs: Vec<Option<Feature>>,
    /// The states, which Core ML keeps in an `MLState`.
    pub states: Vec<Option<Feature>>,
}

/// Writes a static graph as a function. Its results are exact only if the graph has no [`refusals`],
/// which is not asked here: a piece of a graph no longer shows which of its integers are small.
pub fn lower(graph: &Graph, options: &Options) -> Result<Lowered> {
    require!(
        graph.is_static(),
        "only a graph with fixed dimensions can be lowered"
    );
    let groups = [graph.inputs(), graph.states(), graph.outputs()];
    let wanted = groups.into_iter().flatten().map(|port| port.name.as_str());
    let mut names = names::legal_names(wanted.chain(["unused"])).into_iter();
    let [mut inputs, mut states, outputs] = groups.map(|ports| {
        let named = ports.iter().zip(&mut names);
        named
            .map(|(port, name)| feature(graph, port, name))
            .collect::<Vec<_>>()
    });

    let mut builder = Builder::new(&options.function);
    let halves = if options.stay_half {
        Halves::Kept
    } else {
        Halves::Widened
    };
    let mut walk = Walk::new(graph, halves);
    for (port, Feature { name, ty }) in present(graph.inputs(), &inputs) {
        walk.bind(port.value, builder.input(name, ty.clone())?);
    }
    for (port, Feature { name, ty }) in present(graph.states(), &states) {
        require!(
            graph.ty(port.value).dtype == DataType::F16,
            "state {:?} is {}, but Core ML's states are float16",
            port.name,
            graph.ty(port.value)
        );
        walk.bind_state(&mut builder, port.value, name, ty)?;
    }
    for (id, node) in graph.nodes().iter().enumerate() {
        builder.set_origin(Some(id));
        walk.node(&mut builder, node)
            .map_err(|cause| format!("{node}: {cause}"))?;
    }
    for (port, Feature { name, ty }) in present(graph.outputs(), &outputs) {
        builder.set_origin(Some(graph.source(port.value)));
        let var = walk.var(port.value).expect("a tensor that is not empty");
        let var = site::converted(&mut builder, var, ty.dtype)?;
        builder.output(name, var)?;
    }
    if outputs.iter().all(Option::is_none) {
        // MIL has no function without a result.
        builder.set_origin(None);
        let zero = builder.constant(Tensor::f16_from_f32([1], &[0.0])?);
        builder.output(&names.next().expect("one name is spare"), zero)?;
    }

    let function = builder.finish()?;
    let kept = [function.inputs(), function.states()].concat();
    let kept: HashSet<_> = kept.iter().map(|port| port.name).collect();
    for feature in inputs.iter_mut().chain(&mut states) {
        feature.take_if(|feature| !kept.contains(&*feature.name));
    }
    Ok(Lowered {
        function,
        inputs,
        outputs,
        states,
    })
}

fn feature(graph: &Graph, port: &Port, name: String) -> Option<Feature> {
    let ty = graph.ty(port.value);
    let dtype = Some(carrier(ty.dtype)).filter(|dtype| dtype.is_float());
    (ty.count() > 0).then(|| Feature {
        name,
        ty: Type::new(dtype.unwrap_or(DType::I32), legal(&ty.sizes())),
    })
}

fn present<'a>(
    ports: &'a [Port],
    features: &'a [Option<Feature>],
) -> impl Iterator<Item = (&'a Port, &'a Feature)> {
    let pairs = ports.iter().zip(features);
    pairs.filter_map(|(port, feature)| Some((port, feature.as_ref()?)))
}
