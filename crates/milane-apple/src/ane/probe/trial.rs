//! Runs one small program, and compares its outputs with known answers.

use half::f16;
use milane_mil::{Builder, Function, Program as Mil, Type, Var};

use super::Failure;
use crate::{
    Surface,
    ane::{
        driver::{Driver, Program, Request, Symbol},
        engine::blobs,
        layout::Layout,
    },
};

/// `[C, H, W]` of a `[1, C, H, W]` port.
pub(super) type Shape = [usize; 3];

/// The values of a port.
#[derive(Clone)]
pub(super) struct Array {
    shape: Shape,
    pub(super) values: Vec<f32>,
}

impl Array {
    pub(super) fn from_fn(
        shape @ [channels, height, width]: Shape,
        value: impl Fn(Shape) -> f32,
    ) -> Array {
        let place = |index| {
            [
                index / width / height,
                index / width % height,
                index % width,
            ]
        };
        Array {
            shape,
            values: (0..channels * height * width)
                .map(|i| value(place(i)))
                .collect(),
        }
    }

    /// Scattered fp16 values between `low` and `high`, so that a misplaced one shows.
    pub(super) fn noise(shape: Shape, low: f32, high: f32) -> Array {
        let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
        let value = |_| f16::from_f32(low + (high - low) * random.f32()).to_f32();
        Array {
            shape,
            values: (0..shape.iter().product()).map(value).collect(),
        }
    }

    pub(super) fn at(&self, [channel, row, column]: Shape) -> f32 {
        self.values[(channel * self.shape[1] + row) * self.shape[2] + column]
    }

    pub(super) fn map(&self, function: impl Fn(f32) -> f32) -> Array {
        Array {
            shape: self.shape,
            values: self.values.iter().copied().map(function).collect(),
        }
    }

    fn layout(&self) -> Layout {
        let [planes, height, width] = self.shape;
        Layout {
            planes,
            height,
            width,
        }
    }

    fn offset(&self, index: usize) -> usize {
        2 * (index / self.shape[2] * self.layout().stride() + index % self.shape[2])
    }

    fn write_to(&self, surface: &Surface) {
        let mut memory = surface.write();
        for (index, &value) in self.values.iter().enumerate() {
            memory[self.offset(index)..][..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        }
    }

    /// `tolerance` is a share of the largest finite value.
    fn expect_in(&self, surface: &Surface, tolerance: f32) -> Result<(), Failure> {
        let finite = self.values.iter().filter(|value| value.is_finite());
        let allowed = tolerance * finite.fold(0.0, |largest, value| value.abs().max(largest));
        let memory = surface.read();
        for (index, &expected) in self.values.iter().enumerate() {
            let offset = self.offset(index);
            let found = f16::from_le_bytes([memory[offset], memory[offset + 1]]).to_f32();
            if !(found == expected || (found - expected).abs() <= allowed) {
                return Err(format!("element {index} is {found}, not {expected}").into());
            }
        }
        Ok(())
    }
}

/// Inputs and the outputs that they must give. By default every form is the safe one.
pub(super) struct Trial {
    pub(super) inputs: Vec<Array>,
    pub(super) outputs: Vec<Array>,
    pub(super) min_bytes: usize,
    /// Whether all inputs get flat surfaces of one size, and all outputs likewise, as in the safe
    /// plan. Otherwise each is an image of its own size, as a tensor is.
    pub(super) equal_sizes: bool,
    pub(super) tolerance: f32,
}

impl Trial {
    pub(super) fn new(input: Array, output: Array) -> Trial {
        Trial::several(vec![input], vec![output])
    }

    pub(super) fn several(inputs: Vec<Array>, outputs: Vec<Array>) -> Trial {
        Trial {
            inputs,
            outputs,
            min_bytes: Surface::SAFE_BYTES,
            equal_sizes: true,
            tolerance: 0.01,
        }
    }

    /// Checks a function of one input and one output.
    pub(super) fn run(
        &self,
        driver: &dyn Driver,
        body: impl FnOnce(&mut Builder, Var) -> milane_mil::Result<Var>,
    ) -> Result<(), Failure> {
        self.run_several(driver, |b, inputs| Ok(vec![body(b, inputs[0])?]))
    }

    pub(super) fn run_several(
        &self,
        driver: &dyn Driver,
        body: impl FnOnce(&mut Builder, &[Var]) -> milane_mil::Result<Vec<Var>>,
    ) -> Result<(), Failure> {
        let program = load(driver, vec![self.function("main", 0, body)?])?;
        self.check(&*program, "main", 0)
    }

    /// The ports are numbered from `first`, so that those of two functions can differ.
    pub(super) fn function(
        &self,
        name: &str,
        first: usize,
        body: impl FnOnce(&mut Builder, &[Var]) -> milane_mil::Result<Vec<Var>>,
    ) -> Result<Function, Failure> {
        let mut b = Builder::new(name);
        let mut inputs = Vec::new();
        for (
            name,
            Array {
                shape: [c, h, w], ..
            },
        ) in names('i', first).zip(&self.inputs)
        {
            inputs.push(b.input(&name, Type::f16([1, *c, *h, *w]))?);
        }
        for (name, output) in names('o', first).zip(body(&mut b, &inputs)?) {
            b.output(&name, output)?;
        }
        Ok(b.finish()?)
    }

    pub(super) fn check(
        &self,
        program: &dyn Program,
        function: &str,
        first: usize,
    ) -> Result<(), Failure> {
        let (request, outputs) = self.request(program, function, first)?;
        request.evaluate()?;
        let mut pairs = self.outputs.iter().zip(&outputs);
        pairs.try_for_each(|(expected, surface)| expected.expect_in(surface, self.tolerance))
    }

    /// A request over new surfaces, and its outputs. They start as NaN, which no engine produces.
    pub(super) fn request(
        &self,
        program: &dyn Program,
        function: &str,
        first: usize,
    ) -> Result<(Box<dyn Request>, Vec<Surface>), Failure> {
        let interface = program.interface();
        let blanks: Vec<_> = self
            .outputs
            .iter()
            .map(|array| array.map(|_| f32::NAN))
            .collect();
        let inputs = self.surfaces(&self.inputs, names('i', first), &interface.inputs)?;
        let outputs = self.surfaces(&blanks, names('o', first), &interface.outputs)?;
        let [input_ports, output_ports] = [&inputs, &outputs].map(|ports| {
            ports
                .iter()
                .map(|(name, surface)| (&**name, surface))
                .collect::<Vec<_>>()
        });
        let request = program.request(interface.bind(function, &input_ports, &output_ports)?)?;
        Ok((request, outputs.into_iter().map(|port| port.1).collect()))
    }

    fn surfaces(
        &self,
        arrays: &[Array],
        names: impl Iterator<Item = String>,
        reported: &[Symbol],
    ) -> Result<Vec<(String, Surface)>, Failure> {
        let sizes = arrays.iter().map(|array| array.layout().bytes());
        let largest = sizes.fold(self.min_bytes, usize::max);
        let port = |(name, array): (String, &Array)| {
            let layout = array.layout();
            layout.check(&name, reported)?;
            let surface = match self.equal_sizes {
                true => Surface::new(largest),
                false => Surface::image(layout.width, layout.rows(), self.min_bytes),
            };
            let surface = surface.map_err(|error| error.to_string())?;
            array.write_to(&surface);
            Ok((name, surface))
        };
        names.zip(arrays).map(port).collect()
    }
}

fn names(prefix: char, first: usize) -> impl Iterator<Item = String> {
    (first..).map(move |number| format!("{prefix}{number:02}"))
}

pub(super) fn load(
    driver: &dyn Driver,
    functions: Vec<Function>,
) -> Result<Box<dyn Program>, Failure> {
    let text = Mil::new(functions)?.to_text();
    Ok(driver.load(&text.source, &blobs(&text))?)
}

impl From<milane_mil::Error> for Failure {
    fn from(error: milane_mil::Error) -> Failure {
        error.to_string().into()
    }
}
