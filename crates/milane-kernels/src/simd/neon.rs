//! Four lanes of NEON.

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Vector, methods, operators};

#[derive(Clone, Copy)]
pub(crate) struct Neon(pub(crate) float32x4_t);

impl Neon {
    /// Runs `work`: every aarch64 target already has these instructions.
    #[inline(always)]
    pub(crate) fn enable<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        fn bits(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn from_bits(bits: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(bits)) }
    }
}

operators!([] Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Mask = uint32x4_t;

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { from.cast::<float32x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { to.cast::<float32x4_t>().write_unaligned(self.0) }
    }

    methods! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn load_bf16(from: &[bf16]) -> Self { Self::from_bits(vshll_n_u16::<16>(vld1_u16(from[..4].as_ptr().cast()))) }
        fn load_f16(from: &[f16]) -> Self { Self(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from[..4].as_ptr().cast())))) }
        fn store_upper_halves(self, to: &mut [bf16]) { vst1_u16(to[..4].as_mut_ptr().cast(), vshrn_n_u32::<16>(self.bits())) }
        fn concatenate_bf16(self, next: Self) -> Self {
            let halves = vuzp2q_u16(vreinterpretq_u16_f32(self.round_to_bf16().0), vreinterpretq_u16_f32(next.round_to_bf16().0));
            Self(vreinterpretq_f32_u16(halves))
        }
        fn store_f16(self, to: &mut [f16]) { vst1_u16(to[..4].as_mut_ptr().cast(), vreinterpret_u16_f16(vcvt_f16_f32(self.0))) }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self::select(other.lt(self), self, other) }
        fn min(self, other: Self) -> Self { Self::select(self.lt(other), self, other) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn floor(self) -> Self { Self(vrndmq_f32(self.0)) }

        fn lt(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn le(self, other: Self) -> uint32x4_t { vcleq_f32(self.0, other.0) }
        fn eq(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn select(mask: uint32x4_t, yes: Self, no: Self) -> Self { Self(vbslq_f32(mask, yes.0, no.0)) }

        fn and(self, other: Self) -> Self { Self::from_bits(vandq_u32(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::from_bits(vorrq_u32(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::from_bits(veorq_u32(self.bits(), other.bits())) }
        fn add_bits(self, other: Self) -> Self { Self::from_bits(vaddq_u32(self.bits(), other.bits())) }
        fn shift_left(self, count: u32) -> Self { Self::from_bits(vshlq_u32(self.bits(), vdupq_n_s32(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self::from_bits(vshlq_u32(self.bits(), vdupq_n_s32(-(count as i32)))) }
        fn int_to_float(self) -> Self { Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0))) }

        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn max_lane(self) -> f32 { vmaxvq_f32(self.0) }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Two perfect shuffles of the upper and lower two rows make a transpose.
            for _ in 0..2 {
                let old = *rows;
                for i in 0..2 {
                    rows[2 * i].0 = vzip1q_f32(old[i].0, old[i + 2].0);
                    rows[2 * i + 1].0 = vzip2q_f32(old[i].0, old[i + 2].0);
                }
            }
        }
    }
}
