//! The data's files, before any tokenizer has seen them. They are read in pieces, never whole.

use std::fs;
use std::path::{Path, PathBuf};

use super::discover::{self, Found, Kind};
use super::example::Example;
use crate::error::{At, Error, Result};
use crate::text::{Piece, TextReader};
use crate::tokenizer::Tokenizer;

/// A tokenizer is learned from an even sample of this size: more would not change the common pairs.
const SAMPLE_BYTES: u64 = 64 << 20;

/// Text files, JSONL files, token files and folders of them.
#[derive(Debug)]
pub(crate) struct Corpus {
    pub(super) files: Vec<Found>,
    pub(super) skipped_files: usize,
    /// The paths as the user gave them, for messages about the data as a whole.
    pub(super) name: String,
}

impl Corpus {
    /// Finds the files.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::invalid("no data was given; pass --data"));
        }
        let listing = discover::list(paths)?;
        let names: Vec<String> = paths.iter().map(|it| it.display().to_string()).collect();
        Ok(Self {
            files: listing.files,
            skipped_files: listing.skipped,
            name: names.join(", "),
        })
    }

    /// Whether it holds JSONL examples, which are packed, and not only running text.
    pub fn has_rows(&self) -> bool {
        self.files.iter().any(|it| it.kind == Kind::Examples)
    }

    /// Whether it holds anything but token files.
    pub fn needs_tokenizer(&self) -> bool {
        self.files.iter().any(|it| it.kind != Kind::Tokens)
    }

    /// Learns a byte-level BPE of at most `vocab` tokens from its text.
    pub fn train_tokenizer(&self, vocab: usize) -> Result<Tokenizer> {
        if let Some(tokens) = self.files.iter().find(|it| it.kind == Kind::Tokens) {
            let cause =
                "holds another tokenizer's ids, so the text needs that one too; pass --tokenizer";
            return Err(Error::file(&tokens.path, cause));
        }
        let files = || self.files.iter().filter(|it| !it.for_validation);
        let sizes = files().map(|it| Ok(fs::metadata(&it.path).at(&it.path)?.len()));
        let every = sizes.sum::<Result<u64>>()?.div_ceil(SAMPLE_BYTES).max(1) as usize;
        let (mut texts, mut seen, mut kept) = (Vec::new(), 0, 0);
        let read = |file: &Found, reader: TextReader| {
            let is_text = file.kind == Kind::Text;
            reader.pieces(0, move |text| {
                let line_end = text.rfind('\n').map(|at| at + 1);
                Ok(line_end.or(is_text.then_some(text.len())))
            })
        };
        for item in pieces(files(), read) {
            let (file, piece) = item?;
            let is_kept = kept * every <= seen;
            seen += piece.text.len();
            if !is_kept {
                continue;
            }
            kept += piece.text.len();
            if file.kind == Kind::Text {
                texts.push(piece.text);
                continue;
            }
            for example in examples(&file.path, &piece) {
                texts.extend(example?.1.into_texts());
            }
        }
        Tokenizer::train(&texts.iter().map(String::as_str).collect::<Vec<_>>(), vocab)
    }
}

/// The pieces that `read` makes of each file in turn.
pub(super) fn pieces<'a, I: Iterator<Item = Result<Piece>>>(
    files: impl Iterator<Item = &'a Found>,
    read: impl Fn(&Found, TextReader) -> I,
) -> impl Iterator<Item = Result<(&'a Found, Piece)>> {
    files.flat_map(move |file| {
        let (pieces, error) = match TextReader::open(&file.path) {
            Ok(reader) => (Some(read(file, reader)), None),
            Err(error) => (None, Some(Err(error))),
        };
        let all = pieces.into_iter().flatten().chain(error);
        all.map(move |piece| Ok((file, piece?)))
    })
}

/// The examples in some lines of a JSONL file, each with its line's number.
pub(super) fn examples(
    path: &Path,
    piece: &Piece,
) -> impl Iterator<Item = Result<(usize, Example)>> {
    // Files joined with `cat` keep their byte-order marks.
    let lines = piece
        .text
        .lines()
        .map(|it| it.trim_start_matches('\u{feff}'));
    let filled = (piece.line..)
        .zip(lines)
        .filter(|it| !it.1.trim().is_empty());
    filled.map(move |(number, line)| match Example::parse(line) {
        Ok(example) => Ok((number, example)),
        Err(cause) => Err(Error::line(path, number, cause)),
    })
}
