//! Conversations, and the model's own template that turns them into text.

mod answers;
mod bounds;
mod guards;
mod jinja;
mod python_json;
mod template;
mod watchdog;

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use answers::shared_length;
pub use template::ChatTemplate;

use crate::error::Result;
use crate::files;
use crate::folder::Folder;

const OPTIONS_VERSION: u32 = 1;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// Further fields for the template, such as `tool_calls` and `reasoning_content`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    fn new(role: &str, content: impl Into<String>) -> Self {
        Self {
            role: role.to_owned(),
            content: content.into(),
            extra: Map::new(),
        }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// A turn of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Whether training learns this turn. A `weight` of 0 leaves an answer out, as in OpenAI's format.
    pub(crate) fn is_trained(&self) -> bool {
        self.role == "assistant" && self.extra.get("weight").and_then(Value::as_f64) != Some(0.0)
    }
}

/// The turns of a conversation, with the tools that the model may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The turns, in order.
    pub messages: Vec<Message>,
    /// The tools' JSON schemas.
    pub tools: Option<Vec<Value>>,
}

/// The choices that a template leaves to its user. A run records them, so that the model is later
/// prompted as it was trained.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChatOptions {
    /// The system message of conversations that have none.
    pub system: Option<String>,
    /// The template's `enable_thinking`; `None` leaves its default.
    pub think: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    options: ChatOptions,
}

impl ChatOptions {
    /// The file's name in a run folder.
    pub(crate) const FILE: &str = "chat_options.json";

    /// Records them in a folder.
    pub(crate) fn save(&self, dir: &Path) -> Result<()> {
        let record = Record {
            version: OPTIONS_VERSION,
            options: self.clone(),
        };
        files::write_json(&dir.join(Self::FILE), &record)
    }

    pub(crate) fn recorded(folder: &Folder) -> Result<Option<Self>> {
        let Some(path) = folder.find(Self::FILE)? else {
            return Ok(None);
        };
        let record: Record = files::read_versioned(&path, OPTIONS_VERSION)?;
        Ok(Some(record.options))
    }

    /// These options, with `fallback`'s for those that are not set.
    pub(crate) fn or(self, fallback: &Self) -> Self {
        Self {
            system: self.system.or_else(|| fallback.system.clone()),
            think: self.think.or(fallback.think),
        }
    }

    /// The messages, after the system message if they have none of their own.
    pub(crate) fn with_system(&self, messages: &[Message]) -> Vec<Message> {
        let has_own = messages.first().is_some_and(|it| it.role == "system");
        let system = self.system.iter().filter(|_| !has_own).map(Message::system);
        system.chain(messages.iter().cloned()).collect()
    }
}
