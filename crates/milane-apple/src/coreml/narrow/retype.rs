//! Copies a graph with narrower types, casting where two widths meet.

use std::collections::HashMap;

use milane_graph::{
    Array, Builder, DataType, Graph, Node, Op, Operand, Port, Result, Role, Value,
    ops::{ArgExtreme, Cast},
};
use milane_kernels::convert;

use super::wide_nodes;
use crate::element::element;

/// The types that [`retype`] gives.
#[derive(Clone, Copy)]
pub struct Widths<'a> {
    /// Whether float32 ops become float16.
    pub half: bool,
    /// Whether int64 values become int32.
    pub int32: bool,
    /// Whether float32 states become float16, as Core ML's own must be.
    pub half_states: bool,
    /// A port's type, from its declared type and its role.
    pub port: &'a dyn Fn(DataType, Role) -> DataType,
}

/// The same computation in the types of `widths`.
pub fn retype(graph: &Graph, widths: Widths<'_>) -> Result<Graph> {
    let builder = Builder::allowing_empty_tensors();
    let mut copy = Copy {
        graph,
        builder: &builder,
        made: HashMap::new(),
        converted: HashMap::new(),
    };
    let ty = |port: &Port| {
        let ty = graph.ty(port.value);
        ty.with_dtype((widths.port)(ty.dtype, port.role))
    };
    for port in graph.inputs() {
        copy.made.insert(
            port.value,
            builder.input_as(&port.name, ty(port), port.role)?,
        );
    }
    for port in graph.states() {
        let ty = ty(port);
        let dtype = if widths.half_states && ty.dtype == DataType::F32 {
            DataType::F16
        } else {
            ty.dtype
        };
        copy.made.insert(
            port.value,
            builder.state(&port.name, ty.with_dtype(dtype), port.role)?,
        );
    }
    let wide = if widths.half {
        wide_nodes(graph)
    } else {
        Vec::new()
    };
    for (id, node) in graph
        .nodes()
        .iter()
        .enumerate()
        .filter(|(_, node)| !node.op.is_source())
    {
        let narrow = |dtype| match dtype {
            DataType::F32 if widths.half && wide[id].is_none() => DataType::F16,
            DataType::I64 if widths.int32 => DataType::I32,
            other => other,
        };
        let results = builder.labeled(&node.label, || copy.node(node, narrow))?;
        copy.made.extend(node.outputs.iter().copied().zip(results));
    }
    let outputs = graph.outputs().iter().map(|port| {
        Ok((
            &port.name,
            copy.operand(port.value, ty(port).dtype)?,
            port.role,
        ))
    });
    builder.build_as(outputs.collect::<Result<Vec<_>>>()?)
}

struct Copy<'a, 'b> {
    graph: &'a Graph,
    builder: &'b Builder,
    /// Each value but the constants, in the type in which it was computed.
    made: HashMap<Value, Operand<'b>>,
    converted: HashMap<(Value, DataType), Operand<'b>>,
}

impl<'b> Copy<'_, 'b> {
    fn node(
        &mut self,
        node: &Node,
        narrow: impl Fn(DataType) -> DataType,
    ) -> Result<Vec<Operand<'b>>> {
        let graph = self.graph;
        let op = match node.op {
            Op::Cast(Cast(dtype)) => {
                let x = node.input(0);
                let x = self
                    .made
                    .get(&x)
                    .copied()
                    .map_or_else(|| self.operand(x, narrow(graph.ty(x).dtype)), Ok)?;
                return Ok(vec![cast(x, narrow(dtype))?]);
            }
            Op::ArgExtreme(options) => ArgExtreme {
                output_type: narrow(options.output_type),
                ..options
            }
            .into(),
            _ => node.op.clone(),
        };
        // An update computes in the type of its state. A look-up keeps that of its table, so that
        // only the rows that it finds are converted.
        let unconverted = match op {
            Op::Update(_) => 2,
            Op::Gather(_) if graph.ty(node.output()).dtype.is_float() => 1,
            _ => 0,
        };
        let first = node
            .optional(0)
            .and_then(|first| Some(self.made.get(&first)?.dtype()));
        let slots = node.slots.iter().enumerate().map(|(slot, value)| {
            let dtype = |value| {
                first
                    .filter(|_| slot < unconverted)
                    .unwrap_or(narrow(graph.ty(value).dtype))
            };
            value
                .map(|value| self.operand(value, dtype(value)))
                .transpose()
        });
        let slots = slots.collect::<Result<Vec<_>>>()?;
        self.builder.op(op, &slots)
    }

    fn operand(&mut self, value: Value, dtype: DataType) -> Result<Operand<'b>> {
        if let Some(&operand) = self.converted.get(&(value, dtype)) {
            return Ok(operand);
        }
        let operand = match self.graph.constant(value) {
            Some(array) => self.builder.constant(converted(array, dtype)?)?,
            None => cast(self.made[&value], dtype)?,
        };
        self.converted.insert((value, dtype), operand);
        Ok(operand)
    }
}

fn cast(x: Operand<'_>, dtype: DataType) -> Result<Operand<'_>> {
    if x.dtype() == dtype {
        Ok(x)
    } else {
        x.cast(dtype)
    }
}

/// Floats round, and integers saturate.
fn converted(array: &Array, dtype: DataType) -> Result<Array> {
    let ty = array.ty().with_dtype(dtype);
    if array.dtype() == dtype {
        Ok(array.clone())
    } else if dtype.is_float() {
        let mut bytes = vec![0; ty.bytes()];
        convert(
            ty.count(),
            element(array.dtype()),
            array.bytes(),
            element(dtype),
            &mut bytes,
        );
        Array::from_bytes(ty, bytes)
    } else {
        Array::from_bytes(
            ty,
            array
                .numbers()
                .flat_map(|number| number.to_bytes(dtype))
                .collect::<Vec<_>>(),
        )
    }
}
