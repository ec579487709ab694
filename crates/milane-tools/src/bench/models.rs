//! Training and generation, through the code that the commands use.

use std::ops::ControlFlow;

use milane::{Device, Precision};
use milane_llm::generate::{Generator, Request, Sampling};
use milane_llm::train::{Conduct, Recipe, Run, Settings};
use milane_llm::{Hardware, Loading, Source};

use super::measure::{Figures, check, counters, median};
use super::workloads::Work;
use super::{Bench, Benchmark, Machine, Result};

/// The ids that the data and the prompt go through, which any vocabulary has.
const CYCLE: usize = 61;

impl Bench<'_> {
    pub(super) fn model(&mut self, benchmark: Benchmark, model: &str) {
        let (seq, tokens) = if self.is_small { (64, 4) } else { (256, 64) };
        if benchmark == Benchmark::Train {
            return self.case(benchmark, &format!("{model}, 1×{seq}"), |it| {
                it.train(model, seq)
            });
        }
        let (prompt, mut decode) = (seq / 2, None);
        self.case(benchmark, &format!("{model}, read {prompt}"), |it| {
            let [prefill, later] = it.generate(model, prompt, tokens)?;
            decode = Some(later);
            Ok(prefill)
        });
        if let Some(figures) = decode {
            self.case(benchmark, &format!("{model}, write {tokens}"), |_| {
                Ok(figures)
            });
        }
    }

    /// Whole steps, from random weights, on a sequence so simple that the loss must fall.
    fn train(&mut self, model: &str, seq: usize) -> Result<Figures> {
        let folder = tempfile::tempdir()?;
        let data = folder.path().join("tokens.bin");
        std::fs::write(
            &data,
            (0..16 * seq)
                .flat_map(|it| [(it % CYCLE) as u8, 0])
                .collect::<Vec<_>>(),
        )?;
        let mut run = Run::prepare(&Settings {
            data: vec![data],
            out: Some(folder.path().join("run")),
            steps: Some(100),
            recipe: Recipe {
                model: Some(model.into()),
                scratch: true,
                batch: Some(1),
                seq: Some(seq),
                lr: Some(1e-4),
                warmup: Some(0),
                ..Recipe::default()
            },
            conduct: Conduct {
                hardware: self.options.hardware,
                max_memory: self
                    .options
                    .models
                    .is_empty()
                    .then(|| Machine::this().memory_bytes / 2),
                ..Conduct::default()
            },
            ..Settings::default()
        })?;
        let first = run.rehearse()?;
        let (mut times, mut last, mut counts) = (Vec::new(), first.clone(), Default::default());
        self.meter.power.read();
        while times.len() < if self.is_small { 2 } else { 5 } {
            let before = counters(run.context());
            last = run.rehearse()?;
            counts = counters(run.context()) - before;
            times.push(last.step_ms / 1e3);
        }
        if last.loss >= first.loss {
            return Err(format!(
                "wrong answer: the loss went from {:.3} to {:.3}",
                first.loss, last.loss
            )
            .into());
        }
        let work = Work {
            tokens: Some(last.tokens),
            flops: last.flops,
            ..Work::default()
        };
        Ok(self.meter.figures(median(&mut times), work, counts))
    }

    /// The figures of reading a prompt, and of writing tokens after it. The last token's logits
    /// must be those that the CPU gives, in f32, for the whole text at once.
    fn generate(&mut self, model: &str, length: usize, tokens: usize) -> Result<[Figures; 2]> {
        let source = Source::open(model, None)?;
        let open = |hardware| {
            Generator::new(
                &source,
                &Loading {
                    hardware,
                    scratch: true,
                    ..Loading::default()
                },
            )
        };
        let complete = |generator: &mut Generator, prompt: &[u32], max_tokens, keep_logits| {
            let sampling = Sampling {
                temperature: Some(0.0),
                ..Sampling::default()
            };
            let request = Request {
                max_tokens: Some(max_tokens),
                keep_logits,
                sampling,
                ignore_eos: true,
                ..Request::default()
            };
            generator.generate(prompt, &request, |_| ControlFlow::Continue(()))
        };
        let prompt =
            |first: usize| Vec::from_iter((first..first + length).map(|it| (it % CYCLE) as u32));
        let mut generator = open(self.options.hardware)?;
        let checked = complete(&mut generator, &prompt(0), tokens + 1, true)?;

        let before = counters(generator.context());
        self.meter.power.read();
        let seconds = complete(&mut generator, &prompt(1), 1, false)?.prefill_ms / 1e3;
        let between = counters(generator.context());
        let work = |tokens| Work {
            tokens: Some(tokens),
            ..Work::default()
        };
        let prefill = self.meter.figures(seconds, work(length), between - before);
        // All of the prompt but its last token is now in the cache.
        let done = complete(&mut generator, &prompt(1), tokens, false)?;
        let counts = counters(generator.context()) - between;
        let decode = self.meter.figures(
            (done.prefill_ms + done.decode_ms) / 1e3,
            work(done.ids.len()),
            counts,
        );
        drop(generator);

        let exact = Hardware {
            device: Some(Device::Cpu),
            precision: Some(Precision::F32),
            ..self.options.hardware
        };
        let last = checked.ids.len() - 1;
        let expected = complete(
            &mut open(exact)?,
            &[&checked.prompt_ids, &checked.ids[..last]].concat(),
            1,
            true,
        )?;
        check(&checked.logits[last], &expected.logits[0], 0.05)?;
        Ok([prefill, decode])
    }
}
