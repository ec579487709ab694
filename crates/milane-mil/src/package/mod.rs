//! The `.mlpackage`, the form that Core ML reads.

mod description;
mod encode;
mod flexible;
pub mod proto;

use std::path::Path;
use std::{fs, io};

use bytes::Bytes;
use prost::Message;

use crate::listing::Listing;
use crate::{Function, Program, Result};

/// Where a package keeps its model.
pub const MODEL_PATH: &str = "Data/com.apple.CoreML/model.mlmodel";
/// Where a package keeps its weights.
pub const WEIGHTS_PATH: &str = "Data/com.apple.CoreML/weights/weight.bin";
/// The weight file's name, as programs refer to it.
pub const WEIGHTS_NAME: &str = "weight.bin";

/// The keys need only be distinct within a package. Fixed ones keep it byte-stable.
const MANIFEST: &str = r#"{
    "fileFormatVersion": "1.0.0",
    "itemInfoEntries": {
        "6D696C61-6E65-4000-8000-000000000001": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Specification",
            "name": "model.mlmodel",
            "path": "com.apple.CoreML/model.mlmodel"
        },
        "6D696C61-6E65-4000-8000-000000000002": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Weights",
            "name": "weights",
            "path": "com.apple.CoreML/weights"
        }
    },
    "rootModelIdentifier": "6D696C61-6E65-4000-8000-000000000001"
}
"#;

/// An ML Program for macOS 15 and iOS 18.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Package {
    /// The content of `model.mlmodel`.
    pub model: Bytes,
    /// The content of `weight.bin`, which holds each distinct weight once.
    pub weights: Bytes,
}

impl Program {
    /// Encodes the program. Ports must be fp16, fp32 or int32 of rank 1 to 5, and states fp16.
    pub fn to_package(&self) -> Result<Package> {
        let functions = self.functions();
        let descriptions = functions
            .iter()
            .map(|f| description::describe(std::slice::from_ref(f)));
        let listings: Vec<_> = functions.iter().map(Listing::from).collect();
        Ok(Package::encode(
            &listings,
            descriptions.collect::<Result<_>>()?,
        ))
    }
}

impl Package {
    /// One function with flexible shapes, from the same computation at each size that it should
    /// take. The first size is the default.
    ///
    /// # Errors
    /// If the functions differ in more than their shapes, for example in a constant. Give those to
    /// [`Program::new`] instead, under different names.
    pub fn flexible(sizes: &[Function]) -> Result<Self> {
        let listing = flexible::merge(sizes)?;
        Ok(Self::encode(
            &[listing],
            vec![description::describe(sizes)?],
        ))
    }

    /// Writes the package's three files under `directory`, which is created if need be.
    pub fn write(&self, directory: &Path) -> io::Result<()> {
        let weights = directory.join(WEIGHTS_PATH);
        fs::create_dir_all(weights.parent().unwrap_or(directory))?;
        fs::write(weights, &self.weights)?;
        fs::write(directory.join(MODEL_PATH), &self.model)?;
        fs::write(directory.join("Manifest.json"), MANIFEST)
    }

    fn encode(listings: &[Listing], descriptions: Vec<proto::FunctionDescription>) -> Self {
        let (program, weights) = encode::program(listings);
        let model = proto::Model {
            specification_version: proto::SPECIFICATION,
            description: Some(description::model(descriptions)),
            ml_program: Some(program),
        };
        Self {
            model: model.encode_to_vec().into(),
            weights,
        }
    }
}
