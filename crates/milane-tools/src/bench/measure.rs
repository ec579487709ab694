//! Runs a workload, checks its answer, and then times or counts it.

use std::time::{Duration, Instant};

use milane::{Context, Costs, Counters, Device, Executable, PowerMeter, Precision, Tensor, Watts};
use serde::Serialize;

use super::Result;
use super::workloads::{Work, Workload};

/// Work is repeated at least this often, and for this long.
const RUNS: usize = 3;
const DURATION: Duration = Duration::from_millis(250);

/// What one run of a case took. A simulator gives no time, rate or power.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    /// The median time.
    pub ms: Option<f64>,
    /// Multiplications and additions a second.
    pub flops_per_second: Option<f64>,
    /// Weights read a second.
    pub bytes_per_second: Option<f64>,
    /// Tokens a second.
    pub tokens_per_second: Option<f64>,
    /// The whole machine's power meanwhile, where it can be read.
    pub watts: Option<Watts>,
    /// The bytes of the weight, or of one layer's activations.
    pub working_set: Option<u64>,
    /// What a device beside the CPU did.
    pub counts: Option<Counters>,
    /// On a simulator, the device's time by the cost model.
    pub estimated_ms: Option<f64>,
}

pub(super) struct Meter {
    device: Device,
    costs: Option<Costs>,
    pub power: PowerMeter,
}

impl Meter {
    pub fn new(context: &Context) -> Self {
        Self {
            device: context.options().device,
            costs: context.costs(),
            power: PowerMeter::start(),
        }
    }

    pub fn is_simulated(&self) -> bool {
        self.device.is_simulated()
    }

    /// The figures of a dispatch.
    pub fn dispatching(&mut self, context: &Context, workload: &Workload) -> Result<Figures> {
        let ready = Ready::new(context, context.build(&workload.graph)?, workload)?;
        ready.dispatch()?;
        self.repeating(
            context,
            workload.work,
            || ready.dispatch(),
            || ready.check(workload),
        )
    }

    /// The figures of `run`, which has been run once. `check` looks at its last result.
    pub fn repeating(
        &mut self,
        context: &Context,
        work: Work,
        mut run: impl FnMut() -> Result<()>,
        check: impl Fn() -> Result<()>,
    ) -> Result<Figures> {
        let (before, start) = (counters(context), Instant::now());
        self.power.read();
        run()?;
        let (mut times, counts) = (
            vec![start.elapsed().as_secs_f64()],
            counters(context) - before,
        );
        while !self.is_simulated() && (times.len() < RUNS || start.elapsed() < DURATION) {
            let start = Instant::now();
            run()?;
            times.push(start.elapsed().as_secs_f64());
        }
        let figures = self.figures(median(&mut times), work, counts);
        check()?;
        if self.device != Device::Cpu && (counts.dispatches == 0 || counts.host_flops > 0) {
            return Err("it ran on the CPU, so its figures would not be the device's".into());
        }
        Ok(figures)
    }

    /// The figures of getting from a graph to a program.
    pub fn compiling(&mut self, context: &Context, workload: &Workload) -> Result<Figures> {
        let (before, start) = (counters(context), Instant::now());
        let executable = context.build(&workload.graph)?;
        let figures = self.figures(
            start.elapsed().as_secs_f64(),
            Work::default(),
            counters(context) - before,
        );
        let ready = Ready::new(context, executable, workload)?;
        ready.dispatch()?;
        ready.check(workload)?;
        Ok(Figures {
            watts: None,
            estimated_ms: None,
            ..figures
        })
    }

    /// The figures of work that has just ended, and began at the last reading of the power.
    pub fn figures(&mut self, seconds: f64, work: Work, mut counts: Counters) -> Figures {
        if self.is_simulated() {
            (counts.device_nanos, counts.transfer_nanos) = (0, 0);
        }
        let counted = Figures {
            working_set: work.working_set,
            counts: (self.device != Device::Cpu).then_some(counts),
            ..Figures::default()
        };
        if self.is_simulated() {
            let estimate = |costs: Costs| {
                let further = counts.dispatches.saturating_sub(1) as f64 * costs.dispatch_seconds;
                1e3 * (further + costs.seconds(counts.device_flops, counts.device_bytes))
            };
            return Figures {
                estimated_ms: self.costs.filter(|_| counts.dispatches > 0).map(estimate),
                ..counted
            };
        }
        Figures {
            ms: Some(seconds * 1e3),
            flops_per_second: work.flops.map(|it| it as f64 / seconds),
            bytes_per_second: work.bytes.map(|it| it as f64 / seconds),
            tokens_per_second: work.tokens.map(|it| it as f64 / seconds),
            watts: self.power.read(),
            ..counted
        }
    }
}

/// A compiled workload, with its tensors on the device.
pub(super) struct Ready {
    executable: Executable,
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
    precision: Precision,
}

impl Ready {
    pub fn new(context: &Context, executable: Executable, workload: &Workload) -> Result<Self> {
        let (graph, mut inputs) = (executable.graph(), Vec::new());
        for (port, array) in graph.inputs().iter().zip(&workload.inputs) {
            let tensor = executable.tensor_for(port)?;
            tensor.write_array(array)?;
            inputs.push(tensor);
        }
        let output = executable.tensor_for(&graph.outputs()[0])?;
        Ok(Self {
            executable,
            inputs,
            output,
            precision: context.options().precision,
        })
    }

    pub fn dispatch(&self) -> Result<()> {
        Ok(self
            .executable
            .dispatch(&Vec::from_iter(&self.inputs), &[&self.output], &[])?)
    }

    pub fn check(&self, workload: &Workload) -> Result<()> {
        let rounding = match self.precision {
            _ if workload.is_int8 => 2e-2,
            Precision::F32 => 1e-5,
            Precision::F16 => 2e-3,
            Precision::Bf16 | Precision::Int8 => 1e-2,
        };
        check(
            &self.output.read()?,
            &workload.expected,
            rounding * (workload.depth as f64).sqrt(),
        )
    }
}

/// Requires `‖found − expected‖ / ‖expected‖` to be within the tolerance.
pub(super) fn check(found: &[f32], expected: &[f32], tolerance: f64) -> Result<()> {
    let (mut difference, mut size) = (0.0, 0.0);
    for (&found, &expected) in found.iter().zip(expected) {
        let (off, expected) = (f64::from(found - expected), f64::from(expected));
        difference += off * off;
        size += expected * expected;
    }
    let error = (difference / size).sqrt();
    if error <= tolerance && found.len() == expected.len() {
        return Ok(());
    }
    Err(format!("wrong answer: off by {error:.1e}, where {tolerance:.1e} is allowed").into())
}

pub(super) fn counters(context: &Context) -> Counters {
    context.counters().unwrap_or_default()
}

pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use milane::Format;

    use super::*;

    #[test]
    fn a_wrong_answer_gives_no_figure() {
        let context = Context::new(Device::Cpu).unwrap();
        for wrong in [1e3, f32::NAN] {
            let mut workload = Workload::product([9, 64, 20], Format::F32).unwrap();
            *workload.expected.last_mut().unwrap() = wrong;
            let error = Meter::new(&context)
                .dispatching(&context, &workload)
                .unwrap_err();
            assert!(error.to_string().starts_with("wrong answer"));
        }
    }
}
