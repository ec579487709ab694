//! Typed access to a JSON object, with errors that name the field.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A JSON object in which `null` means the same as a missing field.
#[derive(Debug, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|e| Error::Invalid(format!("{name}: {e}")))
    }

    pub fn or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?
            .ok_or_else(|| Error::Invalid(format!("{name} is missing")))
    }

    /// One token id or a list of them.
    pub fn ids(&self, name: &str) -> Result<Vec<u32>> {
        match self.0.get(name) {
            Some(Value::Array(_)) => self.require(name),
            _ => Ok(self.get(name)?.into_iter().collect()),
        }
    }

    /// Refuses a field that is set to anything but the values under which it changes nothing.
    pub fn only(&self, name: &str, neutral: &[Value]) -> Result<()> {
        let Some(value) = self.0.get(name).filter(|value| !value.is_null()) else {
            return Ok(());
        };
        let same_number = |other: &Value| value.is_number() && value.as_f64() == other.as_f64();
        if neutral.iter().any(|it| it == value || same_number(it)) {
            return Ok(());
        }
        let shown: String = value.to_string().chars().take(80).collect();
        Err(Error::Invalid(match neutral.first() {
            Some(wanted) => format!("{name} is {shown}, but only {wanted} is supported"),
            None => format!("{name} is not supported (it is {shown})"),
        }))
    }
}

/// Token ids as Hugging Face files spell them: `null`, a number or a list.
pub(crate) fn ids_to_json(ids: &[u32]) -> Value {
    match ids {
        [] => Value::Null,
        [id] => (*id).into(),
        _ => ids.into(),
    }
}
