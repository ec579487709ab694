//! Predictions.

use std::{any::Any, ptr};

use objc2::{
    AnyThread,
    rc::Retained,
    runtime::{AnyObject, ProtocolObject},
};
use objc2_core_ml::{
    MLDictionaryFeatureProvider, MLFeatureProvider, MLFeatureValue, MLModel, MLMultiArray,
    MLPredictionOptions,
};
use objc2_foundation::{NSError, NSMutableDictionary, NSString};

use super::array::{View, layout_of, with_bytes};
use crate::{
    coreml::driver::{Array, Error, Model, Returned},
    foundation::{contained, describe},
    surface::io_surface::InFlight,
};

pub(super) struct Loaded {
    model: Retained<MLModel>,
    /// The asset and buffers of a model that was loaded from memory.
    _sources: Vec<Retained<AnyObject>>,
}

// SAFETY: an idle model may move between threads, and `predict` takes `&mut self`.
unsafe impl Send for Loaded {}

/// What Core ML returned for an output.
enum Outcome {
    Backing,
    Other(Retained<MLMultiArray>),
    /// Another object over the memory of a backing, with a copy of its bytes.
    InBacking(Retained<MLMultiArray>, Vec<u8>),
}

impl Loaded {
    pub(super) fn new(model: Retained<MLModel>, sources: Vec<Retained<AnyObject>>) -> Loaded {
        Loaded {
            model,
            _sources: sources,
        }
    }

    fn run(
        &self,
        inputs: &[(&str, &dyn Array)],
        outputs: &[(&str, Option<&dyn Array>)],
    ) -> Result<Retained<ProtocolObject<dyn MLFeatureProvider>>, Error> {
        let failed = |error: Retained<NSError>| Error::Predict(describe(&error));
        let features = NSMutableDictionary::<NSString, AnyObject>::new();
        let backings = NSMutableDictionary::<NSString, AnyObject>::new();
        for &(name, array) in inputs {
            // SAFETY: see the parent module's note.
            let value = unsafe { MLFeatureValue::featureValueWithMultiArray(object(array)?) };
            features.insert(&*NSString::from_str(name), &value);
        }
        for &(name, backing) in outputs {
            if let Some(backing) = backing {
                backings.insert(&*NSString::from_str(name), object(backing)?);
            }
        }
        // SAFETY: features are `MLFeatureValue`s and backings `MLMultiArray`s, and the caller keeps
        // the host away from their memory.
        unsafe {
            let provider = MLDictionaryFeatureProvider::alloc();
            let provider =
                MLDictionaryFeatureProvider::initWithDictionary_error(provider, &features)
                    .map_err(failed)?;
            let options = MLPredictionOptions::new();
            options.setOutputBackings(&backings);
            self.model
                .predictionFromFeatures_options_error(
                    ProtocolObject::from_ref(&*provider),
                    &options,
                )
                .map_err(failed)
        }
    }
}

impl Model for Loaded {
    fn predict(
        &mut self,
        inputs: &[(&str, &dyn Array)],
        outputs: &[(&str, Option<&dyn Array>)],
        receive: &mut dyn FnMut(usize, Returned<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        contained(Error::Predict, || {
            let read = || inputs.iter().map(|input| input.1.memory());
            let backings: Vec<_> = outputs.iter().filter_map(|output| output.1).collect();
            let in_flight = InFlight::new(read(), backings.iter().map(|array| array.memory()));
            let results = self.run(inputs, outputs)?;
            let outcomes = outputs
                .iter()
                .map(|&(name, backing)| outcome(&results, name, backing, &backings));
            let outcomes = outcomes.collect::<Result<Vec<_>, _>>()?;
            drop(in_flight);
            // A result may alias an input.
            let _inputs = InFlight::new(read(), [].into_iter());
            outcomes
                .iter()
                .enumerate()
                .try_for_each(|(index, outcome)| match outcome {
                    Outcome::Backing => receive(index, Returned::Backing),
                    Outcome::Other(array) => {
                        let layout = &layout_of(array)?;
                        with_bytes(array, |bytes| {
                            receive(index, Returned::Other { layout, bytes })
                        })?
                    }
                    Outcome::InBacking(array, bytes) => receive(
                        index,
                        Returned::Other {
                            layout: &layout_of(array)?,
                            bytes,
                        },
                    ),
                })
        })
    }
}

fn outcome(
    results: &ProtocolObject<dyn MLFeatureProvider>,
    name: &str,
    backing: Option<&dyn Array>,
    backings: &[&dyn Array],
) -> Result<Outcome, Error> {
    // SAFETY: see the parent module's note.
    let array = unsafe {
        results
            .featureValueForName(&NSString::from_str(name))
            .and_then(|v| v.multiArrayValue())
    };
    let array =
        array.ok_or_else(|| Error::Predict(format!("it returned no array called {name}")))?;
    if backing
        .map(object)
        .transpose()?
        .is_some_and(|backing| ptr::eq(backing, &*array))
    {
        return Ok(Outcome::Backing);
    }
    let in_backing = |bytes: &[u8]| {
        backings
            .iter()
            .map(|backing| backing.memory())
            .any(|memory| {
                let start = memory.base().addr().get();
                (start..start + memory.size()).contains(&bytes.as_ptr().addr())
            })
    };
    Ok(
        match with_bytes(&array, |bytes| in_backing(bytes).then(|| bytes.to_vec()))? {
            Some(bytes) => Outcome::InBacking(array, bytes),
            None => Outcome::Other(array),
        },
    )
}

fn object(array: &dyn Array) -> Result<&MLMultiArray, Error> {
    let view = (array as &dyn Any).downcast_ref::<View>();
    Ok(&view
        .ok_or_else(|| Error::Array("it was made by another driver".into()))?
        .array)
}
