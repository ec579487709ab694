//! llama2.c's version 0 checkpoint and its `tokenizer.bin`.

use std::io::Write;
use std::path::Path;

use super::vocabulary::{Kind, Vocabulary};
use super::{Exported, Job, Storage, file_size};
use crate::config::{Config, Linear, Parameter, RopeScaling};
use crate::error::{At, Error, Result};
use crate::files;
use crate::import::llama2c::{BOS, version_0_order};
use crate::import::{is_rotated, to_paired_rows};
use crate::tokenizer::{Tokenizer, fallback_byte, llama2c::path_beside};
use crate::weights::Dtype;

/// Where llama2.c expects the tokens of the 256 bytes.
const FIRST_BYTE: u32 = 3;

pub(super) fn write(job: &mut Job) -> Result<Exported> {
    if job
        .options
        .storage
        .is_some_and(|it| it != Storage::Float(Dtype::F32))
    {
        return Err(Error::invalid(
            "--format llama2c holds f32 only; use --format gguf",
        ));
    }
    check(job.config).map_err(|it| {
        Error::Invalid(format!(
            "llama2.c cannot run this model: {it}; use --format gguf"
        ))
    })?;
    let (path, tokenizer_path) = (job.options.out.as_path(), path_beside(&job.options.out));
    let pieces = job
        .tokenizer
        .as_ref()
        .and_then(|it| tokenizer_bin(it, job.config.vocab));
    job.claim(&[path, &tokenizer_path])?;
    files::write_atomic(path, |out| write_checkpoint(job, out, path))?;

    let mut exported = Exported {
        files: vec![path.to_owned()],
        bytes: file_size(path)?,
        notes: Vec::new(),
    };
    if let Some(pieces) = pieces {
        files::write_bytes(&tokenizer_path, pieces)?;
        exported.files.push(tokenizer_path);
    } else if job.tokenizer.is_some() {
        exported.notes.push("no tokenizer was written: llama2.c needs its start token at id 1 and the bytes at 3 to 258".into());
    }
    Ok(exported)
}

/// The format has no place for these settings, and `run.c` fixes them.
fn check(config: &Config) -> Result<(), String> {
    if config.has_qk_norm() {
        Err("it has no Q/K norm".into())
    } else if Linear::ALL.into_iter().any(|it| config.has_bias(it)) {
        Err("it has no biases".into())
    } else if config.heads * config.head_dim != config.width {
        Err(format!(
            "head_dim is {}, not hidden_size / num_attention_heads",
            config.head_dim
        ))
    } else if config.rope.theta != 1e4 {
        Err(format!("rope_theta is {}, not 10000", config.rope.theta))
    } else if config.rope.scaling != RopeScaling::None {
        Err("it has no rope_scaling".into())
    } else if config.norm_eps as f32 != 1e-5 {
        Err(format!("rms_norm_eps is {:e}, not 1e-5", config.norm_eps))
    } else {
        Ok(())
    }
}

fn write_checkpoint(job: &mut Job, out: &mut dyn Write, path: &Path) -> Result<()> {
    let config = job.config;
    let Config {
        width,
        hidden,
        layers,
        heads,
        kv_heads,
        vocab,
        context,
        ..
    } = *config;
    let mut header = [width, hidden, layers, heads, kv_heads, vocab, context].map(|it| it as i32);
    header[5] *= if config.tied { 1 } else { -1 };
    out.write_all(header.map(i32::to_le_bytes).as_flattened())
        .at(path)?;
    let mut put = |parameter: Parameter, out: &mut dyn Write| {
        let original = job.tensor(parameter)?;
        let mut tensor = original.convert(Dtype::F32);
        if is_rotated(parameter) {
            tensor = to_paired_rows(&tensor, config.head_dim);
        }
        out.write_all(&tensor.bytes)
            .at(path)
            .map(|()| original.release())
    };
    version_0_order(config)
        .into_iter()
        .try_for_each(|it| put(it, out))?;
    let frequencies = config.rope.inverse_frequencies(config.head_dim);
    for function in [f32::cos, f32::sin] {
        for position in 0..context {
            let row: Vec<f32> = frequencies
                .iter()
                .map(|it| function(position as f32 * it))
                .collect();
            out.write_all(bytemuck::cast_slice(&row)).at(path)?;
        }
    }
    if config.tied {
        Ok(())
    } else {
        put(Parameter::Classifier, out)
    }
}

/// The file's bytes, if the tokenizer has the layout that `run.c` assumes.
fn tokenizer_bin(tokenizer: &Tokenizer, rows: usize) -> Option<Vec<u8>> {
    let vocabulary = Vocabulary::new(tokenizer, rows).ok()?;
    let holds = |byte: u8| {
        let id = FIRST_BYTE + u32::from(byte);
        let spelled = tokenizer.token(id).and_then(|it| fallback_byte(&it));
        spelled == Some(byte) || tokenizer.token_bytes(id, false) == [byte]
    };
    if !tokenizer.is_special(BOS) || !(0..=u8::MAX).all(holds) {
        return None;
    }
    let (mut longest, mut pieces) = (0, Vec::new());
    for (id, token) in (0..).zip(&vocabulary.tokens) {
        let bytes = match token.kind {
            Kind::Unused => Vec::new(),
            _ if vocabulary.sentencepiece => token.text.replace('▁', " ").into_bytes(),
            _ => tokenizer.token_bytes(id, false),
        };
        longest = longest.max(bytes.len() as u32);
        pieces.extend(token.score.to_le_bytes());
        pieces.extend((bytes.len() as u32).to_le_bytes());
        pieces.extend(bytes);
    }
    Some([&longest.to_le_bytes()[..], &pieces].concat())
}
