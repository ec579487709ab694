//! The directory from which the compiler reads a program's files.
//!
//! Its name depends only on the content, so programs and processes may share it. Each holds a
//! shared lock on it, and the last one out deletes it.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::ane::driver::{Blob, Error};

pub(super) const TEXT_FILE: &str = "model.mil";
pub(super) const WEIGHTS_DIRECTORY: &str = "weights";

pub(super) struct Staging {
    directory: PathBuf,
    in_use: File,
}

impl Staging {
    pub(super) fn write(
        directory: PathBuf,
        text: &str,
        blobs: &[Blob<'_>],
    ) -> Result<Staging, Error> {
        if let Some(blob) = blobs
            .iter()
            .find(|b| Path::new(b.name).file_name() != Some(b.name.as_ref()))
        {
            return Err(Error::InvalidProgram(format!(
                "{:?} is not a plain file name",
                blob.name
            )));
        }
        let failed = |error| Error::Load(format!("cannot write {}: {error}", directory.display()));
        let turn = take_turn().map_err(failed)?;
        let staging = Staging::claim(&directory).map_err(failed)?;
        let written = staging.fill(text, blobs);
        drop(turn);
        written.map_err(failed)?;
        Ok(staging)
    }

    fn claim(directory: &Path) -> io::Result<Staging> {
        fs::create_dir_all(directory.join(WEIGHTS_DIRECTORY))?;
        let in_use = File::open(directory)?;
        in_use.lock_shared()?;
        Ok(Staging {
            directory: directory.to_owned(),
            in_use,
        })
    }

    fn fill(&self, text: &str, blobs: &[Blob<'_>]) -> io::Result<()> {
        let weights = self.directory.join(WEIGHTS_DIRECTORY);
        blobs
            .iter()
            .try_for_each(|blob| replace(&weights.join(blob.name), blob.bytes))?;
        replace(&self.directory.join(TEXT_FILE), text.as_bytes())
    }

    fn release(&self) -> io::Result<()> {
        let _turn = take_turn()?;
        self.in_use.unlock()?;
        if self.in_use.try_lock().is_ok() {
            fs::remove_dir_all(&self.directory)?;
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            log::warn!("cannot delete {}: {error}", self.directory.display());
        }
    }
}

/// Another process may be compiling from `path`, and must never see half of it.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    fs::write(&partial, bytes)?;
    fs::rename(partial, path)
}

/// Waits until no other thread or process of this user is writing or deleting a directory.
fn take_turn() -> io::Result<File> {
    let file = File::create(env::temp_dir().join("milane-ane.lock"))?;
    file.lock()?;
    Ok(file)
}
