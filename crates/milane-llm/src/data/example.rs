//! One line of a JSONL file, in any of its four shapes.

use serde_json::{Map, Value};

use super::row::{Fit, Row, windows};
use crate::chat::{ChatOptions, ChatTemplate, Conversation, Message, shared_length};
use crate::config::fields::Fields;
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

#[derive(Debug)]
pub(super) enum Example {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Conversation),
}

/// Everything that turns examples into rows.
pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub template: Option<ChatTemplate>,
    pub chat: &'a ChatOptions,
    pub seq: usize,
}

impl Example {
    pub fn parse(line: &str) -> Result<Self> {
        if line.trim_start().starts_with('[') {
            return Err(Error::invalid(
                "is a JSON array, but JSONL has one object on each line; convert it with `jq -c '.[]'`",
            ));
        }
        let fields = match serde_json::from_str(line).map_err(|it| json_error(line, it))? {
            Value::Object(fields) => Fields(fields),
            _ => return Err(Error::invalid("each line must be one JSON object")),
        };
        let has = |name: &str| fields.0.get(name).is_some_and(|it| !it.is_null());
        let messages = if has("messages") {
            turns(&fields, "messages")?
        } else if has("conversations") {
            turns(&fields, "conversations")?
        } else if has("prompt") && fields.0["prompt"].is_array() {
            let mut messages = turns(&fields, "prompt")?;
            for message in messages.iter_mut().filter(|it| it.is_trained()) {
                message.extra.insert("weight".into(), 0.into());
            }
            [messages, turns(&fields, "completion")?].concat()
        } else if has("completion") || (has("prompt") && !has("text")) {
            let (prompt, completion) = (fields.require("prompt")?, fields.require("completion")?);
            return Ok(Self::Completion { prompt, completion });
        } else if has("text") {
            return Ok(Self::Text(fields.require("text")?));
        } else {
            let found: Vec<&String> = fields.0.keys().take(8).collect();
            return Err(Error::Invalid(format!(
                "a row needs \"text\", \"prompt\" and \"completion\", \"messages\" or \"conversations\", but has {found:?}"
            )));
        };
        conversation(&fields, messages).map(Self::Chat)
    }

    /// The words in it, to learn a tokenizer from.
    pub fn into_texts(self) -> Vec<String> {
        match self {
            Self::Text(text) => vec![text],
            Self::Completion { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) => chat.messages.into_iter().map(|it| it.content).collect(),
        }
    }
}

impl Encoder<'_> {
    pub fn encode(&self, example: &Example) -> Result<Fit> {
        match (example, &self.template) {
            (Example::Text(text), _) => {
                let tokens = self.whole_text(text)?;
                let pieces = windows(0..tokens.len(), self.seq);
                Ok(Fit::Split(
                    pieces.map(|it| Row::text(tokens[it].to_vec())).collect(),
                ))
            }
            (Example::Completion { prompt, completion }, Some(template)) => {
                let messages = vec![Message::user(prompt), Message::assistant(completion)];
                template.training_row(
                    &Conversation {
                        messages,
                        tools: None,
                    },
                    self.chat,
                    self.seq,
                )
            }
            (Example::Completion { prompt, completion }, None) => {
                let tokens = self.whole_text(&format!("{prompt}{completion}"))?;
                let start = shared_length(&self.tokenizer.encode_prompt(prompt)?, &tokens);
                let row = Row::new(tokens, Some(start..usize::MAX));
                Ok(if row.inputs() > self.seq {
                    Fit::TooLong {
                        needs: row.inputs(),
                    }
                } else {
                    Fit::Whole(row)
                })
            }
            (Example::Chat(chat), Some(template)) => {
                template.training_row(chat, self.chat, self.seq)
            }
            (Example::Chat(_), None) => Err(Error::invalid(
                "is a conversation, but the model has no chat template; start from an instruction-tuned model, or pass its tokenizer with --tokenizer",
            )),
        }
    }

    /// A text between the tokenizer's beginning and end tokens.
    fn whole_text(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode_prompt(text)?;
        let end = self.tokenizer.eos().filter(|it| tokens.last() != Some(it));
        tokens.extend(end);
        Ok(tokens)
    }
}

fn json_error(line: &str, error: serde_json::Error) -> Error {
    if error.is_eof() {
        return Error::invalid("the line is cut off (JSONL needs one whole object on each line)");
    }
    let rest = line
        .get(error.column().saturating_sub(1)..)
        .unwrap_or_default();
    let text = match error.to_string() {
        text if !text.starts_with("trailing characters") => text,
        _ if rest.starts_with(',') => "JSONL has no comma after a row; remove it".into(),
        _ => "more follows the row, but JSONL has one object on each line".into(),
    };
    let cause = text.split(" at line ").next().unwrap_or_default();
    Error::Invalid(format!(
        "not valid JSON at column {}: {cause}",
        error.column()
    ))
}

fn conversation(fields: &Fields, messages: Vec<Message>) -> Result<Conversation> {
    let options = ChatOptions {
        system: fields.get("system")?.filter(|it: &String| !it.is_empty()),
        think: None,
    };
    let messages = options.with_system(&messages);
    match messages.iter().position(Message::is_trained) {
        None => return Err(Error::invalid("has no assistant turn to learn")),
        Some(0) => {
            return Err(Error::invalid(
                "begins with an assistant turn, which answers nothing",
            ));
        }
        Some(_) => {}
    }
    // Data sets with typed columns keep the schemas as JSON in a string.
    let tools = match fields.0.get("tools") {
        Some(Value::String(text)) if text.is_empty() => None,
        Some(Value::String(text)) => {
            serde_json::from_str(text).map_err(|e| Error::Invalid(format!("tools: {e}")))?
        }
        _ => fields.get("tools")?,
    };
    Ok(Conversation { messages, tools })
}

fn turns(fields: &Fields, name: &str) -> Result<Vec<Message>> {
    let turns: Vec<Map<String, Value>> = fields.require(name)?;
    let parse =
        |(index, turn)| message(turn).map_err(|e| Error::Invalid(format!("{name}[{index}]: {e}")));
    turns.into_iter().enumerate().map(parse).collect()
}

/// Reads `role` and `content`, or ShareGPT's `from` and `value`.
fn message(mut extra: Map<String, Value>) -> Result<Message> {
    extra.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|it| !it.is_empty()));
    let mut take = |name, other| {
        extra
            .shift_remove(name)
            .or_else(|| extra.shift_remove(other))
    };
    let (role, content) = (take("role", "from"), take("content", "value"));
    let role = match role.as_ref().and_then(Value::as_str) {
        Some("user" | "human") => "user",
        Some("assistant" | "gpt") => "assistant",
        Some("system" | "developer") => "system",
        Some("tool" | "observation" | "ipython") => "tool",
        Some(other) => {
            return Err(Error::Invalid(format!(
                "the role {other:?} is not system, user, assistant or tool"
            )));
        }
        None => return Err(Error::invalid("has no role")),
    };
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(text_part).collect::<Result<_>>()?,
        None if extra.contains_key("tool_calls") => String::new(),
        None => return Err(Error::invalid("has no content")),
        Some(_) => return Err(Error::invalid("its content is not text")),
    };
    Ok(Message {
        role: role.to_owned(),
        content,
        extra,
    })
}

fn text_part(part: &Value) -> Result<&str> {
    let text = part["text"].as_str().filter(|_| part["type"] == "text");
    text.ok_or_else(|| Error::Invalid(format!("content of type {} is not supported", part["type"])))
}
