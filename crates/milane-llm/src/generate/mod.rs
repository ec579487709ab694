//! Generation, with the blocks and the devices that training uses.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use milane_llm::generate::{Generator, Request};
//! use milane_llm::{Loading, Source};
//!
//! let mut generator = Generator::new(&Source::open("runs/bard", None)?, &Loading::default())?;
//! let prompt = generator.beginning("ROMEO:")?;
//! generator.generate(&prompt, &Request::default(), |text| {
//!     print!("{text}");
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), milane_llm::Error>(())
//! ```

mod chat;
mod completion;
mod decoder;
pub(crate) mod graphs;
mod runner;
mod sampling;
mod stop;
mod stream;

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;
use std::{panic, thread};

use milane::{Context, Device, Options};

pub use chat::Chat;
pub use completion::{Completion, DeviceUse, Finish, Limit, Request};
use decoder::Decoder;
pub(crate) use runner::Runner;
use sampling::Sampler;
pub use sampling::Sampling;
use stream::TextStream;

use crate::chat::{ChatOptions, ChatTemplate, Message};
use crate::config::{Config, GenerationConfig};
use crate::error::{Error, Result};
use crate::hardware;
use crate::loading::{self, Loading};
use crate::model::Values;
use crate::source::Source;
use crate::text::TextReader;
use crate::tokenizer::Tokenizer;

/// The most tokens that are generated unless the user asks for more.
const USUAL_TOKENS: usize = 2048;
const MAX_PROMPT_BYTES: u64 = 64 << 20;

/// Reads a prompt as a text file is read: in UTF-8 or UTF-16, with any line ends.
pub fn read_prompt(reader: impl Read) -> Result<String> {
    TextReader::new(Path::new("the prompt"), reader).all(MAX_PROMPT_BYTES)
}

/// A model on a device, ready to continue prompts. A prompt that begins as the last one did costs
/// only its new tokens.
pub struct Generator {
    decoder: Decoder,
    name: String,
    /// A model trained on token files may have none; it then takes ids and writes numbers.
    tokenizer: Option<Tokenizer>,
    generation: GenerationConfig,
    chat: ChatOptions,
    stop_ids: Vec<u32>,
    /// What an empty prompt becomes.
    first_id: u32,
}

impl Generator {
    /// Stages the weights, and meanwhile reads the tokenizer.
    pub fn new(source: &Source, loading: &Loading) -> Result<Self> {
        let stage = || {
            let (context, model, staging) = loading.plan(source)?;
            let sample = loading.sample(source, &context)?;
            Runner::new(
                &context,
                &Values::new(&model, source),
                staging,
                sample.as_deref(),
            )
        };
        let read_tokenizer = || loading::tokenizer(source, loading.tokenizer.as_deref());
        let (runner, tokenizer) = thread::scope(|scope| {
            let reader = scope.spawn(read_tokenizer);
            let warm_up =
                |mut runner: Runner| runner.warm_up(!reader.is_finished()).map(|()| runner);
            (
                stage().and_then(warm_up),
                reader.join().unwrap_or_else(|it| panic::resume_unwind(it)),
            )
        });
        Self::over(runner?, source, tokenizer?)
    }

    pub(crate) fn over(
        runner: Runner,
        source: &Source,
        tokenizer: Option<Tokenizer>,
    ) -> Result<Self> {
        let config = runner.config();
        let stated = || Ok([&config.eos[..], &source.generation.eos].concat());
        let boundary = tokenizer.as_ref().and_then(|it| it.bos().or(it.eos()));
        Ok(Self {
            name: source.name.clone(),
            generation: source.generation.clone(),
            chat: source.chat.clone(),
            stop_ids: tokenizer
                .as_ref()
                .map_or_else(stated, |it| source.stop_ids(it))?,
            first_id: boundary.or(config.bos).unwrap_or(0),
            tokenizer,
            decoder: Decoder::new(runner),
        })
    }

    /// Reads prompts on `device` from now on, and decodes where it does now. Each must be Core ML
    /// or the Neural Engine, real or simulated: they share the cache's memory, with no copy.
    /// `source` is the one that the generator was made from.
    pub fn prefill_on(&mut self, source: &Source, device: Device) -> Result<()> {
        let (runner, own) = (self.decoder.runner(), self.context().options());
        if [device, own.device]
            .iter()
            .any(|it| matches!(it, Device::Auto | Device::Cpu))
        {
            let own = own.device;
            return Err(Error::Invalid(format!(
                "only Core ML and the Neural Engine can share a cache, not {device} and {own}; try --prefill-device coreml --device ane"
            )));
        }
        let context = Context::new(Options {
            device,
            ..own.clone()
        })?;
        self.decoder.prefill_with(runner.beside(&context, source)?);
        Ok(())
    }

    /// The device that it runs on.
    pub fn context(&self) -> &Context {
        self.decoder.runner().context()
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        self.decoder.runner().config()
    }

    /// Whether the model is meant to be asked rather than continued.
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer
            .as_ref()
            .is_some_and(|it| it.template_source().is_some())
    }

    /// The tokens of a prompt as `milane generate` reads it: a [question](Self::question) if the
    /// model has a chat template or an option is set, unless it is `raw`, and otherwise a
    /// [beginning](Self::beginning).
    pub fn prompt(&self, text: &str, raw: bool, options: &ChatOptions) -> Result<Vec<u32>> {
        let has_options = *options != ChatOptions::default();
        match raw {
            true if has_options => Err(Error::invalid(
                "a raw prompt has no template, so it takes no system message and no thinking switch",
            )),
            false if has_options || self.has_chat_template() => self.question(text, options),
            _ => self.beginning(text),
        }
    }

    /// The tokens of a text to continue. An empty text is the token that begins a document.
    pub fn beginning(&self, text: &str) -> Result<Vec<u32>> {
        let ids = if text.is_empty() {
            Vec::new()
        } else {
            self.tokenizer()?.encode_prompt(text)?
        };
        Ok(if ids.is_empty() {
            vec![self.first_id]
        } else {
            ids
        })
    }

    /// The tokens of a user's message in the model's chat template. Options left open are those
    /// that the model was trained with.
    pub fn question(&self, text: &str, options: &ChatOptions) -> Result<Vec<u32>> {
        self.conversation(&[Message::user(text)], options)
    }

    /// [`Self::question`] for any number of turns.
    pub fn conversation(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let options = options.clone().or(&self.chat);
        self.tokenizer()?
            .encode(&self.template()?.prompt(messages, &options)?)
    }

    /// Continues `prompt`. After each token, and each chunk of a long prompt, `on_text` gets the new
    /// text, which is whole UTF-8 and may be empty, and can break off.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.check(prompt)?;
        let limit = self.limit(prompt.len(), request.max_tokens);
        let mut sampler = Sampler::new(&request.sampling, &self.generation)?;
        let mut stream = TextStream::new(self.tokenizer.as_ref(), prompt, &request.stop)?;
        let mut done = Completion {
            cached_tokens: self.decoder.reusable(prompt),
            ..Completion::default()
        };
        let mut ids = prompt.to_vec();
        let mut finish_reason = loop {
            let (made, began) = (ids.len() - prompt.len(), Instant::now());
            if made >= limit.tokens(prompt.len()) {
                break Finish::Length;
            }
            let before = self.context().counters();
            let id = self.decoder.advance(&ids)?.map(|logits| {
                done.logits
                    .extend(request.keep_logits.then(|| logits.to_vec()));
                sampler.sample(logits, &ids)
            });
            done.count_time(made, began.elapsed());
            done.token_counts = hardware::counts_since(self.context(), before).filter(|_| made > 0);
            let text = match id.transpose()? {
                Some(id) if self.stop_ids.contains(&id) && !request.ignore_eos => {
                    break Finish::Stop;
                }
                Some(id) => {
                    ids.push(id);
                    stream.push(id)
                }
                None => "",
            };
            if on_text(text).is_break() {
                break Finish::Cancelled;
            }
            if stream.has_stopped() {
                break Finish::Stop;
            }
        };
        if finish_reason != Finish::Cancelled {
            let _ = on_text(stream.finish());
            if stream.has_stopped() {
                finish_reason = Finish::Stop;
            }
        }
        Ok(Completion {
            text: stream.into_text(),
            ids: ids.split_off(prompt.len()),
            prompt_ids: ids,
            finish_reason,
            devices: self
                .decoder
                .runners()
                .filter_map(|it| DeviceUse::of(it.context()))
                .collect(),
            limit: (finish_reason == Finish::Length).then_some(limit),
            ..done
        })
    }

    /// How many tokens follow a prompt of this length, at most, unless a request says.
    pub(crate) fn usual_tokens(&self, prompt: usize) -> usize {
        self.limit(prompt, None).tokens(prompt)
    }

    /// The first limit that the text after a prompt of this length meets.
    fn limit(&self, prompt: usize, asked: Option<usize>) -> Limit {
        let usual = self
            .generation
            .max_length
            .filter(|&it| asked.is_none() && it > prompt);
        let others = [Limit::Context(self.config().context)]
            .into_iter()
            .chain(usual.map(Limit::UsualLength));
        others.fold(Limit::MaxTokens(asked.unwrap_or(USUAL_TOKENS)), |a, b| {
            std::cmp::min_by_key(a, b, |it| it.tokens(prompt))
        })
    }

    fn check(&self, prompt: &[u32]) -> Result<()> {
        let (length, &Config { context, vocab, .. }) = (prompt.len(), self.config());
        let cause = match prompt.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => format!("the prompt has token {id}, but the model's vocabulary is {vocab}"),
            None if length == 0 => "the prompt has no tokens".to_owned(),
            None if length >= context => format!(
                "the prompt has {length} tokens, which leaves no room in the model's context of {context}; shorten it"
            ),
            None => return Ok(()),
        };
        Err(Error::Invalid(cause))
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .as_ref()
            .ok_or_else(|| loading::no_tokenizer(&self.name))
    }

    fn template(&self) -> Result<ChatTemplate> {
        let advice = "`milane generate` with no --system or --think continues plain text";
        self.tokenizer()?
            .chat_template()?
            .ok_or_else(|| Error::Invalid(format!("{} has no chat template; {advice}", self.name)))
    }
}
