//! The learning rate at each step.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// The last step's rate, as a share of the peak.
const FLOOR: f64 = 0.1;

/// A linear warm-up to the peak, then a cosine to a tenth of it. Steps count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Schedule {
    peak: f64,
    warmup: usize,
    steps: usize,
    /// The step and the rate from which the cosine falls.
    crest: (usize, f64),
}

impl Schedule {
    pub fn new(peak: f64, warmup: usize, steps: usize) -> Self {
        Self {
            peak,
            warmup,
            steps,
            crest: (warmup.max(1), peak),
        }
    }

    /// The schedule for weights that another trainer has made `done` steps on.
    pub fn after(self, done: usize) -> Self {
        Self {
            crest: (self.crest.0.max(done), self.peak),
            ..self
        }
    }

    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn rate(&self, step: usize) -> f64 {
        let (from, top) = self.crest;
        if step <= self.warmup {
            return self.peak * step as f64 / self.warmup as f64;
        }
        if step <= from {
            return top;
        }
        let floor = self.peak * FLOOR;
        let progress = (step - from) as f64 / (self.steps - from) as f64;
        floor + (top - floor) * 0.5 * (1.0 + (PI * progress).cos())
    }

    /// The schedule for a longer run of which `done` steps are behind: the rate does not jump.
    pub fn extended(self, done: usize, steps: usize) -> Self {
        let is_falling = steps != self.steps && done > self.crest.0;
        let crest = if is_falling {
            (done, self.rate(done))
        } else {
            self.crest
        };
        Self {
            steps,
            crest,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reaches_its_peak_and_its_floor() {
        let schedule = Schedule::new(1.0, 4, 12);
        assert_eq!([1, 2, 4].map(|step| schedule.rate(step)), [0.25, 0.5, 1.0]);
        assert!((schedule.rate(8) - 0.55).abs() < 1e-12);
        assert_eq!(schedule.rate(12), 0.1);
    }

    #[test]
    fn starts_at_its_peak_without_a_warm_up() {
        assert_eq!(Schedule::new(1.0, 0, 1).rate(1), 1.0);
        assert_eq!(Schedule::new(1.0, 0, 9).rate(1), 1.0);
        assert_eq!(Schedule::new(1.0, 0, 9).rate(9), 0.1);
    }

    #[test]
    fn a_longer_run_continues_from_the_current_rate() {
        let short = Schedule::new(1.0, 4, 12);
        assert_eq!(short.extended(8, 12), short);
        let long = short.extended(8, 1000);
        assert!((0.0..1e-4).contains(&(short.rate(8) - long.rate(9))));
        assert_eq!(long.rate(1000), 0.1);
        assert_eq!(short.extended(2, 1000), Schedule::new(1.0, 4, 1000));
    }
}
