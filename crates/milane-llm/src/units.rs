//! Large numbers as people read them.

use std::fmt;

/// A count, such as `135M`.
pub(crate) struct Count(pub usize);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 as f64, 1000.0, &["", "K", "M", "B", "T"])
    }
}

/// An amount of memory or disk, such as `2.41 GiB`.
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(
            f,
            self.0 as f64,
            1024.0,
            &[" bytes", " KiB", " MiB", " GiB", " TiB"],
        )
    }
}

/// Writes three significant digits.
fn scaled(f: &mut fmt::Formatter<'_>, value: f64, base: f64, units: &[&str]) -> fmt::Result {
    let power = (value.log(base) as usize).min(units.len() - 1);
    let value = value / base.powi(power as i32);
    let decimals = if power == 0 {
        0
    } else {
        2usize.saturating_sub(value.log10() as usize)
    };
    write!(f, "{value:.decimals$}{}", units[power])
}
