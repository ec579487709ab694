//! Random graphs agree with their nodes run one at a time, whatever is fused and whatever the roles.

use fastrand::Rng;
use milane_graph::ops::MatMul;
use milane_graph::{Builder, Format, Graph, Operand, Precision, Result, Role, Type, Update};

use crate::support::{assert_close, cpu, random, random_data, run, run_unfused};

const SHAPES: [&[usize]; 7] = [&[6, 6], &[6, 6], &[6, 6], &[2, 6, 6], &[6], &[6, 1], &[]];

fn role(rng: &mut Rng) -> Role {
    let weight = Role::Weight {
        format: Format::F32,
        transposed_too: rng.bool(),
    };
    [Role::Plain, Role::Activation, Role::Cache, weight][rng.usize(..4)]
}

/// Some op on `x` and `y`. It fails if their shapes do not suit it.
fn random_op<'b>(rng: &mut Rng, x: Operand<'b>, y: Operand<'b>) -> Result<Operand<'b>> {
    let mut axes: Vec<_> = (0..x.rank()).collect();
    rng.shuffle(&mut axes);
    match rng.usize(..19) {
        0..4 => x.builder().apply(
            MatMul {
                transpose_a: rng.usize(..4) == 0,
                transpose_b: rng.bool(),
            },
            [x, y],
        ),
        4..7 => x + y,
        7 => y.tanh()? * x,
        8 => x * 0.25,
        9 => x.relu(),
        10 => x.gelu(),
        11 => x.transpose(axes),
        12 => x.reshape([x.ty().count() / 6, 6]),
        13 => x.expand([2, 6, 6]),
        14 => x.narrow(0, 1, 1),
        15 => x.reverse(axes.into_iter().take(1)),
        16 => x.rms_norm(y, 0.1),
        17 => x.swiglu(y),
        _ => x.reduce_mean(axes.into_iter().take(1), rng.bool()),
    }
}

fn random_graph(rng: &mut Rng) -> Result<Graph> {
    let builder = Builder::new();
    let (mut values, mut states) = (Vec::new(), Vec::new());
    for index in 0..7 {
        let (name, ty) = (
            format!("x{index}"),
            Type::f32(SHAPES[rng.usize(..SHAPES.len())]),
        );
        values.push(match index {
            0 | 1 => builder.constant(random(rng, &ty))?,
            2 | 3 => builder.state(&name, ty, role(rng))?,
            _ => builder.input_as(&name, ty, role(rng))?,
        });
        states.extend(matches!(index, 2 | 3).then_some(index));
    }
    let mut last = values[6];
    for _ in 0..40 {
        let x = if rng.bool() {
            last
        } else {
            values[rng.usize(..values.len())]
        };
        let (y, state) = (values[rng.usize(..values.len())], states[rng.usize(..2)]);
        if rng.usize(..6) == 0 {
            let how = if rng.bool() { Update::Set } else { Update::Add };
            values[state] = values[state].update(how, x).unwrap_or(values[state]);
        } else if let Some(result) = random_op(rng, x, y)
            .ok()
            .filter(|result| result.value() != x.value())
        {
            last = result;
            values.push(result);
        }
    }
    let outputs = [
        last,
        values[rng.usize(..values.len())],
        values[rng.usize(..values.len())],
    ];
    builder.build_as(
        outputs
            .into_iter()
            .enumerate()
            .map(|(index, output)| (format!("y{index}"), output, role(rng))),
    )
}

#[test]
fn fusion_and_roles_change_nothing() {
    let cpu = cpu(Precision::F32);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let graph = random_graph(&mut rng).unwrap();
        let data = random_data(&mut rng, &graph);
        assert_close(
            &run(&cpu, &graph, &data),
            &run_unfused(&graph, &data),
            1e-4,
            format_args!("seed {seed}:\n{graph}"),
        );
    }
}
