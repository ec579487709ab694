//! Decides whether a name on the command line is a file, a folder or a Hub id.

use std::path::{self, Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::hub::{self, ModelId, Settings, Wanted};

/// Marks a Hub id whose owner is also the name of a folder here.
const HUB_SCHEME: &str = "hf://";
const FILE_ENDINGS: [&str; 6] = [".json", ".bin", ".safetensors", ".gguf", ".model", ".pt"];

pub(crate) enum Location {
    File(PathBuf),
    Folder {
        folder: Folder,
        /// Its Hub id or absolute path.
        name: String,
        /// Its commit, if it is from the Hub.
        commit: Option<String>,
    },
}

impl Location {
    pub fn resolve(name: &str, wanted: Wanted) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self::Folder {
                folder: Folder::open(path)?,
                name: absolute(path)?,
                commit: None,
            });
        }
        if path.exists() {
            return Ok(Self::File(path.to_owned()));
        }
        match hub_id(name) {
            Some(id) => Self::on_hub(&id, wanted),
            None if name.contains(['/', '.']) || wanted == Wanted::Tokenizer => {
                Err(Error::file(path, "no such file or folder"))
            }
            None => {
                let presets = crate::Config::PRESETS.join(", ");
                Err(Error::file(
                    path,
                    format!(
                        "no such file, folder or preset ({presets}); a Hub id is written owner/name"
                    ),
                ))
            }
        }
    }

    pub fn on_hub(id: &ModelId, wanted: Wanted) -> Result<Self> {
        let snapshot = hub::fetch(&Settings::from_environment(), id, wanted)?;
        let folder = Folder::open(&snapshot.path)
            .map_err(|_| Error::Invalid(format!("{id}: has no model or tokenizer")))?;
        Ok(Self::Folder {
            folder,
            name: id.repo.clone(),
            commit: Some(snapshot.commit),
        })
    }
}

/// The Hub id that a missing path spells, unless it looks like a mistyped path: those are private.
pub(crate) fn hub_id(name: &str) -> Option<ModelId> {
    if let Some(id) = name.strip_prefix(HUB_SCHEME) {
        return ModelId::parse(id);
    }
    let owner = name.split('/').next()?;
    let local = owner == "runs"
        || Path::new(owner).is_dir()
        || FILE_ENDINGS.iter().any(|it| name.ends_with(it));
    ModelId::parse(name).filter(|_| !local)
}

pub(crate) fn absolute(path: &Path) -> Result<String> {
    Ok(path::absolute(path)
        .at(path)?
        .to_string_lossy()
        .into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_mistyped_path_is_not_a_hub_id() {
        // Tests run in the crate's folder, where `src` exists.
        for path in [
            "runs/mien",
            "src/model",
            "./a/b",
            "/a/b",
            "a/b/c",
            "../b",
            "~/b",
            "a/model.bin",
            "b",
            "a/b@../c",
        ] {
            assert_eq!(hub_id(path), None, "{path}");
        }
        for id in ["Qwen/Qwen3-0.6B", "a/b@refs/pr/1"] {
            assert_eq!(hub_id(id).unwrap().to_string(), id);
        }
        assert_eq!(hub_id("hf://src/model").unwrap().repo, "src/model");
    }
}
