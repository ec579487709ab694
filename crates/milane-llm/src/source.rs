//! A `MODEL` argument, resolved to its configuration, weights, adapter and tokenizer.

use std::path::{Path, PathBuf};

use crate::adapter::{Adapter, Base};
use crate::chat::ChatOptions;
use crate::config::{Config, GenerationConfig};
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::hub::{ModelId, Wanted};
use crate::import::{self, ImportedOptimizer};
use crate::location::{Location, absolute, hub_id};
use crate::tokenizer::Tokenizer;
use crate::weights::Weights;

/// A model as it lies on disk. Opening maps its files and checks their shapes, but reads no weights.
#[derive(Debug)]
pub struct Source {
    /// The preset, Hub id or absolute path of the model; with an adapter, of its base.
    pub name: String,
    /// Its shape.
    pub config: Config,
    /// How it is meant to be sampled.
    pub generation: GenerationConfig,
    /// Its weights; a preset and a bare `config.json` have none.
    pub weights: Option<Weights>,
    /// The adapter that goes on top of them.
    pub(crate) adapter: Option<Adapter>,
    /// The chat options that it was trained with.
    pub chat: ChatOptions,
    /// The optimizer's state, if it is a maderix/ANE checkpoint.
    pub optimizer: Option<ImportedOptimizer>,
    commit: Option<String>,
    /// The folders that it was read from, the adapter's first.
    folders: Vec<Folder>,
    /// The llama2.c or maderix/ANE file that it is.
    checkpoint: Option<PathBuf>,
}

impl Source {
    /// Opens a preset, a `config.json`, a model or run folder, a Hub id, or a llama2.c or
    /// maderix/ANE checkpoint. An adapter's folder brings its base with it; `adapter` names one to
    /// put on a model. A Hub model is downloaded unless it is in the cache.
    pub fn open(model: &str, adapter: Option<&Path>) -> Result<Self> {
        let mut source = match Config::preset(model) {
            Some(config) => Self::new(model.to_owned(), config),
            None => match Location::resolve(model, Wanted::Model)? {
                Location::Folder { folder, commit, .. } if is_adapter(&folder)? => {
                    Self::with_base(folder, commit.is_some())?
                }
                location => Self::at(location)?,
            },
        };
        if let Some(adapter) = adapter {
            if source.adapter.is_some() {
                return Err(Error::file(
                    model,
                    "is an adapter itself; merge it with `export --format hf` to put another on it",
                ));
            }
            let Location::Folder { folder, .. } =
                Location::resolve(&adapter.to_string_lossy(), Wanted::Model)?
            else {
                return Err(Error::file(
                    adapter,
                    format!("is a file; pass the folder that holds {}", Adapter::CONFIG),
                ));
            };
            source.adapt(folder)?;
        }
        Ok(source)
    }

    fn new(name: String, config: Config) -> Self {
        Self {
            name,
            config,
            generation: GenerationConfig::default(),
            weights: None,
            adapter: None,
            chat: ChatOptions::default(),
            optimizer: None,
            commit: None,
            folders: Vec::new(),
            checkpoint: None,
        }
    }

    fn at(location: Location) -> Result<Self> {
        match location {
            Location::File(path) => Self::from_file(&path),
            Location::Folder {
                folder,
                name,
                commit,
            } => {
                let config = Config::read(&folder.require(Config::FILE)?)?;
                require_saved(&folder, Weights::FILE)?;
                let weights = Some(Weights::open_folder(folder.path())?.for_model(&config)?);
                let mut source = Self {
                    weights,
                    commit,
                    ..Self::new(name, config)
                };
                source.add_folder(folder)?;
                Ok(source)
            }
        }
    }

    fn from_file(path: &Path) -> Result<Self> {
        let name = absolute(path)?;
        match path.extension().and_then(|it| it.to_str()) {
            Some("json") => Ok(Self::new(name, Config::read(path)?)),
            Some("safetensors") => Err(Error::file(
                path,
                "holds only weights; pass the folder that it is in",
            )),
            _ => {
                let import::Imported {
                    config,
                    weights,
                    optimizer,
                } = import::read(path)?;
                let checkpoint = Some(path.to_owned());
                Ok(Self {
                    weights: Some(weights),
                    optimizer,
                    checkpoint,
                    ..Self::new(name, config)
                })
            }
        }
    }

    /// Opens an adapter on the base that it names.
    fn with_base(folder: Folder, from_hub: bool) -> Result<Self> {
        let mut source = Self::open_base(&Base::recorded(&folder)?, from_hub).map_err(|cause| {
            let advice = "name the base with --model and this folder with --adapter";
            Error::file(
                folder.path(),
                format!("cannot open this adapter's base model ({cause}); {advice}"),
            )
        })?;
        source.adapt(folder)?;
        Ok(source)
    }

    /// A stranger's adapter must not reach the user's own models. So a path is followed only from
    /// an adapter that knows the weights there, as one does that was trained on them.
    fn open_base(base: &Base, from_hub: bool) -> Result<Self> {
        let name = base.name.as_str();
        if name.is_empty() || name.contains(char::is_control) {
            return Err(Error::invalid("it names none"));
        }
        let id = match &base.revision {
            Some(revision) => ModelId::parse(&format!("{name}@{revision}")),
            None if from_hub => ModelId::parse(name),
            None => hub_id(name),
        };
        if let Some(id) = id {
            return Self::at(Location::on_hub(&id, Wanted::Model)?);
        }
        if from_hub || base.fingerprint.is_none() {
            let cause = "is not a Hub id, and only a run's own adapter is followed to a path";
            return Err(Error::Invalid(format!("{name:?} {cause}")));
        }
        // What is there instead is none of the adapter's business, so the cause is not told.
        let source = Location::resolve(name, Wanted::Model).and_then(Self::at);
        let same = source
            .ok()
            .filter(|it| it.base().fingerprint == base.fingerprint);
        same.ok_or_else(|| {
            Error::Invalid(format!(
                "the weights that it was trained on are not at {name:?}"
            ))
        })
    }

    fn adapt(&mut self, folder: Folder) -> Result<()> {
        if is_adapter(&folder)? {
            require_saved(&folder, Adapter::WEIGHTS)?;
        }
        self.require_weights()?;
        self.adapter = Some(Adapter::open(&folder, &self.config, &self.base())?);
        self.add_folder(folder)
    }

    fn add_folder(&mut self, folder: Folder) -> Result<()> {
        if let Some(path) = folder.find(GenerationConfig::FILE)? {
            self.generation = GenerationConfig::read(&path)?;
        }
        if let Some(chat) = ChatOptions::recorded(&folder)? {
            self.chat = chat;
        }
        self.folders.insert(0, folder);
        Ok(())
    }

    /// Its weights, or an error that names the trained model probably meant.
    pub fn require_weights(&self) -> Result<&Weights> {
        self.weights.as_ref().ok_or_else(|| {
            let meant = match self.name.as_str() {
                "qwen3-0.6b" => "Qwen/Qwen3-0.6B",
                "stories15m" => "stories15M.bin from karpathy/tinyllamas",
                "stories110m" => "stories110M.bin from karpathy/tinyllamas",
                "tiny" => "a run folder, or a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct",
                _ => "the folder that it is in",
            };
            let name = &self.name;
            Error::Invalid(format!("{name} is only a shape, with random weights; did you mean {meant}? (--scratch allows random weights)"))
        })
    }

    /// Its tokenizer, if it comes with one.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        if let Some(checkpoint) = &self.checkpoint {
            return Tokenizer::beside_checkpoint(checkpoint);
        }
        self.folders
            .iter()
            .find_map(|it| Tokenizer::from_folder(it).transpose())
            .transpose()
    }

    /// Every token that any of its files says ends generation.
    pub fn stop_ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        // A template that does not compile is reported where it is used.
        let end_of_turn = match tokenizer.chat_template() {
            Err(error @ Error::Runaway(_)) => return Err(error),
            template => template.ok().flatten().and_then(|it| it.end_of_turn()),
        };
        let stated = self.config.eos.iter().chain(&self.generation.eos).copied();
        let mut ids: Vec<u32> = stated.chain(tokenizer.eos()).chain(end_of_turn).collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// What identifies it, without its adapter.
    pub(crate) fn base(&self) -> Base {
        let fingerprint = self.weights.as_ref().map(Weights::fingerprint);
        Base {
            name: self.name.clone(),
            revision: self.commit.clone(),
            fingerprint,
        }
    }

    /// Whether writing to `path` would change the model: it is one of its folders or files.
    pub(crate) fn is_stored_at(&self, path: &Path) -> bool {
        let Ok(real) = path.canonicalize() else {
            return false;
        };
        let is = |other: &Path| other.canonicalize().is_ok_and(|it| it == real);
        let is_part = path
            .extension()
            .is_some_and(|it| it == "json" || it == "safetensors" || it == "jinja");
        let holds =
            |folder: &Path| is_part && path.file_name().is_some_and(|name| is(&folder.join(name)));
        self.folders
            .iter()
            .any(|it| is(it.path()) || holds(it.path()))
            || self.checkpoint.as_deref().is_some_and(is)
    }
}

/// Refuses a run that has not written its `weights` yet.
fn require_saved(folder: &Folder, weights: &str) -> Result<()> {
    if folder.find(weights)?.is_some() || folder.find(crate::train::RECORD)?.is_none() {
        return Ok(());
    }
    let cause = "is a run with no saved weights; wait for its first checkpoint, or continue it with `milane train --resume`";
    Err(Error::file(folder.path(), cause))
}

fn is_adapter(folder: &Folder) -> Result<bool> {
    Ok(folder.find(Adapter::CONFIG)?.is_some())
}
