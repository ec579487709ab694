//! Lays rows out as a model's inputs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Row;

/// The shape of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packing {
    /// Lines in each batch.
    pub lines: usize,
    /// The positions that a line can hold.
    pub seq: usize,
    /// A batch is cut to the least multiple of this that holds its fullest line. With `seq`, all
    /// batches have one shape.
    pub round_to: usize,
}

/// One dispatch's inputs, each `[lines, seq]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Batch {
    /// The length of its lines.
    pub seq: usize,
    /// The input at each position.
    pub tokens: Vec<i32>,
    /// The token that should follow it.
    pub targets: Vec<i32>,
    /// Its share of the loss: 0 on prompts and padding.
    pub weights: Vec<f32>,
    /// Its place in its own row, for RoPE.
    pub positions: Vec<i32>,
    /// Which row of the line it belongs to, ascending. Padding is a row of its own.
    pub segments: Vec<i32>,
    /// Positions with a share of the loss.
    pub target_tokens: usize,
}

/// Packs rows into few lines, and the lines into batches. The weights of all batches together sum
/// to 1, so their losses add up to the mean over target tokens however the rows are split.
///
/// # Panics
/// If a row has more inputs than `packing.seq`.
pub(crate) fn pack(rows: &[Row], packing: Packing) -> Vec<Batch> {
    let weight = 1.0 / rows.iter().map(Row::targets).sum::<usize>() as f32;
    let lines = fill_lines(rows, packing.seq);
    lines
        .chunks(packing.lines)
        .map(|it| Batch::new(it, packing, weight))
        .collect()
}

/// Best fit, longest row first. Rows of equal length keep their order.
fn fill_lines(rows: &[Row], capacity: usize) -> Vec<Vec<&Row>> {
    let mut rows: Vec<&Row> = rows.iter().filter(|it| it.targets() > 0).collect();
    rows.sort_by_key(|it| Reverse(it.inputs()));
    let mut lines: Vec<Vec<&Row>> = Vec::new();
    let mut rooms = BTreeSet::new();
    for row in rows {
        assert!(
            row.inputs() <= capacity,
            "a row of {} does not fit a line of {capacity}",
            row.inputs()
        );
        let found = rooms.range((row.inputs(), 0)..).next().copied();
        let (room, line) = found.unwrap_or((capacity, lines.len()));
        lines.resize_with(lines.len().max(line + 1), Vec::new);
        lines[line].push(row);
        rooms.remove(&(room, line));
        rooms.insert((room - row.inputs(), line));
    }
    lines
}

impl Batch {
    fn new(lines: &[Vec<&Row>], packing: Packing, weight: f32) -> Self {
        let used = lines
            .iter()
            .map(|line| line.iter().map(|it| it.inputs()).sum::<usize>());
        let fullest = used.max().unwrap_or(0);
        let seq = fullest.next_multiple_of(packing.round_to).min(packing.seq);
        let size = packing.lines * seq;
        let mut batch = Self {
            seq,
            tokens: vec![0; size],
            targets: vec![0; size],
            weights: vec![0.0; size],
            positions: vec![0; size],
            segments: vec![0; size],
            target_tokens: lines.iter().flatten().map(|it| it.targets()).sum(),
        };
        for (index, line) in lines.iter().enumerate() {
            let mut at = index * seq;
            for (segment, row) in (0..).zip(line) {
                batch.place(row, at, segment, weight);
                at += row.inputs();
            }
            batch.segments[at..(index + 1) * seq].fill(line.len() as i32);
        }
        batch
    }

    fn place(&mut self, row: &Row, at: usize, segment: i32, weight: f32) {
        for (position, pair) in row.tokens().windows(2).enumerate() {
            self.tokens[at + position] = pair[0] as i32;
            self.targets[at + position] = pair[1] as i32;
            self.positions[at + position] = position as i32;
            self.segments[at + position] = segment;
        }
        for span in row.trained() {
            self.weights[at + span.start - 1..at + span.end - 1].fill(weight);
        }
    }
}
