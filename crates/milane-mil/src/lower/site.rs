//! The walk over a graph's nodes, and what each lowering sees of its node.

use std::collections::HashMap;

use milane_graph::ops::{Constant, Reduction};
use milane_graph::{self as graph, Array, DataType, Graph, Node, Op, Value};

use super::shape::{legal, raised};
use crate::{Builder, DType, Error, Result, Tensor, Type, Var};

/// How float16 ops that take several steps are computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Halves {
    /// In float32.
    Widened,
    /// In float16.
    Kept,
    /// In float16, inside a decomposition that asks for float32.
    Forced,
}

/// The MIL type that holds a constant of `dtype`. A computed integer may also be int32 or bool.
pub(super) fn carrier(dtype: DataType) -> DType {
    match dtype {
        DataType::F16 => DType::F16,
        DataType::F32 | DataType::Bf16 => DType::F32,
        DataType::I8 => DType::I8,
        DataType::U8 => DType::U8,
        DataType::I4 => DType::I4,
        DataType::U4 => DType::U4,
        DataType::I32 | DataType::U32 | DataType::I64 | DataType::U64 => DType::I32,
    }
}

/// `x` in a type that holds all its values, or in a float type. A small constant stays a constant,
/// so that it can still be a parameter; a large one keeps its size in the weight file.
pub(super) fn converted(b: &mut Builder, x: Var, dtype: DType) -> Result<Var> {
    const MOST_FOLDED: usize = 1 << 16;
    let is_folded = |data: &&Tensor| {
        let ty = data.ty();
        ty.dtype != dtype && (ty.elements() <= MOST_FOLDED || ty.dtype.bits() == 4)
    };
    match b.value(x).constant().filter(is_folded) {
        Some(data) => {
            let data = Tensor::from_values(Type::new(dtype, b.shape(x)), data.values())?;
            Ok(b.constant(data))
        }
        None => b.cast(x, dtype),
    }
}

/// The values of one graph so far. An empty tensor has none.
pub(super) struct Walk<'a> {
    graph: &'a Graph,
    halves: Halves,
    vars: Vec<Option<Var>>,
    /// The state that each version of a state belongs to.
    states: HashMap<Value, Var>,
}

impl<'a> Walk<'a> {
    pub fn new(graph: &'a Graph, halves: Halves) -> Self {
        Self {
            graph,
            halves,
            vars: vec![None; graph.value_count()],
            states: HashMap::new(),
        }
    }

    pub fn var(&self, value: Value) -> Option<Var> {
        self.vars[value.index()]
    }

    pub fn bind(&mut self, value: Value, var: Var) {
        self.vars[value.index()] = Some(var);
    }

    pub fn bind_state(
        &mut self,
        b: &mut Builder,
        value: Value,
        name: &str,
        ty: &Type,
    ) -> Result<()> {
        let state = b.state(name, ty.clone())?;
        self.states.insert(value, state);
        self.bind(value, b.read_state(state)?);
        Ok(())
    }

    /// Gives each result of `node` a value of its legal shape.
    pub fn node(&mut self, b: &mut Builder, node: &Node) -> Result<()> {
        let graph = self.graph;
        let is_empty = |value: &Value| graph.ty(*value).count() == 0;
        if matches!(node.op, Op::Input(_) | Op::State(_)) || node.outputs.iter().all(is_empty) {
            return Ok(());
        }
        let mut site = Site {
            b,
            graph,
            node,
            halves: self.halves,
            vars: node.slots.iter().map(|slot| self.var((*slot)?)).collect(),
        };
        let results = match site.own_form()? {
            Some(result) => vec![Some(result)],
            None => site.decomposed()?,
        };
        for (&value, result) in node.outputs.iter().zip(results) {
            let (Some(mut var), ty) = (result, graph.ty(value)) else {
                continue;
            };
            if ty.dtype.is_float() {
                var = converted(site.b, var, site.carrier(ty.dtype))?;
            }
            var = site.b.reshape(var, &legal(&ty.sizes()))?;
            if let Op::Update(_) = node.op {
                let state = self.states[&node.input(0)];
                self.states.insert(value, state);
                var = site.b.write_state(state, var)?;
            }
            self.bind(value, var);
        }
        Ok(())
    }
}

/// One node. Its lowering gives the result's elements in order, under any shape and, if they are
/// floats, in either float type.
pub(super) struct Site<'a> {
    pub b: &'a mut Builder,
    graph: &'a Graph,
    node: &'a Node,
    halves: Halves,
    /// The operands; `None` where one is absent or empty.
    pub vars: Vec<Option<Var>>,
}

impl Site<'_> {
    /// The op in MIL's ops, or `None` if its decomposition serves best.
    fn own_form(&mut self) -> Result<Option<Var>> {
        let node = self.node;
        let is_missing =
            |(slot, var): (&Option<Value>, &Option<Var>)| slot.is_some() && var.is_none();
        if node.slots.iter().zip(&self.vars).any(is_missing) {
            return self.with_empty_operand();
        }
        let result = match &node.op {
            Op::Unary(op) => return self.unary(*op),
            Op::Binary(op) => return self.binary(*op),
            Op::Reduce(op) => return self.reduce(op),
            Op::Pad(op) => return self.pad(op),
            Op::Pool2d(op) => return self.pool(op),
            Op::Quantize(_) => return self.quantize(),
            Op::Dequantize(_) => return self.dequantize(),
            Op::Constant(Constant(data)) => self.constant(data),
            Op::Update(op) => self.update(*op),
            Op::Clamp(op) => self.clamp(*op),
            Op::Cast(op) => self.cast(op.0),
            Op::Where(_) => self.select(),
            Op::ArgExtreme(op) => self.arg_extreme(*op),
            Op::CumulativeSum(op) => self.cumulative_sum(*op),
            Op::Softmax(op) => self.softmax(op.axis),
            Op::LayerNorm(op) => self.layer_norm(op),
            Op::InstanceNorm(op) => self.instance_norm(*op),
            Op::Reshape(_) => Ok(self.var(0)),
            Op::Expand(_) => self.expand(self.var(0), &self.shape(0), &self.result()),
            Op::Transpose(op) => self.transpose(self.var(0), &self.shape(0), &op.0),
            Op::Tile(op) => self.tile(self.var(0), &self.shape(0), &op.0),
            Op::Slice(op) => self.slice(op),
            Op::Concat(op) => self.concat(op.axis),
            Op::Reverse(op) => self.reverse(&op.0),
            Op::Gather(op) => self.gather(op.axis),
            Op::GatherElements(op) => self.gather_elements(op.axis),
            Op::GatherNd(_) => self.gather_nd(),
            Op::ScatterElements(op) => self.scatter_elements(*op),
            Op::ScatterNd(op) => self.scatter_nd(op.add),
            Op::MatMul(op) => self.matmul(*op),
            Op::Gemm(op) => self.gemm(*op),
            Op::Conv2d(op) => self.conv(*op),
            Op::ConvTranspose2d(op) => self.conv_transpose(op),
            _ => return Ok(None),
        };
        result.map(Some)
    }

    /// The few ways in which elements come out of an op that is given none.
    fn with_empty_operand(&mut self) -> Result<Option<Var>> {
        let node = self.node;
        let value = match &node.op {
            Op::Concat(op) => return self.concat(op.axis).map(Some),
            Op::GatherNd(_) => return self.gather_nd().map(Some),
            Op::ScatterNd(op) if self.vars[2].is_some() => {
                return self.scatter_nd(op.add).map(Some);
            }
            Op::ScatterNd(_) | Op::ScatterElements(_) | Op::Update(_) => return Ok(self.vars[0]),
            Op::Conv2d(op) => return self.bias_alone(op.input_layout).map(Some),
            Op::ConvTranspose2d(op) => return self.bias_alone(op.input_layout).map(Some),
            Op::MatMul(_) | Op::Pool2d(_) | Op::ArgExtreme(_) => 0.0,
            Op::Pad(graph::ops::Pad {
                mode: graph::ops::PadMode::Constant(value),
                ..
            }) => value.to_f64(),
            Op::Reduce(op) => match op.kind {
                Reduction::Max | Reduction::LogSum | Reduction::LogSumExp => f64::NEG_INFINITY,
                Reduction::Min => f64::INFINITY,
                Reduction::Mean => f64::NAN,
                Reduction::Product => 1.0,
                _ => 0.0,
            },
            _ => return Ok(None),
        };
        self.filled(value, &self.result()).map(Some)
    }

    /// Lowers the node's decomposition, as a graph of its own.
    fn decomposed(&mut self) -> Result<Vec<Option<Var>>> {
        let spelling = self.spelling().map_err(|cause| cause.to_string())?;
        let spelling = spelling.ok_or_else(|| Error::Invalid("MIL has no form of it".into()))?;
        let is_half = self
            .node
            .inputs()
            .any(|value| self.graph.ty(value).dtype == DataType::F16);
        // These square their operands, or count in them.
        let needs_range = matches!(
            self.node.op,
            Op::RmsNorm(_)
                | Op::RmsNormGrad(_)
                | Op::Quantize(_)
                | Op::Dequantize(_)
                | Op::CrossEntropy(_)
                | Op::CrossEntropyGrad(_)
        );
        let halves = match self.halves {
            Halves::Kept if is_half && !needs_range => Halves::Forced,
            halves => halves,
        };
        let mut walk = Walk::new(&spelling, halves);
        let given = self
            .node
            .slots
            .iter()
            .zip(&self.vars)
            .filter(|(slot, _)| slot.is_some());
        for (port, (_, var)) in spelling.inputs().iter().zip(given) {
            walk.vars[port.value.index()] = *var;
        }
        for node in spelling.nodes() {
            walk.node(self.b, node)?;
        }
        Ok(spelling
            .outputs()
            .iter()
            .map(|port| walk.var(port.value))
            .collect())
    }

    /// The node alone, decomposed once. Four-bit operands are declared as eight-bit ones.
    fn spelling(&self) -> graph::Result<Option<Graph>> {
        let builder = graph::Builder::allowing_empty_tensors();
        let declare = |slot: usize, value: Value| {
            let ty = self.graph.ty(value);
            let dtype = match ty.dtype {
                DataType::I4 | DataType::U4 => DataType::I8,
                dtype => dtype,
            };
            builder.input(&slot.to_string(), ty.with_dtype(dtype))
        };
        let slots = self.node.slots.iter().enumerate();
        let slots = slots.map(|(slot, value)| value.map(|value| declare(slot, value)).transpose());
        let results = builder.decompose(&self.node.op, &slots.collect::<Result<Vec<_>, _>>()?)?;
        let named = |results: Vec<_>| (0..).map(|at: usize| at.to_string()).zip(results);
        results
            .map(|results| builder.build(named(results)))
            .transpose()
    }

    /// The only result of the node's decomposition.
    pub fn by_decomposition(&mut self) -> Result<Var> {
        Ok(self.decomposed()?[0].expect("the result is not empty"))
    }

    fn constant(&mut self, data: &Array) -> Result<Var> {
        let ty = Type::new(self.carrier(data.dtype()), legal(&data.ty().sizes()));
        let is_same = ty.dtype.bits() == data.dtype().bits() && data.dtype() != DataType::U32;
        let tensor = match is_same {
            true => Tensor::new(ty, data.bytes().clone()),
            false => Tensor::from_values(ty, data.numbers().map(|number| number.to_f64())),
        };
        Ok(self.b.constant(tensor?))
    }

    /// A tensor of `shape` that holds `value` throughout, in the type of the result.
    pub fn filled(&mut self, value: f64, shape: &[usize]) -> Result<Var> {
        let dtype = self.result_dtype();
        let value = graph::Number::from(value).cast(dtype).to_f64();
        let dtype = if dtype.is_float() {
            self.carrier(dtype)
        } else {
            DType::I32
        };
        let shape = legal(shape);
        let one = Tensor::scalar(dtype, value).reshaped(raised(&[], shape.len()))?;
        let one = self.b.constant(one);
        self.b.tile(one, &shape)
    }

    pub fn carrier(&self, dtype: DataType) -> DType {
        match carrier(dtype) {
            DType::F32 if self.halves == Halves::Forced => DType::F16,
            dtype => dtype,
        }
    }

    /// Whether a lowering of several steps must widen `x` first.
    pub fn widens(&self, x: Var) -> bool {
        self.halves == Halves::Widened && self.b.dtype(x) == DType::F16
    }

    /// The graph's shape of an operand.
    pub fn shape(&self, slot: usize) -> Vec<usize> {
        self.graph.ty(self.node.input(slot)).sizes()
    }

    /// The graph's element type of an operand.
    pub fn dtype(&self, slot: usize) -> DataType {
        self.graph.ty(self.node.input(slot)).dtype
    }

    /// The graph's shape of the first result.
    pub fn result(&self) -> Vec<usize> {
        self.graph.ty(self.node.output()).sizes()
    }

    pub fn result_dtype(&self) -> DataType {
        self.graph.ty(self.node.output()).dtype
    }

    /// An operand, as it is held.
    pub fn var(&self, slot: usize) -> Var {
        self.vars[slot].expect("empty operands are handled apart")
    }

    pub fn optional(&self, slot: usize) -> Option<Var> {
        self.vars.get(slot).copied().flatten()
    }

    /// The data of an operand that is a plain constant.
    pub fn data(&self, slot: usize) -> Option<Tensor> {
        self.b.value(self.optional(slot)?).constant().cloned()
    }

    /// An operand in a type that MIL computes in: a float, or int32.
    pub fn number(&mut self, slot: usize) -> Result<Var> {
        self.as_number(self.var(slot))
    }

    pub fn as_number(&mut self, x: Var) -> Result<Var> {
        match self.b.dtype(x) {
            DType::F16 | DType::F32 => Ok(x),
            _ => converted(self.b, x, DType::I32),
        }
    }

    /// `x`, for a lowering of several steps.
    pub fn widened(&mut self, x: Var) -> Result<Var> {
        if self.widens(x) {
            converted(self.b, x, DType::F32)
        } else {
            Ok(x)
        }
    }
}
