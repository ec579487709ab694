//! A model's chat template.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::Serde;

use super::jinja::{Clock, Jinja};
use super::{ChatOptions, Conversation, Message, watchdog};
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// Turns conversations into the same text as transformers' `apply_chat_template`.
#[derive(Clone)]
pub struct ChatTemplate {
    jinja: Arc<Jinja>,
    pub(super) tokenizer: Tokenizer,
    /// The text that closes an answer, such as `<|im_end|>`.
    pub(super) end_of_turn: Option<String>,
    /// The text that closes one when other turns follow, which is most often the same.
    pub(super) end_of_earlier_turn: Option<String>,
}

/// What stays the same while parts of one conversation are rendered.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub tools: Option<&'a [serde_json::Value]>,
    pub think: Option<bool>,
    pub clock: Clock,
}

impl ChatTemplate {
    pub(crate) const MAX_BYTES: usize = 128 << 10;

    /// Compiles a template for the tokenizer whose special tokens it prints.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if source.len() > Self::MAX_BYTES {
            return Err(Error::Invalid(format!(
                "the chat template has over {} bytes",
                Self::MAX_BYTES
            )));
        }
        let (source, tokenizer) = (source.to_owned(), tokenizer.clone());
        watchdog::run(move || {
            let jinja = Arc::new(Jinja::compile(&source).map_err(template_error)?);
            let mut template = Self {
                jinja,
                tokenizer,
                end_of_turn: None,
                end_of_earlier_turn: None,
            };
            template.end_of_turn = template.find_end_of_turn(0);
            template.end_of_earlier_turn = template.find_end_of_turn(2);
            Ok(template)
        })
    }

    /// The text that asks the model for the next answer. Encode it with [`Tokenizer::encode`].
    pub fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let messages = messages.to_vec();
        self.render(
            &Conversation {
                messages,
                tools: None,
            },
            options,
            true,
        )
    }

    /// The text of a conversation, followed by the start of an answer if `ask` is set.
    pub fn render(
        &self,
        conversation: &Conversation,
        options: &ChatOptions,
        ask: bool,
    ) -> Result<String> {
        let text = move |it: &Self, messages: &[Message], setting: Setting| {
            it.text(messages, setting, ask)
        };
        self.watched(conversation, options, Clock::Now, text)
    }

    /// Does `work` on a conversation under the watchdog.
    pub(super) fn watched<T: Send + 'static>(
        &self,
        conversation: &Conversation,
        options: &ChatOptions,
        clock: Clock,
        work: impl FnOnce(&Self, &[Message], Setting) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let messages = options.with_system(&conversation.messages);
        let (template, tools, think) = (self.clone(), conversation.tools.clone(), options.think);
        watchdog::run(move || {
            let tools = tools.as_deref();
            work(
                &template,
                &messages,
                Setting {
                    tools,
                    think,
                    clock,
                },
            )
        })
    }

    /// The token that closes an answer.
    pub fn end_of_turn(&self) -> Option<u32> {
        let ids = self.tokenizer.encode(self.end_of_turn.as_ref()?).ok()?;
        ids.last()
            .copied()
            .filter(|&id| self.tokenizer.is_special(id))
    }

    /// Renders on the caller's thread, so only under the watchdog.
    pub(super) fn text(&self, messages: &[Message], setting: Setting, ask: bool) -> Result<String> {
        let mut variables = vec![
            ("messages", Value::from(Serde(messages))),
            ("tools", Value::from(Serde(setting.tools))),
            ("documents", Value::from(())),
            ("add_generation_prompt", ask.into()),
            ("strftime_now", setting.clock.strftime_now()),
        ];
        variables.extend(setting.think.map(|it| ("enable_thinking", it.into())));
        variables.extend(
            self.tokenizer
                .named_tokens()
                .map(|(role, token)| (role, token.into())),
        );
        self.jinja
            .render(Value::from_pairs(variables))
            .map_err(template_error)
    }

    /// What follows a sample answer that has `later` turns after it, up to the first special
    /// token. Some templates go on, with the end of the text or the start of another turn.
    fn find_end_of_turn(&self, later: usize) -> Option<String> {
        const ANSWER: &str = "\u{e000}";
        let (question, other) = (Message::user("?"), Message::assistant("!"));
        let sample = [
            question.clone(),
            Message::assistant(ANSWER),
            question,
            other,
        ];
        let setting = Setting {
            tools: None,
            think: None,
            clock: Clock::Fixed,
        };
        let text = self.text(&sample[..2 + later], setting, false).ok()?;
        let tail = text.rsplit_once(ANSWER)?.1.trim();
        let ends = self
            .tokenizer
            .special_tokens()
            .filter_map(|(_, it)| Some(tail.find(it)? + it.len()));
        let end = &tail[..ends.min().unwrap_or(tail.len())];
        (!end.is_empty()).then(|| end.to_owned())
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ChatTemplate ending turns with {:?}", self.end_of_turn)
    }
}

fn template_error(error: minijinja::Error) -> Error {
    let place = error
        .line()
        .map_or(String::new(), |it| format!(" at its line {it}"));
    let cause = error
        .detail()
        .map_or_else(|| error.kind().to_string(), str::to_owned);
    let cause: String = cause
        .chars()
        .filter(|it| !it.is_control())
        .take(300)
        .collect();
    Error::Invalid(format!("the chat template failed{place}: {cause}"))
}
