//! Identifiers.

const RESERVED: &[&str] = &[
    "any", "bf16", "bool", "dict", "false", "fp16", "fp32", "fp64", "func", "int4", "int8",
    "int16", "int32", "int64", "list", "program", "state", "string", "tensor", "true", "tuple",
    "uint4", "uint8", "uint16", "uint32", "uint64",
];

/// Whether MIL accepts `name` for a value or a function.
pub fn is_legal_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '@')
        && !RESERVED.contains(&name)
}

/// `stem`, lengthened until no numbered name made from it can equal one of `taken`.
pub(crate) fn free_prefix<'a>(stem: &str, taken: impl Iterator<Item = &'a str> + Clone) -> String {
    let mut prefix = stem.to_owned();
    let numbered = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_digit());
    while taken
        .clone()
        .any(|name| name.strip_prefix(&prefix).is_some_and(numbered))
    {
        prefix.push('_');
    }
    prefix
}

/// Declares an enum whose variants have names in MIL.
macro_rules! named {
    ($(#[$doc:meta])* $enum:ident { $($variant:ident = $name:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum $enum {
            $(#[doc = concat!("`", $name, "`")] $variant),+
        }

        impl $enum {
            /// The spelling in MIL.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }

            /// The variant that MIL spells `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
pub(crate) use named;
