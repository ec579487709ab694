//! A tensor that the GPU computes and the Neural Engine then multiplies.

use milane::{Builder, ComputeUnits, Context, Device, Format, Options, Precision, Role, Type, f16};

use super::measure::{Figures, Ready};
use super::workloads::{Work, Workload};
use super::{Bench, Result};

impl Bench<'_> {
    /// Both dispatches, with the tensor in one surface, or else copied between two by the host.
    pub(super) fn handing_over(&mut self, side: usize, is_shared: bool) -> Result<Figures> {
        let open = |device, simulator| {
            let device = if self.meter.is_simulated() {
                simulator
            } else {
                device
            };
            let mut options = Options {
                device,
                precision: Precision::F16,
                ..self.options.hardware.options()
            };
            options.coreml.units = Some(ComputeUnits::Gpu);
            Context::new(options)
        };
        let (gpu, ane) = (
            open(Device::Coreml, Device::CoremlSim)?,
            open(Device::Ane, Device::AneSim)?,
        );
        let workload = Workload::product([side, side, 64], Format::F16)?;
        let product = Ready::new(&ane, ane.build(&workload.graph)?, &workload)?;
        let factor = &product.inputs[0];

        // The GPU restores the factor from its negative, so the answer shows that it arrived.
        let builder = Builder::new();
        let negative = builder.input_as("x", Type::f32([side; 2]), Role::Activation)?;
        let negate = gpu.build(&builder.build_as([("y", negative.neg()?, Role::Activation)])?)?;
        let source = negate.tensor_for(&negate.graph().inputs()[0])?;
        source.write(&Vec::from_iter(
            factor.read::<f16>()?.into_iter().map(|it| -it),
        ))?;
        factor.write(&vec![f16::ZERO; side * side])?;
        let target = if is_shared {
            gpu.share(factor)?
        } else {
            negate.tensor_for(&negate.graph().outputs()[0])?
        };

        let mut copy = vec![f16::ZERO; side * side];
        let mut run = || {
            negate.dispatch(&[&source], &[&target], &[])?;
            if !is_shared {
                target.read_into(&mut copy)?;
                factor.write(&copy)?;
            }
            product.dispatch()
        };
        run()?;
        let work = Work {
            working_set: Some(2 * (side * side) as u64),
            ..Work::default()
        };
        let figures = self
            .meter
            .repeating(&ane, work, run, || product.check(&workload))?;
        // The cost model knows neither the GPU nor the host's copies.
        Ok(Figures {
            estimated_ms: None,
            ..figures
        })
    }
}
