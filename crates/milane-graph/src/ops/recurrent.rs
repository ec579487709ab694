//! LSTM and GRU, as single cells and over sequences.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Definition, Spelling, Unary};
use crate::error::require;
use crate::{Dim, Operand, Result, Type};

/// The most steps of a sequence. Each is unrolled into a few dozen nodes.
const MAX_STEPS: usize = 16_384;

/// The order of an LSTM's input, output, forget and cell gates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum LstmLayout {
    #[default]
    Iofg,
    Ifgo,
}

/// The order of a GRU's update, reset and new gates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum GruLayout {
    #[default]
    Zrn,
    Rzn,
}

/// The options of an LSTM cell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lstm {
    /// The order of the gates in the weights.
    pub layout: LstmLayout,
    /// For the input, forget and output gates; for the cell gate; for the cell state.
    pub activations: [Unary; 3],
}

impl Default for Lstm {
    fn default() -> Self {
        Self {
            layout: LstmLayout::Iofg,
            activations: [Unary::Sigmoid, Unary::Tanh, Unary::Tanh],
        }
    }
}

/// The options of a GRU cell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gru {
    /// The order of the gates in the weights.
    pub layout: GruLayout,
    /// Whether the reset gate applies after the recurrent product, or before it.
    pub reset_after: bool,
    /// For the update and reset gates; for the new gate.
    pub activations: [Unary; 2],
}

impl Default for Gru {
    fn default() -> Self {
        Self {
            layout: GruLayout::Zrn,
            reset_after: true,
            activations: [Unary::Sigmoid, Unary::Tanh],
        }
    }
}

/// The kind of cell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Cell {
    Lstm(Lstm),
    Gru(Gru),
}

/// Which way a sequence is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Direction {
    #[default]
    Forward,
    Backward,
    Both,
}

/// How a cell runs over a sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    /// The length of the input's first axis.
    pub steps: usize,
    /// Which way it is read.
    pub direction: Direction,
    /// Whether a last result holds each step's hidden state, `[steps, directions, batch, hidden]`.
    pub return_sequence: bool,
}

impl Sequence {
    /// For each direction, whether it reads from the end.
    fn reversals(self) -> &'static [bool] {
        match self.direction {
            Direction::Forward => &[false],
            Direction::Backward => &[true],
            Direction::Both => &[false, true],
        }
    }
}

/// The operands of a recurrent op, after its input. Over a sequence, each has a first axis for
/// the directions.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentOperands<'b> {
    /// `[gates * hidden, input]`
    pub weight: Operand<'b>,
    /// `[gates * hidden, hidden]`
    pub recurrent_weight: Operand<'b>,
    /// `[gates * hidden]`
    pub bias: Option<Operand<'b>>,
    /// `[gates * hidden]`
    pub recurrent_bias: Option<Operand<'b>>,
    /// `[batch, hidden]`; zeros if absent.
    pub hidden_state: Option<Operand<'b>>,
    /// LSTM only: `[batch, hidden]`; zeros if absent.
    pub cell_state: Option<Operand<'b>>,
    /// LSTM only: `[3 * hidden]`, for the input, output and forget gates.
    pub peephole_weight: Option<Operand<'b>>,
}

impl<'b> RecurrentOperands<'b> {
    /// The two weights, and nothing optional.
    pub fn new(weight: Operand<'b>, recurrent_weight: Operand<'b>) -> Self {
        Self {
            weight,
            recurrent_weight,
            bias: None,
            recurrent_bias: None,
            hidden_state: None,
            cell_state: None,
            peephole_weight: None,
        }
    }

    /// Reads the slots after the input, passing each through `select`.
    fn from_args(
        args: Args<'_, 'b>,
        select: impl Fn(Operand<'b>) -> Result<Operand<'b>>,
    ) -> Result<Self> {
        let [_, weight, recurrent_weight] = args.first();
        let optional = |slot| args.optional(slot).map(&select).transpose();
        Ok(Self {
            bias: optional(3)?,
            recurrent_bias: optional(4)?,
            hidden_state: optional(5)?,
            cell_state: optional(6)?,
            peephole_weight: optional(7)?,
            ..Self::new(select(weight)?, select(recurrent_weight)?)
        })
    }
}

/// `lstm`, `lstmCell`, `gru` or `gruCell`. Operands: the input, then [`RecurrentOperands`] in
/// order. Results: the hidden state, an LSTM's cell state, and the sequence if asked for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recurrent {
    /// The kind of cell.
    pub cell: Cell,
    /// The width of its state.
    pub hidden_size: usize,
    /// Absent for one step on an input `[batch, input]`.
    pub sequence: Option<Sequence>,
}

impl Definition for Recurrent {
    fn name(&self) -> &'static str {
        match (self.cell, self.sequence) {
            (Cell::Lstm(_), Some(_)) => "lstm",
            (Cell::Lstm(_), None) => "lstmCell",
            (Cell::Gru(_), Some(_)) => "gru",
            (Cell::Gru(_), None) => "gruCell",
        }
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let (
            [x, weight, recurrent_weight],
            [bias, recurrent_bias, hidden_state, cell_state, peephole],
        ) = given.with_optional()?;
        check_dtype("the input", x, FLOATS)?;
        let [batch, width] = match self.sequence {
            None => dims_of("the input", x)?,
            Some(Sequence { steps, .. }) => {
                let [length, batch, width] = dims_of("the input", x)?;
                require!(
                    *length == steps,
                    "the input has {length} steps, not {steps}"
                );
                require!(
                    (1..=MAX_STEPS).contains(&steps),
                    "a sequence has 1 to {MAX_STEPS} steps"
                );
                [batch, width]
            }
        };
        let (gates, activations) = match &self.cell {
            Cell::Lstm(lstm) => (4, &lstm.activations[..]),
            Cell::Gru(gru) => (3, &gru.activations[..]),
        };
        for activation in activations {
            check_type(
                "an activation's result",
                &activation.infer(Signature(&[Some(x)]))?[0],
                x,
            )?;
        }
        require!(
            gates == 4 || cell_state.or(peephole).is_none(),
            "a GRU has no cell state and no peephole"
        );
        let directions = self
            .sequence
            .map(|sequence| Dim::from(sequence.reversals().len()));
        let ty = |dims: &[&Dim]| x.with_shape(directions.iter().chain(dims.iter().copied()));
        let hidden = &Dim::from(self.hidden_size);
        let (rows, state) = (&(hidden * gates), ty(&[batch, hidden]));
        check_type("the weight", weight, &ty(&[rows, width]))?;
        check_type(
            "the recurrent weight",
            recurrent_weight,
            &ty(&[rows, hidden]),
        )?;
        check_type("the bias", bias, &ty(&[rows]))?;
        check_type("the recurrent bias", recurrent_bias, &ty(&[rows]))?;
        check_type("the hidden state", hidden_state, &state)?;
        check_type("the cell state", cell_state, &state)?;
        check_type("the peephole weight", peephole, &ty(&[&(hidden * 3)]))?;
        let history = self
            .sequence
            .filter(|sequence| sequence.return_sequence)
            .map(|_| x.with_shape([&x.shape[..1], &state.shape].concat()));
        Ok(std::iter::repeat_n(state, self.state_count())
            .chain(history)
            .collect())
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let Some(sequence) = self.sequence else {
            let operands = RecurrentOperands::from_args(args, Ok)?;
            return self
                .step(project(x, operands.weight, operands.bias)?, &operands)
                .map(Some);
        };
        let mut directions = Vec::new();
        for (direction, &reversed) in sequence.reversals().iter().enumerate() {
            let mut operands =
                RecurrentOperands::from_args(args, |operand| entry(operand, direction))?;
            let projected = project(x, operands.weight, operands.bias)?;
            let mut history = vec![x; sequence.steps];
            for step in 0..sequence.steps {
                let step = if reversed {
                    sequence.steps - 1 - step
                } else {
                    step
                };
                let states = self.step(entry(projected, step)?, &operands)?;
                (operands.hidden_state, operands.cell_state) =
                    (Some(states[0]), states.get(1).copied());
                history[step] = states[0];
            }
            let history = sequence
                .return_sequence
                .then(|| stack(&history, 0))
                .transpose()?;
            directions.push([operands.hidden_state, operands.cell_state, history]);
        }
        let results = [0, 0, 1]
            .into_iter()
            .enumerate()
            .filter_map(|(result, axis)| {
                let parts: Option<Vec<_>> =
                    directions.iter().map(|results| results[result]).collect();
                Some(stack(&parts?, axis))
            });
        results.collect::<Result<_>>().map(Some)
    }
}

fn project<'b>(
    x: Operand<'b>,
    weight: Operand<'b>,
    bias: Option<Operand<'b>>,
) -> Result<Operand<'b>> {
    let product = x.matmul_transposed(weight)?;
    bias.map_or(Ok(product), |bias| product + bias)
}

fn entry(list: Operand<'_>, index: usize) -> Result<Operand<'_>> {
    list.narrow(0, index, 1)?.reshape(&list.dims()[1..])
}

fn stack<'b>(entries: &[Operand<'b>], axis: usize) -> Result<Operand<'b>> {
    let (builder, mut shape) = (entries[0].builder(), entries[0].dims());
    shape.insert(axis, 1.into());
    let entries = entries
        .iter()
        .map(|entry| entry.reshape(&shape))
        .collect::<Result<Vec<_>>>()?;
    let groups = entries
        .chunks(super::movement::MAX_PIECES)
        .map(|group| builder.concat(group.iter().copied(), axis));
    builder.concat(groups.collect::<Result<Vec<_>>>()?, axis)
}

impl Recurrent {
    fn state_count(&self) -> usize {
        if let Cell::Lstm(_) = self.cell { 2 } else { 1 }
    }

    /// The next states, from the input's share of the gates, `[batch, gates * hidden]`.
    fn step<'b>(
        &self,
        projected: Operand<'b>,
        with: &RecurrentOperands<'b>,
    ) -> Result<Vec<Operand<'b>>> {
        let size = self.hidden_size;
        let gate =
            |gates: Operand<'b>, index: usize| gates.narrow(gates.rank() - 1, index * size, size);
        let or_zeros =
            |state: Option<Operand<'b>>| state.map_or_else(|| gate(projected, 0)?.zeros_like(), Ok);
        let hidden = or_zeros(with.hidden_state)?;
        let recurrent = project(hidden, with.recurrent_weight, with.recurrent_bias)?;
        let gates = (projected + recurrent)?;
        match self.cell {
            Cell::Lstm(Lstm {
                layout,
                activations: [sigma, candidate, output],
            }) => {
                let cell = or_zeros(with.cell_state)?;
                let [i, o, f, g] = if layout == LstmLayout::Iofg {
                    [0, 1, 2, 3]
                } else {
                    [0, 3, 1, 2]
                };
                let valve = |index, peephole| match with.peephole_weight {
                    Some(weights) => {
                        (gate(gates, index)? + cell * gate(weights, peephole))?.apply(sigma, [])
                    }
                    None => gate(gates, index)?.apply(sigma, []),
                };
                let cell =
                    (valve(f, 2)? * cell + (valve(i, 0)? * gate(gates, g)?.apply(candidate, []))?)?;
                Ok(vec![(valve(o, 1)? * cell.apply(output, []))?, cell])
            }
            Cell::Gru(Gru {
                layout,
                reset_after,
                activations: [sigma, candidate],
            }) => {
                let [z, r] = if layout == GruLayout::Zrn {
                    [0, 1]
                } else {
                    [1, 0]
                };
                let (update, reset) = (
                    gate(gates, z)?.apply(sigma, [])?,
                    gate(gates, r)?.apply(sigma, [])?,
                );
                let remembered = if reset_after {
                    reset * gate(recurrent, 2)
                } else {
                    let bias = with.recurrent_bias.map(|bias| gate(bias, 2)).transpose()?;
                    project(
                        (reset * hidden)?,
                        with.recurrent_weight.narrow(0, 2 * size, size)?,
                        bias,
                    )
                };
                let new = (gate(projected, 2)? + remembered)?.apply(candidate, [])?;
                Ok(vec![(update * hidden + ((1.0 - update) * new)?)?])
            }
        }
    }
}

impl<'b> Operand<'b> {
    fn recurrent(self, op: Recurrent, with: RecurrentOperands<'b>) -> Result<Vec<Self>> {
        let required = [self, with.weight, with.recurrent_weight].map(Some);
        let optional = [
            with.bias,
            with.recurrent_bias,
            with.hidden_state,
            with.cell_state,
            with.peephole_weight,
        ];
        self.builder().op(op, &[&required[..], &optional].concat())
    }

    /// An LSTM over `[steps, batch, input]`: hidden state, cell state, and the sequence if asked for.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let x = builder.input("x", Type::f32([10, 2, 3]))?;
    /// let weight = builder.input("weight", Type::f32([1, 4 * 5, 3]))?;
    /// let recurrent = builder.input("recurrent", Type::f32([1, 4 * 5, 5]))?;
    /// let sequence = Sequence { steps: 10, return_sequence: true, ..Sequence::default() };
    /// let results = x.lstm(RecurrentOperands::new(weight, recurrent), 5, sequence, Lstm::default())?;
    /// assert_eq!(results[2].dims(), [10, 1, 2, 5]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn lstm(
        self,
        with: RecurrentOperands<'b>,
        hidden_size: usize,
        sequence: Sequence,
        options: Lstm,
    ) -> Result<Vec<Self>> {
        self.recurrent(
            Recurrent {
                cell: Cell::Lstm(options),
                hidden_size,
                sequence: Some(sequence),
            },
            with,
        )
    }

    /// One LSTM step on `[batch, input]`: hidden state and cell state.
    pub fn lstm_cell(
        self,
        with: RecurrentOperands<'b>,
        hidden_size: usize,
        options: Lstm,
    ) -> Result<[Self; 2]> {
        let states = self.recurrent(
            Recurrent {
                cell: Cell::Lstm(options),
                hidden_size,
                sequence: None,
            },
            with,
        )?;
        Ok([states[0], states[1]])
    }

    /// A GRU over `[steps, batch, input]`: hidden state, and the sequence if asked for.
    pub fn gru(
        self,
        with: RecurrentOperands<'b>,
        hidden_size: usize,
        sequence: Sequence,
        options: Gru,
    ) -> Result<Vec<Self>> {
        self.recurrent(
            Recurrent {
                cell: Cell::Gru(options),
                hidden_size,
                sequence: Some(sequence),
            },
            with,
        )
    }

    /// One GRU step on `[batch, input]`: the hidden state.
    pub fn gru_cell(
        self,
        with: RecurrentOperands<'b>,
        hidden_size: usize,
        options: Gru,
    ) -> Result<Self> {
        Ok(self.recurrent(
            Recurrent {
                cell: Cell::Gru(options),
                hidden_size,
                sequence: None,
            },
            with,
        )?[0])
    }
}
