//! What a Neural Engine has been shown to do beyond the forms that are safe on all of them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A faster or simpler form that some engines or systems get wrong, and that a probe can unlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    /// Ports of any width, with rows padded to 64 bytes. Safe: multiples of 32, from 64 up.
    AnyWidth,
    /// Surfaces of a single page. Safe: at least 64 KiB.
    SmallSurfaces,
    /// Several inputs, on surfaces of one size. Safe: one packed input.
    SeparateInputs,
    /// Several inputs, each on a surface of its own size.
    UnequalInputs,
    /// Several outputs, on surfaces of one size.
    SeveralOutputs,
    /// Several outputs, each on a surface of its own size.
    UnequalOutputs,
    /// `concat` along channels.
    ConcatChannels,
    /// `concat` along the height.
    ConcatHeight,
    /// Several functions in one program.
    Procedures,
    /// `rsqrt`. Safe: `pow` with an exponent of -0.5.
    Rsqrt,
    /// `log`.
    Log,
    /// `inverse`. Safe: `real_div`.
    Inverse,
    /// `exp`.
    Exp,
    /// `sqrt`.
    Sqrt,
    /// `abs`.
    Abs,
    /// `relu`.
    Relu,
    /// `silu`.
    Silu,
    /// `gelu`, exact.
    Gelu,
    /// `clip`.
    Clip,
    /// `select` on a comparison.
    Select,
    /// `reduce_mean`. Safe: a sum and a product.
    ReduceMean,
    /// `tile`.
    Tile,
    /// `pad` with a constant, on height and width.
    Pad,
    /// `conv` with a window, strides, padding and groups. Safe: 1x1.
    Convolution,
    /// `max_pool` and `avg_pool`.
    Pool,
    /// int8 activations, through `quantize` and `dequantize`.
    Quantized,
    /// int8 weights through `constexpr_affine_dequantize`.
    AffineWeights,
    /// int8 weights through `constexpr_blockwise_shift_scale`.
    BlockwiseWeights,
    /// `softmax` over any multiple of 32. Safe: a power of two.
    AnySoftmaxLength,
    /// Products that sum over more than 4,096 terms.
    LongContraction,
    /// Axes longer than 16,384, up to 65,536.
    LongAxes,
    /// Products below 2^-14 are kept, not flushed to zero.
    SubnormalProducts,
    /// A sum that overflows gives infinity, and not zero.
    OverflowIsInfinite,
}

/// What the backend may rely on. The default is the safe plan: no feature, and no timing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    /// The features that may be used.
    pub features: BTreeSet<Feature>,
    /// This machine's speed. A simulator has none.
    pub timings: Option<Timings>,
}

impl Capabilities {
    /// Whether `feature` may be used.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }
}

/// The measured terms of the cost of a dispatch: `dispatch + max(flops / rate, bytes / rate)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timings {
    /// The time of a dispatch that does next to nothing.
    pub dispatch_seconds: f64,
    /// The rate of a large product of two inputs.
    pub flops_per_second: f64,
    /// The rate at which inputs are read.
    pub bytes_per_second: f64,
}
