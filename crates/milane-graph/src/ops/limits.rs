//! The data types and ranks that each operand may have.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Serialize;

use super::rules::*;
use super::{Binary, ImageLayout, Reduction, Unary};
use crate::{DataType, MAX_ELEMENTS, MAX_RANK};

/// WebNN's `MLOpSupportLimits`, whose JSON it serializes to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SupportLimits {
    /// The layout in which images need no rearranging.
    pub preferred_input_layout: ImageLayout,
    /// The most bytes of any tensor. Each also has at most [`MAX_ELEMENTS`] elements.
    pub max_tensor_byte_length: u64,
    /// For a graph's inputs.
    pub input: TensorLimits,
    /// For its constants.
    pub constant: TensorLimits,
    /// For its outputs.
    pub output: TensorLimits,
    /// For each operator, its operands and results, by their names in WebNN.
    #[serde(flatten)]
    pub ops: BTreeMap<&'static str, BTreeMap<&'static str, TensorLimits>>,
}

/// WebNN's `MLTensorLimits`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TensorLimits {
    /// The element types.
    pub data_types: &'static [DataType],
    /// The numbers of axes.
    pub rank_range: RankRange,
}

/// WebNN's `MLRankRange`. Both ends belong to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs)]
pub struct RankRange {
    pub min: usize,
    pub max: usize,
}

const ANY: RangeInclusive<usize> = 0..=MAX_RANK;
const AXES: RangeInclusive<usize> = 1..=MAX_RANK;
const MATRICES: RangeInclusive<usize> = 2..=MAX_RANK;

/// Some operators' names, some of their operands' names, and what each of those may be.
type Row = (
    &'static str,
    &'static str,
    &'static [DataType],
    RangeInclusive<usize>,
);

#[rustfmt::skip]
const ROWS: &[Row] = &[
    ("argMax argMin", "input", NUMBERS, AXES),
    ("argMax argMin", "output", &[I32, I64], ANY),
    ("averagePool2d l2Pool2d instanceNormalization", "input output", FLOATS, 4..=4),
    ("maxPool2d", "input output", NUMBERS, 4..=4),
    ("resample2d", "input output", &[F32, F16, U8, I8], 4..=4),
    ("batchNormalization softmax", "input output", FLOATS, AXES),
    ("batchNormalization", "mean variance", FLOATS, 1..=1),
    ("batchNormalization instanceNormalization", "scale bias", FLOATS, 1..=1),
    ("layerNormalization", "input scale bias output", FLOATS, ANY),
    ("cast expand reverse slice tile transpose", "input output", WHOLE_BYTES, ANY),
    ("reshape", "input output", &DataType::ALL, ANY),
    ("clamp pad", "input output", NUMBERS, ANY),
    ("concat", "inputs output", WHOLE_BYTES, AXES),
    ("split", "input outputs", WHOLE_BYTES, AXES),
    ("conv2d convTranspose2d", "input filter output", FLOATS, 4..=4),
    ("conv2d convTranspose2d", "bias", FLOATS, 1..=1),
    ("cumulativeSum", "input output", SUMMABLE, AXES),
    ("dequantizeLinear", "input zeroPoint", QUANTIZED, ANY),
    ("dequantizeLinear", "scale output", FLOATS, ANY),
    ("quantizeLinear", "input scale", FLOATS, ANY),
    ("quantizeLinear", "zeroPoint output", QUANTIZED, ANY),
    ("gather gatherElements gatherND", "input", WHOLE_BYTES, AXES),
    ("gather gatherND", "output", WHOLE_BYTES, ANY),
    ("gatherElements", "output", WHOLE_BYTES, AXES),
    ("gather", "indices", INDICES, ANY),
    ("gatherElements gatherND scatterElements scatterND", "indices", INDICES, AXES),
    ("scatterElements scatterND", "input output", NUMBERS, AXES),
    ("scatterElements", "updates", NUMBERS, AXES),
    ("scatterND", "updates", NUMBERS, ANY),
    ("gemm", "a b output", FLOATS, 2..=2),
    ("gemm", "c", FLOATS, 0..=2),
    ("matmul", "a b output", FLOATS, MATRICES),
    ("gru lstm", "input weight recurrentWeight initialHiddenState output0", FLOATS, 3..=3),
    ("gru lstm", "bias recurrentBias", FLOATS, 2..=2),
    ("gru", "output1", FLOATS, 4..=4),
    ("lstm", "initialCellState output1", FLOATS, 3..=3),
    ("lstm", "peepholeWeight", FLOATS, 2..=2),
    ("lstm", "output2", FLOATS, 4..=4),
    ("gruCell lstmCell", "input weight recurrentWeight hiddenState", FLOATS, 2..=2),
    ("gruCell lstmCell", "bias recurrentBias", FLOATS, 1..=1),
    ("gruCell", "output", FLOATS, 2..=2),
    ("lstmCell", "cellState output0 output1", FLOATS, 2..=2),
    ("lstmCell", "peepholeWeight", FLOATS, 1..=1),
    ("triangular", "input output", NUMBERS, MATRICES),
    ("where", "condition", &[U8], ANY),
    ("where", "trueValue falseValue output", NUMBERS, ANY),
];

/// The rows of the ops whose own definitions list their types.
fn elementwise_rows() -> impl Iterator<Item = Row> {
    let unary = Unary::ALL
        .iter()
        .filter(|op| **op != Unary::Silu)
        .map(|op| {
            let ((name, dtypes, _), is_logical) =
                (op.signature(), op.is_test() || *op == Unary::LogicalNot);
            (
                name,
                if is_logical { "a" } else { "input" },
                dtypes,
                is_logical,
            )
        });
    let binary = Binary::ALL.iter().map(|op| {
        let (name, dtypes) = op.signature();
        (
            name,
            if *op == Binary::Prelu {
                "input slope"
            } else {
                "a b"
            },
            dtypes,
            op.is_predicate(),
        )
    });
    let reductions = Reduction::ALL
        .iter()
        .map(|op| (op.signature().0, "input", op.signature().1, false));
    unary
        .chain(binary)
        .chain(reductions)
        .flat_map(|(name, operands, dtypes, is_logical)| {
            [
                (name, operands, dtypes, ANY),
                (name, "output", if is_logical { &[U8] } else { dtypes }, ANY),
            ]
        })
}

impl TensorLimits {
    fn new(data_types: &'static [DataType], ranks: RangeInclusive<usize>) -> Self {
        let (min, max) = ranks.into_inner();
        Self {
            data_types,
            rank_range: RankRange { min, max },
        }
    }
}

impl SupportLimits {
    /// All that a [`Builder`](crate::Builder) accepts.
    pub fn of_builder(preferred_input_layout: ImageLayout) -> Self {
        let mut ops = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (names, operands, dtypes, ranks) in ROWS.iter().cloned().chain(elementwise_rows()) {
            let limits = TensorLimits::new(dtypes, ranks);
            for name in names.split(' ') {
                ops.entry(name)
                    .or_default()
                    .extend(operands.split(' ').map(|operand| (operand, limits)));
            }
        }
        let any = TensorLimits::new(&DataType::ALL, ANY);
        Self {
            preferred_input_layout,
            max_tensor_byte_length: 8 * MAX_ELEMENTS as u64,
            input: any,
            constant: any,
            output: any,
            ops,
        }
    }
}
