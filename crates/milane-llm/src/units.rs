//! Large numbers as people read them.

use std::fmt;

/// A count, such as `135M`.
pub struct Count(pub usize);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0 as f64, 1000.0, &["", "K", "M", "B", "T"])
    }
}

/// An amount of memory or disk, such as `2.41 GiB`.
pub struct Bytes(pub u64);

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

/// An amount of a unit, such as `571 GFLOP/s`.
pub struct Si<'a>(pub f64, pub &'a str);

impl fmt::Display for Si<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0, 1000.0, &[" ", " k", " M", " G", " T", " P"])?;
        f.write_str(self.1)
    }
}

/// A time, such as `2.14 ms` or `3h 05m`.
pub struct Seconds(pub f64);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as u64 {
            ..60 => scaled(f, self.0 * 1e9, 1000.0, &[" ns", " µs", " ms", " s"]),
            seconds @ 60..3600 => write!(f, "{}m {:02}s", seconds / 60, seconds % 60),
            seconds => write!(f, "{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        }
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
