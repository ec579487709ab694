//! How a run stood after some step.

use milane_llm::train::{Outcome, Step, Usage, Validation};
use serde::Serialize;

use super::history::{History, RECENT};

/// A run is taken for dead after this many seconds, or ten steps' time, with no event.
const PATIENCE: f64 = 60.0;

/// What a run is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// It has logged nothing yet.
    Waiting,
    /// It is making steps.
    Training,
    /// It has been quiet for long, and has probably been killed.
    Silent,
    /// It saved and stopped when asked to.
    Stopped,
    /// Every step is done.
    Finished,
    /// It met an error, or its log cannot be read.
    Failed,
}

/// A run's latest figures. Speeds are means over its last steps.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    /// Its folder's name.
    pub run: String,
    /// What it is doing.
    pub state: State,
    /// The message of a failure.
    pub error: Option<String>,
    /// Steps done.
    pub step: usize,
    /// Steps in the whole run.
    pub steps: Option<usize>,
    /// The last step's loss.
    pub loss: Option<f64>,
    /// The last validation.
    pub validation: Option<Validation>,
    /// The one with the lowest loss.
    pub best: Option<Validation>,
    /// The time of a step.
    pub step_ms: Option<f64>,
    /// Tokens a second.
    pub tokens_per_s: Option<f64>,
    /// The model's multiplications and additions a second; a simulator has none.
    pub flops_per_s: Option<f64>,
    /// That rate over the peak that `milane bench` measured on this machine.
    pub share_of_peak: Option<f64>,
    /// The time that the steps to come would take.
    pub seconds_left: Option<f64>,
    /// The last reading of CPU, memory and power.
    pub usage: Option<Usage>,
}

/// A run's events up to some step.
pub(super) struct Moment<'a> {
    pub history: &'a History,
    pub steps: &'a [Step],
    pub validations: &'a [Validation],
    pub status: Status,
}

impl<'a> Moment<'a> {
    pub fn new(history: &'a History, until: Option<usize>) -> Self {
        let step = history.last_step().min(until.unwrap_or(usize::MAX));
        let steps = &history.steps[..history.steps.partition_point(|it| it.step <= step)];
        let validations =
            &history.validations[..history.validations.partition_point(|it| it.step <= step)];
        let total = history.start.as_ref().map(|it| it.steps);
        let seconds = mean(steps, |it| Some(it.step_ms / 1e3)).filter(|&it| it > 0.0);
        let rate = |amount: fn(&Step) -> Option<f64>| Some(mean(steps, amount)? / seconds?);
        let flops_per_s = rate(|it| Some(it.flops? as f64)).filter(|_| !is_simulated(history));
        let status = Status {
            run: history.name.clone(),
            state: state(history, seconds),
            error: history
                .problem
                .clone()
                .or_else(|| history.end.as_ref()?.1.clone()),
            step,
            steps: total,
            loss: steps.last().map(|it| it.loss),
            validation: validations.last().copied(),
            best: validations
                .iter()
                .copied()
                .min_by(|a, b| a.loss.total_cmp(&b.loss)),
            step_ms: seconds.map(|it| it * 1e3),
            tokens_per_s: rate(|it| Some(it.tokens as f64)),
            flops_per_s,
            share_of_peak: flops_per_s
                .zip(history.peak)
                .map(|(rate, peak)| rate / peak),
            seconds_left: seconds
                .zip(total)
                .map(|(each, total)| each * total.saturating_sub(step) as f64),
            usage: steps.iter().rev().find_map(|it| it.usage),
        };
        Self {
            history,
            steps,
            validations,
            status,
        }
    }

    /// The milliseconds of a step's parts. The host's is what the others leave.
    pub fn parts(&self) -> Vec<(&'static str, f64)> {
        let device = mean(self.steps, |it| Some(it.counts?.device_nanos as f64 / 1e6));
        let transfer = mean(self.steps, |it| {
            Some(it.counts?.transfer_nanos as f64 / 1e6)
        });
        let optimizer = mean(self.steps, |it| it.optimizer_ms);
        let others: f64 = [device, transfer, optimizer].into_iter().flatten().sum();
        let parts = [
            (
                if is_simulated(self.history) {
                    "simulator"
                } else {
                    "device"
                },
                device,
            ),
            ("transfer", transfer),
            ("host", self.status.step_ms.map(|it| (it - others).max(0.0))),
            ("optimizer", optimizer),
        ];
        parts
            .into_iter()
            .filter_map(|(name, ms)| Some((name, ms?)))
            .collect()
    }
}

fn mean(steps: &[Step], value: impl Fn(&Step) -> Option<f64>) -> Option<f64> {
    let values: Vec<f64> = steps.iter().rev().take(RECENT).filter_map(value).collect();
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

pub(super) fn is_simulated(history: &History) -> bool {
    history
        .start
        .as_ref()
        .is_some_and(|it| it.device.contains("simulated"))
}

fn state(history: &History, step_seconds: Option<f64>) -> State {
    match history.end {
        _ if history.problem.is_some() => State::Failed,
        Some((Outcome::Finished, _)) => State::Finished,
        Some((Outcome::Stopped, _)) => State::Stopped,
        Some((Outcome::Failed, _)) => State::Failed,
        None if history.start.is_none() && history.steps.is_empty() => State::Waiting,
        None if history.idle.as_secs_f64()
            > PATIENCE.max(10.0 * step_seconds.unwrap_or(PATIENCE)) =>
        {
            State::Silent
        }
        None => State::Training,
    }
}
