//! Writes a model, with its adapter merged in, for other tools. One tensor is in memory at a time.

mod coreml;
mod defaults;
mod gguf;
mod hf;
mod llama2c;
mod ollama;
mod vocabulary;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::chat::ChatOptions;
use crate::config::{Config, Parameter};
use crate::error::{At, Error, Result};
use crate::loading::{self, Quantization};
use crate::model::{Model, Slot, Values};
use crate::source::Source;
use crate::tokenizer::Tokenizer;
use crate::weights::{Dtype, Stored};

/// The tools that a model can be written for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    /// A folder for transformers, mlx-lm and vLLM.
    #[default]
    Hf,
    /// One file for llama.cpp, and a Modelfile for Ollama.
    Gguf,
    /// A checkpoint and a tokenizer for llama2.c's `run`.
    Llama2c,
    /// A stateful Core ML package for apps, and a folder with its tokenizer.
    Coreml,
}

/// How the matrices are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// As plain numbers.
    Float(Dtype),
    /// GGUF's `Q8_0`, or for Core ML a scale for each row.
    Int8,
    /// A scale for each 32 weights, as in `Q4_0`. The embedding and the classifier are `Int8`.
    Int4,
}

impl Storage {
    /// The storage that one of the two options asks for.
    pub fn chosen(quantize: Option<Quantization>, dtype: Option<Dtype>) -> Result<Option<Self>> {
        match (quantize, dtype) {
            (None, dtype) => Ok(dtype.map(Self::Float)),
            (Some(Quantization::Int8), None) => Ok(Some(Self::Int8)),
            (Some(Quantization::Int4), None) => Ok(Some(Self::Int4)),
            _ => Err(Error::Invalid("give quantize or dtype, not both".into())),
        }
    }
}

/// What to write, and where.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// The format.
    pub format: Format,
    /// The file, or for [`Format::Hf`] the folder.
    pub out: PathBuf,
    /// By default the model's own type, or a wider one where that would round an adapter away.
    pub storage: Option<Storage>,
    /// A tokenizer's file, folder or Hub id, in place of the model's.
    pub tokenizer: Option<String>,
    /// Defaults to build into the chat template, in place of those that the run recorded.
    pub chat: ChatOptions,
    /// For [`Format::Coreml`], the tokens that the cache holds; by default up to 2,048.
    pub context: Option<usize>,
    /// Allows a model with random weights.
    pub scratch: bool,
    /// Whether existing files may be replaced.
    pub force: bool,
}

/// What was written.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The model, then what goes with it.
    pub files: Vec<PathBuf>,
    /// The size of the weights' file.
    pub bytes: u64,
    /// What the user should know about them.
    pub notes: Vec<String>,
}

impl fmt::Display for Exported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files: Vec<String> = self
            .files
            .iter()
            .map(|it| it.display().to_string())
            .collect();
        write!(
            f,
            "wrote {} ({})",
            files.join(" and "),
            indicatif::DecimalBytes(self.bytes)
        )?;
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}

/// Exports a model. `progress` is told after each tensor how many numbers are done, and of how many.
pub fn export(
    source: &Source,
    options: &ExportOptions,
    mut progress: impl FnMut(usize, usize),
) -> Result<Exported> {
    if options.context.is_some() && options.format != Format::Coreml {
        return Err(Error::Invalid(
            "--context is only for --format coreml".into(),
        ));
    }
    if !options.scratch {
        source.require_weights()?;
    }
    let tokenizer = loading::tokenizer(source, options.tokenizer.as_deref())?;
    let base = Model {
        config: source.config.clone(),
        lora: None,
    };
    let mut job = Job {
        source,
        config: &source.config,
        values: Values::new(&base, source),
        chat: options.chat.clone().or(&source.chat),
        tokenizer,
        options,
        done: 0,
        progress: &mut progress,
    };
    match options.format {
        Format::Hf => hf::write(&mut job),
        Format::Gguf => gguf::write(&mut job),
        Format::Coreml => coreml::write(&mut job),
        Format::Llama2c => llama2c::write(&mut job),
    }
}

/// What every format's writer works from.
struct Job<'a> {
    source: &'a Source,
    config: &'a Config,
    values: Values<'a>,
    tokenizer: Option<Tokenizer>,
    chat: ChatOptions,
    options: &'a ExportOptions,
    done: usize,
    progress: &'a mut dyn FnMut(usize, usize),
}

impl Job<'_> {
    /// A parameter, with the adapter's change to it.
    fn tensor(&mut self, parameter: Parameter) -> Result<Stored> {
        let mut tensor = self.values.get(Slot::Base(parameter))?;
        if let (Some(adapter), Parameter::Weight(layer, linear)) = (&self.source.adapter, parameter)
        {
            tensor = adapter.merge(layer, linear, tensor)?;
        }
        self.done += tensor.elements();
        (self.progress)(self.done, self.config.parameter_count());
        Ok(tensor)
    }

    /// The storage asked for, or else the model's own. An adapter's changes are often below bf16's
    /// resolution, so a merged 16-bit model gets the type `merged`.
    fn storage(&self, merged: Dtype) -> Result<Storage> {
        let own = self.values.dtype()?;
        let widen = self.source.adapter.is_some() && own != Dtype::F32;
        Ok(self
            .options
            .storage
            .unwrap_or(Storage::Float(if widen { merged } else { own })))
    }

    /// Makes sure that these paths may be written, before any of them is.
    fn claim(&self, paths: &[&Path]) -> Result<()> {
        for path in paths {
            if self.source.is_stored_at(path) {
                return Err(Error::file(
                    path,
                    "is the model being exported; choose another --out",
                ));
            }
            if path.is_dir() {
                return Err(Error::file(path, "is a folder, but this format is a file"));
            }
            if path.exists() && !self.options.force {
                return Err(Error::file(
                    path,
                    "exists; choose another --out, or replace it with --force",
                ));
            }
        }
        let mut parents = paths.iter().filter_map(|it| it.parent());
        parents.try_for_each(|it| fs::create_dir_all(it).at(it))
    }
}

fn file_size(path: &Path) -> Result<u64> {
    Ok(fs::metadata(path).at(path)?.len())
}
