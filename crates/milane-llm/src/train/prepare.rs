//! Turns settings into a run that is ready for its next step. Every refusal comes from here,
//! before anything that exists is changed.

use std::path::{Path, PathBuf};
use std::time::Instant;

use milane::{Context, Device, Format, Options, Precision, Saving};

use super::checkpoint::{self, Checkpoint, Progress};
use super::defaults::{self, Hyper};
use super::events::{self, Event, Start};
use super::folder::{self, RunFolder};
use super::forecast::Forecast;
use super::network::Network;
use super::plan::{Demand, Fit};
use super::record::Record;
use super::run::Run;
use super::schedule::Schedule;
use super::settings::Settings;
use super::subject::Subject;
use super::trainer::Trainer;
use crate::data::Corpus;
use crate::error::{Error, Result};
use crate::hardware::Hardware;
use crate::import::ImportedOptimizer;
use crate::location::absolute;
use crate::model::{Staging, Values};
use crate::source::Source;

impl Run {
    /// Reads the model and the data, checks memory and disk, and takes the run folder.
    pub fn prepare(settings: &Settings) -> Result<Self> {
        settings.validate()?;
        let began = Instant::now();
        let mut run = if settings.resume {
            resume(settings)
        } else {
            begin(settings)
        }?;
        run.start.setup_ms = Some(events::ms_since(began));
        Ok(run)
    }

    /// Plans and compiles the first step of a new run, with no weights and no folder.
    pub fn forecast(settings: &Settings) -> Result<Forecast> {
        settings.validate()?;
        let draft = Draft::new(settings, settings.recipe.tokenizer.as_deref(), None, None)?;
        let Draft {
            context,
            subject,
            hyper,
            staging,
            fit,
            ..
        } = &draft;
        let rows = subject.dataset.step(hyper.seed, 0, hyper.rows());
        Forecast::new(
            draft.start(out_or_default(settings)),
            context,
            &subject.model,
            *staging,
            fit.plan,
            &rows,
        )
    }
}

fn begin(settings: &Settings) -> Result<Run> {
    if let Some(out) = &settings.out {
        RunFolder::check_vacant(out, settings.force)?;
    }
    let draft = Draft::new(settings, settings.recipe.tokenizer.as_deref(), None, None)?;
    draft.check_space(settings, false)?;
    let trainer = draft.trainer(None)?;
    let path = match &settings.out {
        Some(out) => out.clone(),
        None => RunFolder::new_path(&short_name(&draft.subject.source.name))?,
    };
    let mut folder = RunFolder::create(&path, settings.force, &Subject::files())?;
    draft.record.save(&path)?;
    folder.rewind(|_| false)?;
    draft.subject.describe(&path)?;
    Ok(draft.into_run(settings, folder, trainer, false))
}

fn resume(asked: &Settings) -> Result<Run> {
    let path = asked
        .out
        .as_deref()
        .ok_or_else(|| Error::invalid("--resume needs --out, the run's folder"))?;
    let mut folder = RunFolder::reopen(path)?;
    let earlier = Record::read(path)?;
    let settings = earlier.resume(asked)?;
    let checkpoint = Checkpoint::open(path)?;
    // A run that never saved begins again. One that did has its own copy of the tokenizer.
    let recipe = if checkpoint.is_some() {
        &asked.recipe
    } else {
        &settings.recipe
    };
    let draft = Draft::new(
        &settings,
        recipe.tokenizer.as_deref(),
        Some(&earlier),
        checkpoint.as_ref(),
    )?;
    draft.check_space(&settings, checkpoint.is_some())?;
    let trainer = draft.trainer(checkpoint.as_ref())?;
    draft.record.save(path)?;
    let Progress {
        step, validation, ..
    } = draft.progress;
    folder.rewind(|event| match event {
        _ if checkpoint.is_none() => false,
        Event::Validation(it) => validation.is_some_and(|last| it.step <= last.step),
        _ => event.step() <= step,
    })?;
    if checkpoint.is_none() {
        draft.subject.describe(path)?;
    }
    Ok(draft.into_run(&settings, folder, trainer, checkpoint.is_some()))
}

/// A run with everything decided, and nothing on the device or on disk yet.
struct Draft {
    context: Context,
    subject: Subject,
    record: Record,
    hyper: Hyper,
    staging: Staging,
    fit: Fit,
    progress: Progress,
}

impl Draft {
    fn new(
        settings: &Settings,
        tokenizer: Option<&str>,
        earlier: Option<&Record>,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Self> {
        let (hardware, options) = (
            &settings.conduct.hardware,
            settings.conduct.hardware.options(),
        );
        let plan = earlier
            .and_then(|it| it.plan_on(hardware))
            .unwrap_or(options.plan);
        let context = hardware.open_as(Options { plan, ..options }, true)?;
        let corpus = Corpus::read(&settings.data)?;
        let source = open_source(settings, checkpoint)?;
        let mut recipe = settings.recipe.anchored()?;
        recipe.model.get_or_insert(defaults::MODEL.to_owned());
        let split = earlier.map(|it| it.split).or(recipe.batch.map(|_| 1));
        let subject = Subject::new(source, corpus, tokenizer, &mut recipe)?;
        let (model, dataset) = (&subject.model, &subject.dataset);

        let imported = imported(&subject);
        let first = Progress {
            step: imported.map_or(0, |it| it.adam_step),
            ..Progress::default()
        };
        let progress = checkpoint.map_or(first, |it| it.progress);
        recipe.lr = recipe.lr.or(imported.map(|it| it.lr.into()));
        let kind = earlier.map_or(subject.kind(), |it| it.kind);
        let hyper = Hyper::resolve(&mut recipe, kind, &model.config);
        Settings {
            recipe: recipe.clone(),
            ..settings.clone()
        }
        .validate()?;
        let steps = settings
            .steps
            .unwrap_or(first.step + defaults::steps(dataset.rows_per_pass(), hyper.rows()));
        if steps < progress.step.max(first.step + 1) {
            return Err(Error::Invalid(format!(
                "--steps is {steps}, but it counts the {} that this checkpoint has made",
                progress.step
            )));
        }
        let warmup = *recipe
            .warmup
            .get_or_insert(imported.map_or(defaults::warmup(steps), |_| 0));
        if warmup > steps {
            log::warn!(
                "--warmup {warmup} is longer than the run's {steps} steps, so the rate never reaches --lr"
            );
        }
        let schedule = earlier.map_or(
            Schedule::new(hyper.lr, warmup, steps).after(first.step),
            |it| it.schedule.extended(progress.step, steps),
        );

        let values = Values::new(model, &subject.source).for_training(hyper.seed);
        // With weights staged in int8, the forward products and the inputs' gradients are in int8.
        // Weights' gradients multiply no weight, and stay in bf16 (SwitchBack, Wortsman et al., 2023).
        let Options {
            device, precision, ..
        } = *context.options();
        let is_int8 = precision == Precision::Int8 && device == Device::Cpu;
        let staging = Staging::new(&values, precision, is_int8.then_some(Format::Int8))?;
        let fit = Demand {
            context: &context,
            model,
            staging,
            dataset,
            batch: hyper.batch,
        }
        .fit(split, &settings.conduct)?;

        let data = settings
            .data
            .iter()
            .map(|it| absolute(it).map(PathBuf::from))
            .collect::<Result<_>>()?;
        let (fingerprint, conduct) = (dataset.fingerprint(), settings.conduct.clone());
        let record = Record {
            version: Record::VERSION,
            data,
            fingerprint,
            kind,
            recipe,
            conduct,
            schedule,
            split: fit.split,
            plan: context.options().plan.clone(),
        };
        earlier.map_or(Ok(()), |earlier| record.check_data(earlier))?;
        Ok(Self {
            context,
            subject,
            record,
            hyper,
            staging,
            fit,
            progress,
        })
    }

    fn check_space(&self, settings: &Settings, has_saved: bool) -> Result<()> {
        folder::check_space(
            out_or_default(settings),
            checkpoint::space_needed(&self.subject.model, has_saved),
        )
    }

    /// Puts the weights and the moments on the device.
    fn trainer(&self, checkpoint: Option<&Checkpoint>) -> Result<Trainer> {
        let Subject { model, source, .. } = &self.subject;
        let values = Values::new(model, source).for_training(self.hyper.seed);
        let network =
            |values| Network::new(&self.context, &values, self.staging, self.fit.plan, None);
        match (checkpoint, imported(&self.subject)) {
            (Some(saved), _) => {
                saved.check(model)?;
                Trainer::new(
                    network(values.with_trained(&saved.tensors))?,
                    Some(&|slot, order| saved.moment(slot, order)),
                )
            }
            (None, Some(ImportedOptimizer { m, v, .. })) => Trainer::new(
                network(values)?,
                Some(&|slot, order| [m, v][order].get(slot)),
            ),
            (None, None) => Trainer::new(network(values)?, None),
        }
    }

    fn into_run(
        self,
        settings: &Settings,
        folder: RunFolder,
        trainer: Trainer,
        is_saved: bool,
    ) -> Run {
        let programs = Some(folder.path().join(folder::PROGRAMS))
            .filter(|it| self.context.write_programs_to(it));
        let start = Start {
            programs: programs.map(|it| it.to_string_lossy().into_owned().into()),
            ..self.start(folder.path())
        };
        let Self {
            subject,
            record,
            hyper,
            progress,
            ..
        } = self;
        let saved_step = is_saved.then_some(progress.step);
        Run {
            folder,
            subject,
            record,
            hyper,
            trainer,
            progress,
            start,
            saved_step,
            stop_after: settings.stop_after,
        }
    }

    fn start(&self, out: &Path) -> Start {
        let (Subject { model, dataset, .. }, recipe) = (&self.subject, &self.record.recipe);
        let Hyper {
            batch,
            accum,
            lr,
            clip,
            weight_decay,
            seed,
        } = self.hyper;
        Start {
            version: Event::VERSION,
            time: Some(events::now()),
            setup_ms: None,
            step: self.progress.step,
            steps: self.record.schedule.steps(),
            out: out.to_string_lossy().into_owned().into(),
            model: recipe.model.clone().unwrap_or_default(),
            parameters: model.config.parameter_count(),
            trainable: model.trained().map(|slot| model.elements(slot)).sum(),
            lora: recipe.lora,
            data: dataset.summary().to_string(),
            device: Hardware::describe(&self.context),
            precision: self.context.options().precision.to_string(),
            batch: batch / self.fit.split,
            seq: dataset.longest(),
            accum: accum * self.fit.split,
            lr,
            warmup: recipe.warmup.unwrap_or_default(),
            weight_decay,
            clip,
            seed,
            recompute: self.fit.plan.saving == Saving::Nothing,
            memory_bytes: self.fit.bytes,
            programs: None,
        }
    }
}

/// The model that the recipe names or, once the run has saved, the run itself.
fn open_source(settings: &Settings, checkpoint: Option<&Checkpoint>) -> Result<Source> {
    let recipe = &settings.recipe;
    let has_random_base = recipe.scratch && recipe.lora.is_some();
    if let (Some(checkpoint), Some(out)) = (checkpoint, &settings.out) {
        checkpoint.publish(out, recipe.lora.is_some())?;
        if !has_random_base {
            return Source::open(&absolute(out)?, None);
        }
    }
    let model = recipe.model.as_deref().unwrap_or(defaults::MODEL);
    let mut source = Source::open(model, recipe.adapter.as_deref().map(Path::new))?;
    if let Some(out) = &settings.out
        && (source.is_stored_at(out) || source.is_stored_at(&out.join(folder::BEST)))
    {
        return Err(Error::file(
            out,
            "holds the model that the run starts from; choose another --out",
        ));
    }
    if recipe.scratch {
        (source.weights, source.adapter, source.optimizer) = (None, None, None);
    }
    Ok(source)
}

fn out_or_default(settings: &Settings) -> &Path {
    settings.out.as_deref().unwrap_or(Path::new("runs"))
}

/// Another trainer's moments, if they belong to the weights being trained.
fn imported(subject: &Subject) -> Option<&ImportedOptimizer> {
    subject
        .source
        .optimizer
        .as_ref()
        .filter(|_| subject.model.lora.is_none())
}

/// A model's name as the start of a folder's.
fn short_name(model: &str) -> String {
    let last = model
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let name = last
        .trim_end_matches(".json")
        .trim_end_matches(".bin")
        .trim_start_matches(['.', '-']);
    name.chars()
        .filter(|it| it.is_alphanumeric() || "-_.".contains(*it))
        .take(64)
        .collect()
}
