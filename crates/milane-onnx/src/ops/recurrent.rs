//! `RNN`, `GRU` and `LSTM`.

use milane_graph::ops::{Cell, Direction, Gru, Lstm, Recurrent, Sequence, Unary};
use milane_graph::{DataType, Dim, Error, Operand, Result};

use super::Converter::Many;
use super::Family;
use super::support::Shaping;
use crate::node::{Node, fixed};

pub(super) const OPS: Family = &[
    ("LSTM", Many(recurrent)),
    ("GRU", Many(recurrent)),
    ("RNN", Many(recurrent)),
];

/// The most steps that are unrolled, as for the graph's own `lstm`.
const MAX_STEPS: usize = 16_384;

/// One direction of a layer. Each operand keeps a first axis of 1 for it.
struct Pass<'b> {
    /// `None` for a plain RNN.
    cell: Option<Cell>,
    activation: Unary,
    hidden_size: usize,
    backward: bool,
    /// The weight, the recurrent weight, and their biases.
    weights: [Option<Operand<'b>>; 4],
    /// The hidden state, and an LSTM's cell state.
    states: Vec<Operand<'b>>,
    peephole: Option<Operand<'b>>,
}

fn recurrent<'b>(n: &Node<'_, 'b>) -> Result<Vec<Operand<'b>>> {
    let batch_first = n.flag("layout", false)?;
    let time_major = |x: Operand<'b>| {
        if batch_first {
            x.transpose([1, 0, 2])
        } else {
            Ok(x)
        }
    };
    let x = time_major(n.x()?)?;
    let ([_, batch, _], [_, _, hidden]) = (x.ranked()?, n.input(2)?.ranked()?);
    let hidden_size = n.count("hidden_size", Some(fixed(&hidden)?))?;
    let directions: &[bool] =
        match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => &[false],
            "reverse" => &[true],
            _ => &[false, true],
        };
    require!(
        !n.flag("input_forget", false)?,
        "input_forget is not supported"
    );
    let (activations, state_count) = (
        activations(n, directions.len())?,
        if n.op_type() == "LSTM" { 2 } else { 1 },
    );
    let mut results = Vec::new();
    for ((at, &backward), own) in directions
        .iter()
        .enumerate()
        .zip(activations.chunks(activations.len() / directions.len()))
    {
        let input = |slot| n.optional(slot).map(|all| all.narrow(0, at, 1)).transpose();
        let biases = input(3)?.map(|both| both.split_evenly(2, 1)).transpose()?;
        let state = |slot| match n.optional(slot) {
            Some(all) => time_major(all)?.narrow(0, at, 1),
            None => x.scalar(0)?.expand([&Dim::from(1), &batch, &hidden]),
        };
        let cell = match *own {
            [f, g, h] => Some(Cell::Lstm(Lstm {
                activations: [f, g, h],
                ..Lstm::default()
            })),
            [f, g] => Some(Cell::Gru(Gru {
                activations: [f, g],
                reset_after: n.flag("linear_before_reset", false)?,
                ..Gru::default()
            })),
            _ => None,
        };
        let bias = |half: usize| biases.as_ref().map(|halves| halves[half]);
        let pass = Pass {
            cell,
            activation: own[0],
            hidden_size,
            backward,
            weights: [input(1)?, input(2)?, bias(0), bias(1)],
            states: (5..5 + state_count).map(state).collect::<Result<_>>()?,
            peephole: input(7)?,
        };
        results.push(pass.run(x, n.optional(4))?);
    }
    let joined = |slot: usize, axis| {
        n.builder()
            .concat(results.iter().map(|pass| pass[slot]), axis)
    };
    let sequence = joined(state_count, 1)?;
    let sequence = if batch_first {
        sequence.transpose([2, 0, 1, 3])
    } else {
        Ok(sequence)
    };
    [sequence]
        .into_iter()
        .chain((0..state_count).map(|slot| time_major(joined(slot, 0)?)))
        .collect()
}

/// The functions of every direction, in order. Those with parameters take the next ones listed.
fn activations(n: &Node<'_, '_>, directions: usize) -> Result<Vec<Unary>> {
    let usual: &[&str] = match n.op_type() {
        "LSTM" => &["Sigmoid", "Tanh", "Tanh"],
        "GRU" => &["Sigmoid", "Tanh"],
        _ => &["Tanh"],
    };
    let (names, count) = (
        n.texts("activations")?
            .unwrap_or_else(|| usual.repeat(directions)),
        usual.len() * directions,
    );
    require!(names.len() >= count, "it needs {count} activations");
    let mut lists = [n.floats("activation_alpha")?, n.floats("activation_beta")?]
        .map(|it| it.unwrap_or_default().iter());
    let mut next = |list: usize, default: f32| f64::from(*lists[list].next().unwrap_or(&default));
    let function = |name: &&str| {
        Ok(match name.to_ascii_lowercase().as_str() {
            "sigmoid" => Unary::Sigmoid,
            "tanh" => Unary::Tanh,
            "relu" => Unary::Relu,
            "softsign" => Unary::Softsign,
            "softplus" => Unary::Softplus,
            "elu" => Unary::Elu {
                alpha: next(0, 1.0),
            },
            "leakyrelu" => Unary::LeakyRelu {
                alpha: next(0, 0.01),
            },
            "hardsigmoid" => Unary::HardSigmoid {
                alpha: next(0, 0.2),
                beta: next(1, 0.5),
            },
            "affine" => Unary::Linear {
                alpha: next(0, 1.0),
                beta: next(1, 0.0),
            },
            _ => {
                return Err(Error::NotSupported(format!(
                    "the activation {name:?} is not supported"
                )));
            }
        })
    };
    names[..count].iter().map(function).collect()
}

impl<'b> Pass<'b> {
    /// The last states, then every step's hidden state as `[steps, 1, batch, hidden]`.
    fn run(&self, x: Operand<'b>, lengths: Option<Operand<'b>>) -> Result<Vec<Operand<'b>>> {
        let steps = fixed(&x.dims()[0])?;
        require!(
            (1..=MAX_STEPS).contains(&steps),
            "it has {steps} steps, but must have 1 to {MAX_STEPS}"
        );
        if self.cell.is_some() && self.peephole.is_none() && lengths.is_none() {
            return self.over(x, &self.states);
        }
        let lengths = lengths
            .map(|it| it.to(DataType::I32)?.lying_along(1, 3))
            .transpose()?;
        let (mut states, mut sequence) = (self.states.clone(), vec![x; steps]);
        for step in (0..steps).map(|step| {
            if self.backward {
                steps - 1 - step
            } else {
                step
            }
        }) {
            let next = self.over(x.narrow(0, step, 1)?, &states)?;
            // Past the end of a row its state stands still, and its output is zero.
            let is_live = lengths
                .map(|it| it.greater(it.scalar(step as i64)?))
                .transpose()?;
            let if_live = |new, old| is_live.map_or(Ok(new), |is_live| is_live.select(new, old));
            sequence[step] = if_live(next[0], x.scalar(0)?)?.regroup(0..0, [1])?;
            states = next
                .into_iter()
                .zip(states)
                .map(|(new, old)| if_live(new, old))
                .collect::<Result<_>>()?;
        }
        let runs = sequence
            .chunks(1024)
            .map(|run| x.builder().concat(run.iter().copied(), 0));
        states.push(x.builder().concat(runs.collect::<Result<Vec<_>>>()?, 0)?);
        Ok(states)
    }

    /// The graph's op over the steps of `x`. One step of a plain RNN is spelled out, and so is one
    /// with peepholes: ONNX's output gate sees the new cell state, and WebNN's the old.
    fn over(&self, x: Operand<'b>, states: &[Operand<'b>]) -> Result<Vec<Operand<'b>>> {
        let [weight, recurrent_weight, bias, recurrent_bias] = self.weights;
        if let (Some(cell), None) = (self.cell, self.peephole) {
            let direction = if self.backward {
                Direction::Backward
            } else {
                Direction::Forward
            };
            let sequence = Some(Sequence {
                steps: fixed(&x.dims()[0])?,
                direction,
                return_sequence: true,
            });
            let slots = [
                Some(x),
                weight,
                recurrent_weight,
                bias,
                recurrent_bias,
                Some(states[0]),
                states.get(1).copied(),
            ];
            return x.builder().op(
                Recurrent {
                    cell,
                    hidden_size: self.hidden_size,
                    sequence,
                },
                &slots,
            );
        }
        let (Some(weight), Some(recurrent_weight)) = (weight, recurrent_weight) else {
            return Err(Error::Type("a weight is missing".into()));
        };
        let sum = (x.matmul_transposed(weight)? + states[0].matmul_transposed(recurrent_weight))?;
        let sum = bias
            .into_iter()
            .chain(recurrent_bias)
            .try_fold(sum, Operand::add)?;
        let apply = |function: Unary, x: Operand<'b>| x.builder().apply(function, [x]);
        let (Some(Cell::Lstm(lstm)), Some(peephole)) = (self.cell, self.peephole) else {
            return Ok(vec![apply(self.activation, sum)?]);
        };
        // Input, output, forget, and then the candidate.
        let ([valve, candidate, output], gates) = (lstm.activations, sum.split_evenly(4, 2)?);
        let peepholes = peephole.split_evenly(3, 1)?;
        let open =
            |gate: usize, cell: Operand<'b>| apply(valve, (gates[gate] + peepholes[gate] * cell)?);
        let kept = (open(2, states[1])? * states[1])?;
        let cell = (kept + open(0, states[1])? * apply(candidate, gates[3]))?;
        Ok(vec![(open(1, cell)? * apply(output, cell))?, cell])
    }
}
