//! `run.json`: everything about a run that does not change from step to step.

use std::path::{Path, PathBuf};

use milane::AnePlan;
use serde::{Deserialize, Serialize};

use super::defaults::Kind;
use super::folder::RECORD;
use super::schedule::Schedule;
use super::settings::{Conduct, Recipe, Settings};
use crate::error::{Error, Result};
use crate::files;
use crate::hardware::Hardware;
use crate::location::absolute;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    /// Absolute paths.
    pub data: Vec<PathBuf>,
    /// Of the tokens and the tokenizer.
    pub fingerprint: String,
    pub kind: Kind,
    /// With every default filled in.
    pub recipe: Recipe,
    pub conduct: Conduct,
    pub schedule: Schedule,
    /// Into how many micro-batches each batch is split. The order of the sums depends on it.
    pub split: usize,
    /// The forms and the costs that the device's programs were planned with.
    pub plan: AnePlan,
}

impl Record {
    pub const VERSION: u32 = 1;

    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(RECORD);
        let record: Self = files::read_versioned(&path, Self::VERSION)?;
        if !record
            .recipe
            .batch
            .is_some_and(|batch| batch.is_multiple_of(record.split))
        {
            return Err(Error::file(path, "its split does not divide its batch"));
        }
        Ok(record)
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        files::write_json(&dir.join(RECORD), self)
    }

    /// The settings that continue this run as `asked`, or else why it cannot be.
    pub fn resume(&self, asked: &Settings) -> Result<Settings> {
        asked.recipe.anchored()?.check_against(&self.recipe)?;
        let (old, new) = (
            self.schedule.steps(),
            asked.steps.unwrap_or(self.schedule.steps()),
        );
        if new < old {
            return Err(Error::Invalid(format!(
                "--steps is {new}, but the run has {old}, and it can only grow; to end early, use --stop-after {new}"
            )));
        }
        let settings = Settings {
            data: if asked.data.is_empty() {
                &self.data
            } else {
                &asked.data
            }
            .clone(),
            steps: Some(new),
            recipe: self.recipe.clone(),
            conduct: asked.conduct.or(&self.conduct),
            ..asked.clone()
        };
        settings.validate().map(|()| settings)
    }

    /// The plan that makes a resumed run exact, unless it has moved to other hardware.
    pub fn plan_on(&self, hardware: &Hardware) -> Option<AnePlan> {
        let is_same = Hardware {
            threads: hardware.threads,
            ..self.conduct.hardware
        } == *hardware;
        is_same.then(|| self.plan.clone())
    }

    /// Refuses to go on from `earlier` with other tokens.
    pub fn check_data(&self, earlier: &Self) -> Result<()> {
        if self.fingerprint == earlier.fingerprint {
            return Ok(());
        }
        let shown = |it: &Self| format!("{:?} with fingerprint {}", it.data, it.fingerprint);
        Err(Error::Invalid(format!(
            "the data or the tokenizer has changed: the run began on {}, and now has {}; restore it, or start a new run from this one with --model",
            shown(earlier),
            shown(self)
        )))
    }
}

impl Recipe {
    /// The same recipe, meaning the same from any working directory.
    pub(super) fn anchored(&self) -> Result<Self> {
        let anchor = |name: &String| match Path::new(name) {
            path if path.exists() && crate::Config::preset(name).is_none() => absolute(path),
            _ => Ok(name.clone()),
        };
        let anchored = |name: &Option<String>| name.as_ref().map(anchor).transpose();
        Ok(Self {
            model: anchored(&self.model)?,
            adapter: anchored(&self.adapter)?,
            tokenizer: anchored(&self.tokenizer)?,
            ..self.clone()
        })
    }
}
