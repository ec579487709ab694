//! What `milane doctor` has found on this machine, kept in the user's cache.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use atomic_write_file::AtomicWriteFile;
use milane_mil::content_hash;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::cache::cache_directory;

/// Raise this when a format or any probe changes. Older reports then count as absent.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    report: T,
}

/// A report could not be stored, or read back.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: String,
}

/// Stores the report about the system that `key` identifies, and tells where.
pub fn store(key: &[&str], report: &impl Serialize) -> Result<PathBuf, StoreError> {
    let missing = || StoreError {
        path: "$MILANE_CACHE".into(),
        cause: "not set, and the user has no cache directory".into(),
    };
    let path = path_in(&cache_directory().ok_or_else(missing)?, key);
    match write(&path, report) {
        Ok(()) => Ok(path),
        Err(error) => Err(StoreError {
            path,
            cause: error.to_string(),
        }),
    }
}

/// The report that was stored under `key`, if any.
pub fn stored<T: DeserializeOwned>(key: &[&str]) -> Result<Option<T>, StoreError> {
    cache_directory().map_or(Ok(None), |cache| read(&path_in(&cache, key)))
}

fn path_in(cache: &Path, key: &[&str]) -> PathBuf {
    let name = content_hash(key.iter().map(|part| part.as_bytes()));
    cache.join("probes").join(format!("{name}.json"))
}

fn write(path: &Path, report: &impl Serialize) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(&serde_json::to_vec_pretty(&Stored {
        version: VERSION,
        report,
    })?)?;
    file.commit()
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StoreError> {
    let failed = |cause: String| StoreError {
        path: path.into(),
        cause,
    };
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|error| failed(error.to_string()))?,
    };
    let damaged = |error| failed(format!("damaged ({error}); `milane doctor` replaces it"));
    match serde_json::from_slice(&bytes).map_err(damaged)? {
        Stored {
            version: VERSION,
            report,
        } => serde_json::from_value(report).map(Some).map_err(damaged),
        Stored { version, .. } if version < VERSION => Ok(None),
        Stored { version, .. } => Err(failed(format!(
            "a newer milane wrote format version {version}, and this one reads {VERSION}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ane::{
        Feature, Route,
        driver::DeviceInfo,
        probe::{Probe, Report},
    };

    #[test]
    fn a_report_is_kept_for_one_build_and_one_format_version() {
        let cache = tempfile::tempdir().unwrap();
        let device = DeviceInfo {
            chip: None,
            architecture: "h16g".into(),
            build: "24G84".into(),
            simulated: false,
        };
        let report = Report::gather(device, Route::Client, |probe| match probe {
            Probe::Feature(Feature::Tile) => Err("wrong".to_owned().into()),
            _ => Ok(()),
        });
        let path = path_in(cache.path(), &["h16g", "24G84"]);
        write(&path, &report).unwrap();
        assert_eq!(read(&path).unwrap(), Some(report));
        assert_eq!(
            read::<Report>(&path_in(cache.path(), &["h16g", "25A1"])).unwrap(),
            None
        );

        let reread = |text| {
            fs::write(&path, text)
                .map(|()| read::<Report>(&path))
                .unwrap()
        };
        let refusal = |text| reread(text).unwrap_err().to_string();
        assert_eq!(reread(r#"{"version": 0, "report": 1}"#).unwrap(), None);
        assert!(refusal(r#"{"version": 2, "report": 1}"#).contains("newer"));
        assert!(refusal(r#"{"version": 1, "rep"#).contains("damaged"));
    }
}
