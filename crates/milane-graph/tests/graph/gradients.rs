//! Every gradient against finite differences.

use std::collections::BTreeSet;

use fastrand::Rng;
use milane_graph::ops::{ImageLayout, SupportLimits};
use milane_graph::{Array, Builder, DataType, Graph, Type};

use crate::samples;
use crate::support::{Operands, compile, graph, numbers, op_names, random, random_inputs};

const STEP: f32 = 1.0 / 512.0;

/// The graph of the gradients of `Σ y · weights` with respect to each input.
fn gradient_graph(graph: &Graph, weights: &Array) -> Graph {
    let builder = Builder::new();
    let inputs: Vec<_> = graph
        .inputs()
        .iter()
        .map(|port| builder.floats(&graph.ty(port.value).sizes()))
        .collect();
    let loss = builder.inline(graph, &inputs, &[]).unwrap()[0] * builder.constant(weights.clone());
    let gradients = builder.gradients(loss.unwrap(), &inputs).unwrap();
    builder
        .build(
            gradients
                .into_iter()
                .enumerate()
                .map(|(index, dx)| (index.to_string(), dx)),
        )
        .unwrap()
}

fn check(graph: &Graph, rng: &mut Rng) {
    let (inputs, weights) = (
        random_inputs(rng, graph),
        random(rng, &graph.ty(graph.outputs()[0].value).sizes()),
    );
    let (forward, gradients) = (
        compile(graph),
        compile(&gradient_graph(graph, &weights))(&inputs),
    );
    let weights = numbers(&weights);
    let loss = |input: usize, element: usize, step: f32| -> f64 {
        let (mut moved, mut values) = (
            inputs.clone(),
            inputs[input].values::<f32>().unwrap().to_vec(),
        );
        values[element] += step;
        moved[input] = Array::new(&inputs[input].ty().sizes(), values).unwrap();
        numbers(&forward(&moved)[0])
            .iter()
            .zip(&weights)
            .map(|(y, weight)| y * weight)
            .sum()
    };
    let (centre, mut kinks, mut checked) = (loss(0, 0, 0.0), 0, 0);
    for (input, gradient) in gradients.iter().enumerate() {
        assert_eq!(gradient.ty(), inputs[input].ty());
        for (element, actual) in numbers(gradient).into_iter().enumerate() {
            let [left, right] =
                [-STEP, STEP].map(|step| (loss(input, element, step) - centre) / f64::from(step));
            let expected = (left + right) / 2.0;
            let size = expected.abs().max(1.0);
            // A step across a kink or a jump says nothing about the slope.
            let is_kink = (left - right).abs() > 0.03 * size;
            let is_right = (actual - expected).abs() <= 2e-3 * size;
            assert!(
                is_kink || is_right,
                "input {input}, element {element}: {actual}, not {expected}\n{graph}"
            );
            (kinks, checked) = (kinks + usize::from(!is_right), checked + 1);
        }
    }
    assert!(
        kinks * 8 <= checked,
        "{kinks} of {checked} slopes are unchecked\n{graph}"
    );
}

#[test]
fn gradients_match_finite_differences() {
    for graph in samples::all() {
        check(&graph, &mut Rng::with_seed(3));
    }
}

#[test]
fn every_op_with_float_results_has_a_sample() {
    let sampled: BTreeSet<_> = samples::all().iter().flat_map(op_names).collect();
    let limits = SupportLimits::of_builder(ImageLayout::Nchw).ops;
    let has_floats = |name: &&str| {
        limits[name]
            .get("output")
            .is_none_or(|output| output.data_types.contains(&DataType::F32))
    };
    let missing: Vec<_> = limits
        .keys()
        .copied()
        .filter(has_floats)
        .filter(|name| !sampled.contains(name))
        .collect();
    // The next test has `cast`, and `split` is made of slices.
    assert_eq!(missing, ["cast", "split"]);
}

#[test]
fn a_gradient_passes_through_float_casts_and_stops_at_integers() {
    let through = |dtype| {
        let gradient = graph(|b| {
            let x = b.input("x", Type::f32([2]))?;
            Ok(b.gradients((x.cast(dtype)?.cast(DataType::F32)? * 3.0)?, &[x])?[0])
        });
        numbers(&compile(&gradient)(&[Array::new(&[2], vec![0.3f32, -7.0]).unwrap()])[0])
    };
    assert_eq!(
        [through(DataType::F16), through(DataType::I32)],
        [[3.0; 2], [0.0; 2]]
    );
}

#[test]
fn gradients_are_finite_at_zeros() {
    let zeros = Array::new(&[1, 1, 2, 2], vec![0f32; 4]).unwrap();
    let graphs = [
        graph(|b| b.floats(&[1, 1, 2, 2]).reduce_l2([3], false)),
        graph(|b| b.floats(&[1, 1, 2, 2]).reduce_product([3], false)),
        graph(|b| b.floats(&[1, 1, 2, 2]).l2_pool2d(Default::default())),
        graph(|b| b.floats(&[1, 1, 2, 2]).pow(b.scalar(DataType::F32, 2)?)),
    ];
    for graph in graphs {
        let weights = random(
            &mut Rng::with_seed(1),
            &graph.ty(graph.outputs()[0].value).sizes(),
        );
        let gradient = compile(&gradient_graph(&graph, &weights))(std::slice::from_ref(&zeros));
        assert_eq!(numbers(&gradient[0]), [0.0; 4], "{graph}");
    }
}
