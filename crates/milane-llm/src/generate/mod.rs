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
mod sampling;
mod stop;
mod stream;

use std::ops::ControlFlow;
use std::time::Instant;
use std::{panic, thread};

pub use chat::Chat;
pub use completion::{Completion, Finish, Request};
use decoder::Decoder;
use sampling::Sampler;
pub use sampling::Sampling;
use stream::TextStream;

use crate::chat::{ChatOptions, ChatTemplate, Message};
use crate::config::GenerationConfig;
use crate::error::{Error, Result};
use crate::loading::{self, Loading};
use crate::model::Values;
use crate::source::Source;
use crate::tokenizer::Tokenizer;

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
    vocab: usize,
    context: usize,
}

impl Generator {
    /// Stages the weights, and meanwhile reads the tokenizer.
    pub fn new(source: &Source, loading: &Loading) -> Result<Self> {
        let config = &source.config;
        let read_text_side = || -> Result<_> {
            let tokenizer = loading::tokenizer(source, loading.tokenizer.as_deref())?;
            let stated = || [&config.eos[..], &source.generation.eos].concat();
            Ok((
                tokenizer
                    .as_ref()
                    .map_or_else(stated, |it| source.stop_ids(it)),
                tokenizer,
            ))
        };
        let stage = || {
            let (context, model, staging) = loading.plan(source)?;
            Decoder::new(&context, &Values::new(&model, source), staging)
        };
        let (decoder, text_side) = thread::scope(|scope| {
            let reader = scope.spawn(read_text_side);
            (
                stage(),
                reader.join().unwrap_or_else(|it| panic::resume_unwind(it)),
            )
        });
        let (decoder, (stop_ids, tokenizer)) = (decoder?, text_side?);
        let boundary = tokenizer.as_ref().and_then(|it| it.bos().or(it.eos()));
        Ok(Self {
            decoder,
            name: source.name.clone(),
            tokenizer,
            generation: source.generation.clone(),
            chat: source.chat.clone(),
            stop_ids,
            first_id: boundary.or(config.bos).unwrap_or(0),
            vocab: config.vocab,
            context: config.context,
        })
    }

    /// Whether the model is meant to be asked rather than continued.
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer
            .as_ref()
            .is_some_and(|it| it.template_source().is_some())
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
        let options = options.clone().or(&self.chat);
        self.tokenizer()?
            .encode(&self.template()?.prompt(&[Message::user(text)], &options)?)
    }

    /// Continues `prompt`. After each token `on_text` gets the new text, which is whole UTF-8 and
    /// may be empty, and can break off.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.check(prompt)?;
        let mut sampler = Sampler::new(&request.sampling, &self.generation)?;
        let mut stream = TextStream::new(self.tokenizer.as_ref(), prompt, &request.stop)?;
        let mut done = Completion {
            cached_tokens: self.decoder.reusable(prompt),
            ..Completion::default()
        };
        let mut ids = prompt.to_vec();
        for index in 0..request.max_tokens.min(self.context - prompt.len()) {
            let began = Instant::now();
            let logits = self.decoder.logits(&ids)?;
            done.logits
                .extend(request.keep_logits.then(|| logits.to_vec()));
            let id = sampler.sample(logits, &ids)?;
            *if index == 0 {
                &mut done.prefill_ms
            } else {
                &mut done.decode_ms
            } += began.elapsed().as_secs_f64() * 1e3;
            done.decode_tokens = index;
            if self.stop_ids.contains(&id) && !request.ignore_eos {
                done.finish_reason = Finish::Stop;
                break;
            }
            ids.push(id);
            if on_text(stream.push(id)).is_break() {
                done.finish_reason = Finish::Cancelled;
                break;
            }
            if stream.has_stopped() {
                done.finish_reason = Finish::Stop;
                break;
            }
        }
        if done.finish_reason != Finish::Cancelled {
            let _ = on_text(stream.finish());
        }
        Ok(Completion {
            text: stream.into_text(),
            ids: ids.split_off(prompt.len()),
            prompt_ids: ids,
            ..done
        })
    }

    fn check(&self, prompt: &[u32]) -> Result<()> {
        let (length, context, vocab) = (prompt.len(), self.context, self.vocab);
        let cause = match prompt.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => format!("the prompt has token {id}, but the model's vocabulary is {vocab}"),
            None if length == 0 => "the prompt has no tokens".to_owned(),
            None if length >= context => format!(
                "the prompt has {length} tokens, which leaves no room in the model's context of {context}"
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
