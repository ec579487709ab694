//! Decides which files are data, and what each is for.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use ignore::{DirEntry, WalkBuilder};

use crate::error::{At, Error, Result};
use crate::files;
use crate::folder::Folder;
use crate::weights::Weights;

/// Extensions of formats that would be misread as text, and are not read.
const FOREIGN: [&str; 8] = ["parquet", "arrow", "gz", "zst", "zip", "npy", "pdf", "docx"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Examples,
    Tokens,
}

#[derive(Debug)]
pub(super) struct Found {
    pub path: PathBuf,
    pub kind: Kind,
    pub for_validation: bool,
}

#[derive(Debug, Default)]
pub(super) struct Listing {
    pub files: Vec<Found>,
    /// Files of a folder that were seen and left out.
    pub skipped: usize,
}

pub(super) fn list(paths: &[PathBuf]) -> Result<Listing> {
    let mut listing = Listing::default();
    for path in paths {
        if fs::metadata(path).at(path)?.is_dir() {
            listing.add_folder(path)?;
        } else if FOREIGN.contains(&extension(path).as_str()) {
            return Err(Error::file(
                path,
                "this format is not read; convert it to JSONL or plain text",
            ));
        } else {
            let kind = if extension(path) == "json" {
                Kind::Examples
            } else {
                kind(path)
            };
            listing.files.push(Found {
                path: path.clone(),
                kind,
                for_validation: is_validation(path),
            });
        }
    }
    // Alone, a file named for validation is simply the data.
    if listing.files.iter().all(|it| it.for_validation) {
        listing
            .files
            .iter_mut()
            .for_each(|it| it.for_validation = false);
    }
    Ok(listing)
}

impl Listing {
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let all = walk(folder)?;
        let chosen = choose(folder, &all)?;
        if chosen.is_empty() {
            let cause = "holds no text, JSONL or token files (hidden, git-ignored and test.* files are skipped)";
            return Err(Error::file(folder, cause));
        }
        self.skipped += all.len() - chosen.len();
        self.files.extend(chosen.into_iter().map(|path| Found {
            path: path.clone(),
            kind: kind(path),
            for_validation: path.parent() == Some(folder) && is_validation(path),
        }));
        Ok(())
    }
}

/// A data set's folder also holds its licence and README, and a folder of prose or code holds
/// stray `.jsonl` and `.bin` files, so the folder's top level decides what it is.
fn choose<'a>(folder: &Path, all: &'a [PathBuf]) -> Result<Vec<&'a PathBuf>> {
    let all: Vec<&PathBuf> = all
        .iter()
        .filter(|it| !is_split(it, &["test"]))
        .filter(|it| it.file_stem().is_none_or(|it| it != "test"))
        .collect();
    let only = |keep: &dyn Fn(&Path) -> bool| -> Vec<&'a PathBuf> {
        all.iter().copied().filter(|it| keep(it)).collect()
    };
    let on_top = |path: &Path| path.parent() == Some(folder);
    let is_train = |path: &Path| is_split(path, &["train"]);
    if all.iter().any(|it| on_top(it) && is_train(it)) {
        return Ok(only(&|it| {
            on_top(it) && (is_train(it) || is_validation(it))
        }));
    }
    if all
        .iter()
        .any(|it| on_top(it) && kind(it) == Kind::Examples)
    {
        return Ok(only(&|it| {
            kind(it) == Kind::Examples || extension(it) == "txt"
        }));
    }
    // llama2.c keeps each shard's tokens beside the JSON that they were made from.
    let is_shard_source =
        |path: &Path| extension(path) == "json" && path.with_extension("bin").exists();
    let mut texts = Vec::new();
    for path in only(&|it| kind(it) == Kind::Text && !is_shard_source(it)) {
        texts.extend(is_text(path)?.then_some(path));
    }
    Ok(if texts.is_empty() {
        only(&|it| kind(it) != Kind::Text)
    } else {
        texts
    })
}

/// The folder's files in a fixed order, without hidden and git-ignored ones, models and runs.
/// Links to folders are not followed, and the user's global git settings play no part.
fn walk(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_model = |entry: &DirEntry| {
        let is_folder = entry.file_type().is_some_and(|it| it.is_dir());
        is_folder && (Folder::is_run(entry.path()) || entry.path().join(Weights::FILE).exists())
    };
    let mut builder = WalkBuilder::new(folder);
    builder.parents(false).git_global(false).require_git(false);
    builder
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |it| !is_model(it));
    let mut paths = Vec::new();
    for entry in builder.build() {
        let path = entry.map_err(|e| Error::file(folder, e))?.into_path();
        paths.extend(path.is_file().then_some(path));
    }
    Ok(paths)
}

/// Whether a file begins like text in any encoding. One that is not read is then refused by name,
/// and never left out in silence.
fn is_text(path: &Path) -> Result<bool> {
    let mut head = Vec::new();
    files::open(path)?
        .take(8192)
        .read_to_end(&mut head)
        .at(path)?;
    let utf16 = head.starts_with(&[0xff, 0xfe]) || head.starts_with(&[0xfe, 0xff]);
    let utf8 = str::from_utf8(&head)
        .err()
        .is_none_or(|it| it.error_len().is_none());
    let is_printable = |byte: &u8| *byte >= b' ' || byte.is_ascii_whitespace();
    let legible = utf16 || (utf8 && !head.contains(&0)) || head.iter().all(is_printable);
    Ok(match extension(path).as_str() {
        "txt" => true,
        other => legible && !FOREIGN.contains(&other),
    })
}

fn extension(path: &Path) -> String {
    path.extension()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

fn kind(path: &Path) -> Kind {
    match extension(path).as_str() {
        "jsonl" | "ndjson" => Kind::Examples,
        "bin" => Kind::Tokens,
        _ => Kind::Text,
    }
}

fn is_validation(path: &Path) -> bool {
    is_split(path, &["valid", "val", "validation"])
}

/// Whether a data file is named for a split, as `train.jsonl` or `train-00001.jsonl` is.
fn is_split(path: &Path, names: &[&str]) -> bool {
    let stem = path
        .file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let numbered = |rest: &str| {
        rest.trim_start_matches(['-', '_', '.'])
            .starts_with(|it: char| it.is_ascii_digit())
    };
    let named = names
        .iter()
        .filter_map(|it| stem.strip_prefix(it))
        .any(|it| it.is_empty() || numbered(it));
    named && (kind(path) != Kind::Text || extension(path) == "txt")
}
