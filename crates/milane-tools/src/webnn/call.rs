//! Makes the builder call that a name stands for.

use milane::ops::*;
use milane::{Builder, DataType, Operand};

use super::arguments::{Arguments, Refusal, Result};
use super::extensions::extension;

type Slots<'b> = Vec<Option<Operand<'b>>>;

/// Adds the WebNN operator `name`, under the label in its options.
pub fn call<'b>(
    builder: &'b Builder,
    name: &str,
    with: &Arguments<'_, 'b>,
) -> Result<Vec<Operand<'b>>> {
    builder.labeled(&with.or_default::<String>("label")?, || {
        if name == "split" {
            return split(builder, with);
        }
        if let Some(results) = extension(builder, name, with)? {
            return Ok(results);
        }
        let (op, slots) = operator(name, with)?;
        Ok(builder.op(op, &slots)?)
    })
}

fn split<'b>(builder: &'b Builder, with: &Arguments<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    // An operand's methods use its own builder, so this call is what meets the case's.
    let input = builder.apply(Unary::Identity, [with.operand("input")?])?;
    let axis = with.or("axis", 0)?;
    Ok(match with.required("splits") {
        Ok(count) => input.split_evenly(count, axis),
        Err(_) => input.split(with.dims("splits")?, axis),
    }?)
}

fn operator<'b>(name: &str, with: &Arguments<'_, 'b>) -> Result<(Op, Slots<'b>)> {
    const AFFINE: &[&str] = &["scale", "bias"];
    let (op, operands, optional): (Op, usize, &[&str]) = match name {
        "concat" => {
            let axis = with.required("axis")?;
            return Ok((Concat { axis }.into(), with.operand_list("inputs")?));
        }
        "lstm" | "lstmCell" | "gru" | "gruCell" => return recurrent(name, with),
        "where" => (Where.into(), 3, &[]),
        "matmul" => (MatMul::default().into(), 2, &[]),
        "gemm" => (gemm(with)?.into(), 2, &["c"]),
        "conv2d" => (conv2d(with)?.into(), 2, &["bias"]),
        "convTranspose2d" => (conv_transpose2d(with)?.into(), 2, &["bias"]),
        "gather" => (
            Gather {
                axis: with.or("axis", 0)?,
            }
            .into(),
            2,
            &[],
        ),
        "gatherElements" => (
            GatherElements {
                axis: with.or("axis", 0)?,
            }
            .into(),
            2,
            &[],
        ),
        "gatherND" => (GatherNd.into(), 2, &[]),
        "scatterElements" => {
            let axis = with.or("axis", 0)?;
            (ScatterElements { axis, add: false }.into(), 3, &[])
        }
        "scatterND" => (ScatterNd { add: false }.into(), 3, &[]),
        "quantizeLinear" => (Quantize.into(), 3, &[]),
        "dequantizeLinear" => (Dequantize.into(), 3, &[]),
        "batchNormalization" => {
            let BatchNorm { axis, epsilon } = BatchNorm::default();
            let (axis, epsilon) = (with.or("axis", axis)?, with.float("epsilon", epsilon)?);
            (BatchNorm { axis, epsilon }.into(), 3, AFFINE)
        }
        "instanceNormalization" => {
            let layout = with.or_default("layout")?;
            let epsilon = with.float("epsilon", InstanceNorm::default().epsilon)?;
            (InstanceNorm { layout, epsilon }.into(), 1, AFFINE)
        }
        "layerNormalization" => {
            let axes = with.optional("axes")?;
            let epsilon = with.float("epsilon", LayerNorm::default().epsilon)?;
            (LayerNorm { axes, epsilon }.into(), 1, AFFINE)
        }
        _ => match (Binary::named(name), unary(name, with)?) {
            (Some(op), _) => (op.into(), 2, &[]),
            (_, Some(op)) => (op.into(), 1, &[]),
            _ => {
                let input = with.operand("input")?;
                return Ok((of_one_input(name, input, with)?, vec![Some(input)]));
            }
        },
    };
    Ok((op, with.slots(operands, optional)?))
}

fn unary(name: &str, with: &Arguments<'_, '_>) -> Result<Option<Unary>> {
    let mut op = Unary::named(name);
    if let Some(Unary::Elu { alpha } | Unary::LeakyRelu { alpha }) = &mut op {
        *alpha = with.float("alpha", *alpha)?;
    }
    if let Some(Unary::HardSigmoid { alpha, beta } | Unary::Linear { alpha, beta }) = &mut op {
        (*alpha, *beta) = (with.float("alpha", *alpha)?, with.float("beta", *beta)?);
    }
    Ok(op)
}

fn of_one_input(name: &str, input: Operand<'_>, with: &Arguments<'_, '_>) -> Result<Op> {
    let axes = |name| with.or(name, input.axes().collect::<Vec<_>>());
    Ok(match name {
        "cast" => Cast(with.required("dataType")?).into(),
        "clamp" => {
            let min = with.number("minValue", input.dtype(), f64::NEG_INFINITY)?;
            let max = with.number("maxValue", input.dtype(), f64::INFINITY)?;
            Clamp { min, max }.into()
        }
        "argMin" | "argMax" => Op::from(ArgExtreme {
            greatest: name == "argMax",
            axis: with.required("axis")?,
            keep_dimensions: with.or("keepDimensions", false)?,
            output_type: with.or("outputDataType", DataType::I32)?,
        }),
        "cumulativeSum" => Op::from(CumulativeSum {
            axis: with.required("axis")?,
            exclusive: with.or("exclusive", false)?,
            reversed: with.or("reversed", false)?,
        }),
        "softmax" => Softmax {
            axis: with.required("axis")?,
        }
        .into(),
        "reshape" => Reshape(with.dims("newShape")?).into(),
        "expand" => Expand(with.dims("newShape")?).into(),
        "transpose" => Transpose(with.or("permutation", input.axes().rev().collect())?).into(),
        "slice" => Op::from(Slice {
            starts: with.dims("starts")?,
            sizes: with.dims("sizes")?,
            strides: with.or("strides", vec![1; input.rank()])?,
        }),
        "tile" => Tile(with.required("repetitions")?).into(),
        "reverse" => Reverse(axes("axes")?).into(),
        "pad" => pad(input.dtype(), with)?.into(),
        "triangular" => Op::from(Triangular {
            upper: with.or("upper", true)?,
            diagonal: with.or("diagonal", 0)?,
        }),
        "averagePool2d" => pool(Pooling::Average, with)?,
        "l2Pool2d" => pool(Pooling::L2, with)?,
        "maxPool2d" => pool(Pooling::Max, with)?,
        "resample2d" => resample2d(with)?.into(),
        _ => Op::from(Reduce {
            kind: Reduction::named(name).ok_or_else(|| unknown("operator", name))?,
            axes: axes("axes")?,
            keep_dimensions: with.or("keepDimensions", false)?,
        }),
    })
}

fn unknown(what: &str, name: &str) -> Refusal {
    Refusal::IllTyped(format!("there is no {what} {name:?}"))
}

fn pad(dtype: DataType, with: &Arguments<'_, '_>) -> Result<Pad> {
    let mode = match &with.or("mode", "constant".to_owned())?[..] {
        "constant" => PadMode::Constant(with.number("value", dtype, 0.0)?),
        "edge" => PadMode::Edge,
        "reflection" => PadMode::Reflection,
        other => return Err(unknown("mode", other)),
    };
    Ok(Pad {
        beginning: with.dims("beginningPadding")?,
        ending: with.dims("endingPadding")?,
        mode,
    })
}

fn resample2d(with: &Arguments<'_, '_>) -> Result<Resample2d> {
    let default = Resample2d::default();
    let sizes = with.pair_of_dims("sizes")?;
    Ok(Resample2d {
        mode: with.or_default("mode")?,
        scales: with.or("scales", default.scales)?,
        axes: with.or("axes", default.axes)?,
        sizes,
    })
}

fn gemm(with: &Arguments<'_, '_>) -> Result<Gemm> {
    Ok(Gemm {
        alpha: with.float("alpha", 1.0)?,
        beta: with.float("beta", 1.0)?,
        transpose_a: with.or("aTranspose", false)?,
        transpose_b: with.or("bTranspose", false)?,
    })
}

fn sliding(with: &Arguments<'_, '_>) -> Result<Sliding> {
    Ok(Sliding {
        padding: with.or_default("padding")?,
        strides: with.or("strides", [1; 2])?,
        dilations: with.or("dilations", [1; 2])?,
    })
}

fn pool(kind: Pooling, with: &Arguments<'_, '_>) -> Result<Op> {
    let options = PoolOptions {
        window: with.optional("windowDimensions")?,
        sliding: sliding(with)?,
        layout: with.or_default("layout")?,
        rounding: with.or_default("outputShapeRounding")?,
        output_sizes: with.optional("outputSizes")?,
    };
    Ok(Pool2d { kind, options }.into())
}

fn conv2d(with: &Arguments<'_, '_>) -> Result<Conv2d> {
    Ok(Conv2d {
        sliding: sliding(with)?,
        groups: with.or("groups", 1)?,
        input_layout: with.or_default("inputLayout")?,
        filter_layout: with.or("filterLayout", FilterLayout::Oihw)?,
    })
}

fn conv_transpose2d(with: &Arguments<'_, '_>) -> Result<ConvTranspose2d> {
    Ok(ConvTranspose2d {
        sliding: sliding(with)?,
        output_padding: with.or_default("outputPadding")?,
        output_sizes: with.pair_of_dims("outputSizes")?,
        groups: with.or("groups", 1)?,
        input_layout: with.or_default("inputLayout")?,
        filter_layout: with.or("filterLayout", FilterLayout::Iohw)?,
    })
}

fn recurrent<'b>(name: &str, with: &Arguments<'_, 'b>) -> Result<(Op, Slots<'b>)> {
    let cell = if name.starts_with("lstm") {
        Cell::Lstm(Lstm {
            layout: with.or_default("layout")?,
            activations: with.or("activations", Lstm::default().activations)?,
        })
    } else {
        Cell::Gru(Gru {
            layout: with.or_default("layout")?,
            reset_after: with.or("resetAfter", true)?,
            activations: with.or("activations", Gru::default().activations)?,
        })
    };
    let (sequence, [hidden, memory]) = if name.ends_with("Cell") {
        (None, ["hiddenState", "cellState"])
    } else {
        let sequence = Sequence {
            steps: with.required("steps")?,
            direction: with.or_default("direction")?,
            return_sequence: with.or("returnSequence", false)?,
        };
        (Some(sequence), ["initialHiddenState", "initialCellState"])
    };
    let op = Recurrent {
        cell,
        hidden_size: with.required("hiddenSize")?,
        sequence,
    };
    let optional = ["bias", "recurrentBias", hidden, memory, "peepholeWeight"];
    Ok((op.into(), with.slots(3, &optional)?))
}
