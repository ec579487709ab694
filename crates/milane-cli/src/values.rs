//! Parsers for the values of flags.

use std::error::Error;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{
    PathBufValueParser, PossibleValuesParser, RangedU64ValueParser, TypedValueParser,
};
use strum::VariantNames;

/// Parses an enum, and lists its variants in the help.
pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err: Error + Send + Sync + 'static> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

pub fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

pub fn amount(text: &str) -> Result<f64, &'static str> {
    let value = text
        .parse()
        .ok()
        .filter(|it: &f64| it.is_finite() && *it >= 0.0);
    value.ok_or("expected a number, 0 or more")
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let has_unit = text.ends_with(char::is_alphabetic);
    let bytes = parse_size::parse_size(text).ok().filter(|_| has_unit);
    bytes.ok_or("expected a size with its unit, such as 4GB or 512MiB")
}

/// The path of a new model, which JSON must hold and `--model` must take.
pub fn model_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.to_str() {
        Some(_) => Ok(path),
        None => Err("a model's path must be UTF-8; choose another name"),
    })
}

/// `NAME=N[,N...]`
pub fn dimension(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) = text.split_once('=').ok_or("expected NAME=N")?;
    if sizes.contains('=') {
        return Err("give each dimension a --dim of its own".into());
    }
    let size = |text: &str| {
        let size = text.trim().parse().ok().filter(|&size| size > 0);
        size.ok_or(format!("{text:?} is not a size"))
    };
    let sizes: Result<_, _> = sizes.split(',').map(size).collect();
    Ok((name.into(), sizes?))
}
