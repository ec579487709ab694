//! From a graph to one MIL function.

mod attention;
mod integer;
mod layers;
mod node;
mod primitive;

use milane_graph::{Array, DataType, Graph, Node, NodeId, Reason, Role, Value, gradient_name};
use milane_kernels::{Element, Pool, Rows, convert_rows_measured};
use milane_mil::{Function, Reduce};

pub(super) use self::attention::HIDDEN;
pub(super) use self::integer::{is_exact_on_bytes, is_parameter};
use self::node::Operands;
use super::Capabilities;
use super::emit::{Emitter, Half, LARGEST, Size};
use super::layout::{Layout, MIN_WIDTH};
use super::ports::{self, Port};
use super::tensor::element;

/// The elements of the last output, in which a program reports on its own run.
pub(super) const STATUS: usize = MIN_WIDTH;

/// What a program says of one run. An overflow can end as a zero, which looks like any other
/// result; so the program reports the magnitudes that went into its products and came out of it.
pub(super) struct Status {
    /// The host clears this before each run, so that stale outputs show.
    pub has_run: bool,
    pub peak: f32,
    pub gradient_peak: f32,
}

impl Status {
    pub fn from_lanes(lanes: &[f32; STATUS]) -> Self {
        Self {
            has_run: lanes[0] == 1.0,
            peak: lanes[1],
            gradient_peak: lanes[2],
        }
    }

    fn emit<'e>(emitter: &'e Emitter<'e>) -> Half<'e> {
        let lane = |lane: usize| {
            emitter.table(&format!("lane {lane}"), &[STATUS], |at| {
                f32::from(at == lane)
            })
        };
        let [peak, gradient_peak] = emitter.peaks().map(|peak| peak.min(LARGEST));
        lane(0) + lane(1) * peak + lane(2) * gradient_peak
    }
}

/// A function, and how tensors reach it. The outputs end with the status.
pub(super) struct Lowered {
    pub function: Function,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

pub(super) fn lower(
    graph: &Graph,
    capabilities: &Capabilities,
    pool: &Pool,
) -> Result<Lowered, Reason> {
    if !graph.states().is_empty() {
        return Err("the Neural Engine keeps no state".into());
    }
    let emitter = &Emitter::new(capabilities);
    let shapes: Vec<_> = graph
        .inputs()
        .iter()
        .map(|port| graph.ty(port.value).sizes())
        .collect();
    let (given, mut inputs) = ports::inputs(emitter, &shapes);
    let mut values = vec![None; graph.value_count()];
    for (port, value) in graph.inputs().iter().zip(given) {
        let is_weight = matches!(port.role, Role::Weight { .. }) && value.rank() > 1;
        values[port.value.index()] = Some(match () {
            () if is_weight => value.sized(Size::Weight),
            () if port.name.ends_with(&gradient_name("")) => value.gradient(),
            () => value,
        });
    }
    let mut is_read = vec![false; graph.value_count()];
    let read = graph
        .nodes()
        .iter()
        .flat_map(|node| node.inputs())
        .chain(graph.outputs().iter().map(|port| port.value));
    read.for_each(|value| is_read[value.index()] = true);

    for node in graph.nodes().iter().filter(|node| !node.op.is_source()) {
        let mut slots = Vec::new();
        for value in tensors(graph, node) {
            if let Some((value, data)) =
                value.and_then(|value| Some((value, graph.constant(value)?)))
                && values[value.index()].is_none()
            {
                values[value.index()] = Some(constant(emitter, data, pool)?);
            }
            slots.push(value.and_then(|value| values[value.index()]));
        }
        let wanted = node
            .outputs
            .iter()
            .map(|value| is_read[value.index()])
            .collect();
        let results = Operands {
            emitter,
            graph,
            node,
            slots,
            wanted,
        }
        .lower();
        let results = results.and_then(|results| emitter.check().map(|()| results));
        for (value, result) in node
            .outputs
            .iter()
            .zip(results.map_err(|cause| format!("{node}: {cause}"))?)
        {
            values[value.index()] = result;
        }
    }
    let mut results: Vec<Half<'_>> = graph
        .outputs()
        .iter()
        .filter_map(|port| values[port.value.index()])
        .collect();
    results
        .iter()
        .for_each(|result| _ = result.abs().reduce_all(Reduce::Max).watched());
    results.push(Status::emit(emitter));
    let outputs = ports::outputs(emitter, &results);
    let function = emitter.finish()?;
    let read = function.inputs();
    inputs.retain(|port| read.iter().any(|input| input.name == port.name));
    Ok(Lowered {
        function,
        inputs,
        outputs,
    })
}

/// For each of a node's slots, the operand that it needs as a tensor.
fn tensors<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Option<Value>> + 'a {
    (0..node.slots.len()).map(|slot| {
        node.optional(slot)
            .filter(|_| !is_parameter(graph, node, slot))
    })
}

/// Lowers one node between stand-in ports, to find out whether that can be done.
pub(super) fn try_node(
    graph: &Graph,
    id: NodeId,
    capabilities: &Capabilities,
) -> Result<(), Reason> {
    let (emitter, node) = (&Emitter::for_trial(capabilities), &graph.nodes()[id]);
    let stand_in = |name: String, value| {
        let shape = graph.ty(value).sizes();
        let half = emitter
            .input(&name, &Layout::of(&shape).port_shape())
            .reshape(&shape);
        if graph.constant(value).is_some() {
            half.sized(Size::Constant(1.0))
        } else {
            half
        }
    };
    let slots = tensors(graph, node)
        .enumerate()
        .map(|(at, slot)| Some(stand_in(format!("i{at}"), slot?)))
        .collect();
    node.outputs
        .iter()
        .enumerate()
        .for_each(|(at, &value)| _ = stand_in(format!("o{at}"), value));
    emitter.check()?;
    Operands {
        emitter,
        graph,
        node,
        slots,
        wanted: vec![true; node.outputs.len()],
    }
    .lower()?;
    emitter.check()
}

fn constant<'e>(emitter: &'e Emitter<'e>, data: &Array, pool: &Pool) -> Result<Half<'e>, Reason> {
    let (count, from) = (
        data.ty().count(),
        element(data.dtype()).map_err(|cause| cause.to_string())?,
    );
    let mut halves = vec![0; DataType::F16.bytes(count)];
    let peak = convert_rows_measured(
        pool,
        Rows::one(count),
        from,
        data.bytes(),
        Element::F16,
        &mut halves,
    );
    if peak.is_nan() {
        return Err("a constant holds NaN".into());
    }
    Ok(emitter.constant(
        &data.ty().sizes(),
        halves.into(),
        f64::from(peak).min(LARGEST),
    ))
}
