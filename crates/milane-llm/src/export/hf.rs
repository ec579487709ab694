//! A Hugging Face folder with plain weights.

use std::fs;
use std::path::Path;

use super::defaults::{Thinking, template_with};
use super::{Exported, Job, Storage, file_size};
use crate::chat::ChatOptions;
use crate::config::{Config, GenerationConfig};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::tokenizer::Tokenizer;
use crate::weights::{self, Dtype, Entry, Weights};

pub(super) fn write(job: &mut Job) -> Result<Exported> {
    let Storage::Float(dtype) = job.storage(Dtype::F32)? else {
        return Err(Error::invalid(
            "--format hf holds no quantized weights; use --format gguf",
        ));
    };
    let dir = job.options.out.as_path();
    claim_folder(job, dir)?;
    let parameters = job.config.parameters();
    let entry = |it: &crate::config::Parameter| Entry {
        name: it.to_string(),
        dtype,
        shape: it.shape(job.config),
    };
    let entries: Vec<Entry> = parameters.iter().map(entry).collect();
    let file = dir.join(Weights::FILE);
    weights::write(&file, &entries, &[], |index| job.tensor(parameters[index]))?;

    write_text_side(job, dir, dtype)?;
    Ok(Exported {
        files: vec![dir.to_owned()],
        bytes: file_size(&file)?,
        notes: Vec::new(),
    })
}

/// Everything in a model's folder but its weights.
pub(super) fn write_text_side(job: &Job, dir: &Path, dtype: Dtype) -> Result<()> {
    // What an earlier model left in the folder would be read as part of this one.
    for name in Tokenizer::FILES
        .into_iter()
        .chain([ChatOptions::FILE, Weights::INDEX])
    {
        let path = dir.join(name);
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).at(&path)?;
        }
    }
    let mut generation = job.source.generation.clone();
    if let Some(tokenizer) = &job.tokenizer {
        generation = GenerationConfig {
            eos: job.source.stop_ids(tokenizer)?,
            ..generation
        };
        let template = tokenizer
            .template_source()
            .map(|it| template_with(it, &job.chat, Thinking::Default));
        tokenizer.save_with_template(dir, template.as_deref())?;
    }
    generation.save(dir)?;
    job.config.save(dir, dtype)
}

/// Even `--force` replaces only a plain model, never a run or a folder of other things.
fn claim_folder(job: &Job, dir: &Path) -> Result<()> {
    let refuse = |cause: &str| Err(Error::file(dir, cause));
    if job.source.is_stored_at(dir) {
        return refuse("is the model being exported; choose another --out");
    }
    fs::create_dir_all(dir).at(dir)?;
    if fs::read_dir(dir).at(dir)?.next().is_none() {
        return Ok(());
    }
    let is_model = [Config::FILE, Weights::FILE]
        .iter()
        .any(|it| dir.join(it).exists());
    if !is_model || Folder::is_run(dir) {
        return refuse(
            "holds a run or other files, which are never replaced; choose another --out",
        );
    }
    if !job.options.force {
        return refuse("holds a model; choose another --out, or replace it with --force");
    }
    Ok(())
}
