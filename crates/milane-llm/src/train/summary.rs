//! What a run came to.

use std::fmt;

use milane::Counters;
use serde::Serialize;

use super::checkpoint::Progress;
use super::events::{Outcome, Start, Validation};
use super::folder::BEST;
use super::forecast::Tally;

/// The best weights are worth a mention when their loss is this share below the last.
const CLEARLY_BETTER: f64 = 0.01;

/// The result of [`Run::train`](super::Run::train). It displays as a few lines for people.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The run folder.
    pub out: std::path::PathBuf,
    /// Whether every step is done.
    pub outcome: Outcome,
    /// Steps done.
    pub step: usize,
    /// The last step's loss.
    pub loss: Option<f64>,
    /// The loss on the held-out data after that step, if it was measured.
    pub validation_loss: Option<f64>,
    /// The validation of the weights in the folder `best`.
    pub best: Option<Validation>,
    /// The median time of this process's steps.
    pub step_ms: Option<f64>,
    /// Their tokens over their time.
    pub tokens_per_s: Option<f64>,
    /// On a device beside the CPU, the last step's counts.
    pub counts: Option<Counters>,
    /// A prompt from the data, continued by the model.
    pub sample: Option<String>,
    /// The resolved settings.
    pub settings: Start,
}

impl Summary {
    /// `paces` has the tokens and milliseconds of each step.
    pub(super) fn new(
        settings: Start,
        progress: Progress,
        outcome: Outcome,
        paces: &mut [(usize, f64)],
        counts: Option<Counters>,
        sample: Option<String>,
    ) -> Self {
        let Progress {
            step,
            loss,
            validation,
            best,
            ..
        } = progress;
        paces.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (tokens, ms) = paces
            .iter()
            .fold((0, 0.0), |sum, pace| (sum.0 + pace.0, sum.1 + pace.1));
        Self {
            out: settings.out.clone(),
            outcome,
            step,
            loss,
            validation_loss: validation.filter(|it| it.step == step).map(|it| it.loss),
            best,
            step_ms: paces.get(paces.len() / 2).map(|pace| pace.1),
            tokens_per_s: (ms > 0.0).then(|| tokens as f64 / ms * 1e3),
            counts,
            sample,
            settings,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (out, step) = (self.out.display(), self.step);
        if self.outcome != Outcome::Finished {
            let steps = self.settings.steps;
            return write!(
                f,
                "Saved after step {step} of {steps}. To go on: milane train --resume --out {out}"
            );
        }
        if let Some(sample) = &self.sample {
            write!(f, "\n{}\n\n", sample.trim())?;
        }
        if let Some(counts) = self.counts {
            writeln!(
                f,
                "The last step on {}: {}; {} compiles in all",
                self.settings.device,
                Tally(counts),
                counts.compiles
            )?;
        }
        if let Some(programs) = &self.settings.programs {
            writeln!(f, "Its MIL programs are in {}", programs.display())?;
        }
        match (self.validation_loss, self.loss) {
            (Some(loss), _) => write!(f, "Validation loss {loss:.4} after step {step}. ")?,
            (None, Some(loss)) => write!(f, "Training loss {loss:.4} after step {step}. ")?,
            (None, None) => {}
        }
        write!(f, "The model is in {out}")?;
        match (self.best, self.validation_loss) {
            (Some(Validation { step, loss }), Some(last))
                if loss < last * (1.0 - CLEARLY_BETTER) =>
            {
                write!(
                    f,
                    "\nIt was better after step {step}, with {loss:.4}; those weights are in {}",
                    self.out.join(BEST).display()
                )
            }
            _ => Ok(()),
        }
    }
}
