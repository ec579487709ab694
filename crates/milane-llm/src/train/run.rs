//! The training loop.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use milane::Counters;

use super::checkpoint::{self, Progress};
use super::defaults::{Hyper, Kind};
use super::events::{Event, Outcome, Start, Step, Validation, ms_since};
use super::folder::{BEST, RunFolder};
use super::record::Record;
use super::subject::Subject;
use super::summary::Summary;
use super::trainer::Trainer;
use super::usage::{self, Gauges};
use crate::error::{At, Error, Result};

const SAVE_INTERVAL: Duration = Duration::from_secs(600);
const VALIDATIONS: usize = 10;

/// A run that is ready for its next step. It holds its folder until it is dropped.
pub struct Run {
    pub(super) folder: RunFolder,
    pub(super) subject: Subject,
    pub(super) record: Record,
    pub(super) hyper: Hyper,
    pub(super) trainer: Trainer,
    pub(super) progress: Progress,
    pub(super) start: Start,
    pub(super) saved_step: Option<usize>,
    pub(super) stop_after: Option<usize>,
}

/// The caller's side of a run.
struct Caller<'a> {
    stop: &'a AtomicBool,
    listener: &'a mut dyn FnMut(&Event),
    /// The tokens and milliseconds of each step.
    paces: Vec<(usize, f64)>,
    /// Those of the last step.
    counts: Option<Counters>,
    gauges: Gauges,
}

impl Caller<'_> {
    fn tell(&mut self, folder: &mut RunFolder, event: Event) -> Result<()> {
        (self.listener)(&event);
        folder.log(&event)
    }
}

impl Run {
    /// The resolved settings, as the first event will give them.
    pub fn settings(&self) -> &Start {
        &self.start
    }

    /// The device that it trains on, to profile it.
    pub fn context(&self) -> &milane::Context {
        self.trainer.network.tensors.context()
    }

    /// Trains to the last step, and tells `listener` of each event. Once `stop` is set, it drops
    /// the step under way, saves and returns.
    pub fn train(mut self, stop: &AtomicBool, mut listener: impl FnMut(&Event)) -> Result<Summary> {
        let caller = &mut Caller {
            stop,
            listener: &mut listener,
            paces: Vec::new(),
            counts: None,
            gauges: Gauges::start(),
        };
        let outcome = self
            .train_and_save(caller)
            .map_err(|error| self.with_advice(error));
        let mut sample = None;
        if let Ok(Outcome::Finished) = outcome
            && let Some(event) = self.sample(stop)
        {
            if let Event::Sample { prompt, text, .. } = &event {
                sample = Some(format!("{prompt}{text}"));
            }
            caller.tell(&mut self.folder, event)?;
        }
        let end = Event::End {
            step: self.progress.step,
            outcome: *outcome.as_ref().unwrap_or(&Outcome::Failed),
            error: outcome.as_ref().err().map(Error::to_string),
        };
        let told = caller.tell(&mut self.folder, end);
        let outcome = outcome.and_then(|it| told.map(|()| it))?;
        Ok(Summary::new(
            self.start,
            self.progress,
            outcome,
            &mut caller.paces,
            caller.counts,
            sample,
        ))
    }

    /// Adds what is left of the run to an error that the user can mend.
    fn with_advice(&self, error: Error) -> Error {
        let (kept, out) = (self.kept(), self.folder.path().display());
        match error {
            Error::Io { .. } | Error::Device(_) => Error::Invalid(format!(
                "{error}; {kept}. Once that is mended: milane train --resume --out {out}"
            )),
            other => other,
        }
    }

    fn kept(&self) -> String {
        self.saved_step.map_or("nothing was saved".into(), |it| {
            format!("the checkpoint of step {it} is kept")
        })
    }

    fn train_and_save(&mut self, caller: &mut Caller) -> Result<Outcome> {
        caller.tell(&mut self.folder, Event::Start(Box::new(self.start.clone())))?;
        let (steps, mut last_save) = (self.start.steps, Instant::now());
        let last = self.stop_after.map_or(steps, |it| it.min(steps));
        loop {
            let is_validated = self.validate_if_due(caller)?;
            let step = self.progress.step;
            let is_over = step >= last || caller.stop.load(Ordering::Relaxed);
            let is_due = match self.record.conduct.save_every {
                None => last_save.elapsed() >= SAVE_INTERVAL,
                Some(every) => every > 0 && step.is_multiple_of(every),
            };
            if is_over || is_due && step > self.start.step {
                self.save(caller)?;
                last_save = Instant::now();
            }
            if is_over {
                return Ok(if step == steps && is_validated {
                    Outcome::Finished
                } else {
                    Outcome::Stopped
                });
            }
            self.step(caller)?;
        }
    }

    fn step(&mut self, caller: &mut Caller) -> Result<()> {
        let Some(mut step) = self.update(caller.stop)? else {
            return Ok(());
        };
        step.usage = caller.gauges.read_if_due();
        caller.paces.push((step.tokens, step.step_ms));
        caller.counts = step.counts;
        caller.tell(&mut self.folder, Event::Step(step))
    }

    /// Makes the next step, and neither logs nor saves it. It is for benchmarks.
    pub fn rehearse(&mut self) -> Result<Step> {
        Ok(self.update(&AtomicBool::new(false))?.unwrap_or_default())
    }

    /// Gives `None` if it was stopped.
    fn update(&mut self, stop: &AtomicBool) -> Result<Option<Step>> {
        let (began, step, hyper) = (Instant::now(), self.progress.step + 1, self.hyper);
        let rows = self
            .subject
            .dataset
            .step(hyper.seed, step - 1, hyper.rows());
        let before = self.context().counters();
        let Some(gradients) = self.trainer.gradients(&rows, self.progress.scale, stop)? else {
            return Ok(None);
        };
        self.require_finite("loss", gradients.loss, step)?;
        self.require_finite("gradient", gradients.norm, step)?;
        let (lr, updating) = (self.record.schedule.rate(step), Instant::now());
        self.trainer
            .update(gradients, step, lr, hyper.weight_decay, hyper.clip)?;
        (self.progress.step, self.progress.loss) = (step, Some(gradients.loss));
        self.progress.scale = gradients.next_scale;
        let counts = crate::hardware::counts_since(self.context(), before);
        Ok(Some(Step {
            step,
            loss: gradients.loss,
            lr,
            grad_norm: gradients.norm,
            tokens: rows.iter().map(|row| row.inputs()).sum(),
            optimizer_ms: Some(ms_since(updating)),
            step_ms: ms_since(began),
            flops: Some(usage::flops(&self.subject.model, &rows)),
            usage: None,
            scale: counts.map(|_| gradients.scale),
            counts,
        }))
    }

    /// Gives `false` if it was stopped. A resumed run then finds the validation still due.
    fn validate_if_due(&mut self, caller: &mut Caller) -> Result<bool> {
        let (step, steps) = (self.progress.step, self.start.steps);
        let every = self
            .record
            .conduct
            .eval_every
            .unwrap_or(steps.div_ceil(VALIDATIONS));
        // A model that knows something is measured before it is changed.
        let is_due = if step == 0 {
            self.record.kind != Kind::Scratch
        } else {
            step.is_multiple_of(every) || step == steps
        };
        if every == 0 || !is_due || self.progress.validation.is_some_and(|it| it.step == step) {
            return Ok(true);
        }
        let rows = self.subject.dataset.validation();
        if rows.is_empty() {
            return Ok(true);
        }
        let Some(loss) = self.trainer.loss(&rows, caller.stop)? else {
            return Ok(false);
        };
        self.require_finite("validation loss", loss, step)?;
        let validation = Validation { step, loss };
        self.progress.validation = Some(validation);
        caller.tell(&mut self.folder, Event::Validation(validation))?;
        if step > 0 && self.progress.best.is_none_or(|best| loss < best.loss) {
            self.save_best(validation)?;
        }
        if step < steps
            && self.affords_sample_every(every)
            && let Some(sample) = self.sample(caller.stop)
        {
            caller.tell(&mut self.folder, sample)?;
        }
        Ok(true)
    }

    fn save_best(&mut self, validation: Validation) -> Result<()> {
        let dir = self.folder.path().join(BEST);
        if self.progress.best.is_none() || !dir.exists() {
            fs::create_dir_all(&dir).at(&dir)?;
            self.subject.describe(&dir)?;
        }
        self.progress.best = Some(validation);
        checkpoint::save_weights(&dir, &self.trainer.network, validation.step)
    }

    fn save(&mut self, caller: &mut Caller) -> Result<()> {
        let step = self.progress.step;
        if self.saved_step == Some(step) {
            return Ok(());
        }
        // The last loss was that of the weights before the update, which may have ruined them.
        if self.progress.validation.is_none_or(|it| it.step != step) {
            let rows = self.subject.dataset.step(self.hyper.seed, step, 1);
            let loss = self.trainer.loss(&rows, &AtomicBool::new(false))?;
            self.require_finite("loss", loss.unwrap_or_default(), step)?;
        }
        let began = Instant::now();
        self.folder.sync()?;
        checkpoint::save(self.folder.path(), &self.trainer.network, self.progress)?;
        self.saved_step = Some(step);
        let save_ms = ms_since(began);
        caller.tell(&mut self.folder, Event::Checkpoint { step, save_ms })
    }

    fn require_finite(&self, what: &str, value: f64, step: usize) -> Result<()> {
        if value.is_finite() {
            return Ok(());
        }
        if self.progress.step == 0 {
            return Err(Error::not_finite(what));
        }
        let kept = self.kept();
        Err(Error::Invalid(format!(
            "the {what} is {value} at step {step}, so the run has diverged; {kept}. Try a lower --lr than {:e}",
            self.hyper.lr
        )))
    }
}
