//! Finds the assistant's answers among the tokens of a rendered conversation.
//!
//! An answer is what a turn adds to the prompt that asks for it, through its end token. Templates
//! may render a turn differently once others follow (Qwen3 drops its reasoning), so the answer is
//! then looked up in the whole text, by counting the ends of turns before it.

use std::ops::Range;

use super::jinja::Clock;
use super::template::Setting;
use super::{ChatOptions, ChatTemplate, Conversation, Message};
use crate::data::{Fit, Row};
use crate::error::{Error, Result};

/// One answer, rendered as the last turn.
struct Turn {
    /// The text that asks for it.
    prompt: String,
    /// The conversation through its end token.
    text: String,
    /// Where the answer begins in `text`.
    start: usize,
}

impl ChatTemplate {
    /// The row that teaches a conversation's answers, cut after the last one that fits `seq` inputs.
    pub(crate) fn training_row(
        &self,
        conversation: &Conversation,
        options: &ChatOptions,
        seq: usize,
    ) -> Result<Fit> {
        let fit =
            move |it: &Self, messages: &[Message], setting: Setting| it.fit(messages, setting, seq);
        self.watched(conversation, options, Clock::Fixed, fit)
    }

    fn fit(&self, messages: &[Message], setting: Setting, seq: usize) -> Result<Fit> {
        let answers: Vec<usize> = (0..messages.len())
            .filter(|&it| messages[it].is_trained())
            .collect();
        let mut turns = Vec::new();
        let mut tokens = Vec::new();
        for &index in &answers {
            let turn = self.turn(&messages[..=index], setting)?;
            let mut longer = self.tokenizer.encode(&turn.text)?;
            longer.extend(self.tokenizer.eos().filter(|_| self.end_of_turn.is_none()));
            if longer.len() > seq + 1 {
                if turns.is_empty() {
                    return Ok(Fit::TooLong {
                        needs: longer.len() - 1,
                    });
                }
                break;
            }
            turns.push(turn);
            tokens = longer;
        }
        let (last, earlier) = turns
            .split_last()
            .ok_or_else(|| Error::invalid("the conversation has no answer to learn"))?;
        let first_token = |at: usize| {
            self.tokenizer
                .encode(&last.text[..at])
                .map(|it| shared_length(&it, &tokens))
        };
        let mut trained = Vec::new();
        for turn in earlier {
            let span = self.locate(turn, &last.text)?;
            if span.is_empty() || span.end > last.start {
                return Err(lost());
            }
            trained.push(first_token(span.start)?..first_token(span.end)?);
        }
        trained.push(first_token(last.start)?..tokens.len());
        let row = Row::new(tokens, trained);
        Ok(if turns.len() == answers.len() {
            Fit::Whole(row)
        } else {
            Fit::Cut(row)
        })
    }

    /// The last of `messages`, which is an answer.
    fn turn(&self, messages: &[Message], setting: Setting) -> Result<Turn> {
        let (answer, before) = messages.split_last().expect("a turn has a message");
        let prompt = self.text(before, setting, true)?;
        let mut text = self.text(messages, setting, false)?;
        if answer.extra.contains_key("tool_calls") {
            let plain = [before, &[Message::assistant(&answer.content)]].concat();
            if self.text(&plain, setting, false).is_ok_and(|it| it == text) {
                return Err(Error::invalid(
                    "has tool_calls, which this model's chat template leaves out",
                ));
            }
        }
        let mut start = agreed_prefix(&prompt, &text);
        if start < prompt.len() {
            // They may differ in how the answer opens. If they differ earlier, in a system message
            // that moves, only the answer's own words show where it begins.
            let unasked = self.text(before, setting, false)?;
            if start < agreed_prefix(&unasked, &prompt) {
                let content = Some(answer.content.trim()).filter(|it| !it.is_empty());
                let end = self.answer_end(&text, 0).map_or(text.len(), |it| it.start);
                start = content
                    .and_then(|it| text[..end].rfind(it))
                    .ok_or_else(lost)?;
            }
        }
        text.truncate(
            self.answer_end(&text, start)
                .map_or(text.trim_end().len(), |it| it.end)
                .max(start),
        );
        if start == text.len() {
            return Err(lost());
        }
        Ok(Turn {
            prompt,
            text,
            start,
        })
    }

    /// Where the last end of a turn lies, if it is after `start`.
    fn answer_end(&self, text: &str, start: usize) -> Option<Range<usize>> {
        let marker = self.end_of_turn.as_ref()?;
        let at = start + text[start..].rfind(marker)?;
        Some(at..at + marker.len())
    }

    /// Where an earlier turn's answer lies in the whole text.
    fn locate(&self, turn: &Turn, whole: &str) -> Result<Range<usize>> {
        if whole.starts_with(&turn.text) {
            return Ok(turn.start..turn.text.len());
        }
        let markers = self
            .end_of_turn
            .as_ref()
            .zip(self.end_of_earlier_turn.as_deref());
        let (last_marker, marker) = markers.ok_or_else(lost)?;
        let text = [
            turn.text.strip_suffix(last_marker).ok_or_else(lost)?,
            marker,
        ]
        .concat();
        let ends: Vec<usize> = whole
            .match_indices(marker)
            .map(|it| it.0 + marker.len())
            .collect();
        let after_ends = |count: usize| {
            count
                .checked_sub(1)
                .map_or(Some(0), |it| ends.get(it).copied())
        };
        let end = after_ends(text.matches(marker).count()).ok_or_else(lost)?;
        let previous = after_ends(turn.prompt.matches(marker).count())
            .filter(|&it| it < end)
            .ok_or_else(lost)?;
        // The answer comes after the prompt's opening, and is no more than what it was as the last turn.
        let opening = turn.prompt.rsplit(marker).next().unwrap_or_default();
        let after_opening = previous + agreed_prefix(opening, &whole[previous..end]);
        let same = text
            .get(turn.start..)
            .ok_or_else(lost)?
            .chars()
            .rev()
            .zip(whole[..end].chars().rev());
        let unchanged: usize = same
            .take_while(|(a, b)| a == b)
            .map(|it| it.0.len_utf8())
            .sum();
        Ok(after_opening.max(end - unchanged)..end)
    }
}

fn lost() -> Error {
    Error::invalid("cannot tell where the model's chat template puts this conversation's answers")
}

/// How much of `prompt` begins `text`. Where they part inside a line or a tag, that one is left out.
fn agreed_prefix(prompt: &str, text: &str) -> usize {
    let shared = shared_length(prompt.as_bytes(), text.as_bytes());
    if shared == prompt.len() {
        return shared;
    }
    let boundary = prompt.as_bytes()[..shared]
        .iter()
        .rposition(|it| matches!(it, b'\n' | b'>'));
    boundary.map_or(0, |it| it + 1)
}

pub(crate) fn shared_length<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
