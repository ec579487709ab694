//! One method for each op that computes. Those that would change nothing return their operand.

use super::Builder;
use crate::infer::broadcast;
use crate::{
    ArgReduce, Binary, Bounded, DType, GeluMode, Guarded, Op, PadType, Pool, Reduce, Result,
    Sloped, Tensor, Unary, Var,
};

/// A value, or a number that takes the other operand's element type.
#[derive(Debug, Clone, Copy)]
pub enum Operand {
    /// A value of the function.
    Var(Var),
    /// A scalar constant.
    Number(f64),
}

impl From<Var> for Operand {
    fn from(var: Var) -> Self {
        Self::Var(var)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<f32> for Operand {
    fn from(number: f32) -> Self {
        Self::Number(number.into())
    }
}

/// How a window slides over the last two axes of an NCHW tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// Steps along height and width.
    pub strides: [usize; 2],
    /// Top, bottom, left, right.
    pub pad: [usize; 4],
    /// Distances between taps. Pools have none.
    pub dilations: [usize; 2],
    /// Channel groups. Pools have none.
    pub groups: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            strides: [1; 2],
            pad: [0; 4],
            dilations: [1; 2],
            groups: 1,
        }
    }
}

impl Window {
    fn pad_type(&self) -> PadType {
        if self.pad == [0; 4] {
            PadType::Valid
        } else {
            PadType::Custom
        }
    }
}

/// Saturates, so that type inference refuses what does not fit.
pub(super) fn int(value: usize) -> i32 {
    value.try_into().unwrap_or(i32::MAX)
}

pub(super) fn ints(values: &[usize]) -> Vec<i32> {
    values.iter().map(|&value| int(value)).collect()
}

macro_rules! shorthands {
    (unary: $($unary:ident $unary_kind:ident),+; binary: $($binary:ident $binary_kind:ident),+) => {
        $(
            #[doc = concat!("[`Unary::", stringify!($unary_kind), "`] of `x`.")]
            pub fn $unary(&mut self, x: Var) -> Result<Var> {
                self.unary(Unary::$unary_kind, x)
            }
        )+
        $(
            #[doc = concat!("[`Binary::", stringify!($binary_kind), "`] of `x` and `y`.")]
            pub fn $binary(&mut self, x: Var, y: impl Into<Operand>) -> Result<Var> {
                self.binary(Binary::$binary_kind, x, y)
            }
        )+
    };
}

/// Element-wise ops.
impl Builder {
    shorthands! {
        unary: abs Abs, exp Exp, relu Relu, sigmoid Sigmoid, sqrt Sqrt, tanh Tanh;
        binary: add Add, sub Sub, mul Mul, div Div, pow Pow, maximum Maximum, minimum Minimum
    }

    fn operand(&mut self, operand: Operand, dtype: DType) -> Var {
        match operand {
            Operand::Var(var) => var,
            Operand::Number(number) => self.scalar(dtype, number),
        }
    }

    pub(super) fn like(&self, x: Var, number: f64) -> Tensor {
        Tensor::scalar(self.dtype(x), number)
    }

    /// An op on one tensor.
    pub fn unary(&mut self, kind: Unary, x: Var) -> Result<Var> {
        self.push(Op::Unary { kind, x })
    }

    /// `inverse`, `log` or `rsqrt` of `x + epsilon`.
    pub fn guarded(&mut self, kind: Guarded, x: Var, epsilon: f64) -> Result<Var> {
        self.push(Op::Guarded {
            kind,
            x,
            epsilon: self.like(x, epsilon),
        })
    }

    /// `elu` or `leaky_relu`.
    pub fn sloped(&mut self, kind: Sloped, x: Var, alpha: f64) -> Result<Var> {
        self.push(Op::Sloped {
            kind,
            x,
            alpha: self.like(x, alpha),
        })
    }

    /// `clip` to `[alpha, beta]`, or `sigmoid_hard`: `alpha * x + beta` clipped to `[0, 1]`.
    pub fn bounded(&mut self, kind: Bounded, x: Var, alpha: f64, beta: f64) -> Result<Var> {
        self.push(Op::Bounded {
            kind,
            x,
            alpha: self.like(x, alpha),
            beta: self.like(x, beta),
        })
    }

    /// The exact GELU.
    pub fn gelu(&mut self, x: Var) -> Result<Var> {
        self.push(Op::Gelu {
            x,
            mode: GeluMode::Exact,
        })
    }

    /// An op on two tensors, which broadcast. Comparisons give bool.
    pub fn binary(&mut self, kind: Binary, x: Var, y: impl Into<Operand>) -> Result<Var> {
        let y = self.operand(y.into(), self.dtype(x));
        self.push(Op::Binary { kind, x, y })
    }

    /// `a` where the bool `cond` holds, else `b`. MIL does not broadcast to the condition, so `a`
    /// is tiled if need be.
    pub fn select(&mut self, cond: Var, a: Var, b: impl Into<Operand>) -> Result<Var> {
        let b = self.operand(b.into(), self.dtype(a));
        let choices = broadcast(self.shape(a), self.shape(b))?;
        let result = broadcast(&choices, self.shape(cond))?;
        if result == choices {
            return self.push(Op::Select { cond, a, b });
        }
        let own = [&vec![1; result.len() - self.ty(a).rank()], self.shape(a)].concat();
        let reps: Vec<_> = result
            .iter()
            .zip(&own)
            .map(|(all, own)| all / own)
            .collect();
        let a = self.reshape(a, &own)?;
        let a = self.tile(a, &reps)?;
        self.push(Op::Select { cond, a, b })
    }

    /// Converts the elements.
    pub fn cast(&mut self, x: Var, dtype: DType) -> Result<Var> {
        if self.dtype(x) == dtype {
            return Ok(x);
        }
        self.push(Op::Cast { x, dtype })
    }
}

/// Ops along axes, products and windows.
impl Builder {
    /// Reduces over `axes`.
    pub fn reduce(&mut self, kind: Reduce, x: Var, axes: &[usize], keep_dims: bool) -> Result<Var> {
        self.push(Op::Reduce {
            kind,
            x,
            axes: ints(axes),
            keep_dims,
        })
    }

    /// The int32 position of the extreme value along `axis`.
    pub fn arg_reduce(
        &mut self,
        kind: ArgReduce,
        x: Var,
        axis: usize,
        keep_dims: bool,
    ) -> Result<Var> {
        self.push(Op::ArgReduce {
            kind,
            x,
            axis: int(axis),
            keep_dims,
            output_dtype: DType::I32,
        })
    }

    /// Softmax along `axis`.
    pub fn softmax(&mut self, x: Var, axis: usize) -> Result<Var> {
        self.push(Op::Softmax { x, axis: int(axis) })
    }

    /// Running sums along `axis`.
    pub fn cumsum(&mut self, x: Var, axis: usize, exclusive: bool, reverse: bool) -> Result<Var> {
        self.push(Op::CumSum {
            x,
            axis: int(axis),
            exclusive,
            reverse,
        })
    }

    /// The product of the last two axes; the others broadcast.
    pub fn matmul(&mut self, x: Var, y: Var, transpose_x: bool, transpose_y: bool) -> Result<Var> {
        self.push(Op::MatMul {
            x,
            y,
            transpose_x,
            transpose_y,
        })
    }

    /// Convolves `x[N, I, H, W]` with `weight[O, I / groups, KH, KW]`.
    pub fn conv(&mut self, x: Var, weight: Var, bias: Option<Var>, window: Window) -> Result<Var> {
        let (strides, pad, dilations) = (
            ints(&window.strides),
            ints(&window.pad),
            ints(&window.dilations),
        );
        let (pad_type, groups) = (window.pad_type(), int(window.groups));
        self.push(Op::Conv {
            x,
            weight,
            bias,
            strides,
            pad_type,
            pad,
            dilations,
            groups,
        })
    }

    /// The transposed convolution with `weight[I, O / groups, KH, KW]`.
    pub fn conv_transpose(&mut self, x: Var, weight: Var, window: Window) -> Result<Var> {
        let (strides, pad, dilations) = (
            ints(&window.strides),
            ints(&window.pad),
            ints(&window.dilations),
        );
        let (pad_type, groups) = (window.pad_type(), int(window.groups));
        self.push(Op::ConvTranspose {
            x,
            weight,
            bias: None,
            strides,
            pad_type,
            pad,
            dilations,
            groups,
        })
    }

    /// Pools `x[N, C, H, W]`, rounding the output's size down. An average leaves padding out.
    pub fn pool(&mut self, kind: Pool, x: Var, kernel: [usize; 2], window: Window) -> Result<Var> {
        self.push(Op::Pool {
            kind,
            x,
            kernel_sizes: ints(&kernel),
            strides: ints(&window.strides),
            pad_type: window.pad_type(),
            pad: ints(&window.pad),
            ceil_mode: false,
            exclude_padding_from_average: (kind == Pool::Average).then_some(true),
        })
    }
}

/// Quantization and state.
impl Builder {
    /// `round(input / scale)` as int8, saturating.
    pub fn quantize(&mut self, input: Var, scale: f64) -> Result<Var> {
        let scale = self.like(input, scale);
        self.push(Op::Quantize {
            input,
            scale,
            zero_point: None,
            axis: None,
            output_dtype: DType::I8,
        })
    }

    /// `input * scale` as fp16.
    pub fn dequantize(&mut self, input: Var, scale: f64) -> Result<Var> {
        let scale = Tensor::scalar(DType::F16, scale);
        self.push(Op::Dequantize {
            input,
            scale,
            zero_point: None,
            axis: None,
        })
    }

    /// A weight stored as 8-bit `data`, times a `scale` that is a scalar or runs along `axis`.
    pub fn affine_dequantize(&mut self, data: Tensor, scale: Tensor, axis: usize) -> Result<Var> {
        let zero_point = Tensor::scalar(data.ty().dtype, 0.0);
        self.push(Op::AffineDequantize {
            quantized_data: data,
            scale,
            zero_point,
            axis: int(axis),
        })
    }

    /// The current value of `state`.
    pub fn read_state(&mut self, state: Var) -> Result<Var> {
        self.push(Op::ReadState { input: state })
    }

    /// Stores `data` in `state`, and returns the state's new value.
    pub fn write_state(&mut self, state: Var, data: Var) -> Result<Var> {
        self.push(Op::WriteState { input: state, data })?;
        self.read_state(state)
    }
}
