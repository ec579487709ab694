//! Chooses the next token from the logits.

use serde::{Deserialize, Serialize};

use crate::config::GenerationConfig;
use crate::error::{Error, Result};

/// How to sample. What is left `None` follows the model's `generation_config.json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// The divisor of the logits; 0 always takes the likeliest token.
    pub temperature: Option<f64>,
    /// How many of the likeliest tokens to keep; 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities add up to this.
    pub top_p: Option<f64>,
    /// Drops tokens whose probability is below this share of the likeliest one's.
    pub min_p: Option<f64>,
    /// Discourages tokens that have already appeared; 1 does not.
    pub repetition_penalty: Option<f64>,
    /// With a seed, the same prompt gives the same text.
    pub seed: Option<u64>,
}

/// transformers' value where a model samples and names none.
const DEFAULT_TOP_K: usize = 50;
/// A token this far below the likeliest, in nats, is never drawn in practice.
const NEGLIGIBLE: f32 = -30.0;
/// Logits are searched in blocks of this many, most of which their maximum rules out.
const BLOCK: usize = 128;

/// The steps follow transformers' order: penalty, temperature, top-k, top-p, min-p.
pub(crate) struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    penalty: f32,
    rng: fastrand::Rng,
    /// The largest logit of each block.
    peaks: Vec<f32>,
    /// Weights and ids of the tokens still in the draw.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    pub fn new(asked: &Sampling, model: &GenerationConfig) -> Result<Self> {
        let model_samples = model.do_sample == Some(true);
        let filters = asked.top_k.is_some() || asked.top_p.is_some() || asked.min_p.is_some();
        let usual = if model_samples || filters {
            model.temperature.unwrap_or(1.0)
        } else {
            0.0
        };
        let top_k = model.top_k.or(model_samples.then_some(DEFAULT_TOP_K));
        let penalty = asked.repetition_penalty.or(model.repetition_penalty);
        Ok(Self {
            temperature: within(
                "temperature",
                asked.temperature.unwrap_or(usual),
                0.0,
                100.0,
            )?,
            top_k: asked.top_k.or(top_k).unwrap_or(0),
            top_p: within(
                "top-p",
                asked.top_p.or(model.top_p).unwrap_or(1.0),
                0.0,
                1.0,
            )?,
            min_p: within(
                "min-p",
                asked.min_p.or(model.min_p).unwrap_or(0.0),
                0.0,
                1.0,
            )?,
            penalty: within("repetition-penalty", penalty.unwrap_or(1.0), 0.01, 100.0)?,
            rng: asked
                .seed
                .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            peaks: Vec::new(),
            candidates: Vec::new(),
        })
    }

    /// Draws a token to follow `history`.
    pub fn sample(&mut self, logits: &mut [f32], history: &[u32]) -> Result<u32> {
        self.penalize(logits, history);
        self.peaks.clear();
        self.peaks.extend(logits.chunks(BLOCK).map(maximum));
        let top = maximum(&self.peaks);
        let (_, likeliest) = at_least(top, logits, &self.peaks)
            .next()
            .ok_or_else(|| Error::not_finite("output"))?;
        if self.temperature == 0.0 {
            return Ok(likeliest);
        }
        self.shortlist(logits, top);
        let mut point = self.rng.f32() * total(&self.candidates);
        let drawn = self.candidates.iter().find(|(weight, _)| {
            point -= weight;
            point < 0.0
        });
        Ok(drawn.map_or(likeliest, |&(_, id)| id))
    }

    fn penalize(&self, logits: &mut [f32], history: &[u32]) {
        if self.penalty == 1.0 {
            return;
        }
        let mut seen = vec![false; logits.len()];
        for &id in history {
            if seen
                .get_mut(id as usize)
                .is_some_and(|seen| !std::mem::replace(seen, true))
            {
                let logit = &mut logits[id as usize];
                *logit *= if *logit < 0.0 {
                    self.penalty
                } else {
                    self.penalty.recip()
                };
            }
        }
    }

    /// Leaves in `candidates` the tokens that pass the filters. The likeliest has weight 1.
    fn shortlist(&mut self, logits: &[f32], top: f32) {
        let likelier = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let candidates = &mut self.candidates;
        let mut least = top + NEGLIGIBLE * self.temperature;
        if (1..self.peaks.len()).contains(&self.top_k) {
            // The k likeliest tokens are no less likely than the peaks of the k highest blocks.
            let mut peaks = self.peaks.clone();
            least = least.max(
                *peaks
                    .select_nth_unstable_by(self.top_k - 1, |a, b| b.total_cmp(a))
                    .1,
            );
        }
        let score = |(logit, id)| ((logit - top) / self.temperature, id);
        candidates.clear();
        candidates.extend(at_least(least, logits, &self.peaks).map(score));
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier);
            candidates.truncate(self.top_k);
            candidates.sort_unstable_by(likelier);
        }
        candidates
            .iter_mut()
            .for_each(|(score, _)| *score = score.exp());
        if self.top_p < 1.0 {
            let mass = total(candidates);
            // Tokens below this cannot be in the nucleus, so they need not be sorted.
            let least = ((1.0 - self.top_p) * mass / candidates.len() as f32).min(1.0);
            candidates.retain(|&(weight, _)| weight >= least);
            candidates.sort_unstable_by(likelier);
            let mut sum = 0.0;
            let last = candidates.iter().position(|(weight, _)| {
                sum += weight;
                sum >= self.top_p * mass
            });
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        candidates.retain(|&(weight, _)| weight >= self.min_p);
    }
}

fn total(candidates: &[(f32, u32)]) -> f32 {
    candidates
        .iter()
        .map(|&(weight, _)| f64::from(weight))
        .sum::<f64>() as f32
}

/// The largest of `values`, or NaN if any is not finite. The lanes become SIMD registers.
fn maximum(values: &[f32]) -> f32 {
    const LANES: usize = 8;
    let (mut tops, mut zeros) = ([f32::NEG_INFINITY; LANES], [0.0; LANES]);
    let mut take = |values: &[f32]| {
        for ((top, zero), &value) in tops.iter_mut().zip(&mut zeros).zip(values) {
            *top = if value > *top { value } else { *top };
            *zero += value * 0.0;
        }
    };
    let (whole, rest) = values.as_chunks::<LANES>();
    whole.iter().for_each(|lanes| take(lanes));
    take(rest);
    tops.into_iter().fold(f32::NEG_INFINITY, f32::max) + zeros.iter().sum::<f32>()
}

/// The logits that reach `least`, with their ids, in order.
fn at_least(least: f32, logits: &[f32], peaks: &[f32]) -> impl Iterator<Item = (f32, u32)> {
    let blocks = logits.chunks(BLOCK).zip((0..).step_by(BLOCK)).zip(peaks);
    let blocks = blocks.filter(move |(_, peak)| **peak >= least);
    let all = blocks.flat_map(|((block, first), _)| block.iter().copied().zip(first..));
    all.filter(move |(logit, _)| *logit >= least)
}

fn within(name: &str, value: f64, low: f64, high: f64) -> Result<f32> {
    if (low..=high).contains(&value) {
        return Ok(value as f32);
    }
    Err(Error::Invalid(format!(
        "{name} is {value}, but must be from {low} to {high}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.5, 0.15, 0.25];

    #[track_caller]
    fn assert_draws(sampling: Sampling, history: &[u32], expected: [f32; 4]) {
        let sampling = Sampling {
            seed: Some(1),
            ..sampling
        };
        let mut sampler = Sampler::new(&sampling, &GenerationConfig::default()).unwrap();
        let mut shares = [0.0; 4];
        for _ in 0..10_000 {
            let id = sampler
                .sample(&mut PROBABILITIES.map(f32::ln), history)
                .unwrap();
            shares[id as usize] += 1e-4;
        }
        let sum: f32 = expected.iter().sum();
        for (share, expected) in shares.into_iter().zip(expected) {
            let is_close =
                (share - expected / sum).abs() < 0.015 && (share == 0.0) == (expected == 0.0);
            assert!(is_close, "{shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let greedy = Sampling::default();
        let heated = |temperature| Sampling {
            temperature: Some(temperature),
            ..greedy
        };
        assert_draws(greedy, &[], [0.0, 1.0, 0.0, 0.0]);
        assert_draws(heated(1e-30), &[], [0.0, 1.0, 0.0, 0.0]);
        assert_draws(heated(1.0), &[], PROBABILITIES);
        assert_draws(heated(0.5), &[], PROBABILITIES.map(|p| p * p));
        assert_draws(
            Sampling {
                top_k: Some(2),
                ..greedy
            },
            &[],
            [0.0, 0.5, 0.0, 0.25],
        );
        assert_draws(
            Sampling {
                top_p: Some(0.8),
                ..greedy
            },
            &[],
            [0.0, 0.5, 0.15, 0.25],
        );
        assert_draws(
            Sampling {
                top_p: Some(0.0),
                ..greedy
            },
            &[],
            [0.0, 1.0, 0.0, 0.0],
        );
        assert_draws(
            Sampling {
                min_p: Some(0.4),
                ..greedy
            },
            &[],
            [0.0, 0.5, 0.0, 0.25],
        );
        let penalized = Sampling {
            repetition_penalty: Some(2.0),
            ..heated(1.0)
        };
        assert_draws(penalized, &[1, 1, 9], [0.1, 0.25, 0.15, 0.25]);
    }

    #[test]
    fn top_k_keeps_the_likeliest_of_a_large_vocabulary() {
        let mut rng = fastrand::Rng::with_seed(0);
        for top_k in [1, 2, 7, 39, 40, 41, 5000] {
            let mut logits: Vec<f32> = (0..5003).map(|_| f32::from(rng.u8(..)) / 16.0).collect();
            let sampling = Sampling {
                top_k: Some(top_k),
                ..Sampling::default()
            };
            let mut sampler = Sampler::new(&sampling, &GenerationConfig::default()).unwrap();
            sampler.sample(&mut logits, &[]).unwrap();
            let mut expected: Vec<u32> = (0..5003).collect();
            expected.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            let mut kept: Vec<u32> = sampler.candidates.iter().map(|it| it.1).collect();
            kept.sort_unstable();
            expected[..top_k].sort_unstable();
            assert_eq!(kept, expected[..top_k]);
        }
    }

    #[test]
    fn refuses_logits_that_are_not_finite() {
        let mut sampler = Sampler::new(&Sampling::default(), &GenerationConfig::default()).unwrap();
        assert!(sampler.sample(&mut [1.0, f32::NAN], &[]).is_err());
        assert!(sampler.sample(&mut [1.0, f32::INFINITY], &[]).is_err());
    }
}
