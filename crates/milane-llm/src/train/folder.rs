//! A run's folder: who may write to it, and its log of events.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::events::Event;
use super::tensorboard::Board;
use crate::error::{At, Error, Result};
use crate::units::Bytes;

/// The run's settings. A folder that has it is a run.
pub(crate) const RECORD: &str = "run.json";
/// Everything that changes as the run goes, in one file, so that one rename replaces it.
pub(super) const STATE: &str = "run.state";
/// The folder with the weights that had the lowest validation loss.
pub(super) const BEST: &str = "best";

/// The folder with copies of the programs that the device gets.
pub(super) const PROGRAMS: &str = "programs";

/// A run folder that this process alone writes to. The lock is on the log, and ends with the
/// process, however that ends.
pub(super) struct RunFolder {
    path: PathBuf,
    log: File,
    /// The log again for TensorBoard, once it has been rewound.
    board: Option<Board>,
}

impl RunFolder {
    /// Refuses a place where a new run would replace something.
    pub fn check_vacant(path: &Path, force: bool) -> Result<()> {
        let is_run = path.join(RECORD).exists();
        if is_run && force {
            return Ok(());
        }
        if is_run {
            let cause = "already holds a run; continue it with --resume, replace it with --force, or choose another --out";
            return Err(Error::file(path, cause));
        }
        // A run that died before writing its record leaves only these.
        let is_trace = |it: &PathBuf| {
            is_unfinished(it)
                || it.ends_with(Event::FILE) && it.metadata().is_ok_and(|it| it.len() == 0)
        };
        match entries(path)?.iter().find(|it| !is_trace(it)) {
            Some(other) => {
                let name = other.file_name().unwrap_or_default();
                Err(Error::file(
                    path,
                    format!("holds other files ({name:?}) and is not a run; choose another --out"),
                ))
            }
            None => Ok(()),
        }
    }

    /// Takes `path` for a new run. `force` removes the `replaced` files of a run that is there.
    pub fn create(path: &Path, force: bool, replaced: &[&str]) -> Result<Self> {
        fs::create_dir_all(path).at(path)?;
        let folder = Self::lock(path)?;
        Self::check_vacant(path, force)?;
        for dir in [path.join(BEST), path.to_owned()] {
            for name in replaced {
                remove(&dir.join(name))?;
            }
        }
        remove(&path.join(STATE))?;
        // It stays if the user has put something in it.
        let _ = fs::remove_dir(path.join(BEST));
        Ok(folder)
    }

    /// Makes `runs/NAME-1`, or the first such folder that does not exist.
    pub fn new_path(name: &str) -> Result<PathBuf> {
        let runs = Path::new("runs");
        fs::create_dir_all(runs).at(runs)?;
        let mut number = 0;
        loop {
            number += 1;
            let path = runs.join(format!("{name}-{number}"));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                result => return result.at(&path).map(|()| path),
            }
        }
    }

    /// Takes over an existing run.
    pub fn reopen(path: &Path) -> Result<Self> {
        if !path.join(RECORD).is_file() {
            return Err(Error::file(
                path,
                format!("holds no run to resume ({RECORD} is missing)"),
            ));
        }
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self> {
        let log_path = path.join(Event::FILE);
        for name in [RECORD, STATE, Event::FILE, BEST, PROGRAMS] {
            refuse_links(&path.join(name))?;
        }
        let log = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .open(&log_path)
            .at(&log_path)?;
        match log.try_lock() {
            Ok(()) => Ok(Self {
                path: path.to_owned(),
                log,
                board: None,
            }),
            Err(TryLockError::WouldBlock) => Err(Error::file(
                path,
                "another process is training in this folder",
            )),
            Err(TryLockError::Error(error)) => Err(error).at(&log_path),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes what a killed process left: half-written files, and the events from the first that
    /// is cut off or that `happened` denies.
    pub fn rewind(&mut self, happened: impl Fn(&Event) -> bool) -> Result<()> {
        for dir in [self.path.clone(), self.path.join(BEST)] {
            entries(&dir)?
                .iter()
                .filter(|it| is_unfinished(it) || Board::is_file(it))
                .try_for_each(|it| remove(it))?;
        }
        let path = self.path.join(Event::FILE);
        let board = self.board.insert(Board::create(&self.path)?);
        let (mut reader, mut line, mut kept) = (BufReader::new(&self.log), Vec::new(), 0);
        while reader.read_until(b'\n', &mut line).at(&path)? > 0 {
            match serde_json::from_slice(&line) {
                _ if !line.ends_with(b"\n") => break,
                Ok(event) if !happened(&event) => break,
                Ok(event) => board.replay(&event)?,
                Err(_) => {}
            }
            kept += line.len() as u64;
            line.clear();
        }
        self.log.set_len(kept).at(&path)
    }

    /// Appends an event with a single write, so that readers see whole lines.
    pub fn log(&mut self, event: &Event) -> Result<()> {
        let path = self.path.join(Event::FILE);
        let line = serde_json::to_string(event).map_err(|cause| Error::file(&path, cause))? + "\n";
        self.log.write_all(line.as_bytes()).at(path)?;
        self.board.as_mut().map_or(Ok(()), |it| it.add(event))
    }

    /// Puts the events so far on disk.
    pub fn sync(&self) -> Result<()> {
        self.log.sync_data().at(self.path.join(Event::FILE))
    }
}

/// Refuses a disk that cannot take `bytes` more at `path`, which need not exist yet.
pub(super) fn check_space(path: &Path, bytes: u64) -> Result<()> {
    let existing = path
        .ancestors()
        .find(|it| it.exists())
        .unwrap_or(Path::new("."));
    let free = fs4::available_space(existing).at(existing)?;
    if free < bytes {
        let cause = format!(
            "checkpoints need {} of disk, but {} is free",
            Bytes(bytes),
            Bytes(free)
        );
        return Err(Error::file(path, cause));
    }
    Ok(())
}

/// A link would take a run out of its folder, and a pipe would block it.
fn refuse_links(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Ok(it) if it.is_dir() => entries(path)?.iter().try_for_each(|it| refuse_links(it)),
        Ok(it) if !it.is_file() => Err(Error::file(
            path,
            "is a link or a special file, and a run keeps to its own folder",
        )),
        _ => Ok(()),
    }
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .at(dir)?
            .map(|entry| Ok(entry.at(dir)?.path()))
            .collect(),
    }
}

/// Whether this is a file that an atomic write had not yet renamed: `.NAME.EXTENSION.XXXXXX`.
fn is_unfinished(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let parts: Vec<&str> = name.split('.').collect();
    matches!(parts[..], ["", _, "json" | "jinja" | "safetensors" | "state", random] if random.len() == 6)
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.at(path),
    }
}
