//! The data's files, read and checked, before any tokenizer has seen them.

use std::path::{Path, PathBuf};

use super::discover::{self, Kind};
use super::example::Example;
use super::stream::TokenFile;
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;
use crate::{files, parallel};

/// Text and JSONL are held in memory. Token files are mapped, and have no limit.
const MAX_FILE_BYTES: u64 = u32::MAX as u64;

#[derive(Debug)]
pub(super) enum Content {
    Text(String),
    /// Each with its line.
    Examples(Vec<(usize, Example)>),
    Tokens(TokenFile),
}

#[derive(Debug)]
pub(super) struct Document {
    pub path: PathBuf,
    pub content: Content,
    pub for_validation: bool,
}

/// Text files, JSONL files, token files and folders of them.
#[derive(Debug)]
pub struct Corpus {
    pub(super) documents: Vec<Document>,
    pub(super) skipped_files: usize,
    /// The paths as the user gave them, for messages about the data as a whole.
    pub(super) name: String,
}

impl Corpus {
    /// Reads every file. A bad line is an error here, with its file and number.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        if paths.is_empty() {
            return Err(Error::invalid("no data was given; pass --data"));
        }
        let listing = discover::list(paths)?;
        let documents = parallel::map(&listing.files, |found| {
            let path = found.path.clone();
            let content = match found.kind {
                Kind::Text => Content::Text(files::read_text(&path, MAX_FILE_BYTES)?),
                Kind::Examples => Content::Examples(read_examples(&path)?),
                Kind::Tokens => Content::Tokens(TokenFile::open(&path)?),
            };
            Ok(Document {
                path,
                content,
                for_validation: found.for_validation,
            })
        })?;
        let names: Vec<String> = paths.iter().map(|it| it.display().to_string()).collect();
        Ok(Self {
            documents,
            skipped_files: listing.skipped,
            name: names.join(", "),
        })
    }

    /// Whether it holds JSONL examples, which are packed, and not only running text.
    pub fn has_rows(&self) -> bool {
        self.documents
            .iter()
            .any(|it| matches!(it.content, Content::Examples(_)))
    }

    /// Whether it holds anything but token files.
    pub fn needs_tokenizer(&self) -> bool {
        self.documents
            .iter()
            .any(|it| !matches!(it.content, Content::Tokens(_)))
    }

    /// Learns a byte-level BPE of at most `vocab` tokens from its text.
    pub fn train_tokenizer(&self, vocab: usize) -> Result<Tokenizer> {
        let mut texts = Vec::new();
        for Document {
            path,
            content,
            for_validation,
        } in &self.documents
        {
            match content {
                Content::Tokens(_) => {
                    let cause = "holds another tokenizer's ids, so the text needs that one too; pass --tokenizer";
                    return Err(Error::file(path, cause));
                }
                _ if *for_validation => {}
                Content::Text(text) => texts.push(text.as_str()),
                Content::Examples(examples) => {
                    texts.extend(examples.iter().flat_map(|it| it.1.texts()))
                }
            }
        }
        Tokenizer::train(&texts, vocab)
    }
}

fn read_examples(path: &Path) -> Result<Vec<(usize, Example)>> {
    let text = files::read_text(path, MAX_FILE_BYTES)?;
    if text.trim_start().starts_with('[') {
        return Err(Error::file(
            path,
            "is a JSON array, but JSONL has one object on each line; convert it with `jq -c '.[]'`",
        ));
    }
    // Files joined with `cat` keep their byte-order marks.
    let lines = text.lines().map(|it| it.trim_start_matches('\u{feff}'));
    let lines: Vec<(usize, &str)> = (1..)
        .zip(lines)
        .filter(|it| !it.1.trim().is_empty())
        .collect();
    parallel::map(&lines, |&(number, line)| {
        Ok((
            number,
            Example::parse(line).map_err(|e| Error::line(path, number, e))?,
        ))
    })
}
