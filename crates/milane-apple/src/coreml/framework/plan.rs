//! Core ML's own forecast of where each op runs.

use std::path::Path;

use objc2::runtime::AnyObject;
use objc2_core_ml::{
    MLComputePlan, MLGPUComputeDevice, MLModelConfiguration, MLModelStructureProgramOperation,
    MLNeuralEngineComputeDevice,
};
use objc2_foundation::NSString;

use super::wait_for;
use crate::{
    coreml::driver::{Placement, Processor},
    foundation::file_url,
};

pub(super) fn placement(
    compiled: &Path,
    configuration: &MLModelConfiguration,
) -> Result<Vec<Placement>, String> {
    let url = file_url(compiled);
    // SAFETY: see the parent module's note.
    unsafe {
        let plan = wait_for(|done| {
            MLComputePlan::loadContentsOfURL_configuration_completionHandler(
                &url,
                configuration,
                done,
            )
        })?;
        let program = plan
            .modelStructure()
            .program()
            .ok_or("the model is not an ML Program")?;
        let main = program
            .functions()
            .objectForKey(&NSString::from_str("main"));
        let operations = main
            .ok_or("the model has no function `main`")?
            .block()
            .operations();
        Ok(operations
            .iter()
            .filter_map(|operation| forecast(&plan, &operation))
            .collect())
    }
}

fn forecast(
    plan: &MLComputePlan,
    operation: &MLModelStructureProgramOperation,
) -> Option<Placement> {
    // SAFETY: see the parent module's note.
    unsafe {
        let device = plan
            .computeDeviceUsageForMLProgramOperation(operation)?
            .preferredComputeDevice();
        Some(Placement {
            op: operation.operatorName().to_string(),
            output: operation.outputs().firstObject()?.name().to_string(),
            processor: processor(device.as_ref()),
            cost: plan
                .estimatedCostOfMLProgramOperation(operation)
                .map(|cost| cost.weight()),
        })
    }
}

fn processor(device: &AnyObject) -> Processor {
    if device
        .downcast_ref::<MLNeuralEngineComputeDevice>()
        .is_some()
    {
        Processor::Ane
    } else if device.downcast_ref::<MLGPUComputeDevice>().is_some() {
        Processor::Gpu
    } else {
        Processor::Cpu
    }
}
