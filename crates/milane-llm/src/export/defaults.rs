//! Builds a run's chat options into its template, since other tools know nothing of our record.

use serde_json::Value;

use crate::chat::ChatOptions;

/// Whether a caller of the template can still choose the other way of thinking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Thinking {
    Default,
    /// For llama.cpp, which always passes a value of its own.
    Fixed,
}

/// The template after statements that print nothing. A JSON string is also a Jinja string, so the
/// system message stays text.
pub(super) fn template_with(source: &str, options: &ChatOptions, thinking: Thinking) -> String {
    let mut template = String::new();
    if let Some(think) = options.think {
        let set = format!("{{% set enable_thinking = {think} %}}");
        template += &match thinking {
            Thinking::Default => {
                format!("{{% if enable_thinking is not defined %}}{set}{{% endif %}}\n")
            }
            Thinking::Fixed => set + "\n",
        };
    }
    if let Some(system) = &options.system {
        let message = format!(
            "{{'role': 'system', 'content': {}}}",
            Value::from(system.as_str())
        );
        template += &format!(
            "{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{message}] + messages %}}{{% endif %}}\n"
        );
    }
    template + source
}
