//! Validation rules that several ops share.

use crate::error::require;
use crate::{DataType, Dim, Error, Result, Type};

pub(super) use DataType::*;

pub(super) const FLOATS: &[DataType] = &[F32, F16];
pub(super) const SIGNED: &[DataType] = &[F32, F16, I64, I32, I8];
pub(super) const SUMMABLE: &[DataType] = &[F32, F16, I64, U64, I32, U32];
pub(super) const NUMBERS: &[DataType] = &[F32, F16, I64, U64, I32, U32, I8, U8];
/// What can be moved without arithmetic.
pub(super) const WHOLE_BYTES: &[DataType] = &[F32, F16, Bf16, I64, U64, I32, U32, I8, U8];
pub(super) const QUANTIZED: &[DataType] = &[I8, U8, I32, U32, I4, U4];
pub(super) const INDICES: &[DataType] = &[I32, U32, I64];

/// The types of an op's operands, before validation.
#[derive(Clone, Copy)]
pub(crate) struct Signature<'a>(pub &'a [Option<&'a Type>]);

impl<'a> Signature<'a> {
    /// Exactly `N` operands.
    pub(super) fn exactly<const N: usize>(self) -> Result<[&'a Type; N]> {
        Ok(self.with_optional::<N, 0>()?.0)
    }

    /// `N` required operands, then `M` optional ones.
    pub(super) fn with_optional<const N: usize, const M: usize>(
        self,
    ) -> Result<([&'a Type; N], [Option<&'a Type>; M])> {
        require!(
            self.0.iter().skip(N + M).all(Option::is_none),
            "takes at most {} operands",
            N + M
        );
        let required: Vec<_> = self.0.iter().take(N).copied().flatten().collect();
        let required = required
            .try_into()
            .map_err(|_| Error::Type(format!("needs {N} operands")))?;
        Ok((
            required,
            std::array::from_fn(|slot| self.0.get(N + slot).copied().flatten()),
        ))
    }
}

pub(super) fn check_dtype(what: &str, ty: &Type, allowed: &[DataType]) -> Result<()> {
    let names = || {
        allowed
            .iter()
            .map(|dtype| dtype.name())
            .collect::<Vec<_>>()
            .join(", ")
    };
    require!(
        allowed.contains(&ty.dtype),
        "{what} is {}, but must be one of {}",
        ty.dtype,
        names()
    );
    Ok(())
}

pub(super) fn check_same_dtype(a: &Type, b: &Type) -> Result<()> {
    require!(
        a.dtype == b.dtype,
        "the data types {} and {} differ",
        a.dtype,
        b.dtype
    );
    Ok(())
}

/// An operand, if it is present, has exactly the `wanted` type.
pub(super) fn check_type<'a>(
    what: &str,
    given: impl Into<Option<&'a Type>>,
    wanted: &Type,
) -> Result<()> {
    match given.into() {
        Some(given) if given != wanted => {
            Err(Error::Type(format!("{what} must be {wanted}, not {given}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn dims_of<'a, const N: usize>(what: &str, ty: &'a Type) -> Result<[&'a Dim; N]> {
    require!(
        ty.rank() == N,
        "{what} must have rank {N}, not {}",
        ty.rank()
    );
    Ok(std::array::from_fn(|axis| &ty.shape[axis]))
}

/// Each axis exists, and none is repeated.
pub(super) fn check_axes(axes: &[usize], rank: usize) -> Result<()> {
    for (position, axis) in axes.iter().enumerate() {
        require!(*axis < rank, "axis {axis} is outside rank {rank}");
        require!(!axes[..position].contains(axis), "axis {axis} is repeated");
    }
    Ok(())
}

pub(super) fn check_finite(what: &str, values: &[f64]) -> Result<()> {
    require!(
        values.iter().all(|value| value.is_finite()),
        "{what} must be finite"
    );
    Ok(())
}

pub(super) fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (dim, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require!(
            dim == other || *dim == 1 || *other == 1,
            "the shapes {a:?} and {b:?} do not broadcast"
        );
        if *dim == 1 {
            *dim = other.clone();
        }
    }
    Ok(shape)
}

pub(super) fn check_broadcasts_to(from: &[Dim], to: &[Dim]) -> Result<()> {
    require!(
        broadcast(from, to).is_ok_and(|shape| shape == to),
        "the shape {from:?} does not broadcast to {to:?}"
    );
    Ok(())
}

/// The size of a dimension that a decomposition must know.
pub(super) fn known(dim: &Dim) -> Result<usize> {
    dim.fixed().ok_or_else(|| {
        Error::NotSupported(format!(
            "this needs a fixed size in place of {dim}; bind the graph first"
        ))
    })
}
