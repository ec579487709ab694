//! The tokens of MIL text.

use crate::{Result, require};

/// A position in MIL text. Spacing is free, so every method skips it first.
pub(super) struct Lexer<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        Self {
            source,
            rest: source,
        }
    }

    /// The number of the current line, from 1.
    pub fn line(&self) -> usize {
        1 + self.source[..self.source.len() - self.rest.len()]
            .matches('\n')
            .count()
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.trim_ascii_start().is_empty()
    }

    /// Consumes `symbol` if it comes next.
    pub fn eat(&mut self, symbol: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest
            .strip_prefix(symbol)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    pub fn expect(&mut self, symbol: &str) -> Result<()> {
        require!(
            self.eat(symbol),
            "expected '{symbol}', found {}",
            self.found()
        );
        Ok(())
    }

    /// The identifier or number that comes next, which may be empty.
    pub fn peek_word(&mut self) -> &'a str {
        self.rest = self.rest.trim_ascii_start();
        let ends = |byte: u8| {
            !(byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'@' | b'.' | b'+' | b'-'))
        };
        &self.rest[..self.rest.bytes().position(ends).unwrap_or(self.rest.len())]
    }

    pub fn word(&mut self) -> Result<&'a str> {
        let word = self.peek_word();
        require!(
            !word.is_empty(),
            "expected a name or a number, found {}",
            self.found()
        );
        self.rest = &self.rest[word.len()..];
        Ok(word)
    }

    pub fn quoted(&mut self) -> Result<&'a str> {
        self.expect("\"")?;
        let (text, rest) = self.rest.split_once('"').ok_or("a string does not end")?;
        self.rest = rest;
        Ok(text)
    }

    fn found(&self) -> String {
        match self.rest.is_empty() {
            true => "the end".into(),
            false => format!("{:?}", self.rest.chars().take(16).collect::<String>()),
        }
    }
}

/// A decimal or hexadecimal floating-point number.
pub(super) fn float(word: &str) -> Option<f64> {
    let (sign, digits) = word
        .strip_prefix('-')
        .map_or((1.0, word), |digits| (-1.0, digits));
    let Some(hexadecimal) = digits.strip_prefix("0x") else {
        return word.parse().ok();
    };
    let (mantissa, exponent) = hexadecimal.split_once('p')?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mantissa = u64::from_str_radix(&[whole, fraction].concat(), 16).ok()?;
    let exponent = f64::from(exponent.parse::<i32>().ok()?) - 4.0 * fraction.len() as f64;
    Some(sign * mantissa as f64 * exponent.exp2())
}
