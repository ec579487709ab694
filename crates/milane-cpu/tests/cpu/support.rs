//! Runs a graph whole, and as its definition: decomposed, one node to a program.

use bytemuck::cast_slice;
use fastrand::Rng;
use milane_cpu::{Cpu, Options};
use milane_graph::{
    Array, Backend, Buffer, Builder, DataType, Graph, Node, Op, Port, Precision, Role, Type,
};
use milane_kernels::Isa;

pub fn cpu(precision: Precision) -> Cpu {
    Cpu::new(Options {
        threads: 3,
        precision,
    })
    .unwrap()
}

/// Floats from -1 to 1, or integers from 0 to 3.
pub fn random(rng: &mut Rng, ty: &Type) -> Array {
    let mut number = || {
        if ty.dtype.is_float() {
            rng.f64() * 2.0 - 1.0
        } else {
            rng.f64() * 4.0
        }
    };
    let bytes: Vec<u8> = (0..ty.count())
        .flat_map(|_| milane_graph::Number::from(number()).to_bytes(ty.dtype))
        .collect();
    Array::from_bytes(ty.clone(), bytes).unwrap()
}

/// Random data for the inputs, then the states.
pub fn random_data(rng: &mut Rng, graph: &Graph) -> Vec<Array> {
    graph
        .inputs()
        .iter()
        .chain(graph.states())
        .map(|port| random(rng, graph.ty(port.value)))
        .collect()
}

pub fn read(buffer: &Buffer, ty: &Type) -> Array {
    let mut words = vec![0u64; ty.bytes().div_ceil(8)];
    buffer
        .read(
            ty.dtype,
            &mut bytemuck::cast_slice_mut(&mut words)[..ty.bytes()],
        )
        .unwrap();
    Array::from_bytes(
        ty.clone(),
        cast_slice::<_, u8>(&words)[..ty.bytes()].to_vec(),
    )
    .unwrap()
}

/// Takes the inputs, then the states. Gives the outputs, then the states.
pub fn run(cpu: &Cpu, graph: &Graph, data: &[Array]) -> Vec<Array> {
    let holding =
        |(port, data): (&Port, &Array)| cpu.constant(data, data.dtype(), port.role).unwrap();
    let mut inputs: Vec<_> = graph
        .inputs()
        .iter()
        .chain(graph.states())
        .zip(data)
        .map(holding)
        .collect();
    let mut states = inputs.split_off(graph.inputs().len());
    // An element that no step writes shows as NaN.
    let stale = |port: &Port| {
        let ty = graph.ty(port.value);
        holding((
            port,
            &Array::from_bytes(ty.clone(), vec![0xff; ty.bytes()]).unwrap(),
        ))
    };
    let mut outputs: Vec<_> = graph.outputs().iter().map(stale).collect();
    let program = cpu.compile(graph).unwrap();
    program
        .run(
            &Vec::from_iter(&inputs),
            &mut Vec::from_iter(&mut outputs),
            &mut Vec::from_iter(&mut states),
        )
        .unwrap();
    let results = graph
        .outputs()
        .iter()
        .chain(graph.states())
        .zip(outputs.iter().chain(&states));
    results
        .map(|(port, buffer)| read(buffer, graph.ty(port.value)))
        .collect()
}

/// [`run`] with no fusion, no view, no role and no composite op.
pub fn run_unfused(graph: &Graph, data: &[Array]) -> Vec<Array> {
    let cpu = Cpu::new(Options {
        threads: 1,
        precision: Precision::F32,
    })
    .unwrap();
    let graph = graph.decompose(|_, _| false).unwrap();
    let mut values: Vec<Option<Array>> = vec![None; graph.value_count()];
    for (port, data) in graph.inputs().iter().chain(graph.states()).zip(data) {
        values[port.value.index()] = Some(data.clone());
    }
    let mut states = data[graph.inputs().len()..].to_vec();
    for node in graph.nodes() {
        let results = match &node.op {
            Op::Input(_) | Op::State(_) => continue,
            Op::Constant(constant) => vec![constant.0.clone()],
            _ => run_node(&cpu, node, &values),
        };
        if let Op::Update(_) = node.op {
            states[graph.state_of(node.output()).unwrap()] = results[0].clone();
        }
        node.outputs
            .iter()
            .zip(results)
            .for_each(|(value, result)| values[value.index()] = Some(result));
    }
    graph
        .outputs()
        .iter()
        .map(|port| values[port.value.index()].clone().unwrap())
        .chain(states)
        .collect()
}

fn run_node(cpu: &Cpu, node: &Node, values: &[Option<Array>]) -> Vec<Array> {
    let builder = Builder::allowing_empty_tensors();
    let is_update = matches!(node.op, Op::Update(_));
    let (mut slots, mut data) = (Vec::new(), Vec::new());
    for (slot, value) in node.slots.iter().enumerate() {
        let array = value.and_then(|value| values[value.index()].clone());
        let port = if is_update && slot == 0 {
            Builder::state
        } else {
            Builder::input_as
        };
        slots.push(array.as_ref().map(|array| {
            port(&builder, &slot.to_string(), array.ty().clone(), Role::Plain).unwrap()
        }));
        data.extend(array);
    }
    data.rotate_left(usize::from(is_update));
    let results = builder.op(node.op.clone(), &slots).unwrap();
    run(
        cpu,
        &builder
            .build(
                results
                    .into_iter()
                    .enumerate()
                    .map(|(index, y)| (index.to_string(), y)),
            )
            .unwrap(),
        &data,
    )
}

/// Checks `‖actual - expected‖ ≤ tolerance · max(‖expected‖, 0.01)` for each pair.
#[track_caller]
pub fn assert_close(
    actual: &[Array],
    expected: &[Array],
    tolerance: f64,
    what: impl std::fmt::Display,
) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let pairs = || {
            actual
                .numbers()
                .zip(expected.numbers())
                .map(|(a, b)| (a.to_f64(), b.to_f64()))
        };
        let error = pairs()
            .filter(|(a, b)| a != b)
            .map(|(a, b)| (a - b).powi(2))
            .sum::<f64>()
            .sqrt();
        let size = pairs()
            .filter(|(_, b)| b.is_finite())
            .map(|(_, b)| b * b)
            .sum::<f64>()
            .sqrt()
            .max(0.01);
        let tolerance = if expected.dtype() == DataType::F16 {
            tolerance.max(2e-3)
        } else {
            tolerance
        };
        assert!(
            error <= tolerance * size,
            "result {index} is off by {}: {actual:?}, not {expected:?}\n{what}",
            error / size
        );
    }
}

/// Checks that the planned graph agrees with its definition at every instruction set.
#[track_caller]
pub fn check_with(graph: &Graph, data: &[Array], precision: Precision, tolerance: f64) {
    let expected = run_unfused(graph, data);
    for isa in Isa::available() {
        let actual = isa.scope(|| run(&cpu(precision), graph, data));
        assert_close(
            &actual,
            &expected,
            tolerance,
            format_args!("at {isa} in {precision:?}:\n{graph}"),
        );
    }
}

/// [`check_with`] on random data, in f32.
#[track_caller]
pub fn check(graph: &Graph) {
    check_with(
        graph,
        &random_data(&mut Rng::with_seed(1), graph),
        Precision::F32,
        1e-5,
    );
}

/// The names of the steps that one dispatch runs, sorted, without their shapes.
pub fn step_names(cpu: &Cpu, graph: &Graph) -> Vec<String> {
    cpu.start_profile();
    run(cpu, graph, &random_data(&mut Rng::with_seed(1), graph));
    let name = |step: &milane_cpu::StepTime| step.name.split(" [").next().unwrap().to_owned();
    let mut names: Vec<_> = cpu
        .finish_profile()
        .iter()
        .flat_map(|step| vec![name(step); step.calls as usize])
        .collect();
    names.sort();
    names
}
