//! Converts a graph file to a Core ML package, and checks the package before it is written.

use std::fmt;
use std::path::{Path, PathBuf};

use milane::convert::{Choices, Comparison, Conversion, Signature};
use milane::{
    Array, ComputeUnits, Context, CoreMlOptions, Device, Error, Graph, Number, Op, Options,
    Precision, Result, Value,
};
use serde::Serialize;

use crate::{GraphFile, npz};

/// What to convert, and how.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// An ONNX model or a milane graph.
    pub file: &'a Path,
    /// The `.mlpackage` to write.
    pub out: &'a Path,
    /// Sizes for named dimensions. Others are taken from `inputs`.
    pub sizes: Choices,
    /// An `.npz` file of inputs to compare on, in place of seeded ones.
    pub inputs: Option<&'a Path>,
    /// The seed of those.
    pub seed: u64,
    /// `F16` or `F32`.
    pub precision: Precision,
    /// A folder for the compiled `.mlmodelc`.
    pub compiled: Option<&'a Path>,
    /// Whether an earlier package may be replaced.
    pub force: bool,
}

/// What was written, and how it compares.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The package.
    pub out: PathBuf,
    /// Its size.
    pub bytes: usize,
    /// What it computes in.
    pub precision: Precision,
    /// Whether `functions` are the sizes of one function with enumerated shapes.
    pub flexible: bool,
    /// The ports of each function.
    pub functions: Vec<Signature>,
    /// Whether the inputs of the comparison were made up.
    pub seeded: bool,
    /// The package beside the graph. A graph with state is not compared.
    pub comparison: Option<Comparison>,
    /// The `.mlmodelc`, if one was asked for.
    pub compiled: Option<PathBuf>,
}

/// Converts the file. The package is tried on the Core ML that `options` names; for `auto`, on this
/// system's if it has one, and else on the simulator.
pub fn convert(options: Options, mut request: Request<'_>) -> Result<Report> {
    Conversion::check_destination(request.out, request.force)?;
    let name = request.out.file_name().unwrap_or_default();
    let compiled = request
        .compiled
        .map(|folder| folder.join(name).with_extension("mlmodelc"));
    if let Some(path) = compiled
        .as_ref()
        .filter(|path| path.exists() && !request.force)
    {
        return Err(Error::in_file(path, "exists; replace it with --force"));
    }
    let (context, file) = (
        core_ml(options, request.compiled.is_some())?,
        GraphFile::open(request.file)?,
    );
    let given = request
        .inputs
        .map(|path| npz::read(path, context.cpu()))
        .transpose()?;
    if let Some(arrays) = &given {
        add_sizes_of(arrays, &file, &context, &mut request.sizes)?;
    }
    let conversion = Conversion::at_sizes(
        &context,
        |sizes| file.graph(sizes, &context),
        &request.sizes,
        request.precision,
    )?;
    let graph = conversion
        .graphs()
        .next()
        .expect("a package has a function");
    let seeded = given.is_none();
    let arrays = given.map_or_else(|| seeded_inputs(graph, request.seed), Ok)?;
    let inputs: Vec<_> = arrays
        .iter()
        .map(|(name, array)| (name.as_str(), array))
        .collect();
    let comparison = graph
        .states()
        .is_empty()
        .then(|| conversion.compare(&context, &inputs))
        .transpose()?;

    conversion.write(request.out)?;
    compiled
        .iter()
        .try_for_each(|path| conversion.compile(&context, path))?;
    Ok(Report {
        out: request.out.into(),
        bytes: conversion.bytes(),
        precision: request.precision,
        flexible: conversion.is_flexible(),
        functions: conversion.signatures(),
        seeded,
        comparison,
        compiled,
    })
}

fn core_ml(options: Options, must_compile: bool) -> Result<Context> {
    let coreml = CoreMlOptions {
        units: Some(ComputeUnits::Ane),
        cache_bytes: 0,
        placement: true,
        ..CoreMlOptions::default()
    };
    let open = |device| {
        Context::new(Options {
            device,
            precision: Precision::F32,
            coreml: coreml.clone(),
            ..options.clone()
        })
    };
    match options.device {
        Device::Auto => open(Device::Coreml).or_else(|reason| match must_compile {
            true => Err(Error::NotSupported(format!(
                "--compiled needs Core ML's compiler. {reason}"
            ))),
            false => open(Device::CoremlSim),
        }),
        Device::Coreml | Device::CoremlSim => open(options.device),
        other => Err(Error::Type(format!(
            "a package is tried on coreml or coreml-sim, not on {other}"
        ))),
    }
}

/// Gives the dimensions that have no size yet those of the inputs.
fn add_sizes_of(
    arrays: &[(String, Array)],
    file: &GraphFile,
    context: &Context,
    choices: &mut Choices,
) -> Result<()> {
    let chosen = choices
        .iter()
        .filter_map(|(name, sizes)| Some((name.clone(), *sizes.first()?)));
    let graph = file.graph(&chosen.collect(), context)?;
    for port in graph.inputs() {
        let shape = arrays
            .iter()
            .find(|(name, _)| *name == port.name)
            .map(|(_, array)| array.ty().sizes());
        for (dim, size) in graph
            .ty(port.value)
            .shape
            .iter()
            .zip(shape.unwrap_or_default())
        {
            if let Some(name) = dim.name() {
                choices.entry(name.into()).or_insert(vec![size]);
            }
        }
    }
    Ok(())
}

/// Floats from -1 to 1, indices from the whole of their table, and other integers, such as masks, of 1.
fn seeded_inputs(graph: &Graph, seed: u64) -> Result<Vec<(String, Array)>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut arrays = Vec::new();
    for port in graph.inputs() {
        let (ty, rows) = (graph.ty(port.value), table_rows(graph, port.value));
        let mut draw = || match rows {
            _ if ty.dtype.is_float() => Number::from(2.0 * random.f64() - 1.0),
            Some(rows @ 1..) => random.u64(..rows as u64).into(),
            _ => 1.into(),
        };
        let bytes = std::iter::repeat_with(|| draw().to_bytes(ty.dtype))
            .flatten()
            .take(ty.bytes());
        arrays.push((
            port.name.clone(),
            Array::from_bytes(ty.clone(), bytes.collect::<Vec<_>>())?,
        ));
    }
    Ok(arrays)
}

/// The length of the axis that `indices` gathers along, if they do.
fn table_rows(graph: &Graph, indices: Value) -> Option<usize> {
    graph.nodes().iter().find_map(|node| match &node.op {
        Op::Gather(gather) if node.input(1) == indices => {
            Some(graph.ty(node.input(0)).sizes()[gather.axis])
        }
        _ => None,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.functions
            .iter()
            .try_for_each(|function| writeln!(f, "{function}"))?;
        match &self.comparison {
            Some(comparison) => writeln!(f, "{comparison}")?,
            None => writeln!(f, "a graph with state is not compared with the CPU")?,
        }
        if self.seeded && self.comparison.is_some() {
            writeln!(
                f,
                "the inputs were seeded; only real ones (--inputs) show whether yours overflow"
            )?;
        }
        let shapes = if self.flexible {
            ", with enumerated shapes"
        } else {
            ""
        };
        write!(
            f,
            "wrote {} ({:.1} MB, {}{shapes})",
            self.out.display(),
            self.bytes as f64 / 1e6,
            self.precision
        )?;
        self.compiled
            .iter()
            .try_for_each(|path| write!(f, " and {}", path.display()))
    }
}
