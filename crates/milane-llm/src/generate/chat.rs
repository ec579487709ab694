//! A conversation that keeps its cache between turns.

use std::ops::ControlFlow;

use super::{Completion, Generator, Request};
use crate::chat::{ChatOptions, ChatTemplate, Message};
use crate::error::Result;

/// Old turns are forgotten when less than this share of the context is left for the answer.
const ROOM_SHARE: usize = 4;

/// The turns so far between a user and a model.
pub struct Chat {
    generator: Generator,
    template: ChatTemplate,
    options: ChatOptions,
    messages: Vec<Message>,
}

impl Chat {
    /// Fails if the model has no chat template. Options left open are those that it was trained with.
    pub fn new(generator: Generator, options: &ChatOptions) -> Result<Self> {
        let (template, options) = (generator.template()?, options.clone().or(&generator.chat));
        Ok(Self {
            generator,
            template,
            options,
            messages: Vec::new(),
        })
    }

    /// Forgets every turn.
    pub fn reset(&mut self) {
        self.messages.clear();
    }

    /// Answers the user, as [`Generator::generate`] does. After an error the turn has not happened.
    pub fn reply(
        &mut self,
        text: &str,
        request: &Request,
        on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let mut messages = [&self.messages[..], &[Message::user(text)]].concat();
        let context = self.generator.config().context;
        let longest = context
            - request
                .max_tokens
                .unwrap_or(usize::MAX)
                .min(context / ROOM_SHARE);
        let prompt = loop {
            let prompt = self
                .generator
                .tokenizer()?
                .encode(&self.template.prompt(&messages, &self.options)?)?;
            if prompt.len() <= longest || messages.len() == 1 {
                break prompt;
            }
            // Half at a time, since all that remains must be read again.
            messages.drain(..2 * (messages.len() / 2).div_ceil(2));
            log::warn!(
                "the conversation has outgrown the model's context of {context} tokens, so its oldest turns are forgotten"
            );
        };
        let completion = self.generator.generate(&prompt, request, on_text)?;
        messages.push(Message::assistant(&completion.text));
        self.messages = messages;
        Ok(completion)
    }
}
