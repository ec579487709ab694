//! Ollama's Modelfile. Its template is in Go's language, so it is rebuilt from the text that the
//! model's own template puts around the turns of a sample conversation.

use std::fmt::Write;

use serde_json::Value;

use super::Job;
use crate::chat::{ChatOptions, ChatTemplate, Message};
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// Stands for each turn's words in the sample.
const WORDS: &str = "\u{e000}";

pub(super) fn modelfile(job: &Job, tokenizer: &Tokenizer) -> Result<String> {
    let name = job
        .options
        .out
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    if name.contains(|it: char| it.is_control() || it == '"') {
        return Err(Error::file(
            &job.options.out,
            "a Modelfile cannot refer to a name with quotes or control characters",
        ));
    }
    let mut file = format!("FROM \"./{name}\"\n");
    if let Some(template) = tokenizer
        .chat_template()?
        .and_then(|it| go_template(&it, tokenizer, &job.chat))
    {
        let _ = writeln!(file, "TEMPLATE \"\"\"{template}\"\"\"");
    }
    let stops = job
        .source
        .stop_ids(tokenizer)?
        .into_iter()
        .filter_map(|id| tokenizer.token(id));
    for stop in stops.filter(|it| !it.contains(|it: char| it.is_control() || it == '"')) {
        let _ = writeln!(file, "PARAMETER stop \"{stop}\"");
    }
    let sampling = &job.source.generation;
    for (name, value) in [
        ("temperature", sampling.temperature),
        ("top_k", sampling.top_k.map(|it| it as f64)),
        ("top_p", sampling.top_p),
        ("min_p", sampling.min_p),
        // Ollama's own default penalizes repeats.
        ("repeat_penalty", sampling.repetition_penalty.or(Some(1.0))),
    ] {
        if let Some(value) = value {
            let _ = writeln!(file, "PARAMETER {name} {value}");
        }
    }
    Ok(file)
}

/// `None` if the template does not simply put text around turns. Ollama then reads the GGUF's.
fn go_template(
    template: &ChatTemplate,
    tokenizer: &Tokenizer,
    options: &ChatOptions,
) -> Option<String> {
    // Ollama adds the beginning token itself.
    let bos: String = tokenizer
        .prefix()
        .filter_map(|id| tokenizer.token(id))
        .collect();
    let around = |messages: &[Message]| {
        let text = template.prompt(messages, options).ok()?;
        Some(
            text.strip_prefix(&bos)
                .unwrap_or(&text)
                .split(WORDS)
                .map(literal)
                .collect::<Vec<_>>(),
        )
    };
    let turns = [
        Message::user(WORDS),
        Message::assistant(WORDS),
        Message::user(WORDS),
    ];
    let [start, before_answer, after_answer, ask] = around(&turns)?.try_into().ok()?;
    let with_system = around(&[&[Message::system(WORDS)], &turns[..]].concat());
    let start = match with_system.as_deref() {
        Some([before, after, _, _, _]) => [
            "{{ if .System }}",
            before,
            "{{ .System }}",
            after,
            "{{ else }}",
            &start,
            "{{ end }}",
        ]
        .concat(),
        _ => start,
    };
    let turn = [
        "{{ if eq .Role `user` }}{{ .Content }}{{ else if eq .Role `assistant` }}",
        &before_answer,
        "{{ .Content }}",
        &after_answer,
        "{{ end }}",
    ];
    Some(
        [
            &start,
            "{{ range .Messages }}",
            &turn.concat(),
            "{{ end }}",
            &ask,
        ]
        .concat(),
    )
}

/// Text as a Go action that prints it. JSON's escapes are also Go's, and leave no run of quotes
/// that could end the Modelfile's string.
fn literal(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        format!("{{{{ {} }}}}", Value::from(text))
    }
}
