//! Building small programs, and running them on surfaces.

use milane_apple::ane::driver::{Blob, Driver, Error, Program, Request};
use milane_apple::{Chip, Surface};
use milane_kernels::{Element, Pool, Rows, convert_rows};
use milane_mil::{self as mil, Builder, Text, Type, Var};
use milane_sim::{Ane, Rule, Settings};

pub fn engine(chip: Chip, rules: &[Rule]) -> Ane {
    Ane::new(Settings {
        threads: 1,
        ..Settings::new(chip).with_rules(rules.iter().copied())
    })
}

/// A program from fp16 inputs `i00`, `i01`, ... to one output `o00`.
pub fn text(
    shapes: &[&[usize]],
    body: impl FnOnce(&mut Builder, &[Var]) -> mil::Result<Var>,
) -> Text {
    let mut b = Builder::new("main");
    let declare = |(index, shape): (usize, &&[usize])| {
        b.input(&format!("i{index:02}"), Type::f16(*shape)).unwrap()
    };
    let inputs: Vec<_> = shapes.iter().enumerate().map(declare).collect();
    let result = body(&mut b, &inputs).unwrap();
    b.output("o00", result).unwrap();
    mil::Program::from(b.finish().unwrap()).to_text()
}

/// The simplest program: `o00 = factor * i00`.
pub fn scaling(width: usize, factor: f64) -> Text {
    text(&[&[1, 1, 1, width]], |b, x| b.mul(x[0], factor))
}

pub fn load(ane: &Ane, text: &Text) -> Result<Box<dyn Program>, Error> {
    let blobs: Vec<_> = text
        .weights
        .iter()
        .map(|(name, bytes)| Blob { name, bytes })
        .collect();
    ane.load(&text.source, &blobs)
}

/// The message with which `text` fails to load.
pub fn refusal(ane: &Ane, text: &Text) -> String {
    load(ane, text)
        .err()
        .expect("the program must be refused")
        .to_string()
}

fn padded(width: usize) -> usize {
    (2 * width).next_multiple_of(Surface::ROW_ALIGN)
}

/// A surface that holds `values` as fp16, in padded rows of `width`.
pub fn surface(values: &[f32], width: usize) -> Surface {
    let rows = Rows {
        count: values.len() / width,
        len: width,
        source_stride: 4 * width,
        target_stride: padded(width),
    };
    let surface = Surface::new(rows.count * rows.target_stride).unwrap();
    convert_rows(
        Pool::serial(),
        rows,
        Element::F32,
        bytemuck::cast_slice(values),
        Element::F16,
        &mut surface.write(),
    );
    surface
}

/// The first `count` padded rows of `width` on `surface`.
pub fn read(surface: &Surface, count: usize, width: usize) -> Vec<f32> {
    let rows = Rows {
        count,
        len: width,
        source_stride: padded(width),
        target_stride: 4 * width,
    };
    let mut values = vec![0.0_f32; count * width];
    convert_rows(
        Pool::serial(),
        rows,
        Element::F16,
        &surface.read(),
        Element::F32,
        bytemuck::cast_slice_mut(&mut values),
    );
    values
}

/// Binds surfaces by position, as a caller that ignores names would.
pub fn request(program: &dyn Program, inputs: &[Surface], outputs: &[Surface]) -> Box<dyn Request> {
    let indexed = |surfaces: &[Surface]| surfaces.iter().cloned().enumerate().collect();
    let bindings = milane_apple::ane::driver::Bindings {
        procedure: 0,
        inputs: indexed(inputs),
        outputs: indexed(outputs),
    };
    program.request(bindings).unwrap()
}

/// Runs `text` once, and returns an output of `rows` by `width`.
pub fn run(
    ane: &Ane,
    text: &Text,
    inputs: &[Surface],
    [rows, width]: [usize; 2],
) -> Result<Vec<f32>, Error> {
    let outputs = [Surface::new(rows * padded(width)).unwrap()];
    request(&*load(ane, text)?, inputs, &outputs).evaluate()?;
    Ok(read(&outputs[0], rows, width))
}

/// Applies `body` to one row of values.
pub fn apply(
    ane: &Ane,
    x: &[f32],
    body: impl FnOnce(&mut Builder, Var) -> mil::Result<Var>,
) -> Vec<f32> {
    let text = text(&[&[1, 1, 1, x.len()]], |b, x| body(b, x[0]));
    run(ane, &text, &[surface(x, x.len())], [1, x.len()]).unwrap()
}
