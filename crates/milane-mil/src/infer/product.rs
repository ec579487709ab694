//! Result types of matrix products, convolutions and pools.

use super::{FLOATS, Inferred, Scope, broadcast, sizes};
use crate::error::require;
use crate::{DType, Op, PadType, Pool, Type, Var, Window};

impl Op {
    /// The window of a convolution or a pool with well-formed parameters.
    pub fn window(&self) -> Result<Window, String> {
        let (strides, pad_type, pad, dilations, groups) = match self {
            Op::Conv {
                strides,
                pad_type,
                pad,
                dilations,
                groups,
                ..
            }
            | Op::ConvTranspose {
                strides,
                pad_type,
                pad,
                dilations,
                groups,
                ..
            } => (strides, pad_type, pad, &dilations[..], *groups),
            Op::Pool {
                strides,
                pad_type,
                pad,
                ..
            } => (strides, pad_type, pad, &[1, 1][..], 1),
            _ => return Err("has no window".into()),
        };
        let mut window = Window {
            groups: sizes("groups", &[groups], 1, 1)?[0],
            ..Window::default()
        };
        window
            .strides
            .copy_from_slice(&sizes("strides", strides, 2, 1)?);
        window
            .dilations
            .copy_from_slice(&sizes("dilations", dilations, 2, 1)?);
        if *pad_type == PadType::Custom {
            window.pad.copy_from_slice(&sizes("pad", pad, 4, 0)?);
        }
        Ok(window)
    }
}

impl Scope<'_> {
    pub(super) fn product(self, op: &Op) -> Inferred {
        match op {
            Op::MatMul {
                x,
                y,
                transpose_x,
                transpose_y,
            } => {
                let x = self.tensor(*x, FLOATS)?;
                matmul(x, self.tensor(*y, &[x.dtype])?, *transpose_x, *transpose_y)
            }
            Op::Attention {
                query,
                key,
                value,
                attn_mask,
            } => {
                let query = self.tensor(*query, FLOATS)?;
                let (key, value) = (
                    self.tensor(*key, &[query.dtype])?,
                    self.tensor(*value, &[query.dtype])?,
                );
                let batch = |ty: &Type| ty.shape[..ty.rank().saturating_sub(2)].to_vec();
                let agree =
                    query.rank() >= 3 && batch(query) == batch(key) && batch(key) == batch(value);
                require!(agree, "{query}, {key} and {value} need the same batch axes");
                let scores = matmul(query, key, false, true)?;
                if let Some(mask) = attn_mask {
                    let mask = self.tensor(*mask, &[query.dtype, DType::Bool])?;
                    require!(
                        broadcast(&scores.shape, &mask.shape)? == scores.shape,
                        "{mask} exceeds {scores}"
                    );
                }
                matmul(&scores, value, false, false)
            }
            Op::Conv {
                x, weight, bias, ..
            } => self.convolution(*x, *weight, *bias, op.window()?, false),
            Op::ConvTranspose {
                x, weight, bias, ..
            } => self.convolution(*x, *weight, *bias, op.window()?, true),
            Op::Pool {
                kind,
                x,
                kernel_sizes,
                ceil_mode,
                exclude_padding_from_average,
                ..
            } => {
                require!(!ceil_mode, "ceil_mode is not supported");
                let is_complete =
                    exclude_padding_from_average.is_some() == (*kind == Pool::Average);
                require!(
                    is_complete,
                    "avg_pool, and no other, takes exclude_padding_from_average"
                );
                let x = self.image(*x, FLOATS)?;
                slid(
                    x,
                    x.shape[1],
                    &sizes("kernel_sizes", kernel_sizes, 2, 1)?,
                    op.window()?,
                    false,
                )
            }
            _ => unreachable!("{} is no product", op.name()),
        }
    }

    fn image(&self, x: Var, allowed: &[DType]) -> Inferred<&Type> {
        let x = self.tensor(x, allowed)?;
        require!(x.rank() == 4, "{x} must have rank 4");
        Ok(x)
    }

    fn convolution(
        self,
        x: Var,
        weight: Var,
        bias: Option<Var>,
        window: Window,
        transposed: bool,
    ) -> Inferred {
        let x = self.image(x, FLOATS)?;
        let weight = self.image(weight, &[x.dtype])?;
        let (whole, grouped, groups) = (
            weight.shape[0],
            weight.shape[1] * window.groups,
            window.groups,
        );
        let (inputs, outputs) = if transposed {
            (whole, grouped)
        } else {
            (grouped, whole)
        };
        require!(
            inputs == x.shape[1] && whole.is_multiple_of(groups),
            "{weight} in {groups} groups does not fit {x}"
        );
        if let Some(bias) = bias {
            let bias = self.tensor(bias, &[x.dtype])?;
            require!(
                bias.shape == [outputs],
                "bias {bias} must have {outputs} entries"
            );
        }
        slid(x, outputs, &weight.shape[2..], window, transposed)
    }
}

fn slid(x: &Type, channels: usize, kernel: &[usize], window: Window, transposed: bool) -> Inferred {
    let mut shape = vec![x.shape[0], channels];
    for axis in 0..2 {
        let (extent, stride) = (x.shape[2 + axis], window.strides[axis]);
        let reach = (kernel[axis] - 1) * window.dilations[axis] + 1;
        let pad = window.pad[2 * axis] + window.pad[2 * axis + 1];
        let result = match transposed {
            true => ((extent - 1) * stride + reach).checked_sub(pad),
            false => (extent + pad)
                .checked_sub(reach)
                .map(|room| room / stride + 1),
        };
        shape.push(result.ok_or_else(|| format!("a window of {kernel:?} does not fit {x}"))?);
    }
    Ok(Type::new(x.dtype, shape))
}

fn matmul(x: &Type, y: &Type, transpose_x: bool, transpose_y: bool) -> Inferred {
    let split = |ty: &Type, transposed: bool| match ty.shape[..] {
        [ref batch @ .., rows, columns] if transposed => Ok((batch.to_vec(), columns, rows)),
        [ref batch @ .., rows, columns] => Ok((batch.to_vec(), rows, columns)),
        _ => Err(format!("{ty} must have rank 2 or more")),
    };
    let ((x_batch, rows, depth), (y_batch, y_depth, columns)) =
        (split(x, transpose_x)?, split(y, transpose_y)?);
    require!(
        depth == y_depth,
        "cannot contract {depth} of {x} with {y_depth} of {y}"
    );
    Ok(Type::new(
        x.dtype,
        [broadcast(&x_batch, &y_batch)?, vec![rows, columns]].concat(),
    ))
}
