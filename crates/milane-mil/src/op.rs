//! The operations, each declared once with the parameters that Apple's definition gives it.

use crate::name::named;
use crate::parameter::Parameter;
use crate::{Argument, Builder, DType, Error, Result, Tensor, Var};

named! {
    /// Element-wise ops on one tensor.
    Unary {
        Abs = "abs", Ceil = "ceil", Cos = "cos", Erf = "erf", Exp = "exp", Floor = "floor",
        Identity = "identity", Not = "logical_not", Relu = "relu", Round = "round",
        Sigmoid = "sigmoid", Sign = "sign", Silu = "silu", Sin = "sin", Softplus = "softplus",
        Softsign = "softsign", Sqrt = "sqrt", Square = "square", Tan = "tan", Tanh = "tanh",
    }
}
named! {
    /// Element-wise ops that first add an `epsilon`.
    Guarded { Inverse = "inverse", Log = "log", Rsqrt = "rsqrt" }
}
named! {
    /// Activations whose negative side is scaled by `alpha`.
    Sloped { Elu = "elu", LeakyRelu = "leaky_relu" }
}
named! {
    /// Element-wise ops with an `alpha` and a `beta`.
    Bounded { Clip = "clip", SigmoidHard = "sigmoid_hard" }
}
named! {
    /// Element-wise ops on two tensors, which broadcast.
    Binary {
        Add = "add", Sub = "sub", Mul = "mul", Div = "real_div", FloorDiv = "floor_div",
        Pow = "pow", Maximum = "maximum", Minimum = "minimum", Equal = "equal",
        NotEqual = "not_equal", Greater = "greater", GreaterEqual = "greater_equal", Less = "less",
        LessEqual = "less_equal", And = "logical_and", Or = "logical_or", Xor = "logical_xor",
    }
}
named! {
    /// Reductions over a list of axes.
    Reduce {
        Sum = "reduce_sum", Mean = "reduce_mean", Max = "reduce_max", Min = "reduce_min",
        Product = "reduce_prod", L1 = "reduce_l1_norm", L2 = "reduce_l2_norm",
        SumSquare = "reduce_sum_square",
    }
}
named! {
    /// The position of an extreme value.
    ArgReduce { Max = "reduce_argmax", Min = "reduce_argmin" }
}
named! {
    /// Reductions over a sliding window.
    Pool { Max = "max_pool", Average = "avg_pool", L2 = "l2_pool" }
}
named! {
    /// How `gelu` is computed.
    GeluMode { Exact = "EXACT", Tanh = "TANH_APPROXIMATION" }
}
named! {
    /// Whether a window op reads its `pad`.
    PadType { Valid = "valid", Custom = "custom" }
}
named! {
    /// What `pad` fills the border with.
    PadMode { Constant = "constant", Reflect = "reflect", Replicate = "replicate" }
}
named! {
    /// How a scatter combines an update with what is there.
    ScatterMode { Update = "update", Add = "add" }
}

/// Declares [`Op`] and its conversions to and from keyword arguments. A family is several MIL ops
/// with the same parameters, told apart by a `kind`.
macro_rules! ops {
    (
        families { $($family:ident { $($shared:ident: $shared_type:ty),+ })+ }
        single { $($variant:ident = $name:literal { $($field:ident: $type:ty),+ $(,)? })+ }
    ) => {
        /// A MIL operation of opset `CoreML8` (`ios18`). Fields carry Apple's parameter names.
        #[derive(Debug, Clone, PartialEq)]
        pub enum Op {
            $(
                #[doc = concat!("One of [`", stringify!($family), "`].")]
                $family {
                    /// Which one.
                    kind: $family,
                    $(#[doc = concat!("`", stringify!($shared), "`")] $shared: $shared_type),+
                },
            )+
            $(
                #[doc = concat!("`", $name, "`")]
                $variant { $(#[doc = concat!("`", stringify!($field), "`")] $field: $type),+ },
            )+
        }

        impl Op {
            /// The op's name in MIL.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$family { kind, .. } => kind.name(),)+
                    $(Self::$variant { .. } => $name,)+
                }
            }

            /// The keyword arguments, sorted by keyword.
            pub fn arguments(&self) -> Vec<(&'static str, Argument)> {
                let all = match self {
                    $(Self::$family { $($shared,)+ .. } =>
                        vec![$((stringify!($shared), $shared.to_argument())),+],)+
                    $(Self::$variant { $($field),+ } =>
                        vec![$((stringify!($field), $field.to_argument())),+],)+
                };
                let mut given: Vec<_> =
                    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
                given.sort_by_key(|(key, _)| *key);
                given
            }

            fn parse(name: &str, keywords: &mut Keywords) -> Result<Self, String> {
                $(if let Some(kind) = $family::from_name(name) {
                    return Ok(Self::$family {
                        kind,
                        $($shared: keywords.take(stringify!($shared))?),+
                    });
                })+
                match name {
                    $($name => Ok(Self::$variant {
                        $($field: keywords.take(stringify!($field))?),+
                    }),)+
                    _ => Err("not an op that milane knows".into()),
                }
            }

            pub(crate) fn for_each_var(&mut self, visit: &mut dyn FnMut(&mut Var)) {
                match self {
                    $(Self::$family { $($shared,)+ .. } => { $($shared.for_each_var(visit);)+ })+
                    $(Self::$variant { $($field),+ } => { $($field.for_each_var(visit);)+ })+
                }
            }
        }
    };
}

ops! {
    families {
        Unary { x: Var }
        Guarded { x: Var, epsilon: Tensor }
        Sloped { x: Var, alpha: Tensor }
        Bounded { x: Var, alpha: Tensor, beta: Tensor }
        Binary { x: Var, y: Var }
        Reduce { x: Var, axes: Vec<i32>, keep_dims: bool }
        ArgReduce { x: Var, axis: i32, keep_dims: bool, output_dtype: DType }
        Pool {
            x: Var, kernel_sizes: Vec<i32>, strides: Vec<i32>, pad_type: PadType, pad: Vec<i32>,
            ceil_mode: bool, exclude_padding_from_average: Option<bool>
        }
    }
    single {
        Const = "const" { val: Tensor }
        Cast = "cast" { x: Var, dtype: DType }
        Select = "select" { cond: Var, a: Var, b: Var }
        Gelu = "gelu" { x: Var, mode: GeluMode }
        Softmax = "softmax" { x: Var, axis: i32 }
        CumSum = "cumsum" { x: Var, axis: i32, exclusive: bool, reverse: bool }
        LayerNorm = "layer_norm" {
            x: Var, axes: Vec<i32>, gamma: Option<Tensor>, beta: Option<Tensor>, epsilon: Tensor,
        }

        MatMul = "matmul" { x: Var, y: Var, transpose_x: bool, transpose_y: bool }
        Conv = "conv" {
            x: Var, weight: Var, bias: Option<Var>, strides: Vec<i32>, pad_type: PadType,
            pad: Vec<i32>, dilations: Vec<i32>, groups: i32,
        }
        ConvTranspose = "conv_transpose" {
            x: Var, weight: Var, bias: Option<Var>, strides: Vec<i32>, pad_type: PadType,
            pad: Vec<i32>, dilations: Vec<i32>, groups: i32,
        }
        Attention = "scaled_dot_product_attention" {
            query: Var, key: Var, value: Var, attn_mask: Option<Var>,
        }

        Reshape = "reshape" { x: Var, shape: Vec<i32> }
        Transpose = "transpose" { x: Var, perm: Vec<i32> }
        SliceBySize = "slice_by_size" { x: Var, begin: Vec<i32>, size: Vec<i32> }
        SliceByIndex = "slice_by_index" {
            x: Var, begin: Vec<i32>, end: Vec<i32>, stride: Vec<i32>, begin_mask: Vec<bool>,
            end_mask: Vec<bool>, squeeze_mask: Vec<bool>,
        }
        Concat = "concat" { values: Vec<Var>, axis: i32, interleave: bool }
        Tile = "tile" { x: Var, reps: Vec<i32> }
        Reverse = "reverse" { x: Var, axes: Vec<i32> }
        Pad = "pad" { x: Var, pad: Vec<i32>, mode: PadMode, constant_val: Tensor }

        Gather = "gather" {
            x: Var, indices: Var, axis: i32, batch_dims: i32, validate_indices: bool,
        }
        GatherAlongAxis = "gather_along_axis" {
            x: Var, indices: Var, axis: i32, validate_indices: bool,
        }
        ScatterAlongAxis = "scatter_along_axis" {
            data: Var, indices: Var, updates: Var, axis: i32, mode: ScatterMode,
            validate_indices: bool,
        }

        Quantize = "quantize" {
            input: Var, scale: Tensor, zero_point: Option<Tensor>, axis: Option<i32>,
            output_dtype: DType,
        }
        Dequantize = "dequantize" {
            input: Var, scale: Tensor, zero_point: Option<Tensor>, axis: Option<i32>,
        }
        AffineDequantize = "constexpr_affine_dequantize" {
            quantized_data: Tensor, scale: Tensor, zero_point: Tensor, axis: i32,
        }
        BlockwiseShiftScale = "constexpr_blockwise_shift_scale" {
            data: Tensor, scale: Tensor, offset: Option<Tensor>,
        }

        ReadState = "read_state" { input: Var }
        WriteState = "write_state" { input: Var, data: Var }
    }
}

impl Op {
    /// The op called `name`, from its keyword arguments. Like Core ML's loader, this fills in no
    /// default. Constants bound to tensor parameters are added to `builder`.
    pub fn from_arguments(
        name: &str,
        arguments: Vec<(String, Argument)>,
        builder: &mut Builder,
    ) -> Result<Self> {
        let fault = |cause| Error::Op {
            op: name.into(),
            cause,
        };
        let mut keywords = Keywords { arguments, builder };
        let op = Self::parse(name, &mut keywords).map_err(fault)?;
        match keywords.arguments.first() {
            Some((key, _)) => Err(fault(format!(
                "parameter '{key}' is unknown or given twice"
            ))),
            None => Ok(op),
        }
    }

    /// The values that the op reads, in the order of its fields.
    pub fn operands(&self) -> Vec<Var> {
        let mut operands = Vec::new();
        self.clone().for_each_var(&mut |var| operands.push(*var));
        operands
    }

    /// Whether the result is fixed when the program is compiled.
    pub fn is_constant(&self) -> bool {
        matches!(
            self,
            Self::Const { .. } | Self::AffineDequantize { .. } | Self::BlockwiseShiftScale { .. }
        )
    }

    /// Whether the op called `name` holds its parameters as attributes, not as arguments.
    pub fn takes_attributes(name: &str) -> bool {
        matches!(name, "const" | "constexpr_affine_dequantize")
    }
}

struct Keywords<'a> {
    arguments: Vec<(String, Argument)>,
    builder: &'a mut Builder,
}

impl Keywords<'_> {
    fn take<T: Parameter>(&mut self, key: &str) -> Result<T, String> {
        let Some(index) = self.arguments.iter().position(|(given, _)| given == key) else {
            return T::omitted().ok_or_else(|| format!("Required param '{key}' is missing"));
        };
        let (_, argument) = self.arguments.remove(index);
        T::from_argument(argument, self.builder).map_err(|why| format!("parameter '{key}' {why}"))
    }
}
