//! Keeps one report for each architecture and system build.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use atomic_write_file::AtomicWriteFile;
use milane_mil::content_hash;
use serde::{Deserialize, Serialize};

use super::Report;
use crate::{
    ane::{
        Route,
        driver::{DeviceInfo, Driver, Error},
        hardware,
    },
    cache::cache_directory,
};

/// Raise this when the format or any probe changes. Older reports then count as absent.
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

impl Report {
    /// Stores the report in the user's cache, and tells where.
    pub fn store(&self) -> Result<PathBuf, StoreError> {
        let missing = || StoreError {
            path: "$MILANE_CACHE".into(),
            cause: "not set, and the user has no cache directory".into(),
        };
        let path = path_in(&cache_directory().ok_or_else(missing)?, &self.device);
        match self.write(&path) {
            Ok(()) => Ok(path),
            Err(error) => Err(StoreError {
                path,
                cause: error.to_string(),
            }),
        }
    }

    /// The report that was stored for `device`, if any.
    pub fn stored(device: &DeviceInfo) -> Result<Option<Report>, StoreError> {
        cache_directory().map_or(Ok(None), |cache| Report::read(&path_in(&cache, device)))
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = AtomicWriteFile::open(path)?;
        file.write_all(&serde_json::to_vec_pretty(&Stored {
            version: VERSION,
            report: self,
        })?)?;
        file.commit()
    }

    fn read(path: &Path) -> Result<Option<Report>, StoreError> {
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
}

fn path_in(cache: &Path, device: &DeviceInfo) -> PathBuf {
    let name = content_hash([
        device.architecture.as_bytes(),
        device.build.as_bytes(),
        &[device.simulated.into()],
    ]);
    cache.join("probes").join(format!("{name}.json"))
}

/// Opens this machine's engine by the route that its stored report found to work.
///
/// With no report, only the safe plan may be used. An engine that failed a basic probe is an error.
pub fn open() -> Result<(Arc<dyn Driver>, Option<Report>), Error> {
    let driver =
        hardware(Route::InMemory).or_else(|error| hardware(Route::Client).or(Err(error)))?;
    match Report::stored(driver.device()) {
        Ok(Some(report)) => {
            report.usable()?;
            Ok((hardware(report.route)?, Some(report)))
        }
        Ok(None) => Ok((driver, None)),
        Err(error) => {
            log::warn!("the Neural Engine's probe results are ignored: {error}");
            Ok((driver, None))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ane::{Feature, probe::Probe};

    #[test]
    fn a_report_is_kept_for_one_build_and_one_format_version() {
        let cache = tempfile::tempdir().unwrap();
        let device = |build: &str| DeviceInfo {
            chip: None,
            architecture: "h16g".into(),
            build: build.into(),
            simulated: false,
        };
        let report = Report::gather(device("24G84"), Route::Client, |probe| match probe {
            Probe::Feature(Feature::Tile) => Err("wrong".to_owned().into()),
            _ => Ok(()),
        });
        let path = path_in(cache.path(), &report.device);
        report.write(&path).unwrap();
        assert_eq!(Report::read(&path).unwrap(), Some(report));
        assert_eq!(
            Report::read(&path_in(cache.path(), &device("25A1"))).unwrap(),
            None
        );

        let read = |text| {
            fs::write(&path, text)
                .map(|()| Report::read(&path))
                .unwrap()
        };
        assert_eq!(read(r#"{"version": 0, "report": 1}"#).unwrap(), None);
        assert!(
            read(r#"{"version": 2, "report": 1}"#)
                .unwrap_err()
                .to_string()
                .contains("newer")
        );
        assert!(
            read(r#"{"version": 1, "rep"#)
                .unwrap_err()
                .to_string()
                .contains("damaged")
        );
    }
}
