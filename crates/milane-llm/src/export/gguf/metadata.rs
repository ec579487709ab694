//! The keys that describe a model and its tokenizer to llama.cpp.

use serde_json::Value;

use super::header::Field::{self, Bool, F32, F32s, I32s, Text, Texts, U32};
use crate::config::{Config, RopeScaling};
use crate::error::{Error, Result};
use crate::export::defaults::{Thinking, template_with};
use crate::export::vocabulary::{Kind, Vocabulary};
use crate::export::{Job, Storage};
use crate::tokenizer::Tokenizer;
use crate::weights::Dtype;

/// Llama 3 and Qwen split words by one pattern, but for the digits that stay together.
const PATTERN_START: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|";
const PATTERN_END: &str = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

type Keys = Vec<(&'static str, Field)>;

pub(super) fn all(
    job: &Job,
    tokenizer: &Tokenizer,
    storage: Storage,
) -> Result<Vec<(String, Field)>> {
    let architecture = job.config.family.model_type();
    let name = job
        .options
        .out
        .file_stem()
        .unwrap_or_default()
        .to_string_lossy();
    let file_type = match storage {
        Storage::Float(Dtype::F32) => 0,
        Storage::Float(Dtype::F16) => 1,
        Storage::Int4 => 2,
        Storage::Int8 => 7,
        Storage::Float(Dtype::Bf16) => 32,
    };
    let general = vec![
        ("architecture", Text(architecture.into())),
        ("name", Text(name.into())),
        ("file_type", U32(file_type)),
        ("quantization_version", U32(2)),
    ];
    let template = tokenizer
        .template_source()
        .map(|it| template_with(it, &job.chat, Thinking::Fixed));
    let groups = [
        ("general", general),
        ("general.sampling", sampling(job)),
        (architecture, shape(job.config)),
        ("tokenizer.ggml", vocabulary(job, tokenizer)?),
        ("tokenizer.ggml", special_tokens(job, tokenizer)?),
        (
            "tokenizer",
            template
                .map(|it| ("chat_template", Text(it)))
                .into_iter()
                .collect(),
        ),
    ];
    let named = |(prefix, keys): (&'static str, Keys)| {
        keys.into_iter()
            .map(move |(key, field)| (format!("{prefix}.{key}"), field))
    };
    Ok(groups.into_iter().flat_map(named).collect())
}

fn sampling(job: &Job) -> Keys {
    let generation = &job.source.generation;
    let settings = [
        ("temp", generation.temperature),
        ("top_p", generation.top_p),
        ("min_p", generation.min_p),
    ];
    settings
        .into_iter()
        .filter_map(|(key, value)| Some((key, F32(value? as f32))))
        .collect()
}

fn shape(config: &Config) -> Keys {
    let sizes = [
        ("vocab_size", config.vocab),
        ("context_length", config.context),
        ("embedding_length", config.width),
        ("feed_forward_length", config.hidden),
        ("block_count", config.layers),
        ("attention.head_count", config.heads),
        ("attention.head_count_kv", config.kv_heads),
        ("attention.key_length", config.head_dim),
        ("attention.value_length", config.head_dim),
        ("rope.dimension_count", config.head_dim),
    ];
    let mut keys: Keys = sizes
        .into_iter()
        .map(|(key, size)| (key, U32(size as u32)))
        .collect();
    keys.push((
        "attention.layer_norm_rms_epsilon",
        F32(config.norm_eps as f32),
    ));
    keys.push(("rope.freq_base", F32(config.rope.theta as f32)));
    if let RopeScaling::Linear(factor) = config.rope.scaling {
        keys.push(("rope.scaling.type", Text("linear".into())));
        keys.push(("rope.scaling.factor", F32(factor as f32)));
    }
    keys
}

fn vocabulary(job: &Job, tokenizer: &Tokenizer) -> Result<Keys> {
    let Vocabulary {
        tokens,
        merges,
        sentencepiece,
        splitters,
    } = Vocabulary::new(tokenizer, job.config.vocab)?;
    let type_code = |kind| match kind {
        Kind::Normal => 1,
        Kind::Unknown => 2,
        Kind::Special => 3,
        Kind::Added => 4,
        Kind::Unused => 5,
        Kind::Byte => 6,
    };
    let mut keys = if sentencepiece {
        let adds_space = tokenizer
            .encode("a")?
            .first()
            .and_then(|&id| tokenizer.token(id))
            .is_some_and(|it| it.starts_with('▁'));
        vec![
            ("model", Text("llama".into())),
            ("pre", Text("default".into())),
            ("scores", F32s(tokens.iter().map(|it| it.score).collect())),
            ("add_space_prefix", Bool(adds_space)),
        ]
    } else {
        if merges.is_empty() {
            return Err(Error::invalid(
                "llama.cpp cannot load a tokenizer that has no merges",
            ));
        }
        vec![
            ("model", Text("gpt2".into())),
            ("pre", Text(splitter_name(&splitters)?.into())),
            (
                "merges",
                Texts(merges.iter().map(|it| it.join(" ")).collect()),
            ),
        ]
    };
    keys.push((
        "token_type",
        I32s(tokens.iter().map(|it| type_code(it.kind)).collect()),
    ));
    keys.push((
        "tokens",
        Texts(tokens.into_iter().map(|it| it.text).collect()),
    ));
    Ok(keys)
}

/// llama.cpp knows each way of splitting words by a name. A wrong one would change the tokens.
fn splitter_name(splitters: &[Value]) -> Result<&'static str> {
    let is_bytes = |it: &Value, splits: bool| {
        it["type"] == "ByteLevel"
            && it["add_prefix_space"] != true
            && it["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let digits = |it: &Value| {
        let pattern = it["pattern"]["Regex"]
            .as_str()
            .filter(|_| it["behavior"] == "Isolated")?;
        Some(
            pattern
                .strip_prefix(PATTERN_START)?
                .strip_suffix(PATTERN_END)?
                .to_owned(),
        )
    };
    match splitters {
        [only] if is_bytes(only, true) => Ok("gpt-2"),
        [first, last] if first["individual_digits"] == true && is_bytes(last, true) => Ok("smollm"),
        [first, last] if is_bytes(last, false) && digits(first).as_deref() == Some(r"\p{N}") => {
            Ok("qwen2")
        }
        [first, last]
            if is_bytes(last, false) && digits(first).as_deref() == Some(r"\p{N}{1,3}") =>
        {
            Ok("llama-bpe")
        }
        _ => Err(Error::invalid(
            "this tokenizer's pre_tokenizer is not GPT-2's, SmolLM's, Qwen's or Llama 3's, so its name in llama.cpp is unknown; export with --format hf and convert that",
        )),
    }
}

fn special_tokens(job: &Job, tokenizer: &Tokenizer) -> Result<Keys> {
    let eos = tokenizer.eos().or(job.config.eos.first().copied());
    let end_of_turn = tokenizer.chat_template()?.and_then(|it| it.end_of_turn());
    let ids = [
        // Without one, llama.cpp takes an ordinary token for the beginning.
        ("bos_token_id", tokenizer.bos().or(eos)),
        ("eos_token_id", eos),
        ("eot_token_id", end_of_turn),
        ("unknown_token_id", tokenizer.named_id("unk_token")),
        ("padding_token_id", tokenizer.named_id("pad_token")),
    ];
    let mut keys: Keys = ids
        .into_iter()
        .filter_map(|(key, id)| Some((key, U32(id?))))
        .collect();
    keys.push(("add_bos_token", Bool(tokenizer.prefix().next().is_some())));
    keys.push(("add_eos_token", Bool(false)));
    Ok(keys)
}
