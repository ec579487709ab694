//! The bounds of a graph's integers.

use milane_graph::ops::{Binary, Constant, Pad, PadMode, Reduction, Unary};
use milane_graph::{DataType, Graph, Node, Op, Value};

/// The least and the greatest value that an integer may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Range(pub f64, pub f64);

impl Range {
    const ZERO: Self = Self(0.0, 0.0);
    const ANY: Self = Self(f64::NEG_INFINITY, f64::INFINITY);

    pub fn of(dtype: DataType) -> Self {
        let range = dtype.integer_range();
        range.map_or(Self::ANY, |(least, most)| Self(least as f64, most as f64))
    }

    /// Whether float32 holds each value, and tells it from every other integer.
    pub fn is_small(self) -> bool {
        self.magnitude() < f64::from(1 << f32::MANTISSA_DIGITS)
    }

    pub fn is_zero(self) -> bool {
        self == Self::ZERO
    }

    pub fn fits(self, dtype: DataType) -> bool {
        self.with(Self::of(dtype)) == Self::of(dtype)
    }

    fn magnitude(self) -> f64 {
        self.0.abs().max(self.1.abs())
    }

    fn with(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    fn spanning(values: impl IntoIterator<Item = f64>) -> Self {
        let ranges = values.into_iter().map(|value| Self(value, value));
        ranges.reduce(Self::with).unwrap_or(Self::ZERO)
    }

    fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }

    fn times(self, other: Self) -> Self {
        Self::spanning([
            self.0 * other.0,
            self.0 * other.1,
            self.1 * other.0,
            self.1 * other.1,
        ])
    }

    /// The sums of up to `count` such values.
    fn summed(self, count: usize) -> Self {
        self.times(Self(0.0, count as f64))
    }
}

/// The range of each value of a graph.
pub(super) struct Ranges<'a> {
    graph: &'a Graph,
    ranges: Vec<Range>,
}

impl<'a> Ranges<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let ranges = vec![Range::ANY; graph.value_count()];
        let mut known = Self { graph, ranges };
        for node in graph.nodes() {
            let dtype = graph.ty(node.output()).dtype;
            if !dtype.is_float() {
                let range = Some(known.unwrapped(node)).filter(|range| range.fits(dtype));
                known.ranges[node.output().index()] = range.unwrap_or(Range::of(dtype));
            }
        }
        known
    }

    pub fn of(&self, value: Value) -> Range {
        self.ranges[value.index()]
    }

    /// The range of a node's integer result, before it wraps into its type.
    pub fn unwrapped(&self, node: &Node) -> Range {
        let (at, ty) = (
            |slot| self.of(node.input(slot)),
            |slot| self.graph.ty(node.input(slot)),
        );
        let whole = Range::of(self.graph.ty(node.output()).dtype);
        match &node.op {
            // Weights are not worth scanning.
            Op::Constant(Constant(data))
                if data.dtype().bits() > 8 || data.ty().count() <= 4096 =>
            {
                Range::spanning(data.numbers().map(|number| number.to_f64()))
            }
            Op::Lengths(lengths) => Range::spanning(
                lengths
                    .0
                    .iter()
                    .flat_map(|dim| <[i64; 2]>::from(dim.range()))
                    .map(|bound| bound as f64),
            ),
            Op::Unary(Unary::Identity) => at(0),
            Op::Unary(Unary::Abs) => Range(0.0, at(0).magnitude()),
            Op::Unary(Unary::Neg) => Range(-at(0).1, -at(0).0),
            Op::Unary(Unary::Relu) => Range(at(0).0.max(0.0), at(0).1.max(0.0)),
            Op::Unary(Unary::Sign) => Range(-1.0, 1.0),
            Op::Unary(_) => Range(0.0, 1.0),
            Op::Binary(op) => binary(*op, at(0), at(1)),
            Op::Clamp(op) => {
                let (least, most) = op.bounds(ty(0).dtype);
                Range::spanning(
                    [at(0).0, at(0).1].map(|end| end.clamp(least.to_f64(), most.to_f64())),
                )
            }
            Op::Cast(_) if !ty(0).dtype.is_float() => at(0),
            Op::Where(_) => at(1).with(at(2)),
            Op::ArgExtreme(op) => Range(0.0, ty(0).shape[op.axis].bound() as f64),
            Op::CumulativeSum(op) => at(0).summed(ty(0).shape[op.axis].bound()),
            Op::Reduce(op) => match op
                .axes
                .iter()
                .map(|&axis| ty(0).shape[axis].bound())
                .product()
            {
                0 => whole,
                count => reduced(op.kind, at(0), count),
            },
            Op::Concat(_) => node
                .inputs()
                .map(|value| self.of(value))
                .fold(at(0), Range::with),
            Op::Pad(Pad {
                mode: PadMode::Constant(value),
                ..
            }) => at(0).with(Range::spanning([value.cast(ty(0).dtype).to_f64()])),
            Op::Triangular(_) | Op::Pool2d(_) => at(0).with(Range::ZERO),
            Op::ScatterElements(op) if op.add => at(0).plus(at(2).summed(ty(2).count())),
            Op::ScatterNd(op) if op.add => at(0).plus(at(2).summed(ty(2).count())),
            Op::ScatterElements(_) | Op::ScatterNd(_) => at(0).with(at(2)),
            op if picks_from_first(op) => at(0),
            _ => whole,
        }
    }
}

/// Whether each element of the result is one of the first operand's.
pub(super) fn picks_from_first(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape(_)
            | Op::Expand(_)
            | Op::Transpose(_)
            | Op::Slice(_)
            | Op::Tile(_)
            | Op::Reverse(_)
            | Op::Pad(_)
            | Op::Gather(_)
            | Op::GatherElements(_)
            | Op::GatherNd(_)
    )
}

fn binary(op: Binary, x: Range, y: Range) -> Range {
    match op {
        Binary::Add => x.plus(y),
        Binary::Sub => x.plus(Range(-y.1, -y.0)),
        Binary::Mul => x.times(y),
        Binary::Div if y.0 >= 0.0 => x.with(Range::ZERO),
        Binary::Div => Range(-x.magnitude(), x.magnitude()),
        Binary::Max => Range(x.0.max(y.0), x.1.max(y.1)),
        Binary::Min => Range(x.0.min(y.0), x.1.min(y.1)),
        Binary::Prelu => x.with(x.times(y)),
        Binary::Pow => Range::ANY,
        _ => Range(0.0, 1.0),
    }
}

fn reduced(kind: Reduction, x: Range, count: usize) -> Range {
    match kind {
        Reduction::Max | Reduction::Min => x,
        Reduction::Sum => x.summed(count),
        Reduction::L1 => Range(0.0, x.magnitude()).summed(count),
        Reduction::SumSquare => Range(0.0, x.magnitude().powi(2)).summed(count),
        _ => {
            let most = x.magnitude().powf(count as f64);
            Range(if x.0 < 0.0 { -most } else { 0.0 }, most)
        }
    }
}
