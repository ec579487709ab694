//! One sequence to learn from.

use std::ops::Range;

/// Tokens that attend to each other: a window of text, or one example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    tokens: Vec<u32>,
    trained: Vec<Range<usize>>,
}

impl Row {
    /// A row whose loss falls on predicting the tokens in `trained`: ascending ranges, apart.
    /// Nothing predicts the first token.
    pub fn new(tokens: Vec<u32>, trained: impl IntoIterator<Item = Range<usize>>) -> Self {
        let within = trained
            .into_iter()
            .map(|it| it.start.max(1)..it.end.min(tokens.len()));
        let trained = within.filter(|it| !it.is_empty()).collect();
        Self { tokens, trained }
    }

    /// A row whose loss falls on every token.
    pub fn text(tokens: Vec<u32>) -> Self {
        Self::new(tokens, Some(0..usize::MAX))
    }

    /// Its inputs, and one more token as the last target.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The places in [`Row::tokens`] that the loss falls on.
    pub fn trained(&self) -> &[Range<usize>] {
        &self.trained
    }

    /// How many positions it takes in a batch.
    pub fn inputs(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    /// How many tokens the loss falls on.
    pub fn targets(&self) -> usize {
        self.trained.iter().map(Range::len).sum()
    }
}

/// What became of an example under the limit on a row's length.
#[derive(Debug)]
pub(crate) enum Fit {
    Whole(Row),
    /// A conversation without its later answers.
    Cut(Row),
    /// A long text as several rows.
    Split(Vec<Row>),
    /// Not even the first answer fits.
    TooLong {
        needs: usize,
    },
}

impl Fit {
    pub fn rows(&self) -> &[Row] {
        match self {
            Self::Whole(row) | Self::Cut(row) => std::slice::from_ref(row),
            Self::Split(rows) => rows,
            Self::TooLong { .. } => &[],
        }
    }
}

/// Cuts `range` into windows of at most `seq` inputs, in which every token but the first is a target once.
pub(super) fn windows(range: Range<usize>, seq: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (range.start..range.end.saturating_sub(1)).step_by(seq);
    starts.map(move |start| start..range.end.min(start + seq + 1))
}
