//! The model and the data that a run works on.

use std::path::Path;

use super::defaults::{self, Kind, default_seq};
use super::settings::Recipe;
use crate::adapter::{Adapter, Lora};
use crate::chat::ChatOptions;
use crate::config::{Config, GenerationConfig, Linear};
use crate::data::{Corpus, DataOptions, Dataset};
use crate::error::{Error, Result};
use crate::loading;
use crate::model::Model;
use crate::source::Source;
use crate::tokenizer::Tokenizer;
use crate::weights::{Dtype, Weights};

pub(super) struct Subject {
    /// Where the weights come from. Its `generation` and `chat` are the run's.
    pub source: Source,
    pub model: Model,
    pub tokenizer: Option<Tokenizer>,
    pub dataset: Dataset,
}

impl Subject {
    /// Reads and checks all of it. What `recipe` leaves open about them is filled in.
    pub fn new(
        mut source: Source,
        corpus: Corpus,
        tokenizer: Option<&str>,
        recipe: &mut Recipe,
    ) -> Result<Self> {
        let lora = lora(&source, recipe)?;
        let tokenizer = loading::tokenizer_for_data(&source, tokenizer, &corpus)?;
        let seq = *recipe
            .seq
            .get_or_insert(default_seq(&corpus, &source.config));
        let mut config = source.config.clone();
        config.context = context(&source, seq, lora.is_some())?;
        if source.weights.is_none() {
            if let Some(tokenizer) = &tokenizer {
                (config.bos, config.eos) = (tokenizer.bos(), Vec::from_iter(tokenizer.eos()));
            }
            source.generation = defaults::generation(&config, seq);
        }
        source.generation.max_length = source.generation.max_length.map(|it| it.max(seq));
        config.validate()?;
        recipe.chat = recipe.chat.clone().or(&source.chat);
        source.chat = recipe.chat.clone();
        let options = DataOptions {
            seq,
            vocab: config.vocab,
            chat: source.chat.clone(),
            hold_out: true,
        };
        let dataset = Dataset::new(corpus, tokenizer.as_ref(), &options)?;
        Ok(Self {
            source,
            model: Model { config, lora },
            tokenizer,
            dataset,
        })
    }

    pub fn kind(&self) -> Kind {
        match (
            &self.model.lora,
            &self.source.weights,
            &self.source.optimizer,
        ) {
            (Some(_), ..) => Kind::Lora,
            (None, Some(_), None) => Kind::Full,
            _ => Kind::Scratch,
        }
    }

    /// Every file that a run may write into a model's folder.
    pub fn files() -> Vec<&'static str> {
        let model = [
            Weights::FILE,
            Config::FILE,
            GenerationConfig::FILE,
            ChatOptions::FILE,
        ];
        [
            &model[..],
            &[Adapter::WEIGHTS, Adapter::CONFIG, Adapter::BASE],
            &Tokenizer::FILES,
        ]
        .concat()
    }

    /// Writes all of a Hugging Face folder but the weights.
    pub fn describe(&self, dir: &Path) -> Result<()> {
        match &self.model.lora {
            Some(lora) => lora.save(dir, &self.source.base())?,
            None => self.model.config.save(dir, Dtype::F32)?,
        }
        if let Some(tokenizer) = &self.tokenizer {
            tokenizer.save(dir)?;
        }
        if self.source.chat != ChatOptions::default() {
            self.source.chat.save(dir)?;
        }
        self.source.generation.save(dir)
    }
}

/// The model's context, which training all of it can lengthen.
fn context(source: &Source, seq: usize, is_lora: bool) -> Result<usize> {
    let stated = source.config.context;

    if seq > stated {
        if is_lora {
            return Err(Error::beyond_context(seq, stated));
        }
        if source.weights.is_some() {
            log::warn!("--seq {seq} lengthens the model's context, which was {stated} tokens");
        }
    }
    Ok(stated.max(seq))
}

/// The adapter to train: a new one, or the one that the model comes with.
fn lora(source: &Source, recipe: &mut Recipe) -> Result<Option<Lora>> {
    let own = source.adapter.as_ref().map(|it| &it.lora);
    let is_shaped = recipe.lora_alpha.is_some()
        || recipe.lora_targets.is_some()
        || recipe.lora_layers.is_some();
    let Some(rank) = recipe.lora.or(own.map(|it| it.rank)) else {
        return if is_shaped {
            Err(Error::invalid(
                "--lora-alpha, --lora-targets and --lora-layers need --lora RANK",
            ))
        } else {
            Ok(None)
        };
    };
    if !recipe.scratch {
        source.require_weights()?;
    }
    let layers = source.config.layers;
    let Some(first) = layers.checked_sub(recipe.lora_layers.unwrap_or(layers)) else {
        return Err(Error::Invalid(format!(
            "--lora-layers is {}, but the model has {layers}",
            recipe.lora_layers.unwrap_or(0)
        )));
    };
    let linears = match &recipe.lora_targets {
        Some(names) if !names.is_empty() => {
            names.iter().map(|it| it.parse()).collect::<Result<_>>()?
        }
        _ => Linear::ALL.to_vec(),
    };
    let alpha = *recipe
        .lora_alpha
        .get_or_insert(own.map_or(2.0 * rank as f64, |it| it.alpha));
    recipe.lora = Some(rank);
    let new = Lora::new(rank, alpha, &linears, first..layers);
    let Some(own) = own else {
        return Ok(Some(new));
    };
    let is_retargeted = (recipe.lora_targets.is_some() || recipe.lora_layers.is_some())
        && new.targets != own.targets;
    if (rank, alpha) != (own.rank, own.alpha) || is_retargeted {
        return Err(Error::Invalid(format!(
            "the model comes with an adapter of rank {} and alpha {}, which the LoRA flags contradict; leave them out to train it further, or merge it first with `milane export --format hf`",
            own.rank, own.alpha
        )));
    }
    Ok(Some(own.clone()))
}
