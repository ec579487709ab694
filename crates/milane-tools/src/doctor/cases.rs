//! A small graph for each op, and for each form of one that Core ML is reported to get wrong.

use std::cell::RefCell;

use milane::ops::{
    Attention, AttentionMask, BatchNorm, Binary, Conv2d, ConvTranspose2d, CumulativeSum, Gemm,
    InstanceNorm, Interpolation, LayerNorm, Pad, PadMode, PoolOptions, Reduce, Reduction,
    Resample2d, Rounding, Sliding, Triangular, Unary,
};
use milane::{Array, Builder, DataType, Graph, Number, Operand, Result, Type};

type Make = dyn for<'b> Fn(&Data<'b>) -> Result<Operand<'b>>;

/// One op in one form. The op under test makes the result.
pub(super) struct Case {
    /// What sets it apart from the op's other cases, or nothing.
    pub form: &'static str,
    make: Box<Make>,
}

impl Case {
    fn new(
        form: &'static str,
        make: impl for<'b> Fn(&Data<'b>) -> Result<Operand<'b>> + 'static,
    ) -> Self {
        Self {
            form,
            make: Box::new(make),
        }
    }

    /// The graph with floats of `dtype`, and its inputs in order.
    pub fn build(&self, dtype: DataType) -> Result<(Graph, Vec<Array>)> {
        let builder = Builder::new();
        let data = Data {
            builder: &builder,
            dtype,
            inputs: RefCell::default(),
            random: fastrand::Rng::with_seed(0).into(),
        };
        let graph = builder.build([("y", (self.make)(&data)?)])?;
        Ok((graph, data.inputs.take()))
    }
}

/// Makes operands, and remembers the inputs' values.
struct Data<'b> {
    builder: &'b Builder,
    dtype: DataType,
    inputs: RefCell<Vec<Array>>,
    random: RefCell<fastrand::Rng>,
}

fn array(ty: Type, values: impl IntoIterator<Item = f64>) -> Result<Array> {
    let bytes: Vec<_> = values
        .into_iter()
        .flat_map(|value| Number::from(value).to_bytes(ty.dtype))
        .collect();
    Array::from_bytes(ty, bytes)
}

impl<'b> Data<'b> {
    /// Shuffled sixteenths from `least` up. float16 holds each, and 63 in a row are distinct.
    fn grid(&self, shape: &[usize], least: f64) -> Result<Array> {
        let (ty, mut steps) = (Type::new(self.dtype, shape), Vec::from_iter(0..63));
        self.random.borrow_mut().shuffle(&mut steps);
        let values = steps.into_iter().cycle().take(ty.count());
        array(ty, values.map(|step| least + f64::from(step) / 16.0))
    }

    fn input(&self, values: Array) -> Result<Operand<'b>> {
        let mut inputs = self.inputs.borrow_mut();
        let operand = self
            .builder
            .input(&format!("x{}", inputs.len()), values.ty().clone());
        inputs.push(values);
        operand
    }

    fn x(&self, shape: &[usize]) -> Result<Operand<'b>> {
        self.input(self.grid(shape, -2.0)?)
    }

    fn positive(&self, shape: &[usize]) -> Result<Operand<'b>> {
        self.input(self.grid(shape, 0.25)?)
    }

    fn weight(&self, shape: &[usize], least: f64) -> Result<Operand<'b>> {
        self.builder.constant(self.grid(shape, least)?)
    }

    fn list(&self, dtype: DataType, shape: &[usize], values: &[f64]) -> Result<Operand<'b>> {
        self.input(array(Type::new(dtype, shape), values.iter().copied())?)
    }

    fn floats(&self, values: &[f64]) -> Result<Operand<'b>> {
        self.list(self.dtype, &[values.len()], values)
    }

    fn indices(&self, shape: &[usize], values: &[f64]) -> Result<Operand<'b>> {
        self.list(DataType::I32, shape, values)
    }

    fn flags(&self, values: [f64; 4]) -> Result<Operand<'b>> {
        self.list(DataType::U8, &[4], &values)
    }

    fn zero_point(&self, shape: &[usize]) -> Result<Operand<'b>> {
        self.builder.constant(array(
            Type::new(DataType::I8, shape),
            vec![3.0; shape.iter().product()],
        )?)
    }
}

const MATRIX: &[usize] = &[7, 9];
const IMAGE: &[usize] = &[1, 4, 7, 9];
const SPECIAL: &[f64] = &[1.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
/// Uneven padding, and a stride.
const SLIDING: Sliding = Sliding {
    padding: [1, 0, 0, 1],
    strides: [2, 2],
    dilations: [1, 1],
};

/// Every case, always in the same order.
pub(super) fn all() -> Vec<Case> {
    [
        element_wise(),
        reductions(),
        movement(),
        indexing(),
        windows(),
        layers(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn element_wise() -> Vec<Case> {
    use {Binary::*, Unary::*};
    let (alpha, beta) = (0.25, 0.5);
    let anywhere = [
        Abs,
        Ceil,
        Cos,
        Erf,
        Exp,
        Floor,
        Identity,
        Neg,
        RoundEven,
        Sign,
        Sin,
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
    ];
    let pairs = [
        Add,
        Sub,
        Mul,
        Max,
        Min,
        Prelu,
        Equal,
        NotEqual,
        Greater,
        GreaterOrEqual,
        Lesser,
        LesserOrEqual,
    ];
    let mut cases = vec![
        Case::new("", |d| d.floats(&[-1.25, 0.0, 0.5, 1.0])?.tan()),
        Case::new("", |d| d.x(MATRIX)?.clamp(-0.5, 1.0)),
        Case::new("to int32", |d| d.x(MATRIX)?.cast(DataType::I32)),
        Case::new("from uint8", |d| {
            d.flags([0.0, 1.0, 128.0, 255.0])?.cast(d.dtype)
        }),
        Case::new("", |d| d.flags([0.0, 1.0, 2.0, 0.0])?.logical_not()),
        Case::new("", |d| {
            d.flags([0.0, 1.0, 2.0, 0.0])?
                .select(d.x(&[4])?, d.x(&[3, 4])?)
        }),
    ];
    cases.extend(anywhere.map(|op| Case::new("", move |d| d.x(MATRIX)?.apply(op, []))));
    cases.extend(
        [Log, Reciprocal, Sqrt].map(|op| Case::new("", move |d| d.positive(MATRIX)?.apply(op, []))),
    );
    cases.extend(
        [IsNan, IsInfinite].map(|op| Case::new("", move |d| d.floats(SPECIAL)?.apply(op, []))),
    );
    cases.extend(pairs.map(|op| Case::new("", move |d| d.x(MATRIX)?.apply(op, [d.x(&[9])?]))));
    cases.extend([Div, Pow].map(|op| {
        Case::new("", move |d| {
            d.positive(MATRIX)?.apply(op, [d.positive(&[9])?])
        })
    }));
    let logic = |op| {
        Case::new("", move |d| {
            d.flags([0.0, 0.0, 1.0, 7.0])?
                .apply(op, [d.flags([0.0, 1.0, 0.0, 1.0])?])
        })
    };
    cases.extend([LogicalAnd, LogicalOr, LogicalXor].map(logic));
    cases
}

fn reductions() -> Vec<Case> {
    use Reduction::*;
    let reduce = |kind| {
        Case::new("", move |d| {
            d.positive(&[3, 4, 5])?.apply(
                Reduce {
                    kind,
                    axes: vec![1],
                    keep_dimensions: false,
                },
                [],
            )
        })
    };
    let mut cases = vec![
        Case::new("", |d| d.x(MATRIX)?.arg_max(1, false, DataType::I32)),
        Case::new("", |d| d.x(MATRIX)?.arg_min(0, true, DataType::I32)),
        Case::new("", |d| d.x(MATRIX)?.softmax(1)),
        Case::new("", |d| {
            d.x(MATRIX)?.cumulative_sum(CumulativeSum::default())
        }),
        Case::new("exclusive, reversed", |d| {
            d.x(MATRIX)?.cumulative_sum(CumulativeSum {
                axis: 1,
                exclusive: true,
                reversed: true,
            })
        }),
    ];
    cases.extend(
        [
            L1, L2, LogSum, LogSumExp, Max, Mean, Min, Product, Sum, SumSquare,
        ]
        .map(reduce),
    );
    cases
}

fn movement() -> Vec<Case> {
    let pad = |form, mode| {
        let widths = |sizes: [usize; 3]| sizes.map(Into::into).to_vec();
        Case::new(form, move |d| {
            d.x(&[3, 4, 5])?.pad(Pad {
                beginning: widths([1, 2, 0]),
                ending: widths([1, 0, 3]),
                mode,
            })
        })
    };
    vec![
        Case::new("", |d| d.x(MATRIX)?.reshape([3, 21])),
        Case::new("", |d| d.x(&[7, 1])?.expand([2, 7, 9])),
        Case::new("", |d| d.x(IMAGE)?.transpose([0, 2, 3, 1])),
        Case::new("rank 6", |d| {
            d.x(&[2, 3, 2, 3, 2, 3])?.transpose([5, 3, 1, 4, 2, 0])
        }),
        Case::new("", |d| d.x(MATRIX)?.slice_strided([1, 2], [5, 7], [2, 3])),
        Case::new("", |d| d.builder.concat([d.x(MATRIX)?, d.x(&[7, 2])?], 1)),
        Case::new("", |d| d.x(MATRIX)?.tile([2, 3])),
        Case::new("", |d| d.x(MATRIX)?.reverse([1])),
        Case::new("", |d| {
            d.x(MATRIX)?.triangular(Triangular {
                upper: true,
                diagonal: 1,
            })
        }),
        pad("constant", PadMode::Constant(1.5.into())),
        pad("edge", PadMode::Edge),
        pad("reflection", PadMode::Reflection),
    ]
}

fn indexing() -> Vec<Case> {
    vec![
        Case::new("out of range", |d| {
            d.x(MATRIX)?
                .gather(d.indices(&[4], &[2.0, -1.0, 70.0, -70.0])?, 0)
        }),
        Case::new("scalar index", |d| {
            d.x(MATRIX)?.gather(d.indices(&[], &[3.0])?, 1)
        }),
        Case::new("", |d| {
            d.x(&[5, 2])?
                .gather_elements(d.indices(&[2, 2], &[4.0, 0.0, -2.0, 1.0])?, 0)
        }),
        Case::new("", |d| {
            d.x(&[3, 4, 5])?
                .gather_nd(d.indices(&[2, 2], &[2.0, 0.0, -1.0, 3.0])?)
        }),
        Case::new("", |d| {
            d.x(&[5, 2])?.scatter_elements(
                d.indices(&[2, 2], &[4.0, 0.0, -2.0, 1.0])?,
                d.x(&[2, 2])?,
                0,
            )
        }),
        Case::new("", |d| {
            d.x(MATRIX)?
                .scatter_nd(d.indices(&[2, 1], &[5.0, -7.0])?, d.x(&[2, 9])?)
        }),
    ]
}

fn windows() -> Vec<Case> {
    let pool = || PoolOptions {
        window: Some([3, 3]),
        sliding: SLIDING,
        ..PoolOptions::default()
    };
    let conv = || Conv2d {
        sliding: SLIDING,
        groups: 2,
        ..Conv2d::default()
    };
    let resample = |form, mode| {
        Case::new(form, move |d| {
            d.x(IMAGE)?.resample2d(Resample2d {
                mode,
                scales: [2.0, 3.0],
                ..Resample2d::default()
            })
        })
    };
    vec![
        Case::new("", move |d| {
            d.x(IMAGE)?.conv2d(
                d.weight(&[6, 2, 3, 3], -2.0)?,
                Some(d.weight(&[6], -2.0)?),
                conv(),
            )
        }),
        Case::new("filter and bias as inputs", move |d| {
            d.x(IMAGE)?
                .conv2d(d.x(&[6, 2, 3, 3])?, Some(d.x(&[6])?), conv())
        }),
        Case::new("", |d| {
            let options = ConvTranspose2d {
                sliding: SLIDING,
                output_padding: [1, 0],
                ..ConvTranspose2d::default()
            };
            d.x(IMAGE)?
                .conv_transpose2d(d.weight(&[4, 2, 3, 3], -2.0)?, Some(d.x(&[2])?), options)
        }),
        Case::new("", move |d| d.x(IMAGE)?.average_pool2d(pool())),
        Case::new("", move |d| d.x(IMAGE)?.l2_pool2d(pool())),
        Case::new("", move |d| d.x(IMAGE)?.max_pool2d(pool())),
        Case::new("rounded up", move |d| {
            d.x(IMAGE)?.average_pool2d(PoolOptions {
                rounding: Rounding::Ceil,
                ..pool()
            })
        }),
        Case::new("dilated", move |d| {
            d.x(IMAGE)?.max_pool2d(PoolOptions {
                sliding: Sliding {
                    dilations: [2, 2],
                    ..SLIDING
                },
                ..pool()
            })
        }),
        resample("nearest", Interpolation::NearestNeighbor),
        resample("linear", Interpolation::Linear),
    ]
}

fn layers() -> Vec<Case> {
    vec![
        Case::new("", |d| d.x(&[2, 7, 9])?.matmul(d.x(&[9, 5])?)),
        Case::new("constant weight", |d| {
            d.x(&[64, 256])?
                .matmul_transposed(d.weight(&[128, 256], -2.0)?)
        }),
        Case::new("", |d| {
            d.x(MATRIX)?.gemm(
                d.x(&[5, 9])?,
                Some(d.x(&[5])?),
                Gemm {
                    alpha: 0.5,
                    beta: 2.0,
                    transpose_a: false,
                    transpose_b: true,
                },
            )
        }),
        Case::new("", |d| {
            let [mean, variance, scale, bias] =
                [-2.0, 0.25, -2.0, -2.0].map(|least| d.weight(&[4], least));
            d.x(IMAGE)?.batch_normalization(
                mean?,
                variance?,
                Some(scale?),
                Some(bias?),
                BatchNorm::default(),
            )
        }),
        Case::new("", |d| {
            d.x(IMAGE)?.instance_normalization(
                Some(d.weight(&[4], -2.0)?),
                None,
                InstanceNorm::default(),
            )
        }),
        Case::new("", |d| {
            d.x(MATRIX)?.layer_normalization(
                Some(d.weight(&[9], -2.0)?),
                None,
                LayerNorm::default(),
            )
        }),
        Case::new("", |d| d.x(MATRIX)?.rms_norm(d.x(&[9])?, 1e-3)),
        Case::new("", |d| d.x(MATRIX)?.swiglu(d.x(MATRIX)?)),
        Case::new("", |d| {
            let (keys, values) = (d.x(&[1, 5, 2, 8])?, d.x(&[1, 5, 2, 8])?);
            d.x(&[1, 5, 4, 8])?.attention(
                keys,
                values,
                AttentionMask::default(),
                Attention {
                    scale: 0.25,
                    causal: true,
                },
            )
        }),
        Case::new("", |d| {
            let x = d.floats(&[-1.9, -0.3, 0.2, 1.1, 90.0])?;
            x.quantize_linear(x.scalar(0.25)?.reshape([1])?, d.zero_point(&[1])?)
        }),
        Case::new("", |d| {
            d.list(DataType::I8, &[2, 2], &[-128.0, -1.0, 3.0, 127.0])?
                .dequantize_linear(d.weight(&[2, 1], 0.25)?, d.zero_point(&[2, 1])?)
        }),
    ]
}
