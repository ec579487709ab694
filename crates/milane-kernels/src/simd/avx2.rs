//! Eight lanes of AVX2.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Vector, methods, operators};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(pub(crate) __m256);

impl Avx2 {
    /// Compiles `work` with this type's instructions.
    #[inline(always)]
    pub(crate) fn enable<R>(work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the type is only used on a CPU that has its instructions.
        unsafe { enabled(work) }
    }

    methods! {
        pub(crate) fn bits(self) -> __m256i { _mm256_castps_si256(self.0) }
        pub(crate) fn from_bits(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }
        fn halves(self) -> [__m128; 2] { [_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0)] }
        fn first_lanes(count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }
}

operators!([] Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        Self(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    methods! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn load_or(from: &[f32], fill: f32) -> Self {
            if from.len() >= 8 {
                return Self::load(from);
            }
            let mask = Self::first_lanes(from.len());
            Self::select(_mm256_castsi256_ps(mask), Self(_mm256_maskload_ps(from.as_ptr(), mask)), Self::splat(fill))
        }
        fn store_some(self, to: &mut [f32]) {
            if to.len() >= 8 {
                return self.store(to);
            }
            _mm256_maskstore_ps(to.as_mut_ptr(), Self::first_lanes(to.len()), self.0);
        }
        fn load_bf16(from: &[bf16]) -> Self {
            Self::from_bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..8].as_ptr().cast()))).shift_left(16)
        }
        fn load_f16(from: &[f16]) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast()))) }
        fn store_upper_halves(self, to: &mut [bf16]) {
            let [low, high] = self.shift_right(16).halves();
            let halves = _mm_packus_epi32(_mm_castps_si128(low), _mm_castps_si128(high));
            _mm_storeu_si128(to[..8].as_mut_ptr().cast(), halves);
        }
        fn concatenate_bf16(self, next: Self) -> Self {
            let packed = _mm256_packus_epi32(self.round_to_bf16().shift_right(16).bits(), next.round_to_bf16().shift_right(16).bits());
            Self::from_bits(_mm256_permute4x64_epi64::<0b11_01_10_00>(packed))
        }
        fn store_f16(self, to: &mut [f16]) {
            _mm_storeu_si128(to[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        }

        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn round(self) -> Self { Self(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)) }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }

        fn lt(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn le(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __m256, yes: Self, no: Self) -> Self { Self(_mm256_blendv_ps(no.0, yes.0, mask)) }

        fn and(self, other: Self) -> Self { Self(_mm256_and_ps(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_ps(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm256_xor_ps(self.0, other.0)) }
        fn add_bits(self, other: Self) -> Self { Self::from_bits(_mm256_add_epi32(self.bits(), other.bits())) }
        fn shift_left(self, count: u32) -> Self { Self::from_bits(_mm256_sllv_epi32(self.bits(), _mm256_set1_epi32(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self::from_bits(_mm256_srlv_epi32(self.bits(), _mm256_set1_epi32(count as i32))) }
        fn int_to_float(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }

        fn sum(self) -> f32 {
            let [low, high] = self.halves();
            let four = _mm_add_ps(low, high);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn max_lane(self) -> f32 {
            let [low, high] = self.halves();
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn transpose(rows: &mut [Self; MAX_LANES]) {
            // Swap the off-diagonal 4×4 blocks, then transpose all four with two perfect shuffles.
            for i in 0..4 {
                let (top, bottom) = (rows[i].0, rows[i + 4].0);
                rows[i].0 = _mm256_permute2f128_ps::<0x20>(top, bottom);
                rows[i + 4].0 = _mm256_permute2f128_ps::<0x31>(top, bottom);
            }
            for first in [0, 4, 0, 4] {
                let old = *rows;
                for i in 0..2 {
                    rows[first + 2 * i].0 = _mm256_unpacklo_ps(old[first + i].0, old[first + i + 2].0);
                    rows[first + 2 * i + 1].0 = _mm256_unpackhi_ps(old[first + i].0, old[first + i + 2].0);
                }
            }
        }
    }
}
