//! A model folder, which may come from a stranger: no name or link in it leads outside it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::adapter::Adapter;
use crate::error::{At, Error, Result};

#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    /// The resolved folders that its files may really lie in.
    homes: Vec<PathBuf>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let real = fs::canonicalize(path).at(path)?;
        let mut homes = hub_blob_folders(&real);
        homes.push(real);
        let path = path.to_owned();
        Ok(Self { path, homes })
    }

    /// The folder that holds a file.
    pub fn around(file: &Path) -> Result<Self> {
        let parent = file.parent().filter(|it| !it.as_os_str().is_empty());
        Self::open(parent.unwrap_or(Path::new(".")))
    }

    /// Whether a training run wrote this folder.
    pub fn is_run(path: &Path) -> bool {
        ["metrics.jsonl", Adapter::CONFIG]
            .iter()
            .any(|it| path.join(it).exists())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of a file, if the folder has it.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        if !is_plain_name(name) {
            let cause = format!("refers to {name:?}, which is not a file of this folder");
            return Err(Error::file(&self.path, cause));
        }
        let path = self.path.join(name);
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let real = fs::canonicalize(&path).at(&path)?;
        if !self.homes.iter().any(|home| real.starts_with(home)) {
            let cause = "is a link that leaves the model's folder; copy the file into the folder";
            return Err(Error::file(path, cause));
        }
        Ok(Some(path))
    }

    /// The path of a file that the folder must have.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?
            .ok_or_else(|| Error::file(self.path.join(name), "is missing"))
    }
}

/// Whether a name stays in the folder that it is joined to.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    matches!(
        (parts.next(), parts.next()),
        (Some(Component::Normal(_)), None)
    )
}

/// In the Hub's cache, `CACHE/models--*/snapshots/COMMIT` holds links into the model's `blobs`,
/// which may in turn be links into the `blobs` that the whole cache shares.
fn hub_blob_folders(real: &Path) -> Vec<PathBuf> {
    let snapshots = real.ancestors().filter(|it| it.ends_with("snapshots"));
    let model = snapshots.filter_map(Path::parent).find(|it| {
        let name = it.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"models--")
    });
    let owners = model.into_iter().flat_map(|it| it.ancestors().take(2));
    owners.map(|it| it.join("blobs")).collect()
}
