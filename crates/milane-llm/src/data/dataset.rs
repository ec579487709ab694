//! Tokenized data: which rows each step trains on, and which are held out.

use sha2::{Digest, Sha256};

use super::corpus::Corpus;
use super::example::Encoder;
use super::row::{Row, windows};
use super::shuffle::{mix, permute};
use super::split::Split;
use super::stream::Stream;
use super::summary::Summary;
use crate::chat::ChatOptions;
use crate::error::{Error, Result};
use crate::files;
use crate::tokenizer::Tokenizer;

/// One part in this many is held out.
const VALIDATION_SHARE: usize = 20;
const MAX_VALIDATION_TOKENS: usize = 64_000;

/// How a corpus becomes rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DataOptions {
    /// The inputs in a window of text, and the most in an example.
    pub seq: usize,
    /// The model's vocabulary, which every id must lie in.
    pub vocab: usize,
    /// How conversations are rendered.
    pub chat: ChatOptions,
    /// Whether the data is for training, with a part held out. If not, it is all to be evaluated;
    /// of data that has validation files, only those are.
    pub hold_out: bool,
}

/// Windows of running text and examples, ready to batch.
#[derive(Debug)]
pub(crate) struct Dataset {
    stream: Stream,
    /// How much of the stream is not held out.
    text_len: usize,
    examples: Vec<Row>,
    validation: Vec<Row>,
    seq: usize,
    summary: Summary,
    tokenizer: Option<Tokenizer>,
}

impl Dataset {
    /// Tokenizes and checks everything, so that no error waits until training has begun.
    pub fn new(
        corpus: Corpus,
        tokenizer: Option<&Tokenizer>,
        options: &DataOptions,
    ) -> Result<Self> {
        let &DataOptions {
            seq,
            vocab,
            ref chat,
            hold_out,
        } = options;
        if seq == 0 {
            return Err(Error::invalid("--seq must be at least 1"));
        }
        let mut encoder = tokenizer.map(|tokenizer| Encoder {
            tokenizer,
            template: None,
            chat,
            seq,
        });
        if let Some(encoder) = encoder.as_mut().filter(|_| corpus.has_rows()) {
            encoder.template = encoder.tokenizer.chat_template()?;
        }
        let (mut given, mut files): (Vec<_>, Vec<_>) =
            corpus.files.into_iter().partition(|it| it.for_validation);
        if !hold_out && !given.is_empty() {
            files = std::mem::take(&mut given);
        }
        let mut summary = Summary {
            files: files.len() + given.len(),
            skipped_files: corpus.skipped_files,
            ..Summary::default()
        };
        let split_off = hold_out && given.is_empty();
        let given = Split::encode(&given, encoder.as_ref(), vocab)?;
        let train = Split::encode(&files, encoder.as_ref(), vocab)?;
        if !train.preview.is_empty() {
            summary.preview = tokenizer.map(|it| it.decode(&train.preview));
        }
        for split in [&train, &given] {
            split
                .check_losses(seq)
                .map_err(|e| Error::file(&corpus.name, e))?;
            summary.examples += split.examples.len() + split.too_long.len();
            summary.cut_examples += split.cut;
            summary.skipped_examples += split.too_long.len();
        }
        let mut dataset = Self {
            text_len: train.stream.len(),
            stream: train.stream,
            examples: Vec::new(),
            validation: capped(
                text_rows(&given.stream, 0, seq).chain(given.examples.into_iter().flatten()),
            ),
            seq,
            summary,
            tokenizer: tokenizer.cloned(),
        };
        let kept = if split_off {
            dataset.hold_out(train.examples)
        } else {
            train.examples
        };
        dataset.examples = kept.into_iter().flatten().collect();
        dataset
            .finish(hold_out)
            .map_err(|e| Error::file(&corpus.name, e))?;
        Ok(dataset)
    }

    /// Holds out the tail of the text, and whole examples from all over the data, whatever the
    /// seed. Returns the other examples.
    fn hold_out(&mut self, mut examples: Vec<Vec<Row>>) -> Vec<Vec<Row>> {
        let mut room = MAX_VALIDATION_TOKENS / if examples.is_empty() { 1 } else { 2 };
        let spare = self.text_len.saturating_sub(self.seq + 1);
        let tail = (self.text_len / VALIDATION_SHARE).min(room).min(spare);
        if tail > 1 {
            self.text_len -= tail;
            self.validation
                .extend(text_rows(&self.stream, self.text_len, self.seq));
        }
        room = MAX_VALIDATION_TOKENS - tail;
        let count = examples.len();
        for index in (0..count / VALIDATION_SHARE).map(|it| permute(0, it, count)) {
            let size: usize = examples[index].iter().map(Row::inputs).sum();
            if size <= room {
                room -= size;
                self.validation.append(&mut examples[index]);
            }
        }
        examples
    }

    fn finish(&mut self, for_training: bool) -> Result<()> {
        let needed = if for_training { self.seq + 1 } else { 2 };
        if self.text_len < needed {
            if self.examples.is_empty() {
                let advice = if self.text_len > 1 {
                    "; add data or lower --seq"
                } else {
                    ""
                };
                return Err(Error::Invalid(match self.text_len {
                    0 => "holds no data".to_owned(),
                    len => format!(
                        "has {len} tokens, but a window of {} needs {needed}{advice}",
                        needed - 1
                    ),
                }));
            }
            // Beside examples, a text shorter than a window is one more example.
            self.examples
                .extend((self.text_len > 1).then(|| Row::text(self.stream.read(0..self.text_len))));
            self.text_len = 0;
        }
        let total = |rows: &[Row], count: fn(&Row) -> usize| rows.iter().map(count).sum::<usize>();
        self.summary.tokens = self.text_len + total(&self.examples, Row::inputs);
        self.summary.target_tokens = self.text_len + total(&self.examples, Row::targets);
        self.summary.validation_tokens = total(&self.validation, Row::targets);
        Ok(())
    }

    /// What was read.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// A hash of every token, of where the loss falls, and of the tokenizer. A run can only be
    /// resumed exactly while it stays the same.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        hash.update(format!(
            "{} {} {};",
            self.text_len,
            self.examples.len(),
            self.validation.len()
        ));
        self.stream.hash(&mut hash);
        for row in self.examples.iter().chain(&self.validation) {
            let bounds = row.trained().iter().flat_map(|it| [it.start, it.end]);
            let numbers: Vec<u32> = bounds.chain([row.inputs()]).map(|it| it as u32).collect();
            hash.update(bytemuck::cast_slice::<u32, u8>(row.tokens()));
            hash.update(bytemuck::cast_slice::<u32, u8>(&numbers));
        }
        hash.update(self.tokenizer.as_ref().map_or("", Tokenizer::json));
        files::hex(&hash.finalize()[..16])
    }

    /// Whether it has examples, whose lengths vary.
    pub fn has_rows(&self) -> bool {
        self.summary.examples > 0
    }

    /// The inputs in its longest row.
    pub fn longest(&self) -> usize {
        let window = self.text_len.saturating_sub(1).min(self.seq);
        self.examples
            .iter()
            .chain(&self.validation)
            .map(Row::inputs)
            .fold(window, usize::max)
    }

    /// The rows that one pass over the training data takes.
    pub fn rows_per_pass(&self) -> usize {
        self.windows() + self.examples.len()
    }

    fn windows(&self) -> usize {
        self.text_len.saturating_sub(1).div_ceil(self.seq)
    }

    /// The rows of a step, counted from 0, when every step takes `rows` of them. Each pass visits
    /// every example and window once, in a new order and with the windows shifted.
    pub fn step(&self, seed: u64, step: usize, rows: usize) -> Vec<Row> {
        (step * rows..(step + 1) * rows)
            .map(|it| self.row(seed, it))
            .collect()
    }

    fn row(&self, seed: u64, number: usize) -> Row {
        let count = self.rows_per_pass();
        let key = mix(mix(0, seed), (number / count) as u64);
        let index = permute(key, number % count, count);
        if let Some(example) = index.checked_sub(self.windows()) {
            return self.examples[example].clone();
        }
        let shift = (mix(key, u64::MAX) % self.seq as u64) as usize;
        let last_start = self.text_len.saturating_sub(self.seq + 1);
        // The first window stays in place, or no pass would see the text's beginning.
        let start = if index == 0 {
            0
        } else {
            (index * self.seq - shift).min(last_start)
        };
        Row::text(
            self.stream
                .read(start..self.text_len.min(start + self.seq + 1)),
        )
    }

    /// The held-out rows. Data too small to spare any has none.
    pub fn validation(&self) -> Vec<Row> {
        self.validation.clone()
    }

    /// The rows that are not held out, in the files' order, with every token a target once.
    pub fn in_order(&self) -> impl Iterator<Item = Row> {
        let text = windows(0..self.text_len, self.seq).map(|it| Row::text(self.stream.read(it)));
        text.chain(self.examples.iter().cloned())
    }
}

fn text_rows(stream: &Stream, start: usize, seq: usize) -> impl Iterator<Item = Row> {
    windows(start..stream.len(), seq).map(|it| Row::text(stream.read(it)))
}

/// The first rows, up to the limit on validation.
fn capped(rows: impl Iterator<Item = Row>) -> Vec<Row> {
    let mut total = 0;
    rows.take_while(|row| {
        let is_first = total == 0;
        total += row.inputs();
        is_first || total <= MAX_VALIDATION_TOKENS
    })
    .collect()
}
