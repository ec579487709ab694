//! A model and its weight file, through the simulated Core ML: loaded, and run on zeros.

#![no_main]

use milane_fuzz::{SMALL_BYTES, one_thread, program_and_weights};
use milane_mil::{Package, Tensor};
use milane_sim::CoreMl;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (model, weights) = program_and_weights(input);
    let (model, weights) = (model.to_vec().into(), weights.to_vec().into());
    let Ok(mut session) = CoreMl::new(one_thread()).open(&Package { model, weights }) else {
        return;
    };
    let wanted = session.inputs("main").unwrap_or_default();
    if wanted.iter().all(|(_, ty)| ty.byte_len() < SMALL_BYTES) {
        let zeros = wanted.iter().map(|(name, ty)| {
            (
                name.as_str(),
                Tensor::new(ty.clone(), vec![0; ty.byte_len()]).unwrap(),
            )
        });
        drop(session.predict("main", &zeros.collect::<Vec<_>>()));
    }
});
