//! Readies a trained model for generation or evaluation.

use std::path::PathBuf;

use milane::{Context, Format};

use crate::data::Corpus;
use crate::error::{Error, Result};
use crate::hardware::{self, Hardware};
use crate::model::{Model, Staging, Values};
use crate::source::Source;
use crate::text::TextReader;
use crate::tokenizer::Tokenizer;
use crate::weights::Dtype;

/// Prose, code, numbers and several languages.
const SAMPLE: &str = include_str!("calibration.txt");
const SAMPLE_TOKENS: usize = 1024;
const MAX_SAMPLE_BYTES: u64 = 16 << 20;

/// A narrower form for a model's matrices, made as they are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Quantization {
    /// Eight bits a weight.
    Int8,
    /// Four bits a weight.
    Int4,
}

/// How to load a model that is only run.
#[derive(Clone, Debug, Default)]
pub struct Loading {
    /// By default an f32 model computes in f32, and a narrower one in bf16 where that is faster.
    pub hardware: Hardware,
    /// A tokenizer's path or Hub id, in place of the model's own.
    pub tokenizer: Option<String>,
    /// A narrower form for the matrices. An adapter keeps its own.
    pub quantize: Option<Quantization>,
    /// A text file by whose start int8 activations are scaled; by default a built-in sample.
    pub calibration: Option<PathBuf>,
    /// Allows a model with random weights.
    pub scratch: bool,
}

impl Loading {
    /// Opens the device, and chooses the form of the weights on it.
    pub(crate) fn plan(&self, source: &Source) -> Result<(Context, Model, Staging)> {
        if !self.scratch {
            source.require_weights()?;
        }
        let model = Model {
            config: source.config.clone(),
            lora: source.adapter.as_ref().map(|it| it.lora.clone()),
        };
        let values = Values::new(&model, source);
        let context = self
            .hardware
            .open(self.quantize.is_some() || values.dtype()? == Dtype::Bf16)?;
        let format = self.quantize.map(|it| match it {
            Quantization::Int8 => Format::Int8,
            Quantization::Int4 => Format::Int4,
        });
        let staging = Staging::new(&values, context.options().precision, format)?;
        crate::memory::require(
            staging.bytes(&model),
            "try --quantize int8 or int4, or a smaller model",
        )?;
        Ok((context, model, staging))
    }

    /// The tokens that int8 activations are calibrated on, where a device's graphs are quantized
    /// as a whole. The CPU scales each block of activations as it meets it.
    pub(crate) fn sample(&self, source: &Source, context: &Context) -> Result<Option<Vec<u32>>> {
        match self
            .quantize
            .filter(|_| hardware::wants_few_shapes(context))
        {
            None => return Ok(None),
            Some(Quantization::Int4) => {
                return Err(Error::Invalid(format!(
                    "--device {} has no int4; use --quantize int8",
                    context.options().device
                )));
            }
            Some(Quantization::Int8) => {}
        }
        let text = match &self.calibration {
            Some(path) => TextReader::read_all(path, MAX_SAMPLE_BYTES)?,
            None => SAMPLE.to_owned(),
        };
        let mut ids = match tokenizer(source, self.tokenizer.as_deref())? {
            Some(tokenizer) => tokenizer.encode_prompt(&text)?,
            None if self.calibration.is_some() => return Err(no_tokenizer(&source.name)),
            None => (0..source.config.vocab.min(SAMPLE_TOKENS) as u32).collect(),
        };
        ids.truncate(SAMPLE_TOKENS.min(source.config.context));
        match &self.calibration {
            Some(path) if ids.is_empty() => Err(Error::file(path, "holds no text to calibrate on")),
            _ => Ok(Some(ids)),
        }
    }
}

/// The tokenizer that the user named, or else the model's own.
pub(crate) fn tokenizer(source: &Source, named: Option<&str>) -> Result<Option<Tokenizer>> {
    let Some(name) = named else {
        return source.tokenizer();
    };
    let tokenizer = Tokenizer::open(name)?;
    let (ids, vocab) = (tokenizer.len(), source.config.vocab);
    if ids > vocab {
        let advice =
            format!("use another tokenizer, or a config.json whose vocab_size is at least {ids}");
        return Err(Error::Invalid(format!(
            "{name} has {ids} tokens, but the vocabulary of {} is {vocab}; {advice}",
            source.name
        )));
    }
    Ok(Some(tokenizer))
}

/// [`tokenizer`], or for text and a model with random weights, one learned from the text.
pub(crate) fn tokenizer_for_data(
    source: &Source,
    named: Option<&str>,
    corpus: &Corpus,
) -> Result<Option<Tokenizer>> {
    match tokenizer(source, named)? {
        None if corpus.needs_tokenizer() && source.weights.is_some() => {
            Err(no_tokenizer(&source.name))
        }
        None if corpus.needs_tokenizer() => corpus.train_tokenizer(source.config.vocab).map(Some),
        found => Ok(found),
    }
}

/// The error for text that nothing can turn into tokens.
pub(crate) fn no_tokenizer(model: &str) -> Error {
    Error::Invalid(format!(
        "{model} comes with no tokenizer; name one with --tokenizer"
    ))
}
