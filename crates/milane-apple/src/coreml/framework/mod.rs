//! The driver for Apple's `CoreML.framework`.
//!
//! The bindings mark every method `unsafe`. Unless a note says more, a call's safety rests on the
//! bindings' types, and on its objects being used by one thread at a time.

mod array;
mod model;
mod plan;

use std::{fs, path::Path, sync::mpsc};

use block2::{DynBlock, RcBlock};
use objc2::{Message, rc::Retained};
use objc2_core_ml::{MLComputeUnits, MLModel, MLModelAsset, MLModelConfiguration};
use objc2_foundation::{NSData, NSDictionary, NSError, NSFileManager};

use super::driver::{Array, ComputeUnits, Driver, Error, Layout, Model, Placement, Source};
use crate::{
    Surface,
    foundation::{contained, describe, file_url, require_recent_system, system_build},
};

pub(super) struct CoreMl {
    build: String,
}

impl CoreMl {
    pub(super) fn open() -> Result<CoreMl, Error> {
        require_recent_system().map_err(Error::Unavailable)?;
        Ok(CoreMl {
            build: system_build(),
        })
    }
}

impl Driver for CoreMl {
    fn build(&self) -> &str {
        &self.build
    }

    fn is_simulated(&self) -> bool {
        false
    }

    fn compile(&self, package: &Path, compiled: &Path) -> Result<(), Error> {
        contained(Error::Compile, || {
            let failed = |error: Retained<NSError>| Error::Compile(describe(&error));
            #[expect(
                deprecated,
                reason = "the blocking form is the one that coremltools calls"
            )]
            let compile = MLModel::compileModelAtURL_error;
            // SAFETY: see the module's note.
            let temporary = unsafe { compile(&file_url(package)) }.map_err(failed)?;
            // Unlike a rename, this also moves between volumes.
            let moved = NSFileManager::defaultManager()
                .moveItemAtURL_toURL_error(&temporary, &file_url(compiled));
            if moved.is_err()
                && let Some(Err(error)) = temporary.to_file_path().map(fs::remove_dir_all)
            {
                log::warn!("cannot delete Core ML's temporary model: {error}");
            }
            moved.map_err(failed)
        })
    }

    fn load(&self, source: Source<'_>, units: ComputeUnits) -> Result<Box<dyn Model>, Error> {
        contained(Error::Load, || {
            let configuration = configuration(units);
            let loaded = match source {
                Source::Compiled(path) => load_compiled(path, &configuration),
                Source::Memory { model, weights } => load_memory(model, weights, &configuration),
            };
            Ok(Box::new(loaded.map_err(Error::Load)?) as Box<dyn Model>)
        })
    }

    fn placement(&self, compiled: &Path, units: ComputeUnits) -> Result<Vec<Placement>, Error> {
        contained(Error::Load, || {
            plan::placement(compiled, &configuration(units)).map_err(Error::Load)
        })
    }

    fn wrap(&self, memory: &Surface, layout: &Layout) -> Result<Box<dyn Array>, Error> {
        contained(Error::Array, || {
            Ok(Box::new(array::View::new(memory, layout)?) as Box<dyn Array>)
        })
    }
}

fn configuration(units: ComputeUnits) -> Retained<MLModelConfiguration> {
    // SAFETY: see the module's note.
    unsafe {
        let configuration = MLModelConfiguration::new();
        configuration.setComputeUnits(match units {
            ComputeUnits::Cpu => MLComputeUnits::CPUOnly,
            ComputeUnits::Gpu => MLComputeUnits::CPUAndGPU,
            ComputeUnits::Ane => MLComputeUnits::CPUAndNeuralEngine,
            ComputeUnits::All => MLComputeUnits::All,
        });
        configuration
    }
}

fn load_compiled(
    path: &Path,
    configuration: &MLModelConfiguration,
) -> Result<model::Loaded, String> {
    // SAFETY: see the module's note.
    let model = unsafe {
        MLModel::modelWithContentsOfURL_configuration_error(&file_url(path), configuration)
    };
    Ok(model::Loaded::new(
        model.map_err(|error| describe(&error))?,
        Vec::new(),
    ))
}

fn load_memory(
    model: &[u8],
    weights: &[u8],
    configuration: &MLModelConfiguration,
) -> Result<model::Loaded, String> {
    let (specification, blob) = (NSData::with_bytes(model), NSData::with_bytes(weights));
    // SAFETY: see the module's note.
    let asset = unsafe {
        if weights.is_empty() {
            MLModelAsset::modelAssetWithSpecificationData_error(&specification)
        } else {
            let key = file_url(Path::new("weights/weight.bin"));
            let mapping = NSDictionary::from_slices(&[&*key], &[&*blob]);
            MLModelAsset::modelAssetWithSpecificationData_blobMapping_error(
                &specification,
                &mapping,
            )
        }
    }
    .map_err(|error| describe(&error))?;
    // SAFETY: see the module's note.
    let model = wait_for(|done| unsafe {
        MLModel::loadModelAsset_configuration_completionHandler(&asset, configuration, done);
    })?;
    Ok(model::Loaded::new(
        model,
        vec![asset.into(), specification.into(), blob.into()],
    ))
}

/// Gives `start` a completion handler, and waits until that is called, on any thread.
fn wait_for<T: Message + 'static>(
    start: impl FnOnce(&DynBlock<dyn Fn(*mut T, *mut NSError)>),
) -> Result<Retained<T>, String> {
    let (sender, receiver) = mpsc::channel();
    let handler = RcBlock::new(move |object: *mut T, error: *mut NSError| {
        // SAFETY: each pointer is null, or live during this call. The object is new, so this thread
        // hands over its only use.
        let (object, error) = unsafe { (Retained::retain(object), error.as_ref()) };
        // The receiver is gone only if `start` raised an exception, which is then the error.
        sender.send(object.ok_or_else(|| error.map(describe))).ok();
    });
    start(&handler);
    // If Core ML now drops the handler uncalled, the wait ends.
    drop(handler);
    let result = receiver.recv().unwrap_or(Err(None));
    result.map_err(|text| text.unwrap_or_else(|| "it gave neither a result nor an error".into()))
}
