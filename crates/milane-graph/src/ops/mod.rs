//! The operators. Each is a struct whose file holds all of its definition: validation, the
//! [`Operand`] method that adds it, its decomposition into simpler ops, and its gradient.

mod attention;
mod binary;
mod conv;
mod gather;
mod limits;
mod matmul;
mod movement;
mod norm;
mod pad;
mod pool;
mod quantize;
mod recurrent;
mod reduce;
mod resample;
mod rules;
mod source;
mod training;
mod transformer;
mod unary;

use serde::{Deserialize, Serialize};

pub(crate) use self::rules::Signature;
pub use self::{
    attention::*, binary::*, conv::*, gather::*, limits::*, matmul::*, movement::*, norm::*,
    pad::*, pool::*, quantize::*, recurrent::*, reduce::*, resample::*, source::*, training::*,
    transformer::*, unary::*,
};
use crate::{Dim, Graph, Node, Operand, Result, Sizes, Type};

/// Operands in simpler ops, or `None` where the op is primitive.
pub(crate) type Spelling<'b> = Result<Option<Vec<Operand<'b>>>>;
/// A gradient for each slot, or `None` to differentiate the op's decomposition.
pub(crate) type Gradients<'b> = Result<Option<Vec<Option<Operand<'b>>>>>;

/// Everything that the graph knows about one op.
pub(crate) trait Definition {
    /// The WebNN name.
    fn name(&self) -> &'static str;

    /// Validates the operands and options, and gives the result types.
    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>>;

    /// Refuses, in a finished graph, a call that WebNN accepts but gives no meaning.
    fn check_computable(&self, _graph: &Graph, _node: &Node) -> Result<()> {
        Ok(())
    }

    /// Spells the op in simpler ones.
    fn decompose<'b>(&self, _args: Args<'_, 'b>) -> Spelling<'b> {
        Ok(None)
    }

    /// Whether a float16 decomposition must compute in float32.
    fn rounds_once(&self) -> bool {
        true
    }

    /// The gradient of each operand, given that of the first result. Unused ones cost nothing,
    /// since building drops them.
    fn gradient<'b>(&self, _at: Backward<'_, 'b>) -> Gradients<'b> {
        Ok(None)
    }

    /// The options that may hold named dimensions.
    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        Vec::new()
    }
}

/// The operands of an op that has been validated.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a, 'b>(pub &'a [Option<Operand<'b>>]);

impl<'b> Args<'_, 'b> {
    /// The first `N`, which are required.
    pub fn first<const N: usize>(self) -> [Operand<'b>; N] {
        std::array::from_fn(|slot| self.0[slot].expect("the builder checks required operands"))
    }

    pub fn optional(self, slot: usize) -> Option<Operand<'b>> {
        self.0.get(slot).copied().flatten()
    }
}

/// A node, as the backward sweep meets it.
#[derive(Clone, Copy)]
pub(crate) struct Backward<'a, 'b> {
    pub args: Args<'a, 'b>,
    pub results: &'a [Operand<'b>],
    /// The gradient of the first result.
    pub dy: Operand<'b>,
    /// For each slot, whether anything needs its gradient.
    pub wanted: &'a [bool],
}

fn spelled(result: Result<Operand<'_>>) -> Spelling<'_> {
    Ok(Some(vec![result?]))
}

/// Gradients for the leading slots.
fn flows<'b>(gradients: impl IntoIterator<Item = Operand<'b>>) -> Gradients<'b> {
    Ok(Some(gradients.into_iter().map(Some).collect()))
}

macro_rules! operators {
    ($($name:ident),* $(,)?) => {
        /// An operation, with its options.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
        }

        impl Op {
            pub(crate) fn definition(&self) -> &dyn Definition {
                match self { $(Self::$name(op) => op,)* }
            }

            fn definition_mut(&mut self) -> &mut dyn Definition {
                match self { $(Self::$name(op) => op,)* }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self { Self::$name(op) }
        })*
    };
}

operators! {
    Input, State, Constant, Lengths, Update,
    Unary, Clamp, Cast, Binary, Where,
    Reduce, ArgExtreme, CumulativeSum, Softmax,
    Reshape, Expand, Transpose, Slice, Concat, Tile, Reverse, Pad, Triangular,
    Gather, GatherElements, GatherNd, ScatterElements, ScatterNd,
    MatMul, Gemm, Conv2d, ConvTranspose2d, Pool2d, Resample2d,
    Quantize, Dequantize, BatchNorm, InstanceNorm, LayerNorm, Recurrent,
    RmsNorm, RmsNormGrad, Rope, SwiGlu, SwiGluGrad, Attention, AttentionGrad,
    CrossEntropy, CrossEntropyGrad, AdamW,
}

impl Op {
    /// The WebNN name, such as `reduceSum`.
    pub fn name(&self) -> &'static str {
        self.definition().name()
    }

    /// Whether it is an input, a state or a constant, and so computes nothing.
    pub fn is_source(&self) -> bool {
        matches!(self, Self::Input(_) | Self::State(_) | Self::Constant(_))
    }

    pub(crate) fn describe(&self, label: &str) -> String {
        describe(self.name(), label)
    }

    /// Fixes the named dimensions among its options.
    pub(crate) fn bind(&mut self, sizes: &Sizes) -> Result<()> {
        self.definition_mut()
            .dims_mut()
            .into_iter()
            .for_each(|dim| *dim = dim.bind(sizes));
        if let Self::Lengths(lengths) = self {
            *self = lengths.clone().simplify()?;
        }
        Ok(())
    }
}

/// `name [label]`, with nothing in the label that could drive a terminal or reorder its text.
pub(crate) fn describe(name: &str, label: &str) -> String {
    if label.is_empty() {
        name.to_owned()
    } else {
        format!("{name} [{}]", label.escape_debug())
    }
}
