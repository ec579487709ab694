//! Jinja as transformers sets it up, with no way to reach a file and with limits on its work.

use std::fmt::Write;

use chrono::{Local, NaiveDate, NaiveDateTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::{bounds, guards, python_json};

const NAME: &str = "chat template";
/// An instruction costs one, and so do 64 bytes of text.
const FUEL: u64 = 2_000_000;
const MAX_DEPTH: usize = 200;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut engine = Environment::new();
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        let source = guards::with_guards(&without_generation_tags(source), syntax.clone())?;
        engine.set_syntax(syntax);
        engine.set_auto_escape_callback(|_| AutoEscape::None);
        engine.set_fuel(Some(FUEL));
        engine.set_recursion_limit(MAX_DEPTH);
        engine.remove_global("debug");
        bounds::install(&mut engine);
        engine.add_filter("tojson", python_json::tojson);
        // In Python none cannot be iterated, and strings and maps are sequences.
        engine.add_test("iterable", |it: &Value| {
            !it.is_none() && it.try_iter().is_ok()
        });
        engine.add_test("sequence", |it: &Value| {
            it.is_undefined() || it.len().is_some()
        });
        engine.add_function(
            "raise_exception",
            |message: String| -> Result<Value, Error> {
                Err(Error::new(ErrorKind::InvalidOperation, message))
            },
        );
        engine.add_template_owned(NAME, source)?;
        Ok(Self(engine))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

/// What `strftime_now` tells a template.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clock {
    Now,
    /// Llama 3's own default date. Training uses it, so that a run can resume on another day.
    Fixed,
}

impl Clock {
    pub fn strftime_now(self) -> Value {
        Value::from_function(move |format: &str| {
            let time: NaiveDateTime = match self {
                Self::Now => Local::now().naive_local(),
                Self::Fixed => NaiveDate::from_ymd_opt(2024, 7, 26)
                    .unwrap_or_default()
                    .into(),
            };
            let mut text = String::new();
            write!(text, "{}", time.format(format))?;
            Ok::<_, Error>(text)
        })
    }
}

/// transformers' `{% generation %}` marks the assistant's text and prints it unchanged.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part.split("%}").next().unwrap_or_default();
        out.push_str("{%");
        match tag.trim_matches(|it: char| it == '-' || it == '+' || it.is_whitespace()) {
            "generation" => out.push_str(&part.replacen("generation", "if true", 1)),
            "endgeneration" => out.push_str(&part.replacen("endgeneration", "endif", 1)),
            _ => out.push_str(part),
        }
    }
    out
}
