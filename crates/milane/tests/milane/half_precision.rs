//! The float16 rewrite.

use milane::convert::Conversion;
use milane::ops::{Attention, AttentionMask, LayerNorm};
use milane::{Array, Context, Device, Difference, Operand, Options, Precision, Result, Type};

use crate::coreml::{compute, graph_of, options};

#[test]
fn half_precision_survives_what_would_overflow_or_vanish() -> Result<()> {
    let row = |first: f32, rest: f32, len: usize| {
        Array::new(&[1, len], [vec![first], vec![rest; len - 1]].concat()).unwrap()
    };
    type Body = fn(Operand<'_>) -> Result<Operand<'_>>;
    let rms: Body = |x| x.rms_norm(x.builder().full(&Type::f32([1024]), 1)?, 1e-5);
    let attention: Body = |x| {
        let x = x.reshape([1, 2, 1, 16])?;
        x.attention(
            x,
            x,
            AttentionMask::default(),
            Attention {
                scale: 0.25,
                causal: true,
            },
        )
    };
    let cases: [(Body, Array); 9] = [
        (rms, row(1000.0, 0.0, 1024)),
        (rms, row(0.0, 0.0, 1024)),
        (rms, row(0.004, 0.001, 1024)),
        (
            |x| x.layer_normalization(None, None, LayerNorm::default()),
            row(3000.0, -5.0, 768),
        ),
        (|x| x.softplus(), row(12.0, 40.0, 4)),
        (|x| x.reduce_log_sum_exp([1], false), row(8.0, 8.0, 32)),
        (|x| x.reduce_l2([1], false), row(3000.0, 400.0, 64)),
        (attention, row(100.0, 100.0, 32)),
        (|x| ((x * -1e9)? + 1.0)?.softmax(1), row(1.0, 0.0, 8)),
    ];
    for (index, (body, x)) in cases.into_iter().enumerate() {
        let graph = graph_of(x.ty().clone(), body);
        let half = compute(
            Options {
                precision: Precision::F16,
                ..options("")
            },
            &graph,
            &x,
        )?;
        let difference = Difference::between(&half, &compute(Device::Cpu.into(), &graph, &x)?);
        assert!(difference.is_within(0.003), "case {index}: {difference}");
    }
    Ok(())
}

#[test]
fn the_cube_in_gelus_approximation_does_not_overflow() -> Result<()> {
    let x = Array::new(&[5], vec![-90f32, -1.5, 0.25, 3.0, 70.0])?;
    let graph = graph_of(x.ty().clone(), |x| {
        let cube = x.pow(x.scalar(3)?)?;
        x * (((x + (cube * 0.044715)?)? * 0.7978846)?.tanh()? + 1.0)
    });
    let context = Context::new(options(""))?;
    let conversion = Conversion::new(&context, &graph, &Default::default(), Precision::F16)?;
    let difference = conversion.compare(&context, &[("x", &x)])?.outputs[0].difference;
    assert!(difference.largest < 0.004, "{difference}");
    Ok(())
}
