//! Keeping what a driver was given, for people and for `tools/check_mlpackage.py`.
//!
//! A program becomes `<hash>.mlpackage`, and the inputs and outputs of its first run become
//! `<hash>.safetensors`. One for the Neural Engine also keeps its text, as `<hash>/model.mil`.

use std::path::{Path, PathBuf};

use milane_mil::{DType, Package, Port, Text};
use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{Result, Settings};

/// NumPy would take minutes over larger values.
const MAX_VALUE_BYTES: usize = 16 << 20;

/// The files of one program.
pub(crate) struct Recording {
    /// Their path without an extension, until the values are written.
    stem: Mutex<Option<PathBuf>>,
}

impl Recording {
    /// Writes the program if `settings` ask for that. `hash` and `forms` are called only then.
    pub fn start(
        settings: &Settings,
        hash: impl FnOnce() -> String,
        forms: impl FnOnce() -> (Option<Text>, Option<Package>),
    ) -> Result<Self> {
        let stem = settings
            .record
            .as_ref()
            .map(|directory| directory.join(hash()));
        if let Some(stem) = &stem {
            let (text, package) = forms();
            text.map_or(Ok(()), |text| text.write(stem))
                .map_err(|error| failed(stem, &error))?;
            let path = stem.with_extension("mlpackage");
            package
                .map_or(Ok(()), |package| package.write(&path))
                .map_err(|error| failed(&path, &error))?;
        }
        Ok(Self { stem: stem.into() })
    }

    pub fn wants_values(&self) -> bool {
        self.stem.lock().is_some()
    }

    /// Writes the dense values of a run of `function`, if it is the first and they are small.
    pub fn finish(&self, function: &str, values: &[(Port, &[u8])]) -> Result<()> {
        let size: usize = values.iter().map(|(_, bytes)| bytes.len()).sum();
        let Some(path) = self
            .stem
            .lock()
            .take()
            .filter(|_| size <= MAX_VALUE_BYTES)
            .map(|stem| stem.with_extension("safetensors"))
        else {
            return Ok(());
        };
        let tensors = values.iter().map(|(port, bytes)| {
            let dtype = match port.ty.dtype {
                DType::F16 => Dtype::F16,
                DType::F32 => Dtype::F32,
                DType::I32 => Dtype::I32,
                DType::I8 => Dtype::I8,
                _ => Dtype::U8,
            };
            Ok((
                port.name,
                TensorView::new(dtype, port.ty.shape.clone(), bytes)?,
            ))
        });
        let metadata = Some([("function".into(), function.into())].into());
        let tensors: Result<Vec<_>, safetensors::SafeTensorError> = tensors.collect();
        tensors
            .and_then(|tensors| safetensors::serialize_to_file(tensors, metadata, &path))
            .map_err(|error| failed(&path, &error))
    }
}

fn failed(path: &Path, error: &dyn std::error::Error) -> String {
    format!("cannot record to {}: {error}", path.display())
}
