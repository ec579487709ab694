//! What the model being trained makes of the start of some data.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use super::defaults::SAMPLE_TOKENS;
use super::events::Event;
use super::run::Run;
use crate::error::Result;
use crate::generate::{Generator, Request, Runner, Sampling};
use crate::location::absolute;
use crate::{Hardware, Loading, Source, hardware};

/// How much of a plain text is the prompt.
const PROMPT_TOKENS: usize = 12;
/// Beside this many trained tokens, one sampled token takes about a hundredth of the time.
const TRAINED_PER_SAMPLED: usize = 500;

impl Run {
    fn sample_tokens(&self) -> usize {
        self.record.conduct.sample_tokens.unwrap_or(SAMPLE_TOKENS)
    }

    /// Whether the weights are sampled where they lie. Another device's budget of compiles is
    /// spared: its model is sampled on the CPU, once it is saved.
    fn samples_in_place(&self) -> bool {
        !hardware::wants_few_shapes(self.trainer.network.tensors.context())
    }

    /// Whether a sample after every `steps` goes unnoticed in the run's time.
    pub(super) fn affords_sample_every(&self, steps: usize) -> bool {
        let dataset = &self.subject.dataset;
        let trained = steps
            .saturating_mul(self.hyper.rows() * dataset.summary().tokens / dataset.rows_per_pass());
        self.samples_in_place() && trained / TRAINED_PER_SAMPLED >= self.sample_tokens()
    }

    /// A prompt from the held-out data and its continuation. A run does not fail for want of one.
    pub(super) fn sample(&self, stop: &AtomicBool) -> Option<Event> {
        self.try_sample(stop)
            .inspect_err(|error| log::warn!("there is no sample: {error}"))
            .ok()?
    }

    fn try_sample(&self, stop: &AtomicBool) -> Result<Option<Event>> {
        let dataset = &self.subject.dataset;
        let row = dataset
            .validation()
            .into_iter()
            .chain(dataset.in_order())
            .next();
        let (Some(row), Some(tokenizer), max_tokens @ 1..) =
            (row, &self.subject.tokenizer, self.sample_tokens())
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
        let mut generator = self.generator()?;
        let request = Request {
            max_tokens: Some(max_tokens.min(generator.usual_tokens(prompt.len()))),
            sampling: Sampling {
                seed: Some(self.hyper.seed),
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
        let text = generator.generate(prompt, &request, go_on)?.text;
        Ok(Some(Event::Sample {
            step: self.progress.step,
            prompt: tokenizer.decode(prompt),
            text,
        }))
    }

    fn generator(&self) -> Result<Generator> {
        let network = &self.trainer.network;
        if self.samples_in_place() {
            let runner = Runner::over(
                &network.model,
                network.staging,
                network.tensors.weights_of(&network.model),
            );
            return Generator::over(runner, &self.subject.source, self.subject.tokenizer.clone());
        }
        let hardware = Hardware {
            device: Some(milane::Device::Cpu),
            threads: self.record.conduct.hardware.threads,
            ..Hardware::default()
        };
        let source = Source::open(&absolute(self.folder.path())?, None)?;
        Generator::new(
            &source,
            &Loading {
                hardware,
                ..Loading::default()
            },
        )
    }
}
