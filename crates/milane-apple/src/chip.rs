//! Generations of Apple silicon.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A generation of Apple silicon. Its Pro, Max and Ultra parts share one Neural Engine design.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Chip {
    /// Architecture `h13`.
    M1,
    /// Architecture `h14`.
    M2,
    /// Architecture `h15`.
    M3,
    /// Architecture `h16`.
    #[default]
    M4,
    /// Architecture `h17`.
    M5,
}

impl Chip {
    /// Every generation, oldest first.
    pub const ALL: [Chip; 5] = [Chip::M1, Chip::M2, Chip::M3, Chip::M4, Chip::M5];

    /// The name of the Neural Engine's architecture, such as `h16`.
    pub fn architecture(self) -> &'static str {
        ["h13", "h14", "h15", "h16", "h17"][self as usize]
    }

    /// The generation of an architecture as the system names it, such as `h16g`.
    pub fn from_architecture(name: &str) -> Option<Chip> {
        let family = name.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        Chip::ALL
            .into_iter()
            .find(|chip| chip.architecture() == family)
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "M{}", *self as usize + 1)
    }
}

/// A name that is not one of [`Chip::ALL`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown chip {0:?}: expected m1, m2, m3, m4 or m5")]
pub struct UnknownChip(String);

impl FromStr for Chip {
    type Err = UnknownChip;

    fn from_str(name: &str) -> Result<Chip, UnknownChip> {
        Chip::ALL
            .into_iter()
            .find(|chip| chip.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownChip(name.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_architectures_are_recognised() {
        assert_eq!("m3".parse(), Ok(Chip::M3));
        assert!("m9".parse::<Chip>().is_err());
        assert_eq!(Chip::from_architecture("h16g"), Some(Chip::M4));
        assert_eq!(Chip::from_architecture("h130"), None);
    }
}
