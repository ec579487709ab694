//! GGUF version 3, as llama.cpp reads it.

mod header;
mod metadata;
mod quantize;

use std::io::Write;

use header::{ALIGNMENT, TensorInfo};

use super::{Exported, Job, Storage, file_size, ollama};
use crate::config::{Config, Family, Linear, Norm, Parameter, Rope, RopeScaling};
use crate::error::{At, Error, Result};
use crate::files;
use crate::import::{is_rotated, to_paired_rows};
use crate::weights::{Dtype, Stored};

pub(super) fn write(job: &mut Job) -> Result<Exported> {
    let (config, path) = (job.config, job.options.out.as_path());
    let tokenizer = job.tokenizer.clone().ok_or_else(|| {
        Error::invalid("a GGUF file holds a tokenizer, and this model has none; pass --tokenizer")
    })?;
    if config.family != Family::Llama && config.attention_bias {
        return Err(Error::invalid(
            "llama.cpp cannot run a Qwen3 with attention_bias",
        ));
    }
    if config.family == Family::Qwen2 && config.heads * config.head_dim != config.width {
        return Err(Error::invalid(
            "llama.cpp cannot run a Qwen2 with its own head_dim",
        ));
    }
    if config.family != Family::Llama && matches!(config.rope.scaling, RopeScaling::Llama3 { .. }) {
        return Err(Error::invalid(
            "llama.cpp cannot run a Qwen with llama3 rope_scaling",
        ));
    }
    let storage = job.storage(Dtype::F16)?;
    let metadata = metadata::all(job, &tokenizer, storage)?;
    let modelfile = ollama::modelfile(job, &tokenizer)?;
    let modelfile_path = path.with_extension("Modelfile");
    job.claim(&[path, &modelfile_path])?;

    let parameters = config.parameters();
    let divisors = rope_divisors(config);
    let mut infos: Vec<TensorInfo> = parameters
        .iter()
        .map(|&it| info(config, it, storage))
        .collect();
    infos.extend(divisors.iter().map(|it| TensorInfo {
        name: "rope_freqs.weight".into(),
        shape: it.shape.clone(),
        storage: Storage::Float(Dtype::F32),
    }));
    files::write_atomic(path, |out| {
        out.write_all(&header::encode(&metadata, &infos)).at(path)?;
        for (&parameter, info) in parameters.iter().zip(&infos) {
            let mut tensor = job.tensor(parameter)?;
            // llama.cpp rotates neighbouring rows in a Llama, and the two halves in a Qwen.
            if config.family == Family::Llama && is_rotated(parameter) {
                tensor = to_paired_rows(&tensor, config.head_dim);
            }
            write_tensor(out, &tensor, info).at(path)?;
        }
        divisors
            .iter()
            .try_for_each(|it| write_tensor(out, it, &infos[parameters.len()]).at(path))
    })?;
    files::write_bytes(&modelfile_path, modelfile)?;
    Ok(Exported {
        files: vec![path.to_owned(), modelfile_path],
        bytes: file_size(path)?,
        notes: Vec::new(),
    })
}

/// Converts a part at a time, so that a large embedding needs no f32 copy.
fn write_tensor(out: &mut dyn Write, tensor: &Stored, info: &TensorInfo) -> std::io::Result<()> {
    const PART: usize = 1 << 20;
    for start in (0..tensor.elements()).step_by(PART) {
        let part = tensor.flat_slice(start..tensor.elements().min(start + PART));
        match info.storage {
            Storage::Float(dtype) => out.write_all(&part.convert(dtype).bytes)?,
            Storage::Int8 => out.write_all(&quantize::q8_0(&part.to_f32()))?,
            Storage::Int4 => out.write_all(&quantize::q4_0(&part.to_f32()))?,
        }
        part.release();
    }
    out.write_all(&[0; ALIGNMENT][..info.size().next_multiple_of(ALIGNMENT) - info.size()])
}

fn info(config: &Config, parameter: Parameter, storage: Storage) -> TensorInfo {
    let shape = parameter.shape(config);
    let storage = match (storage, parameter) {
        _ if shape.len() == 1 => Storage::Float(Dtype::F32),
        (Storage::Float(_), _) => storage,
        _ if !shape[1].is_multiple_of(quantize::BLOCK) => Storage::Float(Dtype::F16),
        (_, Parameter::Embedding | Parameter::Classifier) => Storage::Int8,
        _ => storage,
    };
    TensorInfo {
        name: name(parameter),
        shape,
        storage,
    }
}

fn name(parameter: Parameter) -> String {
    let projection = |linear| match linear {
        Linear::Query => "attn_q",
        Linear::Key => "attn_k",
        Linear::Value => "attn_v",
        Linear::Output => "attn_output",
        Linear::Gate => "ffn_gate",
        Linear::Up => "ffn_up",
        Linear::Down => "ffn_down",
    };
    match parameter {
        Parameter::Embedding => "token_embd.weight".into(),
        Parameter::Gain(layer, Norm::Attention) => format!("blk.{layer}.attn_norm.weight"),
        Parameter::Gain(layer, Norm::FeedForward) => format!("blk.{layer}.ffn_norm.weight"),
        Parameter::Gain(layer, Norm::Query) => format!("blk.{layer}.attn_q_norm.weight"),
        Parameter::Gain(layer, Norm::Key) => format!("blk.{layer}.attn_k_norm.weight"),
        Parameter::Weight(layer, linear) => format!("blk.{layer}.{}.weight", projection(linear)),
        Parameter::Bias(layer, linear) => format!("blk.{layer}.{}.bias", projection(linear)),
        Parameter::FinalGain => "output_norm.weight".into(),
        Parameter::Classifier => "output.weight".into(),
    }
}

/// Llama 3's scaling is stored as what each plain frequency is divided by.
fn rope_divisors(config: &Config) -> Option<Stored> {
    let RopeScaling::Llama3 { .. } = config.rope.scaling else {
        return None;
    };
    let plain = Rope::plain(config.rope.theta).inverse_frequencies(config.head_dim);
    let scaled = config.rope.inverse_frequencies(config.head_dim);
    let divisors: Vec<f32> = plain
        .iter()
        .zip(scaled)
        .map(|(plain, scaled)| plain / scaled)
        .collect();
    Some(Stored::from_f32(vec![divisors.len()], divisors))
}
