//! The arguments of one builder call, turned from JSON into Rust's types.

use milane::{DataType, Dim, Number, Operand};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Why a call gave no operands.
#[derive(Debug)]
pub enum Refusal {
    /// Rust's types cannot express it, so no program could make this call.
    IllTyped(String),
    /// The builder refused it.
    Builder(milane::Error),
}

impl From<milane::Error> for Refusal {
    fn from(error: milane::Error) -> Self {
        Self::Builder(error)
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::IllTyped(cause) => write!(f, "Rust's types rule the call out: {cause}"),
            Self::Builder(error) => error.fmt(f),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// A call's arguments and options, by their names in WebNN.
pub struct Arguments<'a, 'b> {
    /// One entry for each argument, in order; the one named `options` holds more.
    pub list: &'a [Map<String, Value>],
    /// The operand that a JSON value stands for.
    pub resolve: &'a dyn Fn(&Value) -> Result<Operand<'b>>,
}

impl<'a, 'b> Arguments<'a, 'b> {
    pub(crate) fn raw(&self, name: &str) -> Option<&'a Value> {
        self.list.iter().find_map(|argument| {
            argument
                .get(name)
                .or_else(|| argument.get("options")?.get(name))
        })
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.raw(name).map(|value| typed(name, value)).transpose()
    }

    pub(crate) fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| missing(name))
    }

    pub(crate) fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub(crate) fn or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        self.or(name, T::default())
    }

    pub(crate) fn dims(&self, name: &str) -> Result<Vec<Dim>> {
        let list: Vec<Value> = self.required(name)?;
        list.iter().map(|value| dim(name, value)).collect()
    }

    pub(crate) fn pair_of_dims(&self, name: &str) -> Result<Option<[Dim; 2]>> {
        let both = |[a, b]: [Value; 2]| Ok([dim(name, &a)?, dim(name, &b)?]);
        self.optional(name)?.map(both).transpose()
    }

    /// A `double`, which may be NaN or infinite.
    pub(crate) fn float(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.number(name, DataType::F32, default)?.to_f64())
    }

    /// An `MLNumber` that is meant for `dtype`.
    pub(crate) fn number(&self, name: &str, dtype: DataType, default: f64) -> Result<Number> {
        let Some(value) = self.raw(name) else {
            return Ok(default.into());
        };
        if value.get("bigint").is_some() && dtype.bits() != 64 {
            return Err(Refusal::IllTyped(format!(
                "{name} is JavaScript's bigint, for {dtype}"
            )));
        }
        number(value.get("bigint").or(value.get("number")).unwrap_or(value))
            .ok_or_else(|| Refusal::IllTyped(format!("{name} is not a number")))
    }

    pub(crate) fn optional_operand(&self, name: &str) -> Result<Option<Operand<'b>>> {
        self.raw(name).map(self.resolve).transpose()
    }

    pub(crate) fn operand(&self, name: &str) -> Result<Operand<'b>> {
        self.optional_operand(name)?.ok_or_else(|| missing(name))
    }

    pub(crate) fn operand_list(&self, name: &str) -> Result<Vec<Option<Operand<'b>>>> {
        let list: Vec<Value> = self.required(name)?;
        list.iter()
            .map(|value| (self.resolve)(value).map(Some))
            .collect()
    }

    /// The first `count` arguments, which are operands, and then the `optional` ones by name.
    pub(crate) fn slots(
        &self,
        count: usize,
        optional: &[&str],
    ) -> Result<Vec<Option<Operand<'b>>>> {
        let positional = (0..count).map(|index| {
            let value = self
                .list
                .get(index)
                .and_then(|argument| argument.values().next());
            (self.resolve)(value.ok_or_else(|| missing("an operand"))?).map(Some)
        });
        positional
            .chain(optional.iter().map(|name| self.optional_operand(name)))
            .collect()
    }
}

/// The argument `name` as a `T`.
pub fn typed<T: DeserializeOwned>(name: &str, value: &Value) -> Result<T> {
    T::deserialize(value).map_err(|cause| Refusal::IllTyped(format!("{name}: {cause}")))
}

/// A JSON number, or a string such as `"-Infinity"`, `"-0"` or a 64-bit integer.
pub(crate) fn number(value: &Value) -> Option<Number> {
    match value {
        Value::String(text) if text == "-0" => Some(Number::Float(-0.0)),
        Value::String(text) => Number::try_from(text.clone()).ok(),
        _ => value
            .as_i64()
            .map(Number::from)
            .or(value.as_f64().map(Number::from)),
    }
}

/// A size, or an expression in named dimensions.
fn dim(name: &str, value: &Value) -> Result<Dim> {
    if value.is_array() {
        typed(name, value)
    } else {
        typed::<usize>(name, value).map(Dim::from)
    }
}

fn missing(name: &str) -> Refusal {
    Refusal::IllTyped(format!("{name} is missing"))
}
