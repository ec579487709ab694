//! A model's loss on some data.

use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use serde::Serialize;

use crate::chat::ChatOptions;
use crate::data::{Corpus, DataOptions, Dataset, Row, pack};
use crate::error::{Error, Result};
use crate::loading::{self, Loading};
use crate::model::Values;
use crate::source::Source;
use crate::train::{Network, Plan, default_seq};

/// About how many tokens go into one dispatch.
const BATCH_TOKENS: usize = 1024;
/// Rows are packed this many batches at a time, so that memory does not grow with the data.
const BATCHES_AT_ONCE: usize = 64;

/// What to evaluate on.
#[derive(Clone, Debug, Default)]
pub struct EvalOptions {
    /// Text, JSONL or token files, or folders. Of a folder with validation files, only those.
    pub data: Vec<PathBuf>,
    /// Tokens in a window of text, or in the longest row; by default as in training.
    pub seq: Option<usize>,
    /// How chats are rendered; by default as the model was trained.
    pub chat: ChatOptions,
}

/// How well a model predicts some data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean over target tokens, in nats.
    pub loss: f64,
    /// The exponential of the loss.
    pub perplexity: f64,
    /// How many target tokens there were.
    pub tokens: usize,
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            loss,
            perplexity,
            tokens,
        } = self;
        write!(
            f,
            "loss {loss:.4}, perplexity {perplexity:.2}, over {tokens} tokens"
        )
    }
}

/// Measures the loss on every target token once. Text is cut into windows that do not overlap.
/// `progress` is given the tokens done and their total. If it breaks off, the score is of those done.
pub fn evaluate(
    source: &Source,
    loading: &Loading,
    options: &EvalOptions,
    mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
) -> Result<Score> {
    let (context, model, staging) = loading.plan(source)?;
    let dataset = read(source, loading, options)?;
    let lines = (BATCH_TOKENS / dataset.longest()).clamp(1, dataset.rows_per_pass());
    let plan = Plan::new(&context, &dataset, lines);
    let (values, sample) = (
        Values::new(&model, source),
        loading.sample(source, &context)?,
    );
    let mut network = Network::new(&context, &values, staging, plan, sample.as_deref())?;
    let (mut sum, mut tokens, mut rows) = (0.0, 0, dataset.in_order().peekable());
    'rows: while rows.peek().is_some() {
        let chunk: Vec<Row> = rows.by_ref().take(lines * BATCHES_AT_ONCE).collect();
        let targets: usize = chunk.iter().map(Row::targets).sum();
        for batch in pack(&chunk, plan.packing) {
            let loss = network.loss(&batch, &AtomicBool::new(false))?;
            sum += loss.unwrap_or_default() * targets as f64;
            tokens += batch.target_tokens;
            if progress(tokens, dataset.summary().target_tokens).is_break() {
                break 'rows;
            }
        }
    }
    if !sum.is_finite() {
        return Err(Error::not_finite("loss"));
    }
    let loss = sum / tokens as f64;
    Ok(Score {
        loss,
        perplexity: loss.exp(),
        tokens,
    })
}

fn read(source: &Source, loading: &Loading, options: &EvalOptions) -> Result<Dataset> {
    let tokenizer = loading::tokenizer(source, loading.tokenizer.as_deref())?;
    let (corpus, config) = (Corpus::read(&options.data)?, &source.config);
    if tokenizer.is_none() && corpus.needs_tokenizer() {
        return Err(loading::no_tokenizer(&source.name));
    }
    let trained = source
        .generation
        .max_length
        .filter(|_| !corpus.has_rows())
        .unwrap_or(usize::MAX);
    let seq = options
        .seq
        .unwrap_or(default_seq(&corpus, config).min(trained));
    if seq > config.context {
        return Err(Error::beyond_context(seq, config.context));
    }
    let chat = options.chat.clone().or(&source.chat);
    Dataset::new(
        corpus,
        tokenizer.as_ref(),
        &DataOptions {
            seq,
            vocab: config.vocab,
            chat,
            hold_out: false,
        },
    )
}
