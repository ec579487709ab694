//! What a device can do, and how fast. Every benchmark checks its output before it gives a figure.
//!
//! A simulator's time means nothing, so there the rows hold counts and the cost model's estimates.

mod calibration;
mod measure;
mod models;
mod report;
mod sharing;
mod table;
mod workloads;

use milane::{Context, Device, Format, Precision};
use milane_llm::{Config, Hardware, Source};
use serde::Serialize;

pub(crate) use calibration::known_peak;
pub use calibration::learn_peak;
pub use measure::Figures;
use measure::Meter;
pub(crate) use measure::median;
pub use report::{Machine, Report, Row};
use workloads::Workload;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The benchmarks, in the order in which they run.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Benchmark {
    /// A dispatch that does next to nothing.
    Latency,
    /// One large product for arithmetic, and one thin product for memory.
    Peak,
    /// Deep chains of convolutions.
    Conv,
    /// The same work in floats, and with int8 weights and activations.
    Int8,
    /// Growing working sets, which show the size of on-chip memory.
    Sweep,
    /// Compiling a new graph, and loading it again.
    Compile,
    /// Handing a tensor from the GPU to the Neural Engine.
    Share,
    /// Training steps.
    Train,
    /// Reading a prompt, and generating.
    Generate,
}

/// What to measure.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The device; by default at the precision that training has.
    pub hardware: Hardware,
    /// The benchmarks to run; all if it is empty.
    pub only: Vec<Benchmark>,
    /// The models to train and run; by default the presets.
    pub models: Vec<String>,
    /// Takes the small sizes that a simulator always gets. They do not reach a device's peak.
    pub quick: bool,
}

/// Runs the benchmarks, and tells `progress` the name of each case as it begins. A case that
/// fails, or gives a wrong answer, becomes a row that says so.
pub fn run(options: &Options, mut progress: impl FnMut(&str)) -> Result<Report> {
    // A mistyped name shows now, and not after the other benchmarks.
    for model in &options.models {
        Source::open(model, None)?;
    }
    let context = options.hardware.open(true)?;
    let meter = Meter::new(&context);
    let mut bench = Bench {
        is_small: options.quick || meter.is_simulated(),
        context,
        meter,
        options,
        progress: &mut progress,
        rows: Vec::new(),
    };
    for benchmark in <Benchmark as strum::VariantArray>::VARIANTS {
        if options.only.is_empty() || options.only.contains(benchmark) {
            bench.run(*benchmark);
        }
    }
    if bench.rows.is_empty() {
        return Err("`share` needs a device beside the CPU; choose one with --device".into());
    }
    let report = Report::new(
        &bench.context,
        bench.meter.is_simulated(),
        bench.is_small,
        bench.rows,
    );
    if !bench.is_small {
        calibration::store(&bench.context, &report);
    }
    Ok(report)
}

struct Bench<'a> {
    context: Context,
    meter: Meter,
    options: &'a Options,
    is_small: bool,
    progress: &'a mut dyn FnMut(&str),
    rows: Vec<Row>,
}

impl Bench<'_> {
    fn run(&mut self, benchmark: Benchmark) {
        let is_cpu = self.context.options().device == Device::Cpu;
        let format = workloads::format(self.context.options().precision);
        // A port of the Neural Engine has at least 64 rows.
        let thin = if is_cpu { 1 } else { 64 };
        let (square, channels, side, largest) = if self.is_small {
            (256, 128, 8, 3)
        } else {
            (2048, 512, 64, if is_cpu { 10 } else { 8 })
        };
        let stream = |power: u32| move || Workload::streaming(thin, 1 << (18 + power), format);
        match benchmark {
            Benchmark::Latency => self.graph(benchmark, "dispatch", || {
                Workload::product([thin, 64, 64], format)
            }),
            Benchmark::Peak => {
                self.graph(benchmark, &format!("matmul {square}²"), || {
                    Workload::product([square; 3], format)
                });
                self.graph(benchmark, "read weights", stream(largest + 1));
            }
            Benchmark::Conv => {
                for layers in if self.is_small { [4, 8] } else { [64, 128] } {
                    let name = format!("{layers} layers, {channels}×{side}×{side}");
                    self.graph(benchmark, &name, || {
                        Workload::chain(layers, channels, side, false, 0)
                    });
                }
            }
            Benchmark::Int8 if is_cpu => {
                for (name, format) in [
                    (self.context.options().precision.to_string(), format),
                    ("W8A8".into(), Format::Int8),
                ] {
                    self.graph(benchmark, &format!("matmul {square}², {name}"), || {
                        Workload::product([square; 3], format)
                    });
                }
            }
            Benchmark::Int8 => {
                for (name, int8) in [(Precision::F16.to_string(), false), ("W8A8".into(), true)] {
                    let layers = if self.is_small { 4 } else { 64 };
                    self.graph(benchmark, &format!("{layers} layers, {name}"), || {
                        Workload::chain(layers, channels, side, int8, 0)
                    });
                }
            }
            Benchmark::Sweep => {
                (0..=largest)
                    .for_each(|power| self.graph(benchmark, report::WEIGHTS, stream(power)));
                let sides = [16, 24, 32, 48, 64, 96, 128, 192].into_iter();
                for side in sides.take(if is_cpu { 0 } else { largest as usize }) {
                    self.graph(benchmark, report::ACTIVATIONS, || {
                        Workload::chain(8, channels, side, false, 0)
                    });
                }
            }
            Benchmark::Compile => {
                for layers in [1, 16] {
                    // The system remembers what it has compiled, so the weights are new each time.
                    let seed = fastrand::u64(..);
                    for name in ["compile", "load again"] {
                        self.case(
                            benchmark,
                            &format!(
                                "{name}, {layers} layer{}",
                                if layers == 1 { "" } else { "s" }
                            ),
                            |it| {
                                it.meter.compiling(
                                    &it.context,
                                    &Workload::chain(layers, channels, 8, false, seed)?,
                                )
                            },
                        );
                    }
                }
            }
            Benchmark::Share if is_cpu => {}
            Benchmark::Share => {
                for (name, is_shared) in
                    [("GPU to ANE, shared", true), ("GPU to ANE, copied", false)]
                {
                    self.case(benchmark, name, |it| it.handing_over(square, is_shared));
                }
            }
            Benchmark::Train | Benchmark::Generate => {
                let presets =
                    Config::PRESETS
                        .into_iter()
                        .take(if self.is_small { 1 } else { usize::MAX });
                let named = &self.options.models;
                for model in if named.is_empty() {
                    presets.map(String::from).collect()
                } else {
                    named.clone()
                } {
                    self.model(benchmark, &model);
                }
            }
        }
    }

    fn graph(
        &mut self,
        benchmark: Benchmark,
        name: &str,
        workload: impl FnOnce() -> Result<Workload>,
    ) {
        self.case(benchmark, name, |it| {
            it.meter.dispatching(&it.context, &workload()?)
        });
    }

    fn case(
        &mut self,
        benchmark: Benchmark,
        name: &str,
        work: impl FnOnce(&mut Self) -> Result<Figures>,
    ) {
        (self.progress)(&format!("{benchmark}: {name}"));
        let outcome = work(self);
        self.rows.push(Row {
            benchmark,
            case: name.to_owned(),
            error: outcome.as_ref().err().map(ToString::to_string),
            figures: outcome.unwrap_or_default(),
        });
    }
}
