//! The `tojson` filter of chat templates, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::bounds;

const MAX_INDENT: usize = 16;

struct Style {
    indent: Option<usize>,
    /// What comes between items, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn tojson(
    value: &minijinja::Value,
    ensure_ascii: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let indent = named
        .get::<Option<usize>>("indent")?
        .map(|it| it.min(MAX_INDENT));
    let separators = match named.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given
            .try_into()
            .map_err(|_| invalid("tojson takes two separators".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let style = Style {
        indent,
        separators,
        sort_keys: named.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: named
            .get::<Option<bool>>("ensure_ascii")?
            .or(ensure_ascii)
            .unwrap_or(false),
    };
    named.assert_all_used()?;
    bounds::size(
        value,
        16 * indent.unwrap_or(0) + style.separators.concat().len(),
    )?;
    let mut out = String::new();
    style.value(
        &serde_json::to_value(value).map_err(|e| invalid(e.to_string()))?,
        0,
        &mut out,
    );
    Ok(out)
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => self.items(
                ['[', ']'],
                items.iter().map(|it| (None, it)).collect(),
                depth,
                out,
            ),
            Value::Object(fields) => {
                let mut items: Vec<_> = fields
                    .iter()
                    .map(|(key, it)| (Some(key.as_str()), it))
                    .collect();
                if self.sort_keys {
                    items.sort_by_key(|it| it.0);
                }
                self.items(['{', '}'], items, depth, out);
            }
            Value::String(text) => self.string(text, out),
            Value::Number(number) if number.is_f64() => {
                out.push_str(&float(number.as_f64().unwrap_or(0.0)))
            }
            other => out.push_str(&other.to_string()),
        }
    }

    fn items(
        &self,
        [open, close]: [char; 2],
        items: Vec<(Option<&str>, &Value)>,
        depth: usize,
        out: &mut String,
    ) {
        out.push(open);
        for (index, (key, item)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.separators[0]);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(&self.separators[1]);
            }
            self.value(item, depth + 1, out);
        }
        if !items.is_empty() {
            self.new_line(depth, out);
        }
        out.push(close);
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.push_str(&" ".repeat(indent * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if character <= '~' || !self.ensure_ascii {
                out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        }
    }
}

/// Python turns to an exponent where Rust's `{:?}` does, but gives it a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .map(|(digits, power)| (digits, power.parse::<i32>()))
    {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    }
}
