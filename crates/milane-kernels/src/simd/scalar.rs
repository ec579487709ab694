//! Four lanes of plain Rust, which the compiler vectorizes where it can.

use std::array::from_fn;

use half::{bf16, f16};

use super::{MAX_LANES, Vector, methods, operators};

type Lanes = [f32; 4];

#[derive(Clone, Copy)]
pub(crate) struct Scalar(pub(crate) Lanes);

/// Evaluates an expression for each lane index, with no closure for the optimizer to remove.
macro_rules! lanes {
    ($i:ident => $value:expr) => {
        [
            lanes!($i = 0, $value),
            lanes!($i = 1, $value),
            lanes!($i = 2, $value),
            lanes!($i = 3, $value),
        ]
    };
    ($i:ident = $index:literal, $value:expr) => {{
        let $i = $index;
        $value
    }};
}

impl Scalar {
    /// Runs `work`, which needs no special instructions.
    #[inline(always)]
    pub(crate) fn enable<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        fn bits(self) -> [u32; 4] { bytemuck::cast(self.0) }
        fn from_bits(bits: [u32; 4]) -> Self { Self(bytemuck::cast(bits)) }
    }
}

methods! {
    fn add(a: Lanes, b: Lanes) -> Lanes { lanes!(i => a[i] + b[i]) }
    fn sub(a: Lanes, b: Lanes) -> Lanes { lanes!(i => a[i] - b[i]) }
    fn mul(a: Lanes, b: Lanes) -> Lanes { lanes!(i => a[i] * b[i]) }
    fn div(a: Lanes, b: Lanes) -> Lanes { lanes!(i => a[i] / b[i]) }
}

operators!([] Scalar: Add add add, Sub sub sub, Mul mul mul, Div div div);

impl Vector for Scalar {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    type Mask = [bool; 4];

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { from.cast::<Lanes>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { to.cast::<Lanes>().write_unaligned(self.0) }
    }

    methods! {
        fn splat(value: f32) -> Self { Self([value; 4]) }
        fn load_bf16(from: &[bf16]) -> Self { Self::from_bits(lanes!(i => u32::from(from[i].to_bits()) << 16)) }
        fn load_f16(from: &[f16]) -> Self { Self(from_fn(|i| from[i].to_f32())) }
        fn store_upper_halves(self, to: &mut [bf16]) {
            to[..4].copy_from_slice(&lanes!(i => bf16::from_bits((self.bits()[i] >> 16) as u16)));
        }
        fn concatenate_bf16(self, next: Self) -> Self {
            let mut halves = [bf16::ZERO; 8];
            self.store_bf16(&mut halves);
            next.store_bf16(&mut halves[4..]);
            Self(bytemuck::cast(halves))
        }
        fn store_f16(self, to: &mut [f16]) { to[..4].copy_from_slice(&self.0.map(f16::from_f32)) }

        fn mul_add(self, factor: Self, addend: Self) -> Self { self * factor + addend }
        fn max(self, other: Self) -> Self { Self::select(other.lt(self), self, other) }
        fn min(self, other: Self) -> Self { Self::select(self.lt(other), self, other) }
        fn sqrt(self) -> Self { Self(lanes!(i => self.0[i].sqrt())) }
        fn round(self) -> Self { Self(lanes!(i => self.0[i].round_ties_even())) }
        fn floor(self) -> Self { Self(lanes!(i => self.0[i].floor())) }

        fn lt(self, other: Self) -> [bool; 4] { lanes!(i => self.0[i] < other.0[i]) }
        fn le(self, other: Self) -> [bool; 4] { lanes!(i => self.0[i] <= other.0[i]) }
        fn eq(self, other: Self) -> [bool; 4] { lanes!(i => self.0[i] == other.0[i]) }
        fn select(mask: [bool; 4], yes: Self, no: Self) -> Self { Self(lanes!(i => if mask[i] { yes.0[i] } else { no.0[i] })) }

        fn and(self, other: Self) -> Self { Self::from_bits(lanes!(i => self.bits()[i] & other.bits()[i])) }
        fn or(self, other: Self) -> Self { Self::from_bits(lanes!(i => self.bits()[i] | other.bits()[i])) }
        fn xor(self, other: Self) -> Self { Self::from_bits(lanes!(i => self.bits()[i] ^ other.bits()[i])) }
        fn add_bits(self, other: Self) -> Self { Self::from_bits(lanes!(i => self.bits()[i].wrapping_add(other.bits()[i]))) }
        fn shift_left(self, count: u32) -> Self { Self::from_bits(lanes!(i => self.bits()[i] << count)) }
        fn shift_right(self, count: u32) -> Self { Self::from_bits(lanes!(i => self.bits()[i] >> count)) }
        fn int_to_float(self) -> Self { Self(lanes!(i => self.bits()[i] as i32 as f32)) }

        fn sum(self) -> f32 { (self.0[0] + self.0[2]) + (self.0[1] + self.0[3]) }
        fn max_lane(self) -> f32 { self.0[0].max(self.0[1]).max(self.0[2].max(self.0[3])) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            let old = *rows;
            for (column, row) in rows[..4].iter_mut().enumerate() {
                row.0 = lanes!(i => old[i].0[column]);
            }
        }
    }
}
