//! Refuses a `tokenizer.json` that would take all memory. The engine sizes a table by the highest
//! id, and applies any number of steps that each multiply a text.

use std::fmt;

use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::config::MAX_SIZE;
use crate::error::{Error, Result};

const MAX_GROWTH: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    added_tokens: Vec<Added>,
    model: Model,
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
}

#[derive(Deserialize)]
struct Added {
    id: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: HighestId,
}

pub(super) fn check(json: &str) -> Result<()> {
    let outline: Outline = serde_json::from_str(json).map_err(Error::invalid)?;
    let added = outline.added_tokens.iter().map(|it| it.id);
    let highest = added.fold(outline.model.vocab.0, usize::max);
    if highest >= MAX_SIZE {
        return Err(Error::Invalid(format!(
            "has the id {highest}, and the limit of a vocabulary is {MAX_SIZE}"
        )));
    }
    let encoding = growth(&outline.normalizer).saturating_mul(growth(&outline.pre_tokenizer));
    if encoding.max(growth(&outline.decoder)) > MAX_GROWTH {
        return Err(Error::Invalid(format!(
            "its steps could make a text over {MAX_GROWTH} times as long, which is the limit"
        )));
    }
    Ok(())
}

/// The most bytes that these steps make of one.
fn growth(steps: &Value) -> usize {
    let length = |field: &str| steps[field].as_str().map_or(1, str::len).max(1);
    match steps {
        Value::Array(steps) => steps.iter().map(growth).fold(1, usize::saturating_mul),
        Value::Object(fields) => match steps["type"].as_str() {
            Some("Replace") => length("content"),
            Some("Prepend") => length("prepend"),
            Some("Metaspace") => length("replacement"),
            Some("ByteLevel") => 2,
            _ => fields.values().map(growth).fold(1, usize::saturating_mul),
        },
        _ => 1,
    }
}

/// Of a map from tokens to ids, or of a list of tokens. It keeps none of them, to be quick.
#[derive(Default)]
struct HighestId(usize);

impl<'de> Deserialize<'de> for HighestId {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self(0))
    }
}

impl<'de> Visitor<'de> for HighestId {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, id)) = tokens.next_entry()? {
            self.0 = self.0.max(id);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some(IgnoredAny) = tokens.next_element()? {
            self.0 += 1;
        }
        Ok(Self(self.0.saturating_sub(1)))
    }
}
