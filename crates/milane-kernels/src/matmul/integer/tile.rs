//! The micro-kernel: each span is summed exactly in integers, and then scaled into f32.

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
    matmul::FEW_ROWS,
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
        let Tile {
            out,
            out_stride,
            mut addend,
            mut addend_stride,
            ..
        } = *tile;
        let (mut b, mut ahead, ahead_step) = (
            tile.b.cast::<f32>(),
            tile.ahead,
            tile.ahead_step.div_ceil(WORDS),
        );
        // A count that the compiler cannot see keeps it from unrolling the loop and spilling the sums.
        let words = std::hint::black_box(WORDS / PARTS);
        // SAFETY: the caller vouches for `R` rows and `N` vectors of every operand, over these
        // steps. A panel of integers is as wide as its tile.
        unsafe {
            if tile.steps == 0 {
                return store(tile, &[[V::zero(); N]; R]);
            }
            // Integer rows are evenly spaced, so one pointer walks them all.
            let (mut a, stride) = (
                tile.a[0].cast::<f32>(),
                tile.a[R.min(2) - 1].offset_from_unsigned(tile.a[0]) / 4,
            );
            let mut step = 0;
            while step < tile.steps {
                let mut sums = [[V::zero(); N]; R];
                if D::BIAS != 0 {
                    for r in 0..R {
                        sums[r] = [V::splat(*a.add(r * stride + WORDS + 1)); N];
                    }
                }
                let end = tile.steps.min(step + tile.span);
                loop {
                    if R > FEW_ROWS && tile.fetch.period > 0 {
                        tile.fetch.ask::<V, N>(step, step * tile.a_step);
                    }
                    for part in 0..PARTS {
                        for word in 0..words {
                            let b = b.add(word * N * V::LANES);
                            if R > FEW_ROWS {
                                simd::prefetch::<false>(ahead);
                                ahead = ahead.wrapping_add(ahead_step);
                            } else if part == 0 {
                                simd::prefetch_stream(b.cast(), 4 * N * V::LANES);
                            }
                            let mut columns = [V::zero(); N];
                            for n in 0..N {
                                columns[n] = Self::part(V::read(b.add(n * V::LANES)), part);
                            }
                            for r in 0..R {
                                let a = V::splat(*a.add(r * stride));
                                for n in 0..N {
                                    sums[r][n] = D::accumulate(sums[r][n], a, columns[n]);
                                }
                            }
                            a = a.add(1);
                        }
                    }
                    b = b.add(WORDS / PARTS * N * V::LANES);
                    if R <= FEW_ROWS {
                        simd::prefetch_stream(b.cast(), 2 * N * V::LANES);
                    }
                    step += 1;
                    if step == end {
                        break;
                    }
                    // Each step repeats its span's scales.
                    (a, b) = (a.add(ROW_WORDS - WORDS), b.add(N * V::LANES / 2));
                }
                let mut scales = [V::splat(tile.scale); N];
                for n in 0..N {
                    scales[n] =
                        scales[n] * V::load_bf16(std::slice::from_raw_parts(b.cast(), V::LANES));
                    b = b.add(V::LANES / 2);
                }
                // The registers are full, so the totals wait in the output.
                for r in 0..R {
                    let scale = V::splat(*a.add(r * stride));
                    for n in 0..N {
                        let total = V::read(addend.add(r * addend_stride + n * V::LANES));
                        sums[r][n]
                            .int_to_float()
                            .mul_add(scale * scales[n], total)
                            .write(out.add(r * out_stride + n * V::LANES));
                    }
                }
                (a, addend, addend_stride) = (a.add(ROW_WORDS - WORDS), out, out_stride);
            }
        }
    }
}
