//! Measurements that are kept for later: a device's peak for the dashboard, and the Neural
//! Engine's costs for the partitioner.

use milane::{Context, Costs, Device, Timings};
use milane_apple::ane::probe;
use milane_apple::store;
use milane_llm::Hardware;

use super::measure::Meter;
use super::workloads::{self, Workload};
use super::{Report, Result};

/// The best FLOP/s measured on this machine for a device, as a run's first event names it.
pub(crate) fn known_peak(device: &str, precision: &str) -> Option<f64> {
    store::stored(&["peak", device, precision]).ok()?
}

fn names(context: &Context) -> [String; 2] {
    [
        Hardware::describe(context),
        context.options().precision.to_string(),
    ]
}

fn raise_peak(context: &Context, flops: Option<f64>) -> Result<()> {
    let [device, precision] = names(context);
    if flops > known_peak(&device, &precision) {
        store::store(&["peak", &device, &precision], &flops)?;
    }
    Ok(())
}

/// Measures the peak of a real device unless it is known, in about half a second.
pub fn learn_peak(context: &Context) {
    let (mut meter, [device, precision]) = (Meter::new(context), names(context));
    if meter.is_simulated() || known_peak(&device, &precision).is_some() {
        return;
    }
    let mut learn = || {
        let workload =
            Workload::product([2048; 3], workloads::format(context.options().precision))?;
        raise_peak(
            context,
            meter.dispatching(context, &workload)?.flops_per_second,
        )
    };
    if let Err(cause) = learn() {
        log::warn!("the device's peak is not known: {cause}");
    }
}

pub(super) fn store(context: &Context, report: &Report) {
    let costs = report
        .costs
        .filter(|_| context.options().device == Device::Ane);
    if let Err(cause) =
        raise_peak(context, report.peak_flops).and_then(|()| costs.map_or(Ok(()), calibrate))
    {
        log::warn!("the measurements are not kept: {cause}");
    }
}

fn calibrate(
    Costs {
        dispatch_seconds,
        flops_per_second,
        bytes_per_second,
    }: Costs,
) -> Result<()> {
    let mut probed = probe::open()?.1.ok_or("run `milane doctor` first")?;
    probed.capabilities.timings = Some(Timings {
        dispatch_seconds,
        flops_per_second,
        bytes_per_second,
    });
    probed.store()?;
    log::info!("the Neural Engine's schedule now uses these costs");
    Ok(())
}
