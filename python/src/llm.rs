//! Training, generation, evaluation and export, behind the functions of `milane/_llm.py`.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use milane::AnePlan;
use milane_llm::chat::{ChatOptions, Message};
use milane_llm::eval::EvalOptions;
use milane_llm::export::{ExportOptions, Storage};
use milane_llm::generate::Request;
use milane_llm::train::{Run, Settings};
use milane_llm::{Loading, Source};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Deserialize;
use serde_json::{Map, Value};
use strum::VariantNames;

use crate::errors::{Result, forward_logs, invalid};
use crate::json::{self, field, finish, take};

type Given = Map<String, Value>;

/// Downloading and tokenizing cannot be cut short, so they get a thread that Ctrl-C leaves behind.
fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> milane_llm::Result<T> + Send + 'static,
) -> Result<T> {
    forward_logs();
    let (sender, receiver) = channel();
    std::thread::spawn(move || _ = sender.send(work()));
    py.detach(move || {
        loop {
            match receiver.recv_timeout(Duration::from_millis(50)) {
                Ok(result) => return Ok(result?),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(RecvTimeoutError::Disconnected) => panic!("the loading thread panicked"),
            }
        }
    })
}

/// Runs `work` without the GIL. The function that it is given calls into Python, and breaks off
/// once that raises or Ctrl-C comes; the exception is raised when `work` has wound down.
fn with_callbacks<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(
        &mut dyn FnMut(&dyn Fn(Python<'_>) -> Result<()>) -> ControlFlow<()>,
    ) -> milane_llm::Result<T>
    + Send,
) -> Result<T> {
    let mut raised = None;
    let result = py.detach(|| {
        work(&mut |callback| {
            if raised.is_none() {
                raised = Python::attach(|py| {
                    py.check_signals()
                        .map_err(Into::into)
                        .and_then(|()| callback(py))
                })
                .err();
            }
            if raised.is_some() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })
    });
    raised.map_or_else(|| Ok(result?), Err)
}

/// A variant of `T`, by name.
fn choice<T: FromStr + VariantNames>(given: &mut Given, name: &str) -> Result<Option<T>> {
    let pick = |text: String| {
        let known = T::VARIANTS;
        text.parse().map_err(|_| {
            invalid(format_args!(
                "{name} must be one of {known:?}, not {text:?}"
            ))
        })
    };
    field(given, name)?.map(pick).transpose()
}

fn or_default<T: serde::de::DeserializeOwned + Default>(
    given: &mut Given,
    name: &str,
) -> Result<T> {
    Ok(field(given, name)?.unwrap_or_default())
}

/// The options of a language model, with `plan` as the library spells it.
fn llm_options(options: &Bound<'_, PyDict>) -> Result<Given> {
    let mut given = json::object(options)?;
    if let Some(plan) = field::<AnePlan>(&mut given, "plan")? {
        given.insert("safe_plan".into(), (plan == AnePlan::Safe).into());
    }
    Ok(given)
}

fn source(py: Python<'_>, model: String, adapter: Option<PathBuf>) -> Result<Source> {
    interruptibly(py, move || Source::open(&model, adapter.as_deref()))
}

/// Takes the last options, so that a mistake among them shows before any download.
fn model(py: Python<'_>, mut given: Given) -> Result<(Source, Loading)> {
    let loading = Loading {
        hardware: take(&mut given)?,
        calibration: field(&mut given, "calibration")?,
        tokenizer: field(&mut given, "tokenizer")?,
        quantize: choice(&mut given, "quantize")?,
        scratch: or_default(&mut given, "scratch")?,
    };
    let (model, adapter) = (
        or_default(&mut given, "model")?,
        field(&mut given, "adapter")?,
    );
    finish(given)?;
    Ok((source(py, model, adapter)?, loading))
}

#[pyfunction]
pub fn train<'py>(options: &Bound<'py, PyDict>, on_event: Py<PyAny>) -> Result<Bound<'py, PyAny>> {
    let (py, mut given) = (options.py(), llm_options(options)?);
    let settings = Settings {
        data: or_default(&mut given, "data")?,
        out: field(&mut given, "out")?,
        steps: field(&mut given, "steps")?,
        resume: or_default(&mut given, "resume")?,
        force: or_default(&mut given, "force")?,
        stop_after: field(&mut given, "stop_after")?,
        recipe: take(&mut given)?,
        conduct: take(&mut given)?,
    };
    finish(given)?;
    let (run, stop) = (
        interruptibly(py, move || Run::prepare(&settings))?,
        AtomicBool::new(false),
    );
    let summary = with_callbacks(py, |call| {
        run.train(&stop, |event| {
            let flow = call(&|py| {
                Ok(on_event
                    .call1(py, (json::to_python(py, event)?,))
                    .map(drop)?)
            });
            stop.store(flow.is_break(), Ordering::Relaxed);
        })
    });
    json::report(py, summary?)
}

#[pyfunction]
pub fn evaluate<'py>(options: &Bound<'py, PyDict>) -> Result<Bound<'py, PyAny>> {
    let (py, mut given) = (options.py(), llm_options(options)?);
    let options = EvalOptions {
        data: or_default(&mut given, "data")?,
        seq: field(&mut given, "seq")?,
        chat: take(&mut given)?,
    };
    let (source, loading) = model(py, given)?;
    let score = with_callbacks(py, |call| {
        milane_llm::eval::evaluate(&source, &loading, &options, |_, _| call(&|_| Ok(())))
    });
    json::report(py, score?)
}

#[pyfunction]
pub fn export<'py>(options: &Bound<'py, PyDict>) -> Result<Bound<'py, PyAny>> {
    let (py, mut given) = (options.py(), llm_options(options)?);
    let storage = Storage::chosen(
        choice(&mut given, "quantize")?,
        choice(&mut given, "dtype")?,
    )?;
    let options = ExportOptions {
        context: field(&mut given, "context")?,
        format: choice(&mut given, "format")?.unwrap_or_default(),
        out: or_default(&mut given, "out")?,
        storage,
        tokenizer: field(&mut given, "tokenizer")?,
        chat: take(&mut given)?,
        scratch: or_default(&mut given, "scratch")?,
        force: or_default(&mut given, "force")?,
    };
    let (model, adapter) = (
        or_default(&mut given, "model")?,
        field(&mut given, "adapter")?,
    );
    finish(given)?;
    let source = source(py, model, adapter)?;
    json::report(
        py,
        py.detach(|| milane_llm::export::export(&source, &options, |_, _| {}))?,
    )
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected text, a list of messages, or a list of token ids"
)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Messages(Vec<Message>),
}

/// A loaded model; `milane.Generator` wraps it.
#[pyclass(frozen, module = "milane._native")]
pub struct Generator(Mutex<milane_llm::generate::Generator>);

#[pymethods]
impl Generator {
    #[new]
    fn new(options: &Bound<'_, PyDict>) -> Result<Self> {
        let mut given = llm_options(options)?;
        let prefill_device = field(&mut given, "prefill_device")?;
        let (source, loading) = model(options.py(), given)?;
        let generator = interruptibly(options.py(), move || {
            let mut generator = milane_llm::generate::Generator::new(&source, &loading)?;
            if let Some(device) = prefill_device {
                generator.prefill_on(&source, device)?;
            }
            Ok(generator)
        })?;
        Ok(Self(Mutex::new(generator)))
    }

    fn generate<'py>(
        &self,
        options: &Bound<'py, PyDict>,
        on_text: Py<PyAny>,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, mut given) = (options.py(), llm_options(options)?);
        let (prompt, raw) = (field(&mut given, "prompt")?, or_default(&mut given, "raw")?);
        let chat: ChatOptions = take(&mut given)?;
        let request = Request {
            max_tokens: field(&mut given, "max_tokens")?,
            stop: or_default(&mut given, "stop")?,
            ignore_eos: or_default(&mut given, "ignore_eos")?,
            sampling: take(&mut given)?,
            ..Request::default()
        };
        finish(given)?;
        let completion = with_callbacks(py, |call| {
            let mut generator = self.0.try_lock().map_err(|cause| {
                milane_llm::Error::Invalid(match cause {
                    TryLockError::WouldBlock => {
                        "this generator is busy: finish or close its stream, or load another".into()
                    }
                    TryLockError::Poisoned(cause) => cause.to_string(),
                })
            })?;
            let ids = match prompt.unwrap_or(Prompt::Text(String::new())) {
                Prompt::Text(text) => generator.prompt(&text, raw, &chat)?,
                Prompt::Messages(messages) => generator.conversation(&messages, &chat)?,
                Prompt::Ids(ids) => ids,
            };
            generator.generate(&ids, &request, |text| {
                call(&|py| {
                    Ok(if text.is_empty() {
                        Ok(())
                    } else {
                        on_text.call1(py, (text,)).map(drop)
                    }?)
                })
            })
        })?;
        json::report_as(py, &completion, &completion.text)
    }
}
