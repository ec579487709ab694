//! Runs a graph file on arrays, and times it.

use std::fmt;
use std::path::Path;
use std::time::Instant;

use milane::{
    Array, Check, ComputeUnits, Context, CoreMl, CoreMlLoad, CoreMlStatistics, Error, Explanation,
    Graph, Options, Result,
};
use serde::Serialize;

use crate::bench::median;
use crate::{Contents, Destination, GraphFile, npz};

/// What to run, and what to find out.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// An ONNX model or a milane graph.
    pub file: &'a Path,
    /// An `.npz` file with an array for each input.
    pub inputs: Option<&'a Path>,
    /// Where to write the outputs, as `.npz`.
    pub outputs: Option<&'a Path>,
    /// How many runs to time. If more than one, an untimed run comes first.
    pub repeat: usize,
    /// Whether to say where each op runs.
    pub explain: bool,
    /// Whether to compare the device with the CPU.
    pub check: bool,
}

/// What a run gave.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The device, in words.
    pub device: String,
    /// Whether the device is a simulator, whose times say nothing of the hardware's.
    pub simulated: bool,
    /// Reading the graph and compiling it.
    pub load_ms: f64,
    /// The median time of a dispatch.
    pub run_ms: f64,
    /// Each output's name and type.
    pub outputs: Vec<(String, String)>,
    /// Where each op ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explain: Option<Explanation>,
    /// How the device compares with the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<Check>,
    /// How Core ML loaded each model, if it is the device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub coreml_loads: Vec<CoreMlLoad>,
    /// What its backend allocated, bound and copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coreml_statistics: Option<CoreMlStatistics>,
}

/// The same run with each choice of Core ML's processors.
#[derive(Debug, Serialize)]
pub struct Sweep {
    /// Every attempt, in order.
    pub attempts: Vec<Attempt>,
}

/// A run with one choice of processors.
#[derive(Debug, Serialize)]
pub struct Attempt {
    /// The choice.
    pub units: ComputeUnits,
    /// What the run gave, if it worked.
    #[serde(flatten)]
    pub report: Option<Report>,
    /// Why it did not, otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Runs the graph with each choice of processors. Only a failure of Core ML is an attempt's own;
/// any other would be the same for all, and ends the sweep.
pub fn sweep(options: &Options, request: Request<'_>) -> Result<Sweep> {
    let attempt = |units| {
        let mut options = options.clone();
        options.coreml.units = Some(units);
        match run(&Context::new(options)?, request) {
            Ok(report) => Ok(Attempt {
                units,
                report: Some(report),
                error: None,
            }),
            Err(Error::Operation(error)) => Ok(Attempt {
                units,
                report: None,
                error: Some(error),
            }),
            Err(other) => Err(other),
        }
    };
    Ok(Sweep {
        attempts: ComputeUnits::ALL
            .into_iter()
            .map(attempt)
            .collect::<Result<_>>()?,
    })
}

impl Sweep {
    /// Fails if no attempt worked, or if one differs from the CPU.
    pub fn verdict(&self) -> Result<()> {
        let reports = || self.attempts.iter().flat_map(|attempt| &attempt.report);
        let failed = || Error::Operation("Core ML failed with every choice of processors".into());
        reports().next().ok_or_else(failed)?;
        reports().try_for_each(Report::verdict)
    }
}

impl Report {
    /// Fails if the device was compared with the CPU, and differs.
    pub fn verdict(&self) -> Result<()> {
        match &self.check {
            Some(check) if !check.passed => Err(Error::Operation(
                "the device's results differ from the CPU's".into(),
            )),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |Attempt {
                        units,
                        report,
                        error,
                    }: &Attempt| match report {
            Some(report) => report.to_string(),
            None => format!("{units} failed: {}", error.as_deref().unwrap_or_default()),
        };
        f.write_str(
            &self
                .attempts
                .iter()
                .map(text)
                .collect::<Vec<_>>()
                .join("\n\n"),
        )
    }
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn destination(path: &Path, inputs: Option<&Path>) -> Result<Destination> {
    let real = |path: &Path| path.canonicalize().ok();
    if real(path).is_some() && real(path) == inputs.and_then(real) {
        let cause = "the outputs would replace the inputs; choose another file";
        return Err(Error::in_file(path, cause));
    }
    Destination::new(path, Contents::Arrays)
}

/// Names what a graph takes, and how to give it.
fn needs_inputs(path: &Path, graph: &Graph) -> Error {
    let mut cause =
        "it needs --inputs, a file made by numpy.savez(\"in.npz\", NAME=ARRAY, ...) with:"
            .to_owned();
    for port in graph.inputs() {
        cause += &format!("\n  {}: {}", port.name.escape_debug(), graph.ty(port.value));
    }
    Error::in_file(path, cause)
}

/// Loads, compiles and runs the graph.
pub fn run(context: &Context, request: Request<'_>) -> Result<Report> {
    let destination = request
        .outputs
        .map(|path| destination(path, request.inputs));
    let destination = destination.transpose()?;
    let arrays = request
        .inputs
        .map(|path| npz::read(path, context.cpu()))
        .transpose()?
        .unwrap_or_default();
    let named: Vec<_> = arrays
        .iter()
        .map(|(name, array)| (name.as_str(), array))
        .collect();

    let start = Instant::now();
    let file = GraphFile::open(request.file)?;
    let graph = file.graph_for(&named, context)?;
    if named.is_empty() && !graph.inputs().is_empty() {
        return Err(needs_inputs(request.file, &graph));
    }
    let executable = context.build(&graph)?;
    drop(graph);
    let inputs = executable.input_tensors(&named)?;
    let inputs: Vec<_> = inputs.iter().collect();
    let outputs = executable.output_tensors(&inputs)?;
    let outputs: Vec<_> = outputs.iter().collect();
    let load_ms = milliseconds(start);

    let timed = |_| {
        let start = Instant::now();
        executable
            .dispatch(&inputs, &outputs, &[])
            .map(|()| milliseconds(start))
    };
    if request.repeat > 1 {
        timed(0)?;
    }
    let mut times = (0..request.repeat.max(1))
        .map(timed)
        .collect::<Result<Vec<_>>>()?;

    let ports = || {
        executable
            .graph()
            .outputs()
            .iter()
            .map(|port| port.name.clone())
            .zip(&outputs)
    };
    if let Some(destination) = destination {
        let results = ports().map(|(name, tensor)| Ok((name, tensor.to_array()?)));
        let results: Vec<(String, Array)> = results.collect::<Result<_>>()?;
        destination.write(|npz| npz::write(npz, &results, |name| file.is_boolean(name)))?;
    }
    let shapes: Vec<_> = inputs.iter().map(|tensor| tensor.shape()).collect();
    let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
    Ok(Report {
        coreml_loads: context.coreml().map(CoreMl::loads).unwrap_or_default(),
        coreml_statistics: context.coreml().map(CoreMl::statistics),
        device: context.description().to_owned(),
        simulated: context.options().device.is_simulated(),
        load_ms,
        run_ms: median(&mut times),
        outputs: ports()
            .map(|(name, tensor)| (name, tensor.ty().to_string()))
            .collect(),
        explain: request
            .explain
            .then(|| executable.explain(&shapes))
            .transpose()?,
        check: request
            .check
            .then(|| executable.check(&named))
            .transpose()?,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(explanation) = &self.explain {
            writeln!(f, "{explanation}")?;
        }
        for load in &self.coreml_loads {
            writeln!(f, "{load}")?;
            load.placement
                .iter()
                .try_for_each(|forecast| writeln!(f, "    {forecast}"))?;
        }
        if let Some(check) = &self.check {
            writeln!(f, "{check}")?;
        }
        for (name, ty) in &self.outputs {
            writeln!(f, "{}: {ty}", name.escape_debug())?;
        }
        let Self {
            device,
            load_ms,
            run_ms,
            ..
        } = self;
        write!(
            f,
            "{device}: loaded in {load_ms:.1} ms, ran in {run_ms:.3} ms"
        )?;
        if self.simulated {
            write!(f, " (the simulator's own times, not the hardware's)")?;
        }
        Ok(())
    }
}
