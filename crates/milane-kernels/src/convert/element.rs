//! The types of number that a buffer can hold.

/// The type of a buffer's elements, which are stored in the machine's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// IEEE 754 binary64.
    F64,
    /// IEEE 754 binary32.
    F32,
    /// IEEE 754 binary16.
    F16,
    /// The upper half of a binary32.
    Bf16,
    /// Signed, 64 bits.
    I64,
    /// Unsigned, 64 bits.
    U64,
    /// Signed, 32 bits.
    I32,
    /// Unsigned, 32 bits.
    U32,
    /// Signed, 8 bits.
    I8,
    /// Unsigned, 8 bits. Truth values have this type.
    U8,
    /// Signed, two to a byte, low nibble first.
    I4,
    /// Unsigned, two to a byte, low nibble first.
    U4,
}

impl Element {
    /// The size of one element in bits.
    pub const fn bits(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 64,
            Self::F32 | Self::I32 | Self::U32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::I8 | Self::U8 => 8,
            Self::I4 | Self::U4 => 4,
        }
    }

    /// The number of bytes that hold `count` elements.
    pub const fn bytes(self, count: usize) -> usize {
        match self.bits() {
            4 => count.div_ceil(2),
            bits => count * (bits / 8),
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }
}

/// A Rust type that is an [`Element`].
pub trait Number: bytemuck::Pod + Send + Sync {
    /// Which one.
    const ELEMENT: Element;
}

macro_rules! numbers {
    ($($type:ty => $element:ident),*) => {
        $(impl Number for $type {
            const ELEMENT: Element = Element::$element;
        })*
    };
}
numbers!(f64 => F64, f32 => F32, half::f16 => F16, half::bf16 => Bf16, i64 => I64, u64 => U64);
numbers!(i32 => I32, u32 => U32, i8 => I8, u8 => U8);
