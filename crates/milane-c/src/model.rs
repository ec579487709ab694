//! Language models.

use std::ffi::{c_char, c_void};
use std::ops::ControlFlow;
use std::path::Path;

use milane::Device;
use milane_llm::chat::ChatOptions;
use milane_llm::generate::{Finish, Generator, Request, Sampling};
use milane_llm::{Loading, Quantization, Source};
use parking_lot::Mutex;
use strum::VariantNames;

use crate::arguments::{list, optional_text, out, setting, text};
use crate::context::MilaneOptions;
use crate::handles::{self, Handle};
use crate::status::{MilaneStatus, Result, c_string, guard, invalid};

/// A language model on a device, with the cache of its last prompt.
pub struct MilaneModel(Mutex<Generator>);

impl Handle for MilaneModel {
    const KIND: &str = "model";
}

/// Which model to load. Each field but the first may be null.
#[repr(C)]
pub struct MilaneModelSource {
    /// A run folder, a model folder, a checkpoint or a Hub id.
    pub model: *const c_char,
    /// A LoRA adapter's folder.
    pub adapter: *const c_char,
    /// A tokenizer's file, folder or Hub id, in place of the model's.
    pub tokenizer: *const c_char,
    /// "int8" or "int4", to hold the matrices in fewer bits.
    pub quantize: *const c_char,
    /// The device that reads prompts, if not the one that decodes. Both must be Apple's.
    pub prefill_device: *const c_char,
}

/// What to generate. Start from milane_request().
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MilaneRequest {
    /// The text to continue, or to answer if the model has a chat template.
    pub prompt: *const c_char,
    /// Continues the prompt as it is, with no chat template.
    pub raw: bool,
    /// The system message, or null for the model's own.
    pub system: *const c_char,
    /// The most tokens to generate; 0 is 2,048, or the length that the model was trained on.
    pub max_tokens: usize,
    /// 0 always takes the likeliest token. Negative follows the model's generation_config.json.
    pub temperature: f64,
    /// How many of the likeliest tokens to keep; 0 keeps all. Negative follows the model.
    pub top_k: i64,
    /// Keeps the likeliest tokens whose probabilities add up to this. Negative follows the model.
    pub top_p: f64,
    /// The seed of sampling. Negative takes a new one each time.
    pub seed: i64,
    /// Generation ends before any of these texts.
    pub stop: *const *const c_char,
    /// How many there are.
    pub stop_count: usize,
}

/// Why generation ended.
pub type MilaneFinish = i32;
/// At an end token or a stop string.
pub const MILANE_STOPPED: MilaneFinish = 0;
/// At `max_tokens`, or at the end of the model's context.
pub const MILANE_LENGTH: MilaneFinish = 1;
/// The callback returned false.
pub const MILANE_CANCELLED: MilaneFinish = 2;

/// What came of a request.
#[repr(C)]
pub struct MilaneCompletion {
    /// Why it ended.
    pub finish: MilaneFinish,
    /// The tokens of the prompt.
    pub prompt_tokens: usize,
    /// The new tokens, without an end token.
    pub tokens: usize,
    /// The time to the first token.
    pub prefill_ms: f64,
    /// The time of the others.
    pub decode_ms: f64,
}

/// Gets each piece of new text, which is whole UTF-8, may be empty, and lasts only during the
/// call. Returns whether to go on.
pub type MilaneOnText =
    Option<unsafe extern "C" fn(text: *const c_char, user: *mut c_void) -> bool>;

/// Loads a model on a device of its own. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_model_load(
    source: *const MilaneModelSource,
    options: *const MilaneOptions,
    model: *mut *mut MilaneModel,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, given) = (out("model", model)?, &list("source", source, 1)?[0]);
        let quantize = setting("quantize", given.quantize, Quantization::VARIANTS)?;
        let hardware = MilaneOptions::at(options)?
            .map(|options| options.hardware())
            .transpose()?
            .unwrap_or_default();
        let tokenizer = optional_text("tokenizer", given.tokenizer)?.map(String::from);
        let source = Source::open(
            text("model", given.model)?,
            optional_text("adapter", given.adapter)?.map(Path::new),
        )?;
        let prefill = setting("prefill_device", given.prefill_device, Device::VARIANTS)?;
        let mut generator = Generator::new(
            &source,
            &Loading {
                hardware,
                tokenizer,
                quantize,
                ..Loading::default()
            },
        )?;
        prefill.map_or(Ok(()), |device| generator.prefill_on(&source, device))?;
        result.write(handles::create(MilaneModel(generator.into()), None)?);
        Ok(())
    })
}

/// A request for `prompt` with every default.
#[unsafe(no_mangle)]
pub extern "C" fn milane_request(prompt: *const c_char) -> MilaneRequest {
    MilaneRequest {
        prompt,
        raw: false,
        system: std::ptr::null(),
        max_tokens: 0,
        temperature: -1.0,
        top_k: -1,
        top_p: -1.0,
        seed: -1,
        stop: std::ptr::null(),
        stop_count: 0,
    }
}

impl MilaneRequest {
    unsafe fn settings(&self) -> Result<Request> {
        // NaN is passed on, and refused there.
        let chosen = |value: f64| Some(value).filter(|value| value.is_nan() || *value >= 0.0);
        let (top_k, seed) = (self.top_k.try_into().ok(), self.seed.try_into().ok());
        let sampling = Sampling {
            temperature: chosen(self.temperature),
            top_k,
            top_p: chosen(self.top_p),
            seed,
            ..Sampling::default()
        };
        // SAFETY: the caller vouches for the strings.
        let stop = unsafe {
            list("stop", self.stop, self.stop_count)?
                .iter()
                .map(|&stop| Ok(text("stop", stop)?.to_owned()))
                .collect::<Result<_>>()?
        };
        Ok(Request {
            max_tokens: Some(self.max_tokens).filter(|&most| most > 0),
            stop,
            sampling,
            ..Request::default()
        })
    }
}

/// Generates text, and passes it to `on_text` with `user`. `completion` may be null. A model serves
/// one request at a time: a second is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_model_generate(
    model: *const MilaneModel,
    request: *const MilaneRequest,
    on_text: MilaneOnText,
    user: *mut c_void,
    completion: *mut MilaneCompletion,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (model, request) = (handles::get(model)?, list("request", request, 1)?[0]);
        let result = (!completion.is_null())
            .then(|| out("completion", completion))
            .transpose()?;
        let on_text = on_text.ok_or_else(|| invalid("`on_text` is null"))?;
        let mut generator = model
            .0
            .try_lock()
            .ok_or_else(|| invalid("the model is already generating"))?;
        let chat = ChatOptions {
            system: optional_text("system", request.system)?.map(String::from),
            think: None,
        };
        let prompt = generator.prompt(text("prompt", request.prompt)?, request.raw, &chat)?;
        let done = generator.generate(&prompt, &request.settings()?, |text| {
            match on_text(c_string(text).as_ptr(), user) {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        })?;
        let finish = match done.finish_reason {
            Finish::Stop => MILANE_STOPPED,
            Finish::Length => MILANE_LENGTH,
            Finish::Cancelled => MILANE_CANCELLED,
        };
        if let Some(result) = result {
            result.write(MilaneCompletion {
                finish,
                prompt_tokens: prompt.len(),
                tokens: done.ids.len(),
                prefill_ms: done.prefill_ms,
                decode_ms: done.decode_ms,
            });
        }
        Ok(())
    })
}

/// Frees a model.
#[unsafe(no_mangle)]
pub extern "C" fn milane_model_free(model: *mut MilaneModel) -> MilaneStatus {
    handles::free(model)
}
