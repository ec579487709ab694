//! Building a chain: typed values in, instructions on registers out.

use super::{
    Binary, Unary,
    chain::{Chain, Instruction, MAX_OUTPUTS, Operation, Place},
    load::{Load, Origin},
};
use crate::{Element, Number, View};

/// A tensor of the chain's shape, read or computed by a [`ChainBuilder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    node: usize,
    element: Element,
}

impl Value {
    /// Its type.
    pub fn element(self) -> Element {
        self.element
    }
}

#[derive(Debug, PartialEq)]
enum Node {
    Load(Origin, Element, View),
    Compute(Operation, Vec<Value>),
}

/// Describes element-wise work over one shape. Each operation rounds to its own type, so a chain
/// gives the bits that its operations give one at a time.
///
/// ```
/// use bytemuck::{cast_slice, cast_slice_mut};
/// use milane_kernels::{Binary, ChainBuilder, Element::F32, Pool, Unary, View};
///
/// let mut builder = ChainBuilder::new(&[2, 2]);
/// let x = builder.input(0, F32, View::dense(&[2, 2]));
/// let bias = builder.input(1, F32, View::broadcast(&[2], &[2, 2]));
/// let sum = builder.binary(Binary::Add, x, bias);
/// let result = builder.unary(Unary::Relu, sum);
/// let chain = builder.finish(&[result]);
///
/// let (x, bias, mut y) = ([1.0_f32, 2.0, 3.0, 4.0], [-2.0_f32, 1.0], [0.0_f32; 4]);
/// chain.run(Pool::serial(), &[cast_slice(&x), cast_slice(&bias)], &mut [cast_slice_mut(&mut y)]);
/// assert_eq!(y, [0.0, 3.0, 1.0, 5.0]);
/// ```
#[derive(Debug)]
pub struct ChainBuilder {
    shape: Vec<usize>,
    nodes: Vec<Node>,
}

impl ChainBuilder {
    /// An empty chain whose values all have `shape`.
    pub fn new(shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            nodes: Vec::new(),
        }
    }

    /// Reads `inputs[slot]` of [`Chain::run`] through `view`. Any view is right, and broadcasts
    /// and slices are fast; a transpose is faster done first, by a `StridedCopy`.
    pub fn input(&mut self, slot: usize, element: Element, view: View) -> Value {
        self.add(Node::Load(Origin::Input(slot), element, view), element)
    }

    /// Reads what `outputs[slot]` holds before the chain writes it, for work in place.
    pub fn previous(&mut self, slot: usize, element: Element) -> Value {
        self.add(
            Node::Load(Origin::Output(slot), element, View::dense(&self.shape)),
            element,
        )
    }

    /// `value` in every position.
    pub fn constant<T: Number>(&mut self, value: T) -> Value {
        self.constant_bytes(T::ELEMENT, bytemuck::bytes_of(&value))
    }

    /// The first element of `bytes` in every position.
    pub fn constant_bytes(&mut self, element: Element, bytes: &[u8]) -> Value {
        let mut bits = 0_u64;
        let width = element.bytes(1);
        bytemuck::bytes_of_mut(&mut bits)[..width].copy_from_slice(&bytes[..width]);
        self.add(
            Node::Load(
                Origin::Constant(bits),
                element,
                View::broadcast(&[], &self.shape),
            ),
            element,
        )
    }

    /// `x` as another type, by the rules of [`convert`](crate::convert).
    pub fn cast(&mut self, x: Value, to: Element) -> Value {
        if x.element == to {
            return x;
        }
        // A cast saturates, so a clamp to the type's own range is not needed before it.
        let x = match (self.parts(x), to) {
            (
                Some((
                    Operation::Unary(
                        Unary::Clamp {
                            min: -128.0,
                            max: 127.0,
                        },
                        _,
                    ),
                    &[wider],
                )),
                Element::I8,
            )
            | (
                Some((
                    Operation::Unary(
                        Unary::Clamp {
                            min: 0.0,
                            max: 255.0,
                        },
                        _,
                    ),
                    &[wider],
                )),
                Element::U8,
            ) => wider,
            _ => x,
        };
        let (operation, operands) = match (self.parts(x), to) {
            (Some((Operation::Level(Element::F32), operands)), Element::I8 | Element::U8) => {
                (Operation::Level(to), operands.to_vec())
            }
            _ => (Operation::Cast(x.element, to), vec![x]),
        };
        self.compute(operation, &operands, to)
    }

    /// Applies `op` to `x`.
    pub fn unary(&mut self, op: Unary, x: Value) -> Value {
        use Unary::*;
        if op == LogicalNot {
            let truth = self.constant(1_u8);
            return self.binary(Binary::LogicalXor, x, truth);
        }
        assert!(
            x.element.is_float() || matches!(op, Abs | Neg | Sign | Relu),
            "{op:?} needs floats"
        );
        let wide = x.element.computed_as();
        let operands = [self.cast(x, wide)];
        if matches!(op, IsNan | IsInfinite) {
            return self.compute(Operation::Unary(op, wide), &operands, Element::U8);
        }
        let result = self.compute(Operation::Unary(op, wide), &operands, wide);
        self.cast(result, x.element)
    }

    /// Applies `op` to `a` and `b`.
    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        use Binary::*;
        assert_eq!(a.element, b.element, "{op:?} needs one type");
        if matches!(op, LogicalAnd | LogicalOr | LogicalXor) {
            assert_eq!(a.element, Element::U8, "{op:?} needs truth values");
            return self.compute(Operation::Logical(op), &[a, b], Element::U8);
        }
        let wide = a.element.computed_as();
        let operands = [self.cast(a, wide), self.cast(b, wide)];
        if matches!(
            op,
            Equal | NotEqual | Greater | GreaterOrEqual | Lesser | LesserOrEqual
        ) {
            return self.compute(Operation::Compare(op, wide), &operands, Element::U8);
        }
        let commutes = matches!(op, Add | Mul);
        let (operation, operands) = self
            .joined(op, operands)
            .or_else(|| {
                self.joined(op, [operands[1], operands[0]])
                    .filter(|_| commutes)
            })
            .unwrap_or((Operation::Binary(op, wide), operands.to_vec()));
        let result = self.compute(operation, &operands, wide);
        self.cast(result, a.element)
    }

    /// One instruction for `op` and what makes its first operand, which saves a pass over a block.
    fn joined(&self, op: Binary, [first, last]: [Value; 2]) -> Option<(Operation, Vec<Value>)> {
        use {Binary::*, Element::F32};
        let (operation, operands) = match (self.parts(first)?, op) {
            (
                (Operation::Binary(inner @ (Add | Sub | Mul), F32), operands),
                Add | Sub | Mul | Div,
            ) => (Operation::Pair(inner, op), operands),
            ((Operation::Unary(Unary::RoundEven, F32), &[quotient]), Add) => {
                match self.parts(quotient)? {
                    (Operation::Binary(Div, F32), operands) => (Operation::Level(F32), operands),
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some((operation, [operands, &[last]].concat()))
    }

    fn parts(&self, value: Value) -> Option<(Operation, &[Value])> {
        match &self.nodes[value.node] {
            Node::Compute(operation, operands) => Some((*operation, operands)),
            Node::Load(..) => None,
        }
    }

    /// `yes` where `condition` is not zero, else `no`, bit for bit.
    pub fn select(&mut self, condition: Value, yes: Value, no: Value) -> Value {
        assert_eq!((condition.element, yes.element), (Element::U8, no.element));
        self.compute(
            Operation::Select(yes.element),
            &[condition, yes, no],
            yes.element,
        )
    }

    fn compute(&mut self, operation: Operation, operands: &[Value], element: Element) -> Value {
        self.add(Node::Compute(operation, operands.to_vec()), element)
    }

    /// Adds `node`, unless a recent one is the same.
    fn add(&mut self, node: Node, element: Element) -> Value {
        assert!(element.bits() >= 8, "a chain cannot address nibbles");
        let recent = self.nodes.len().saturating_sub(64)..self.nodes.len();
        let same = recent.into_iter().find(|&index| self.nodes[index] == node);
        let node = same.unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        });
        Value { node, element }
    }

    /// The chain that writes each of `outputs`, row-major. Values that none needs are left out.
    ///
    /// # Panics
    /// If there are more than [`Chain::MAX_OUTPUTS`].
    pub fn finish(self, outputs: &[Value]) -> Chain {
        assert!(outputs.len() <= MAX_OUTPUTS);
        let last_uses = self.last_uses(outputs);
        let mut places = vec![Place::Register(0); self.nodes.len()];
        let (mut loads, mut instructions, mut registers) =
            (Vec::new(), Vec::new(), Registers::default());
        for (index, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|(index, _)| last_uses[*index].is_some())
        {
            match node {
                Node::Load(origin, element, view) => {
                    places[index] = Place::Load(loads.len());
                    loads.push(Load::new(*origin, element.bytes(1), &self.shape, view));
                }
                Node::Compute(operation, operands) => {
                    let output = outputs.iter().position(|output| output.node == index);
                    places[index] =
                        output.map_or_else(|| Place::Register(registers.take()), Place::Output);
                    let operand_places = operands
                        .iter()
                        .map(|operand| (places[operand.node], operand.element));
                    instructions.push(Instruction::new(*operation, operand_places, places[index]));
                    for operand in operands
                        .iter()
                        .filter(|operand| last_uses[operand.node] == Some(index))
                    {
                        registers.release(places[operand.node]);
                    }
                }
            }
        }
        for (slot, &Value { node, element }) in outputs.iter().enumerate() {
            if places[node] != Place::Output(slot) {
                let copy = Operation::Cast(element, element);
                instructions.push(Instruction::new(
                    copy,
                    [(places[node], element)],
                    Place::Output(slot),
                ));
            }
        }
        let widths = outputs
            .iter()
            .map(|output| output.element.bytes(1))
            .collect();
        Chain::new(
            self.shape.iter().product(),
            loads,
            instructions,
            registers.count,
            widths,
        )
    }

    /// For each node that an output needs, the last node that reads it.
    fn last_uses(&self, outputs: &[Value]) -> Vec<Option<usize>> {
        let mut last_uses = vec![None; self.nodes.len()];
        outputs
            .iter()
            .for_each(|output| last_uses[output.node] = Some(usize::MAX));
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if let (Node::Compute(_, operands), Some(_)) = (node, last_uses[index]) {
                for operand in operands {
                    last_uses[operand.node].get_or_insert(index);
                }
            }
        }
        last_uses
    }
}

#[derive(Default)]
struct Registers {
    count: usize,
    free: Vec<usize>,
}

impl Registers {
    fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }

    fn release(&mut self, place: Place) {
        if let Place::Register(register) = place
            && !self.free.contains(&register)
        {
            self.free.push(register);
        }
    }
}
