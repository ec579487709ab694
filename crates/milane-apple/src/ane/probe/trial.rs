//! Runs one small program, and compares its outputs with known answers.

use half::f16;
use milane_mil::{Builder, Function, Program as Mil, Type, Var};

use super::Failure;
use crate::{
    Surface,
    ane::driver::{Blob, Driver, Program, Request, Symbol},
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

    fn row_bytes(&self) -> usize {
        (2 * self.shape[2]).next_multiple_of(Surface::ROW_ALIGN)
    }

    fn bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * self.row_bytes()
    }

    fn offset(&self, index: usize) -> usize {
        index / self.shape[2] * self.row_bytes() + index % self.shape[2] * 2
    }

    fn to_surface(&self, bytes: usize) -> Result<Surface, Failure> {
        let surface = Surface::new(bytes).map_err(|error| error.to_string())?;
        let mut memory = surface.write();
        for (index, &value) in self.values.iter().enumerate() {
            memory[self.offset(index)..][..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        }
        drop(memory);
        Ok(surface)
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
    /// Whether all inputs get surfaces of one size, and all outputs likewise.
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
        let largest = arrays
            .iter()
            .map(Array::bytes)
            .max()
            .filter(|_| self.equal_sizes);
        let port = |(name, array): (String, &Array)| {
            let strides = reported
                .iter()
                .find(|symbol| symbol.name == name)
                .and_then(|s| s.strides);
            let (row, plane) = (array.row_bytes(), array.shape[1] * array.row_bytes());
            if let Some(found) = strides.filter(|found| (found.row, found.plane) != (row, plane)) {
                return Err(format!(
                    "{name} has {found:?}, not rows of {row} and planes of {plane}"
                )
                .into());
            }
            Ok((
                name,
                array.to_surface(largest.unwrap_or(array.bytes()).max(self.min_bytes))?,
            ))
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
    let blobs: Vec<_> = text
        .weights
        .iter()
        .map(|(name, bytes)| Blob { name, bytes })
        .collect();
    Ok(driver.load(&text.source, &blobs)?)
}

impl From<milane_mil::Error> for Failure {
    fn from(error: milane_mil::Error) -> Failure {
        error.to_string().into()
    }
}
