//! Finds the first op whose values are too large for float16.

use std::collections::HashSet;

use milane_apple::coreml::narrow::{HALF_MAX, wide_nodes};

use crate::copy::copy_nodes;
use crate::{Array, Builder, Context, DataType, Error, Graph, Operand, Result, Value};

/// Runs `graph` in float32, and fails if a value that will be float16 does not fit.
pub(super) fn check(cpu: &Context, graph: &Graph, inputs: &[(&str, &Array)]) -> Result<()> {
    let Some((watched, probe)) = with_peaks(graph)? else {
        return Ok(());
    };
    let peaks = cpu.build(&probe)?.compute(inputs)?;
    for (value, peak) in watched.into_iter().zip(peaks) {
        let peak = peak.values::<f32>()?[0];
        if f64::from(peak) > HALF_MAX {
            let node = graph.producer(value);
            return Err(Error::Range(format!(
                "{node} reaches {peak:.3e} on these inputs, and float16 ends at {HALF_MAX}; convert with --precision f32"
            )));
        }
    }
    Ok(())
}

/// The values that become float16, and a graph that gives the largest finite magnitude of each.
fn with_peaks(graph: &Graph) -> Result<Option<(Vec<Value>, Graph)>> {
    let narrow_nodes = graph
        .nodes()
        .iter()
        .zip(wide_nodes(graph))
        .filter(|(node, wide)| wide.is_none() && !node.op.is_source());
    let narrowed: HashSet<_> = narrow_nodes
        .flat_map(|(node, _)| node.inputs().chain(node.outputs.iter().copied()))
        .collect();
    let is_watched = |value: &Value| {
        let ty = graph.ty(*value);
        narrowed.contains(value)
            && ty.dtype == DataType::F32
            && ty.count() > 0
            && graph.constant(*value).is_none()
    };

    let builder = Builder::allowing_empty_tensors();
    let copies = copy_nodes(&builder, graph, graph.nodes().len())?;
    let made = graph.nodes().iter().flat_map(|node| &node.outputs);
    let watched: Vec<_> = made.copied().filter(is_watched).collect();
    let peak = |value: &Value| Ok((value.index().to_string(), finite_peak(copies[value])?));
    let peaks = watched.iter().map(peak).collect::<Result<Vec<_>>>()?;
    (!peaks.is_empty())
        .then(|| Ok((watched, builder.build(peaks)?)))
        .transpose()
}

/// An infinity, such as a mask's, is the same in both types.
fn finite_peak(x: Operand<'_>) -> Result<Operand<'_>> {
    let size = x.abs()?;
    size.lesser(x.scalar(f64::INFINITY)?)?
        .select(size, x.scalar(0)?)?
        .reduce_max(x.axes(), false)
}
