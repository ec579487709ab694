//! The micro-kernel: each block is summed exactly in integers, and then scaled into f32.

use std::marker::PhantomData;

#[cfg(target_arch = "aarch64")]
use super::dots::arm::Bytes128;
#[cfg(target_arch = "x86_64")]
use super::dots::x86::{Bytes512, Pairs256};
use super::{
    BIAS, LEVELS, ROW_WORDS, WORDS,
    dots::{Dot, Portable},
};
use crate::{
    Isa,
    matmul::tile::{Multiply, Tile, any_size, store},
    simd::{self, Vector},
};

/// The current instruction set's kernel, for `b` with `PARTS` values in a byte.
pub(in crate::matmul) fn kernel<const PARTS: usize>() -> unsafe fn(&Tile) {
    macro_rules! with {
        ($dot:ty $(, $features:literal)?) => {{
            $(#[target_feature(enable = $features)])?
            unsafe fn run<const PARTS: usize>(tile: &Tile) {
                // SAFETY: the caller vouches for the tile.
                unsafe { any_size::<<$dot as Dot>::V, Blocks<$dot, PARTS>>(tile) }
            }
            run::<PARTS>
        }};
    }
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni | Isa::Avx512Bf16 => with!(
            Bytes512<true>,
            "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
        ),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => with!(Bytes512<false>, "avx512f,avx512bw,avx512dq,avx512vl"),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => with!(Pairs256, "avx2,fma,f16c"),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonDot | Isa::NeonBf16 => with!(Bytes128<true>, "dotprod"),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => with!(Bytes128<false>),
        _ => with!(Portable),
    }
}

struct Blocks<D, const PARTS: usize>(PhantomData<D>);

impl<D: Dot, const PARTS: usize> Blocks<D, PARTS> {
    const TABLE: [u8; 16] = {
        let (mut table, mut code) = ([0; 16], 0);
        while code < 16 {
            table[code] = LEVELS[code] as u8 ^ D::BIAS;
            code += 1;
        }
        table
    };

    /// Part `part` of a stored vector of `b`, as the bytes that `D` takes.
    #[inline(always)]
    fn part(stored: D::V, part: usize) -> D::V {
        if PARTS == 1 {
            return stored.xor(Vector::splat_bits(u32::from_ne_bytes([BIAS ^ D::BIAS; 4])));
        }
        D::look_up(
            Self::TABLE,
            stored
                .shift_right(4 * part as u32)
                .and(Vector::splat_bits(0x0f0f_0f0f)),
        )
    }
}

impl<V: Vector, D: Dot<V = V>, const PARTS: usize> Multiply<V> for Blocks<D, PARTS> {
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn multiply<const R: usize, const N: usize>(tile: &Tile) {
        let mut totals = [[V::zero(); N]; R];
        let (mut b, mut ahead) = (tile.b.cast::<f32>(), tile.ahead);
        let ahead_step = tile.ahead_step.div_ceil(WORDS / PARTS);
        // SAFETY: the caller vouches for `R` rows and `N` vectors of every operand, over these
        // steps. A panel of integers is as wide as its tile.
        unsafe {
            let a = |row: usize, word: usize| tile.a[row].cast::<f32>().add(word).read_unaligned();
            for step in 0..tile.steps {
                let (mut sums, first) = ([[V::zero(); N]; R], step * ROW_WORDS);
                if D::BIAS != 0 {
                    for r in 0..R {
                        sums[r] = [V::splat(a(r, first + WORDS + 1)); N];
                    }
                }
                let mut word = first;
                // An end that the compiler cannot see keeps it from unrolling the loop and spilling the sums.
                let end = std::hint::black_box(first + WORDS);
                while word != end {
                    simd::prefetch::<false>(ahead);
                    for part in 0..PARTS {
                        let mut columns = [V::zero(); N];
                        for n in 0..N {
                            columns[n] = Self::part(V::read(b.add(n * V::LANES)), part);
                        }
                        for r in 0..R {
                            let a = V::splat(a(r, word + part));
                            for n in 0..N {
                                sums[r][n] = D::accumulate(sums[r][n], a, columns[n]);
                            }
                        }
                    }
                    (word, b, ahead) = (
                        word + PARTS,
                        b.add(N * V::LANES),
                        ahead.wrapping_add(ahead_step),
                    );
                }
                for n in 0..N {
                    let scales = V::load_bf16(std::slice::from_raw_parts(b.cast(), V::LANES));
                    for r in 0..R {
                        let scale = scales * V::splat(a(r, first + WORDS));
                        totals[r][n] = sums[r][n].int_to_float().mul_add(scale, totals[r][n]);
                    }
                    b = b.add(V::LANES / 2);
                }
            }
            store(tile, &totals);
        }
    }
}
