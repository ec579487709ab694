//! What the trained model makes of the start of some data.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::defaults::SAMPLE_TOKENS;
use super::record::Record;
use super::subject::Subject;
use crate::error::Result;
use crate::generate::{Generator, Request, Sampling};
use crate::location::absolute;
use crate::{Hardware, Loading, Source};

/// How much of a plain text is the prompt.
const PROMPT_TOKENS: usize = 12;

/// A prompt from the held-out data, and its continuation by the model saved in `dir`.
pub(super) fn sample(
    dir: &Path,
    subject: &Subject,
    record: &Record,
    stop: &AtomicBool,
) -> Result<Option<[String; 2]>> {
    let Subject {
        dataset,
        tokenizer,
        model,
        ..
    } = subject;
    let max_tokens = record.conduct.sample_tokens.unwrap_or(SAMPLE_TOKENS);
    let has_random_base = record.recipe.scratch && model.lora.is_some();
    let row = dataset
        .validation()
        .into_iter()
        .chain(dataset.in_order())
        .next();
    let (Some(row), Some(tokenizer), 1.., false) = (row, tokenizer, max_tokens, has_random_base)
    else {
        return Ok(None);
    };
    // An example's prompt is what comes before its first answer.
    let answer = row
        .trained()
        .first()
        .map(|it| it.start)
        .filter(|&start| start > 1);
    let prompt = &row.tokens()[..answer.unwrap_or(PROMPT_TOKENS.min(row.tokens().len() / 2))];

    // The CPU spares another device's budget of compiles.
    let hardware = Hardware {
        device: Some(milane::Device::Cpu),
        threads: record.conduct.hardware.threads,
        ..Hardware::default()
    };
    let mut generator = Generator::new(
        &Source::open(&absolute(dir)?, None)?,
        &Loading {
            hardware,
            ..Loading::default()
        },
    )?;
    let request = Request {
        max_tokens,
        sampling: Sampling {
            seed: record.recipe.seed,
            ..Sampling::default()
        },
        ..Request::default()
    };
    let go_on = |_: &str| {
        if stop.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    Ok(Some([
        tokenizer.decode(prompt),
        generator.generate(prompt, &request, go_on)?.text,
    ]))
}
