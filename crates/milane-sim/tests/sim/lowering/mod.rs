//! Graphs lowered for Core ML and run from their package's bytes, against the CPU backend.

mod exactness;
mod layers;
mod ops;
mod packages;

use std::cell::RefCell;

use milane_cpu::Cpu;
use milane_graph::{
    Array, Backend, Builder, DataType, Graph, Number, Op, Operand, Port, Result, Type,
};
use milane_mil::lower::{Feature, Options, lower};
use milane_mil::{Program, Tensor};
use milane_sim::{CoreMl, Settings};

fn core_ml() -> CoreMl {
    let settings = Settings::from_env(Default::default()).unwrap();
    CoreMl::new(Settings {
        threads: 1,
        ..settings
    })
}

fn array(ty: Type, values: impl IntoIterator<Item = f64>) -> Array {
    let bytes = values
        .into_iter()
        .flat_map(|value| Number::from(value).to_bytes(ty.dtype));
    let mut bytes: Vec<u8> = bytes.collect();
    if ty.dtype.bits() == 4 {
        bytes = bytes
            .chunks(2)
            .map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4)
            .collect();
    }
    Array::from_bytes(ty, bytes).unwrap()
}

fn values(array: &Array) -> Vec<f64> {
    array.numbers().map(Number::to_f64).collect()
}

fn refusals(graph: &Graph) -> Vec<String> {
    let refusal = milane_mil::lower::refusals(graph);
    let named = |id: usize| refusal(id).map(|_| graph.nodes()[id].op.name().to_owned());
    (0..graph.nodes().len()).filter_map(named).collect()
}

fn on_cpu(graph: &Graph, data: &[Array]) -> Vec<Vec<f64>> {
    let cpu = Cpu::new(milane_cpu::Options {
        threads: 1,
        ..Default::default()
    })
    .unwrap();
    let holding =
        |(port, data): (&Port, &Array)| cpu.constant(data, data.dtype(), port.role).unwrap();
    let inputs: Vec<_> = graph.inputs().iter().zip(data).map(holding).collect();
    let blank = |port: &Port| cpu.alloc(graph.ty(port.value), port.role).unwrap();
    let mut outputs: Vec<_> = graph.outputs().iter().map(blank).collect();
    let program = cpu.compile(graph).unwrap();
    program
        .run(
            &Vec::from_iter(&inputs),
            &mut Vec::from_iter(&mut outputs),
            &mut [],
        )
        .unwrap();
    let read = |(port, buffer): (&Port, milane_graph::Buffer)| {
        let ty = graph.ty(port.value);
        values(&Array::filled_by(ty.clone(), |bytes| buffer.read(ty.dtype, bytes)).unwrap())
    };
    graph.outputs().iter().zip(outputs).map(read).collect()
}

/// `data` as the host hands it to Core ML.
fn features<'a>(features: &'a [Option<Feature>], data: &[Array]) -> Vec<(&'a str, Tensor)> {
    let present = features
        .iter()
        .zip(data)
        .filter_map(|(feature, data)| Some((feature.as_ref()?, data)));
    let tensor =
        |feature: &Feature, data| Tensor::from_values(feature.ty.clone(), values(data)).unwrap();
    present
        .map(|(feature, data)| (feature.name.as_str(), tensor(feature, data)))
        .collect()
}

fn on_core_ml(graph: &Graph, data: &[Array], stay_half: bool) -> Vec<Vec<f64>> {
    let lowered = lower(
        graph,
        &Options {
            stay_half,
            ..Options::default()
        },
    );
    let lowered = lowered.unwrap_or_else(|error| panic!("{error}\n{graph}"));
    let package = Program::from(lowered.function).to_package().unwrap();
    let session = core_ml().open(&package);
    let results =
        session.and_then(|mut session| session.predict("main", &features(&lowered.inputs, data)));
    let results = results.unwrap_or_else(|error| panic!("{error}\n{graph}"));
    let read = |feature: &Feature| results[&feature.name].values().collect();
    lowered
        .outputs
        .iter()
        .map(|feature| feature.as_ref().map_or(Vec::new(), read))
        .collect()
}

/// Integers must be equal, and floats close, by the measure of the largest.
#[track_caller]
fn assert_agrees(graph: &Graph, data: &[Array], stay_half: bool) {
    let (given, wanted) = (on_core_ml(graph, data, stay_half), on_cpu(graph, data));
    for ((given, wanted), port) in given.iter().zip(&wanted).zip(graph.outputs()) {
        let finite = wanted.iter().filter(|value| value.is_finite());
        let largest = finite.fold(1.0, |most, value| value.abs().max(most));
        let tolerance = match graph.ty(port.value).dtype {
            DataType::F32 => 1e-5 * largest,
            DataType::F16 if stay_half => 1e-2 * largest,
            DataType::F16 => 2e-3 * largest,
            _ => 0.0,
        };
        let agree = |(a, b): (&f64, &f64)| {
            a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan())
        };
        let nodes: Vec<_> = graph.nodes().iter().map(|node| &node.op).collect();
        assert!(
            given.len() == wanted.len() && given.iter().zip(wanted).all(agree),
            "{given:?}\nis not\n{wanted:?}\n{graph}{nodes:?}\n{data:?}"
        );
    }
}

trait Then<'b> {
    /// Any op, with this operand first.
    fn then<const N: usize>(self, op: impl Into<Op>, rest: [Operand<'b>; N])
    -> Result<Operand<'b>>;
}

impl<'b> Then<'b> for Operand<'b> {
    fn then<const N: usize>(self, op: impl Into<Op>, rest: [Self; N]) -> Result<Self> {
        self.builder().apply(op, [self].into_iter().chain(rest))
    }
}

/// Draws the operands and options of one random case.
struct Case {
    builder: Builder,
    rng: RefCell<fastrand::Rng>,
    data: RefCell<Vec<Array>>,
    /// The float type of the whole case.
    float: DataType,
    /// The least length of an axis: 0 in some cases.
    least: usize,
}

impl Case {
    fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().usize(..bound)
    }

    fn flip(&self) -> bool {
        self.below(2) == 0
    }

    fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn length(&self) -> usize {
        self.pick(&[self.least, 1, 2, 2, 2, 2, 3, 3])
    }

    /// A shape of rank `least` to 8.
    fn shape(&self, least: usize) -> Vec<usize> {
        (0..least + self.below(9 - least))
            .map(|_| self.length())
            .collect()
    }

    /// A shape that broadcasts to `shape`.
    fn within(&self, shape: &[usize]) -> Vec<usize> {
        let rest = &shape[if self.flip() {
            0
        } else {
            self.below(shape.len() + 1)
        }..];
        rest.iter()
            .map(|&length| if self.flip() { 1 } else { length })
            .collect()
    }

    /// `0..rank`, shuffled.
    fn order(&self, rank: usize) -> Vec<usize> {
        let mut axes: Vec<_> = (0..rank).collect();
        self.rng.borrow_mut().shuffle(&mut axes);
        axes
    }

    fn some_axes(&self, rank: usize) -> Vec<usize> {
        self.order(rank)[..self.below(rank + 1)].into()
    }

    fn number_type(&self) -> DataType {
        self.pick(&[self.float, self.float, DataType::I8, DataType::U8])
    }

    /// An input or a constant, of what `value` makes of numbers from -1 to 1.
    fn drawn(
        &self,
        dtype: DataType,
        shape: &[usize],
        value: impl Fn(f64) -> f64,
    ) -> Result<Operand<'_>> {
        let ty = Type::new(dtype, shape);
        ty.validate()?;
        let draw = |_| value(self.rng.borrow_mut().f64() * 2.0 - 1.0);
        self.given(array(ty.clone(), (0..ty.count()).map(draw)))
    }

    fn given(&self, data: Array) -> Result<Operand<'_>> {
        if self.below(3) == 0 {
            return self.builder.constant(data);
        }
        let name = format!("x{}", self.data.borrow().len());
        let input = self.builder.input(&name, data.ty().clone());
        self.data.borrow_mut().push(data);
        input
    }

    /// Floats in quarters from -4 to 4, or integers from all over their type's range.
    fn tensor(&self, dtype: DataType, shape: &[usize]) -> Result<Operand<'_>> {
        match dtype.integer_range() {
            Some((_, most)) => self.drawn(dtype, shape, |unit| unit * 1.2 * most as f64),
            None => self.drawn(dtype, shape, |unit| (unit * 16.0).round() / 4.0),
        }
    }

    fn floats(&self, shape: &[usize]) -> Result<Operand<'_>> {
        self.tensor(self.float, shape)
    }

    /// Negative and far too large ones among them.
    fn indices(&self, shape: &[usize]) -> Result<Operand<'_>> {
        let dtype = self.pick(&[DataType::I32, DataType::I64, DataType::U32]);
        self.drawn(dtype, shape, |unit| {
            if unit.abs() > 0.9 {
                unit * 1e12
            } else {
                unit * 5.0
            }
        })
    }
}

/// Compares Core ML with the CPU on `count` seeded cases, or `MILANE_CASES` if that is set. Cases
/// that the builder refuses do not count, and Core ML may refuse none.
#[track_caller]
fn check_cases(count: u64, make: impl for<'c> Fn(&'c Case) -> Result<Operand<'c>>) {
    let count = std::env::var("MILANE_CASES").map_or(count, |count| count.parse().unwrap());
    let mut valid = 0;
    for seed in 0..count {
        let case = Case {
            builder: Builder::allowing_empty_tensors(),
            rng: fastrand::Rng::with_seed(seed).into(),
            data: RefCell::default(),
            float: if seed % 3 == 0 {
                DataType::F16
            } else {
                DataType::F32
            },
            least: usize::from(seed % 5 != 4),
        };
        if let Ok(result) = make(&case) {
            let graph = case.builder.build([("y", result)]).unwrap();
            assert_eq!(refusals(&graph), [""; 0], "{graph}");
            assert_agrees(&graph, &case.data.borrow(), seed % 6 == 0);
            valid += 1;
        }
    }
    assert!(3 * valid > count, "only {valid} of {count} cases are valid");
}
