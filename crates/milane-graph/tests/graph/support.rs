//! Builds and runs small graphs.

use std::fmt::Display;
use std::sync::LazyLock;

use fastrand::Rng;
use milane_cpu::{Cpu, Options};
use milane_graph::{Array, Backend, Builder, Element, Graph, Operand, Result, Role, Type};

pub static CPU: LazyLock<Cpu> = LazyLock::new(|| {
    Cpu::new(Options {
        threads: 1,
        ..Options::default()
    })
    .unwrap()
});

pub fn graph(recipe: impl for<'b> Fn(&'b Builder) -> Result<Operand<'b>>) -> Graph {
    let builder = Builder::new();
    builder.build([("y", recipe(&builder).unwrap())]).unwrap()
}

/// Operands with no names to invent.
pub trait Operands {
    fn floats(&self, shape: &[usize]) -> Operand<'_>;
    fn weights(&self, shape: &[usize]) -> Operand<'_>;
    fn values<T: Element>(&self, shape: &[usize], values: &[T]) -> Operand<'_>;
}

impl Operands for Builder {
    fn floats(&self, shape: &[usize]) -> Operand<'_> {
        let name = format!("x{}", self.graph().inputs().len());
        self.input(&name, Type::f32(shape)).unwrap()
    }

    fn weights(&self, shape: &[usize]) -> Operand<'_> {
        let mut rng = Rng::with_seed(self.graph().nodes().len() as u64);
        self.constant(random(&mut rng, shape)).unwrap()
    }

    fn values<T: Element>(&self, shape: &[usize], values: &[T]) -> Operand<'_> {
        self.constant(Array::new(shape, values.to_vec()).unwrap())
            .unwrap()
    }
}

/// Values from -1 to 1.
pub fn random(rng: &mut Rng, shape: &[usize]) -> Array {
    let values = (0..shape.iter().product()).map(|_| rng.f32() * 2.0 - 1.0);
    Array::new(shape, values.collect()).unwrap()
}

pub fn random_inputs(rng: &mut Rng, graph: &Graph) -> Vec<Array> {
    graph
        .inputs()
        .iter()
        .map(|port| random(rng, &graph.ty(port.value).sizes()))
        .collect()
}

/// Compiles a graph with no state into a function from its inputs to its outputs.
pub fn compile(graph: &Graph) -> impl Fn(&[Array]) -> Vec<Array> {
    let program = CPU.compile(graph).unwrap();
    move |inputs| {
        let inputs: Vec<_> = inputs
            .iter()
            .map(|data| CPU.constant(data, data.dtype(), Role::Plain).unwrap())
            .collect();
        let types = || graph.outputs().iter().map(|port| graph.ty(port.value));
        let mut outputs: Vec<_> = types()
            .map(|ty| CPU.alloc(ty, Role::Plain).unwrap())
            .collect();
        program
            .run(
                &Vec::from_iter(&inputs),
                &mut Vec::from_iter(&mut outputs),
                &mut [],
            )
            .unwrap();
        let read = |ty: &Type, buffer: milane_graph::Buffer| {
            Array::filled_by(ty.clone(), |bytes| buffer.read(ty.dtype, bytes))
        };
        types()
            .zip(outputs)
            .map(|(ty, buffer)| read(ty, buffer).unwrap())
            .collect()
    }
}

pub fn numbers(data: &Array) -> Vec<f64> {
    data.numbers().map(|number| number.to_f64()).collect()
}

/// Requires two graphs to agree on random inputs, to 1e-4 of each output's largest element.
#[track_caller]
pub fn assert_same(a: &Graph, b: &Graph, what: impl Display) {
    let inputs = random_inputs(&mut Rng::with_seed(1), a);
    for (first, second) in compile(a)(&inputs).iter().zip(compile(b)(&inputs)) {
        assert_eq!(first.ty(), second.ty(), "{what}");
        let (first, second) = (numbers(first), numbers(&second));
        let size = first
            .iter()
            .filter(|x| x.is_finite())
            .fold(0.1, |size, x| x.abs().max(size));
        for (x, y) in first.into_iter().zip(second) {
            assert!(
                x == y || (x - y).abs() <= 1e-4 * size,
                "{what}: {x} against {y}\n{a}\n{b}"
            );
        }
    }
}

/// The names of the ops that compute something.
pub fn op_names(graph: &Graph) -> Vec<&'static str> {
    graph
        .nodes()
        .iter()
        .filter(|node| !node.op.is_source())
        .map(|node| node.op.name())
        .collect()
}
