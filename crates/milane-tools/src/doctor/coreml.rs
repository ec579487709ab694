//! Core ML against the CPU, op by op.

use std::path::PathBuf;

use milane::{
    Array, ComputeUnits, Context, CoreMlOptions, DataType, Device, Graph, Options, Precision,
};
use milane_apple::coreml::Faults;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Question, cases, child::Examiner};

/// The Neural Engine has only float16, so it is tried with nothing else.
const SETTINGS: [(ComputeUnits, DataType); 5] = [
    (ComputeUnits::Cpu, DataType::F32),
    (ComputeUnits::Cpu, DataType::F16),
    (ComputeUnits::Gpu, DataType::F32),
    (ComputeUnits::Gpu, DataType::F16),
    (ComputeUnits::Ane, DataType::F16),
];

/// What the comparison with the CPU found.
#[derive(Clone, Debug, Serialize)]
pub struct CoreMlReport {
    /// Whether Core ML was simulated.
    pub simulated: bool,
    /// One for each case, set of processors and float type.
    pub trials: Vec<Trial>,
    /// Where the failing ops are stored, so that contexts run them on the CPU.
    pub stored: Option<PathBuf>,
}

/// One op, run once by Core ML and once by the CPU.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The WebNN name.
    pub op: &'static str,
    /// Which form of it, or nothing.
    pub form: &'static str,
    /// The processors that Core ML was allowed.
    pub units: ComputeUnits,
    /// The type of the floats.
    pub dtype: DataType,
    /// What went wrong, if anything did.
    pub failure: Option<String>,
}

/// A trial, as the child is told of it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Task {
    case: usize,
    units: ComputeUnits,
    dtype: DataType,
}

pub(super) fn examine(
    context: &Context,
    examiner: &mut Examiner,
    may_store: bool,
) -> milane::Result<CoreMlReport> {
    let mut trials = Vec::new();
    for (units, dtype) in SETTINGS {
        log::info!("comparing Core ML with the CPU: {units}, {dtype}");
        for (index, case) in cases::all().iter().enumerate() {
            let (graph, _) = case.build(dtype)?;
            let op = graph.producer(graph.outputs()[0].value).op.name();
            let failure = examiner
                .ask::<()>(&Question::Op(Task {
                    case: index,
                    units,
                    dtype,
                }))
                .err();
            trials.push(Trial {
                op,
                form: case.form,
                units,
                dtype,
                failure,
            });
        }
    }
    let failing = trials.iter().filter(|trial| trial.failure.is_some());
    let faults: Faults = failing
        .map(|trial| (trial.op.to_owned(), trial.units))
        .collect();
    let backend = context.coreml().filter(|_| may_store);
    let stored = backend.and_then(|backend| super::kept(faults.store(backend.driver())));
    Ok(CoreMlReport {
        simulated: context.options().device == Device::CoremlSim,
        trials,
        stored,
    })
}

/// The child's contexts.
pub(super) struct Bench {
    cpu: Context,
    device: Context,
    /// Models are compiled to files as usual, but stay out of the user's cache.
    scratch: TempDir,
}

impl Bench {
    pub fn new(options: &Options) -> Result<Self, Box<dyn std::error::Error>> {
        let cpu = Context::new(Options {
            device: Device::Cpu,
            threads: 1,
            precision: Precision::F32,
            rewrites: false,
            ..options.clone()
        })?;
        Ok(Self {
            device: cpu.clone(),
            cpu,
            scratch: tempfile::tempdir()?,
        })
    }

    pub fn run(
        &mut self,
        device: Device,
        Task { case, units, dtype }: Task,
    ) -> Result<(), Box<dyn std::error::Error>> {
        if self
            .device
            .coreml()
            .is_none_or(|backend| backend.units() != units)
        {
            let coreml = CoreMlOptions {
                units: Some(units),
                compiled: Some(self.scratch.path().into()),
                avoid_faults: false,
                ..CoreMlOptions::default()
            };
            self.device = Context::new(Options {
                device,
                coreml,
                ..self.cpu.options().clone()
            })?;
        }
        let (graph, inputs) = cases::all()
            .get(case)
            .ok_or("there is no such case")?
            .build(dtype)?;
        let backend = self.device.coreml().ok_or("the device is not Core ML")?;
        let before = backend.statistics();
        let (expected, found) = (
            compute(&self.cpu, &graph, &inputs)?,
            compute(&self.device, &graph, &inputs)?,
        );
        if backend.statistics().predictions == before.predictions {
            return Err("Core ML was not given the op".into());
        }
        if let Some(load) = backend.loads().pop().filter(|load| load.units != units) {
            return Err(load.to_string().into());
        }
        Ok(compare(
            &expected,
            &found,
            if dtype == DataType::F16 { 1e-2 } else { 1e-4 },
        )?)
    }
}

fn compute(context: &Context, graph: &Graph, inputs: &[Array]) -> milane::Result<Array> {
    let named: Vec<_> = graph
        .inputs()
        .iter()
        .map(|port| &*port.name)
        .zip(inputs)
        .collect();
    Ok(context.build(graph)?.compute(&named)?.remove(0))
}

/// Integers must be equal, and floats within `tolerance` of the largest one.
fn compare(expected: &Array, found: &Array, tolerance: f64) -> Result<(), String> {
    let values = |array: &Array| {
        array
            .numbers()
            .map(|number| number.to_f64())
            .collect::<Vec<_>>()
    };
    let largest = values(expected)
        .into_iter()
        .map(f64::abs)
        .fold(0.0, f64::max);
    let allowed = if expected.dtype().is_float() {
        tolerance * largest
    } else {
        0.0
    };
    let mut pairs = values(expected).into_iter().zip(values(found)).enumerate();
    pairs.try_for_each(
        |(index, (expected, found))| match (found - expected).abs() <= allowed {
            true => Ok(()),
            false => Err(format!("element {index} is {found}, not {expected}")),
        },
    )
}
