//! Ops that make a tensor from attributes and shapes.

use milane_graph::ops::Triangular;
use milane_graph::{DataType, Dim, Error, Operand, Result};

use super::Converter::One;
use super::Family;
use super::support::{Shaping, iota, vector};
use crate::node::{Node, positive};
use crate::tensor::data_type;

pub(super) const OPS: Family = &[
    ("Constant", One(constant)),
    ("Shape", One(shape)),
    (
        "Size",
        One(|n| {
            n.builder()
                .lengths([Dim::product(&n.x()?.dims())])?
                .reshape([0; 0])
        }),
    ),
    ("ConstantOfShape", One(constant_of_shape)),
    ("Range", One(range)),
    ("EyeLike", One(eye_like)),
];

fn constant<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let builder = n.builder();
    let spellings = [
        n.tensor("value")?.map(Ok),
        n.optional_float("value_float")?
            .map(|value| builder.scalar(DataType::F32, value)),
        n.optional_int("value_int")?
            .map(|value| builder.scalar(DataType::I64, value)),
        n.floats("value_floats")?
            .map(|values| vector(builder, values.to_vec())),
        n.ints("value_ints")?
            .map(|values| vector(builder, values.to_vec())),
    ];
    let missing = || Error::NotSupported("only dense numbers are supported".into());
    spellings.into_iter().flatten().next().ok_or_else(missing)?
}

fn shape<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let dims = n.x()?.dims();
    let rank = dims.len() as i64;
    let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let (start, end) = (place(n.int("start", 0)?), place(n.int("end", rank)?));
    n.builder().lengths(&dims[start..end.max(start)])
}

fn constant_of_shape<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let value = match n.tensor("value")? {
        Some(value) => value.reshape([0; 0])?,
        None => n.builder().scalar(DataType::F32, 0)?,
    };
    value.expand(n.sizes(0)?)
}

fn range<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    n.ignore(&["stash_type"]);
    let dtype = n.x()?.dtype();
    let count: Dim = if dtype.is_float() {
        let count = ((n.real(1)? - n.real(0)?) / n.real(2)?).ceil();
        require!(count.is_finite(), "the range never ends");
        (count as i64).into()
    } else {
        let delta = n.constant(2)?;
        let span = (n.size(1)? - n.size(0)?) * delta.signum();
        span.div_ceil(positive(delta.saturating_abs(), "the size of delta")?)
    };
    // An open count is not clamped, so that it stays equal to the dimension that it came from.
    let count = count.value().map_or(count, |count| count.max(0).into());
    let wide = if dtype.is_float() {
        DataType::F32
    } else {
        dtype
    };
    let scalar = |slot| n.input(slot)?.reshape([0; 0])?.to(wide);
    (iota(n.builder(), &count)?.to(wide)? * scalar(2)? + scalar(0)?)?.to(dtype)
}

fn eye_like<'b>(n: &Node<'_, 'b>) -> Result<Operand<'b>> {
    let x = n.x()?;
    let dtype = n.optional_int("dtype")?.map_or(Ok(x.dtype()), data_type)?;
    let diagonal = n.int("k", 0)?.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let ones = n.builder().scalar(dtype, 1)?.expand(x.ranked::<2>()?)?;
    ones.triangular(Triangular {
        upper: true,
        diagonal,
    })?
    .triangular(Triangular {
        upper: false,
        diagonal,
    })
}
