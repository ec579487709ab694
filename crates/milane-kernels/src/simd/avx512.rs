//! Sixteen lanes of AVX-512.

use std::{arch::x86_64::*, mem::transmute};

use half::{bf16, f16};

use super::{MAX_LANES, Vector, methods, operators};

/// With `BF16`, rounding to bf16 takes one instruction, which flushes subnormals to zero.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const BF16: bool = false>(pub(crate) __m512);

pub(crate) type Avx512Bf16 = Avx512<true>;

impl<const BF16: bool> Avx512<BF16> {
    /// Compiles `work` with this type's instructions.
    #[inline(always)]
    pub(crate) fn enable<R>(work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled_with_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the type is only used on a CPU that has its instructions.
        unsafe {
            if BF16 {
                enabled_with_bf16(work)
            } else {
                enabled(work)
            }
        }
    }

    methods! {
        pub(crate) fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
        pub(crate) fn from_bits(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
    }
}

#[rustfmt::skip]
const UPPER_HALVES: [u16; 32] = [
    1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
    33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63,
];
#[rustfmt::skip]
const INTERLEAVED: [u16; 32] = [
    0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23,
    8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31,
];

/// The first `count` lanes, for `count` under 16.
#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    (1 << count) - 1
}

operators!([const BF16: bool] Avx512<BF16>: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl<const BF16: bool> Vector for Avx512<BF16> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    methods! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn load_or(from: &[f32], fill: f32) -> Self {
            if from.len() >= 16 {
                return Self::load(from);
            }
            Self(_mm512_mask_loadu_ps(_mm512_set1_ps(fill), first_lanes(from.len()), from.as_ptr()))
        }
        fn store_some(self, to: &mut [f32]) {
            if to.len() >= 16 {
                return self.store(to);
            }
            _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), self.0);
        }
        fn load_bf16(from: &[bf16]) -> Self {
            let halves = _mm256_loadu_si256(from[..16].as_ptr().cast());
            Self::from_bits(_mm512_cvtepu16_epi32(halves)).shift_left(16)
        }
        fn load_some_bf16(from: &[bf16]) -> Self {
            let halves = _mm256_maskz_loadu_epi16(first_lanes(from.len().min(15)), from.as_ptr().cast());
            Self::from_bits(_mm512_cvtepu16_epi32(halves)).shift_left(16)
        }
        fn store_some_bf16(self, to: &mut [bf16]) {
            let halves = _mm512_castsi512_si256(self.concatenate_bf16(self).bits());
            _mm256_mask_storeu_epi16(to.as_mut_ptr().cast(), first_lanes(to.len().min(15)), halves);
        }
        fn load_f16(from: &[f16]) -> Self {
            Self(_mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())))
        }
        fn store_upper_halves(self, to: &mut [bf16]) {
            let halves = _mm512_cvtepi32_epi16(self.shift_right(16).bits());
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), halves);
        }
        fn store_bf16(self, to: &mut [bf16]) {
            if !BF16 {
                return self.round_to_bf16().store_upper_halves(to);
            }
            to[..16].as_mut_ptr().cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(self.0));
        }
        fn concatenate_bf16(self, next: Self) -> Self {
            if BF16 {
                return Self(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(next.0, self.0)));
            }
            let upper_halves = transmute::<[u16; 32], __m512i>(UPPER_HALVES);
            Self::from_bits(_mm512_permutex2var_epi16(self.round_to_bf16().bits(), upper_halves, next.round_to_bf16().bits()))
        }
        fn interleave_bf16(self, odd: Self) -> Self {
            if !BF16 {
                return self.round_to_bf16().shift_right(16).or(odd.round_to_bf16());
            }
            Self::from_bits(_mm512_permutexvar_epi16(transmute::<[u16; 32], __m512i>(INTERLEAVED), self.concatenate_bf16(odd).bits()))
        }
        fn store_f16(self, to: &mut [f16]) {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), halves);
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)) }
        fn floor(self) -> Self { Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0)) }
        fn scale_by_normal_power(self, exponent: Self) -> Self { self.scale_by_power_of_two(exponent) }
        fn scale_by_power_of_two(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }

        fn lt(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn le(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, yes: Self, no: Self) -> Self { Self(_mm512_mask_blend_ps(mask, no.0, yes.0)) }

        fn and(self, other: Self) -> Self { Self(_mm512_and_ps(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_ps(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm512_xor_ps(self.0, other.0)) }
        fn add_bits(self, other: Self) -> Self { Self::from_bits(_mm512_add_epi32(self.bits(), other.bits())) }
        fn shift_left(self, count: u32) -> Self { Self::from_bits(_mm512_sllv_epi32(self.bits(), _mm512_set1_epi32(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self::from_bits(_mm512_srlv_epi32(self.bits(), _mm512_set1_epi32(count as i32))) }
        fn int_to_float(self) -> Self { Self(_mm512_cvtepi32_ps(self.bits())) }

        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn max_lane(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn sum_each(rows: [Self; MAX_LANES]) -> Self {
            // Each round adds neighbouring lanes, and packs two vectors into one.
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            let mut rows = rows;
            for count in [8, 4, 2, 1] {
                for i in 0..count {
                    let (a, b) = (rows[2 * i].0, rows[2 * i + 1].0);
                    rows[i].0 = _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
                }
            }
            rows[0]
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Four perfect shuffles of the upper and lower eight rows make a transpose.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let old = *rows;
                for i in 0..8 {
                    rows[2 * i].0 = _mm512_permutex2var_ps(old[i].0, low, old[i + 8].0);
                    rows[2 * i + 1].0 = _mm512_permutex2var_ps(old[i].0, high, old[i + 8].0);
                }
            }
        }
    }
}
