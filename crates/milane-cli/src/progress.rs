//! Shows how far work has come: a bar on a terminal, and otherwise a line now and then.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use milane_llm::train::{Event, Step};

use crate::output;

const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The weight of the newest step in the running means.
const SMOOTHING: f64 = 0.1;

/// Shows that so much is done of so much, on a terminal, until it is dropped.
pub fn bar() -> impl Fn(usize, usize) {
    let bar = ProgressBar::no_length().with_style(style("{wide_bar} {percent}%"));
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

/// Shows a run's events.
pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    /// Running means of a step's tokens and seconds.
    pace: Option<(f64, f64)>,
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        Self {
            bar: ProgressBar::hidden(),
            steps: 0,
            pace: None,
            last_line: None,
        }
    }

    pub fn show(&mut self, event: &Event) {
        match event {
            Event::Start(start) => {
                output::note(start);
                self.steps = start.steps;
                self.bar = ProgressBar::new(start.steps as u64)
                    .with_style(style("{msg}  {wide_bar}"))
                    .with_position(start.step as u64);
            }
            Event::Step(step) => self.show_step(step),
            Event::Validation(it) => self.line(it.step, &format!("validation loss {:.4}", it.loss)),
            Event::Checkpoint { step, .. } => self.line(*step, "saved"),
            Event::Sample { .. } => {}
            Event::End { .. } => self.bar.finish_and_clear(),
        }
    }

    fn show_step(&mut self, step: &Step) {
        let now = (step.tokens as f64, step.step_ms / 1e3);
        let mix = |mean: f64, new: f64| mean + SMOOTHING * (new - mean);
        let (tokens, seconds) = self
            .pace
            .map_or(now, |mean| (mix(mean.0, now.0), mix(mean.1, now.1)));
        self.pace = Some((tokens, seconds));
        let left = Duration::try_from_secs_f64(seconds * (self.steps - step.step) as f64);
        let left = HumanDuration(left.unwrap_or_default());
        let text = format!(
            "loss {:.4}  {:.0} tokens/s  {left} left",
            step.loss,
            tokens / seconds
        );
        self.bar.set_message(self.numbered(step.step, &text));
        self.bar.set_position(step.step as u64);
        if self.bar.is_hidden()
            && self
                .last_line
                .is_none_or(|it| it.elapsed() >= LINE_INTERVAL)
        {
            self.last_line = Some(Instant::now());
            self.line(step.step, &text);
        }
    }

    fn line(&self, step: usize, text: &str) {
        self.bar.suspend(|| output::note(self.numbered(step, text)));
    }

    fn numbered(&self, step: usize, text: &str) -> String {
        let steps = self.steps.to_string();
        format!("step {step:>0$}/{steps}  {text}", steps.len())
    }
}
