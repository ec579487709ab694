//! The general ops at random: ranks up to 8, scalars, empty tensors, constants and 8-bit integers.

use milane_graph::ops::*;
use milane_graph::{DataType, Result};

use super::{Then, check_cases};

#[test]
fn unary_ops() {
    use Unary::*;
    let (alpha, beta) = (0.3, 0.6);
    let ops = [
        Abs,
        Ceil,
        Cos,
        Erf,
        Exp,
        Floor,
        Identity,
        Log,
        Neg,
        Reciprocal,
        RoundEven,
        Sign,
        Sin,
        Sqrt,
        Tan,
        Gelu,
        HardSwish,
        Relu,
        Sigmoid,
        Softplus,
        Softsign,
        Tanh,
        Silu,
        Elu { alpha },
        LeakyRelu { alpha },
        HardSigmoid { alpha, beta },
        Linear { alpha, beta },
        IsNan,
        IsInfinite,
    ];
    check_cases(200, |c| c.floats(&c.shape(0))?.then(c.pick(&ops), []));
    check_cases(20, |c| {
        c.tensor(DataType::I8, &c.shape(0))?
            .then(c.pick(&[Abs, Neg, Relu, Sign]), [])
    });
    check_cases(10, |c| c.tensor(DataType::U8, &c.shape(0))?.logical_not());
}

#[test]
fn clamps_and_casts() {
    let bounds = [
        f64::NEG_INFINITY,
        -1.0,
        0.5,
        0.5,
        100.0,
        f64::INFINITY,
        f64::NAN,
    ];
    check_cases(60, |c| {
        c.tensor(c.number_type(), &c.shape(0))?
            .clamp(c.pick(&bounds), c.pick(&bounds))
    });
    use DataType::*;
    check_cases(60, |c| {
        c.tensor(c.number_type(), &c.shape(0))?
            .cast(c.pick(&[F32, F16, I32, I8, U8]))
    });
}

#[test]
fn binary_ops_and_where_broadcast_in_any_rank() {
    use Binary::*;
    let ops = [
        Add,
        Sub,
        Mul,
        Div,
        Max,
        Min,
        Prelu,
        Equal,
        NotEqual,
        Greater,
        GreaterOrEqual,
        Lesser,
        LesserOrEqual,
        LogicalAnd,
        LogicalOr,
        LogicalXor,
    ];
    check_cases(250, |c| {
        let (shape, dtype) = (c.shape(0), c.number_type());
        c.tensor(dtype, &c.within(&shape))?
            .then(c.pick(&ops), [c.tensor(dtype, &c.within(&shape))?])
    });
    check_cases(10, |c| {
        c.floats(&[4, 3])?
            .pow(c.drawn(c.float, &[3], |unit| (unit * 3.0).round())?)
    });
    check_cases(60, |c| {
        let (shape, dtype) = (c.shape(0), c.number_type());
        let [a, b] = [(); 2].map(|()| c.tensor(dtype, &c.within(&shape)));
        c.tensor(DataType::U8, &c.within(&shape))?.select(a?, b?)
    });
}

#[test]
fn reductions_and_scans() {
    use Reduction::*;
    check_cases(250, |c| {
        let shape = c.shape(0);
        let kind = c.pick(&[
            L1, L2, LogSum, LogSumExp, Max, Mean, Min, Product, Sum, SumSquare,
        ]);
        let op = Reduce {
            kind,
            axes: c.some_axes(shape.len()),
            keep_dimensions: c.flip(),
        };
        let x = match kind {
            Max | Min if c.least > 0 => c.tensor(c.number_type(), &shape),
            _ => c.drawn(c.float, &shape, |unit| 1.0 + unit / 8.0),
        };
        x?.then(op, [])
    });
    check_cases(100, |c| {
        let shape = c.shape(1);
        let (x, axis) = (c.tensor(c.number_type(), &shape)?, c.below(shape.len()));
        match c.below(4) {
            0 => x.arg_max(axis, c.flip(), DataType::I64),
            1 => x.arg_min(axis, c.flip(), DataType::I32),
            2 => x.softmax(axis),
            _ => x.cumulative_sum(CumulativeSum {
                axis,
                exclusive: c.flip(),
                reversed: c.flip(),
            }),
        }
    });
}

#[test]
fn movements() {
    check_cases(400, |c| {
        let shape = c.shape(0);
        let (x, rank) = (c.tensor(c.number_type(), &shape)?, shape.len());
        let each = |draw: &dyn Fn(usize) -> usize| {
            shape.iter().map(|&length| draw(length)).collect::<Vec<_>>()
        };
        match c.below(6) {
            0 => x.transpose(c.order(rank)),
            1 => x.reverse(c.some_axes(rank)),
            2 => x.tile(each(&|_| c.pick(&[1, 1, 1, 2]))),
            3 => c.tensor(x.dtype(), &c.within(&shape))?.expand(&shape),
            4 => x.triangular(Triangular {
                upper: c.flip(),
                diagonal: c.pick(&[i32::MIN, -1, 0, 1, i32::MAX]),
            }),
            _ => {
                let starts = each(&|length| c.below(length.max(1)));
                let sizes = shape
                    .iter()
                    .zip(&starts)
                    .map(|(length, start)| length - start);
                x.slice_strided(&starts, sizes, each(&|_| 1 + c.below(2)))
            }
        }
    });
    check_cases(60, |c| {
        let (mut shape, dtype) = (c.shape(1), c.number_type());
        let axis = c.below(shape.len());
        let pieces = (0..1 + c.below(3)).map(|_| {
            shape[axis] = c.below(3);
            c.tensor(dtype, &shape)
        });
        c.builder.concat(pieces.collect::<Result<Vec<_>>>()?, axis)
    });
}

#[test]
fn padding_in_every_mode_and_rank() {
    check_cases(200, |c| {
        let shape = c.shape(0);
        let mode = c.pick(&[
            PadMode::Constant(7.5.into()),
            PadMode::Edge,
            PadMode::Reflection,
        ]);
        let (first, most) = (c.below(shape.len() + 1), c.pick(&[2, 2, 5]));
        let width = |axis: usize| match mode {
            _ if axis < first || axis > first + 2 => 0,
            PadMode::Reflection => c.below(shape[axis].max(1)),
            _ => c.below(most),
        };
        let [beginning, ending] =
            [(); 2].map(|()| (0..shape.len()).map(|axis| width(axis).into()).collect());
        c.tensor(c.number_type(), &shape)?.pad(Pad {
            beginning,
            ending,
            mode,
        })
    });
}

#[test]
fn gathers_clamp_their_indices() {
    check_cases(250, |c| {
        let shape = c.shape(1);
        let (x, axis) = (c.tensor(c.number_type(), &shape)?, c.below(shape.len()));
        let mut given: Vec<_> = (0..c.below(3)).map(|_| c.length()).collect();
        match c.below(3) {
            0 => x.gather(c.indices(&given)?, axis),
            1 => {
                given.push(c.below(shape.len() + 1));
                x.gather_nd(c.indices(&given)?)
            }
            _ => {
                given = shape;
                given[axis] = c.length();
                x.gather_elements(c.indices(&given)?, axis)
            }
        }
    });
}

#[test]
fn scatters_clamp_their_indices() {
    check_cases(200, |c| {
        let (shape, add) = (c.shape(1), c.flip());
        let dtype = if add { c.float } else { c.number_type() };
        // Which of two updates to one place wins is not defined.
        let count = if add { c.length() } else { 1 };
        let (x, axis) = (c.tensor(dtype, &shape)?, c.below(shape.len()));
        if c.flip() {
            let mut given = shape;
            given[axis] = count;
            return x.then(
                ScatterElements { axis, add },
                [c.indices(&given)?, c.tensor(dtype, &given)?],
            );
        }
        let depth = c.below(shape.len() + 1);
        let updates = c.tensor(dtype, &[&[count], &shape[depth..]].concat())?;
        x.then(ScatterNd { add }, [c.indices(&[count, depth])?, updates])
    });
}
