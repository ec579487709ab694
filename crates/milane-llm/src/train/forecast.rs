//! What a step would cost, from its compiled plan alone.

use std::fmt;

use milane::{Context, Counters, Estimate, Explanation};
use serde::Serialize;

use super::events::Start;
use super::graphs::{Block, Graphs, Sum};
use super::network::blocks;
use super::optimizer::update;
use super::plan::Plan;
use crate::data::{Row, pack};
use crate::error::Result;
use crate::model::{Model, Staging};

/// Costs are also given for this many tokens, as other trainers give theirs.
const UNIT_TOKENS: usize = 256;

/// The result of [`Run::forecast`](super::Run::forecast). It displays as a report for people.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The resolved settings.
    pub settings: Start,
    /// The tokens of the step.
    pub tokens: usize,
    /// Its graphs.
    pub graphs: Vec<Dispatch>,
    /// Its counts, on a device beside the CPU. The compiles are those of a whole run.
    pub counts: Option<Counters>,
    /// Its time by the device's cost model, without the optimizer's arithmetic.
    pub estimate: Option<Estimate>,
}

/// One graph of a [`Forecast`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Dispatch {
    /// What it computes.
    pub name: &'static str,
    /// How often the step runs it.
    pub times: usize,
    /// Where its ops run.
    pub plan: Explanation,
}

impl Forecast {
    pub(super) fn new(
        settings: Start,
        context: &Context,
        model: &Model,
        staging: Staging,
        plan: Plan,
        rows: &[Row],
    ) -> Result<Self> {
        let compile = |block, seq| {
            let graphs = Graphs {
                model,
                staging,
                window: plan.window(seq),
                saving: plan.saving,
            };
            context.build(&graphs.build(block)?)?.explain(&[])
        };
        let (mut known, mut graphs) = (Vec::new(), Vec::<Dispatch>::new());
        for (index, batch) in pack(rows, plan.packing).iter().enumerate() {
            let sum = if index == 0 {
                Sum::Start
            } else {
                Sum::Continue
            };
            for (block, _) in blocks(model, staging, Some(sum)) {
                match known.iter().position(|it| *it == (block, batch.seq)) {
                    Some(at) => graphs[at].times += 1,
                    None => {
                        known.push((block, batch.seq));
                        graphs.push(Dispatch {
                            name: name(block),
                            times: 1,
                            plan: compile(block, batch.seq)?,
                        });
                    }
                }
            }
        }
        let optimizer = update(model, staging, &model.trained().collect::<Vec<_>>(), 0)?;
        graphs.push(Dispatch {
            name: "AdamW",
            times: 1,
            plan: context.build_exact(&optimizer)?.explain(&[])?,
        });
        // Validation's one graph of its own, for the count of compiles.
        compile(Block::Loss, plan.packing.seq)?;

        let runs = || {
            graphs
                .iter()
                .flat_map(|it| std::iter::repeat_n(&it.plan, it.times))
        };
        let compiles = |all: Counters| Counters {
            compiles: all.compiles,
            ..Counters::default()
        };
        let counts = context.counters().map(|all| {
            runs()
                .filter_map(|it| it.counts)
                .fold(compiles(all), |a, b| a + b)
        });
        let estimate = runs().filter_map(|it| it.estimate).reduce(|a, b| a + b);
        Ok(Self {
            settings,
            tokens: rows.iter().map(Row::inputs).sum(),
            graphs,
            counts,
            estimate,
        })
    }
}

fn name(block: Block) -> &'static str {
    match block {
        Block::Embedding => "embedding",
        Block::Layer(_) => "frozen layer",
        Block::Forward(_) => "layer, forward",
        Block::Loss | Block::Head(_) => "classifier, loss and gradients",
        Block::Backward(..) => "layer, backward",
        Block::EmbeddingBackward(_) => "embedding, backward",
    }
}

/// Counts, as a phrase.
pub(super) struct Tally(pub Counters);

impl Tally {
    fn write(&self, f: &mut fmt::Formatter<'_>, share: f64) -> fmt::Result {
        let Counters {
            dispatches,
            host_bytes,
            device_flops,
            host_flops,
            ..
        } = self.0;
        let [dispatches, megabytes, device, host] = [
            (dispatches, 1.0),
            (host_bytes, 1e6),
            (device_flops, 1e9),
            (host_flops, 1e9),
        ]
        .map(|(count, unit)| count as f64 * share / unit);
        let dispatches = (dispatches * 10.0).round() / 10.0;
        write!(
            f,
            "{dispatches} dispatches, {megabytes:.1} MB through the host, {device:.1} GFLOP on the device and {host:.1} on the CPU"
        )
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, 1.0)
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)?;
        for Dispatch { name, times, plan } in &self.graphs {
            write!(f, "\n\n{times} × {name}: {plan}")?;
        }
        let Some(counts) = self.counts else {
            return Ok(());
        };
        let share = UNIT_TOKENS as f64 / self.tokens as f64;
        write!(f, "\n\na step of {} tokens: {}", self.tokens, Tally(counts))?;
        write!(f, "\nper {UNIT_TOKENS} tokens: ")?;
        Tally(counts).write(f, share)?;
        write!(f, "\ncompiles in a run: {}", counts.compiles)?;
        let Some(estimate) = self.estimate else {
            return Ok(());
        };
        let Estimate {
            seconds,
            device_seconds,
            host_seconds,
            overlapped_seconds,
            transfer_seconds,
            ..
        } = estimate;
        let [total, device, host, passes] = [
            seconds,
            device_seconds,
            host_seconds + overlapped_seconds,
            transfer_seconds,
        ]
        .map(|it| it * share * 1e3);
        write!(
            f,
            "\nestimated, not measured, per {UNIT_TOKENS} tokens: {total:.1} ms (device {device:.1}, CPU products {host:.1}), and {passes:.1} ms of host passes"
        )
    }
}
