//! The Neural Engine's lowerings, against the CPU, on each simulated chip and in both plans.

use milane::ops::{Attention, AttentionMask, CumulativeSum, Pad, PadMode};
use milane::{
    AnePlan, Array, Builder, Chip, Context, DataType, Device, Difference, Format, Graph, Operand,
    Options, Precision, Result, Role, Type, W8a8,
};

use crate::context::cpu;

/// The safe plan must also hold under every disputed rule.
pub fn engine(chip: Chip, is_fast: bool) -> Context {
    let (plan, rules) = if is_fast {
        (AnePlan::Fast, "")
    } else {
        (AnePlan::Safe, "worst")
    };
    let simulate = Some(rules.into());
    Context::new(Options {
        chip,
        plan,
        simulate,
        precision: Precision::F16,
        threads: 1,
        ..Device::AneSim.into()
    })
    .unwrap()
}

/// Uniform within `size`. It depends only on the shape.
pub fn noise(shape: &[usize], size: f32) -> Array {
    let mut random = fastrand::Rng::with_seed(
        shape
            .iter()
            .fold(0, |seed, &length| seed * 31 + length as u64),
    );
    let values = (0..shape.iter().product()).map(|_| (2.0 * random.f32() - 1.0) * size);
    Array::new(shape, values.collect()).unwrap()
}

#[track_caller]
pub fn assert_close(result: &Array, expected: &Array, what: &str) {
    let difference = Difference::between(result, expected);
    assert!(difference.relative < 0.01, "{what}: {difference}");
}

/// Requires the CPU's results with no fallback, and gives the ops that the CPU computed.
#[track_caller]
fn host_ops(context: &Context, graph: &Graph, inputs: &[(&str, &Array)]) -> Vec<&'static str> {
    let executable = context.build(graph).unwrap();
    let check = executable.check(inputs).unwrap();
    assert!(
        check.passed && check.outputs.iter().all(|it| it.difference.relative < 0.01),
        "{check}\n{graph}"
    );
    executable
        .explain(&[])
        .unwrap()
        .on_host()
        .map(|it| it.op)
        .collect()
}

type Formula = for<'b> fn(Operand<'b>) -> Result<Operand<'b>>;

fn graph_of(x: &Array, formula: Formula) -> Graph {
    let builder = Builder::new();
    let y = formula(builder.input("x", x.ty().clone()).unwrap()).unwrap();
    builder.build([("y", y)]).unwrap()
}

fn gain(x: Operand<'_>) -> Result<Operand<'_>> {
    x.builder()
        .constant(noise(&x.ty().sizes()[x.rank() - 1..], 0.5))?
        + 1.0
}

#[test]
fn ops_run_wholly_on_the_engine_in_both_plans() {
    let formulas: &[Formula] = &[
        |x| x.gelu()? + x.sigmoid()? * x.softplus()?,
        |x| (x.abs()? + 0.1)?.log()? - x.exp()?.sqrt()?,
        |x| x.softmax(1)? * x.softmax(2)?,
        |x| x.reduce_log_sum_exp([0, 2], true)? + x.reduce_mean([2], true)?,
        |x| x.transpose([2, 0, 1])?.narrow(0, 3, 9),
        |x| x.greater(x.neg()?)?.select(x, x.sign()?),
        |x| {
            x.lesser_or_equal(x.scalar(0.5)?)?
                .logical_xor(x.equal(x.relu()?)?)
        },
        |x| x.gather(x.builder().constant(Array::new(&[3], vec![1, 3, 5])?)?, 2),
        |x| {
            x.cumulative_sum(CumulativeSum {
                axis: 1,
                exclusive: true,
                reversed: true,
            })
        },
        |x| x.matmul_transposed(x)?.matmul(x),
        |x| x.rms_norm(gain(x)?, 1e-5),
    ];
    let x = noise(&[3, 5, 40], 2.0);
    for context in [engine(Chip::M1, false), engine(Chip::M3, true)] {
        for &formula in formulas {
            assert_eq!(
                host_ops(&context, &graph_of(&x, formula), &[("x", &x)]),
                [""; 0]
            );
        }
    }
}

#[test]
fn ops_that_need_concat_run_there_once_it_has_passed_its_probe() {
    let x = noise(&[3, 5, 40], 2.0);
    let graph = graph_of(&x, |x| {
        let sides = |sizes: [usize; 3]| sizes.map(Into::into).into();
        x.reverse([0])?.pad(Pad {
            beginning: sides([0, 2, 1]),
            ending: sides([1, 0, 2]),
            mode: PadMode::Reflection,
        })
    });
    assert_eq!(
        host_ops(&engine(Chip::M2, true), &graph, &[("x", &x)]),
        [""; 0]
    );
    assert_eq!(
        host_ops(&engine(Chip::M2, false), &graph, &[("x", &x)]),
        ["reverse", "pad"]
    );
}

#[test]
fn values_that_overflow_plain_float16_formulas_come_out_right() -> Result<()> {
    let spike = Array::new(
        &[2, 1024],
        (0..2048)
            .map(|at| if at == 0 { 1000f32 } else { 0.0 })
            .collect(),
    )?;
    let cases: [(Array, Formula); 7] = [
        (spike, |x| x.rms_norm(gain(x)?, 1e-5)),
        (noise(&[4, 576], 20000.0), |x| x.rms_norm(gain(x)?, 1e-5)),
        (noise(&[4, 64], 2e-3), |x| x.rms_norm(gain(x)?, 1e-5)),
        (Array::new(&[1], vec![12f32])?, |x| x.softplus()),
        (Array::new(&[32], vec![8f32; 32])?, |x| {
            x.reduce_log_sum_exp([0], false)
        }),
        (noise(&[8, 5000], 4e-3), |x| x.matmul_transposed(x)),
        (Array::new(&[1, 4, 2, 16], vec![100f32; 128])?, |x| {
            x.attention(
                x,
                (x * 0.01)?,
                AttentionMask::default(),
                Attention {
                    scale: 0.25,
                    causal: true,
                },
            )
        }),
    ];
    for context in [engine(Chip::M1, false), engine(Chip::M3, true)] {
        for (x, formula) in &cases {
            assert_eq!(
                host_ops(&context, &graph_of(x, *formula), &[("x", x)]),
                [""; 0]
            );
        }
    }
    Ok(())
}

/// A layer with grouped heads and a classifier of `classes`: its loss and every gradient.
fn small_model(classes: usize) -> Result<(Graph, Vec<(&'static str, Array)>)> {
    let (builder, tokens, width) = (Builder::new(), 24, 64);
    let staged = Role::Weight {
        format: Format::F16,
        transposed_too: true,
    };
    let targets = (0..tokens).map(|at| (at * 7919 % classes) as i32);
    let given = vec![
        ("x", noise(&[tokens, width], 1.0)),
        ("gain", noise(&[width], 1.5)),
        ("query", noise(&[128, width], 0.2)),
        ("key", noise(&[32, width], 0.2)),
        ("down", noise(&[width, 128], 0.2)),
        ("classifier", noise(&[classes, width], 0.1)),
        ("angles", noise(&[1, tokens, 8], 1.0)),
        ("targets", Array::new(&[tokens], targets.collect())?),
        ("weights", Array::new(&[tokens], vec![8f32; tokens])?),
    ];
    let port = |at: usize| {
        builder.input_as(
            given[at].0,
            given[at].1.ty().clone(),
            if (1..6).contains(&at) {
                staged
            } else {
                Role::Plain
            },
        )
    };
    let ports = (0..given.len()).map(port).collect::<Result<Vec<_>>>()?;
    let [
        x,
        gain,
        query,
        key,
        down,
        classifier,
        angles,
        targets,
        weights,
    ] = ports[..]
    else {
        unreachable!()
    };
    let normal = x.rms_norm(gain, 1e-5)?;
    let [queries, keys] = [(query, 8), (key, 2)].map(|(weight, heads)| {
        normal
            .matmul_transposed(weight)?
            .reshape([1, tokens, heads, 16])
    });
    let (queries, keys, (cos, sin)) = (queries?, keys?, (angles.cos()?, angles.sin()?));
    let options = Attention {
        scale: 0.25,
        causal: true,
    };
    let mixed = queries.rope(cos, sin)?.attention(
        keys.rope(cos, sin)?,
        keys,
        AttentionMask::default(),
        options,
    )?;
    let y = (x + mixed
        .swiglu(queries)?
        .reshape([tokens, 128])?
        .matmul_transposed(down)?)?;
    let loss = y
        .rms_norm(gain, 1e-5)?
        .cross_entropy(classifier, targets, weights)?;
    let gradients = builder.gradients(loss, &ports[..6])?;
    let outputs = given
        .iter()
        .map(|port| port.0)
        .zip(gradients)
        .chain([("loss", loss)]);
    Ok((builder.build(outputs)?, given))
}

#[test]
fn gradients_match_the_cpu_on_every_chip_in_both_plans() -> Result<()> {
    let plans = Chip::ALL
        .into_iter()
        .flat_map(|chip| [(chip, false, 100), (chip, true, 100)]);
    for (chip, is_fast, classes) in plans.chain([(Chip::M1, false, 32000), (Chip::M3, true, 32000)])
    {
        let ((graph, given), context) = (small_model(classes)?, engine(chip, is_fast));
        let on_host = host_ops(
            &context,
            &graph,
            &given
                .iter()
                .map(|(name, data)| (*name, data))
                .collect::<Vec<_>>(),
        );
        let is_heavy = |op: &&str| {
            ["matmul", "attention", "rms", "rope", "swiGlu", "cross"]
                .iter()
                .any(|it| op.starts_with(it))
        };
        assert!(
            !on_host.iter().any(is_heavy),
            "{}: {on_host:?}",
            context.description()
        );
    }
    Ok(())
}

#[test]
fn w8a8_keeps_outlier_channels_and_reaches_the_engine_as_int8() -> Result<()> {
    let values = noise(&[16, 256], 1.0).values::<f32>()?.to_vec();
    let x = Array::new(
        &[16, 256],
        values
            .iter()
            .enumerate()
            .map(|(at, x)| if at % 256 == 7 { x * 3000.0 } else { *x })
            .collect(),
    )?;
    let graph = graph_of(&x, |x| {
        // The outlier must not drown the other channels in the comparison.
        let weight = noise(&[96, 256], 0.1)
            .values::<f32>()?
            .iter()
            .enumerate()
            .map(|(at, w)| if at % 256 == 7 { w / 100.0 } else { *w })
            .collect();
        x.matmul_transposed(x.builder().constant(Array::new(&[96, 256], weight)?)?)
    });
    let int8 = W8a8::calibrate(&cpu(), &graph, &[&[("x", &x)]])?.rewrite(&graph)?;
    assert!(
        int8.nodes()
            .iter()
            .any(|node| int8.ty(node.output()).dtype == DataType::I8)
    );
    let expected = cpu().build(&graph)?.compute(&[("x", &x)])?;
    for is_fast in [true, false] {
        let (context, folder) = (engine(Chip::M4, is_fast), tempfile::tempdir().unwrap());
        context.write_programs_to(folder.path());
        let executable = context.build(&int8)?;
        assert_close(&executable.compute(&[("x", &x)])?[0], &expected[0], "W8A8");
        assert!(executable.explain(&[])?.is_all_on_device());
        let program = folder
            .path()
            .read_dir()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let text = std::fs::read_to_string(program.join("model.mil")).unwrap();
        assert_eq!(
            [
                " constexpr_affine_dequantize(",
                " quantize(",
                " dequantize("
            ]
            .map(|op| text.contains(op)),
            [is_fast; 3]
        );
    }
    Ok(())
}

#[test]
fn a_stored_plan_never_goes_beyond_the_probes() -> Result<()> {
    let fast = engine(Chip::M4, true).options().clone();
    assert_eq!(Context::new(fast.clone())?.options(), &fast);
    let strict = Context::new(Options {
        simulate: Some("no-concat".into()),
        ..fast
    })?;
    assert!(
        matches!(&strict.options().plan, AnePlan::Stored(it) if !it.has(milane::Feature::ConcatChannels))
    );
    assert!(
        strict.tensor(Type::f32([2])).is_ok() && strict.description().starts_with("simulated M4")
    );
    Ok(())
}
