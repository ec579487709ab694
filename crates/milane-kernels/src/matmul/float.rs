//! The micro-kernels for f32 and bf16.
//!
//! A *step* is the depth that one 32-bit word of `b` holds: one f32, or two bf16. Each step loads
//! the panel's words, broadcasts a word from each row of `a`, and multiplies all pairs.

use super::tile::{Multiply, ROWS, Tile, any_size, store};
use crate::simd::{self, Vector, dispatch};

/// The arithmetic of a step.
trait Dot<V: Vector> {
    /// Words of a row of `a` in a step.
    const PARTS: usize = 1;

    /// What word `part` of `a` multiplies, out of a vector of `b`.
    #[inline(always)]
    fn part(b: V, _part: usize) -> V {
        b
    }

    #[inline(always)]
    fn accumulate(sum: V, a: V, b: V) -> V {
        a.mul_add(b, sum)
    }
}

struct Plain;

impl<V: Vector> Dot<V> for Plain {}

/// f32 rows against pairs of bf16, which a shift and a mask widen.
struct Widening;

impl<V: Vector> Dot<V> for Widening {
    const PARTS: usize = 2;

    #[inline(always)]
    fn part(b: V, part: usize) -> V {
        if part == 0 {
            b.shift_left(16)
        } else {
            b.and(V::splat_bits(0xffff_0000))
        }
    }
}

pub(super) unsafe fn plain(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    dispatch!(V => unsafe { any_size::<V, Words<Plain>>(tile) });
}

pub(super) unsafe fn widening(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    dispatch!(V => unsafe { any_size::<V, Words<Widening>>(tile) });
}

#[cfg(target_arch = "x86_64")]
pub(super) mod native {
    use std::{arch::x86_64::*, mem::transmute};

    use super::{Dot, Tile, Words, any_size};
    use crate::simd::{Avx512, Avx512Bf16};

    struct Pairs;

    impl Dot<Avx512Bf16> for Pairs {
        #[inline(always)]
        fn accumulate(sum: Avx512Bf16, a: Avx512Bf16, b: Avx512Bf16) -> Avx512Bf16 {
            // SAFETY: only `run` reaches this, on a CPU with the instruction. Any bits are valid.
            unsafe {
                let (a, b) = (
                    transmute::<__m512, __m512bh>(a.0),
                    transmute::<__m512, __m512bh>(b.0),
                );
                Avx512(_mm512_dpbf16_ps(sum.0, a, b))
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    pub unsafe fn run(tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        unsafe { any_size::<Avx512Bf16, Words<Pairs>>(tile) }
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod native {
    use std::arch::{aarch64::float32x4_t, asm};

    use super::{Dot, Tile, Words, any_size};
    use crate::simd::Neon;

    #[inline]
    #[target_feature(enable = "bf16")]
    fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: the instruction touches only these registers.
        unsafe {
            asm!("bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h", inout(vreg) sum, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags));
        }
        sum
    }

    struct Pairs;

    impl Dot<Neon> for Pairs {
        #[inline(always)]
        fn accumulate(sum: Neon, a: Neon, b: Neon) -> Neon {
            // SAFETY: only `run` reaches this, on a CPU with the instruction.
            Neon(unsafe { bfdot(sum.0, a.0, b.0) })
        }
    }

    #[target_feature(enable = "bf16")]
    pub unsafe fn run(tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        unsafe { any_size::<Neon, Words<Pairs>>(tile) }
    }
}

/// The kernel for floats.
struct Words<D>(std::marker::PhantomData<D>);

impl<V: Vector, D: Dot<V>> Multiply<V> for Words<D> {
    #[inline(always)]
    unsafe fn multiply<const R: usize, const N: usize>(tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        unsafe { multiply::<V, D, R, N>(tile) }
    }
}

/// Hides a value from the optimizer, which would else replace one offset that all the rows share
/// by a pointer for each, and add to them all at each step.
#[inline(always)]
fn opaque(#[allow(unused_mut)] mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is no instruction at all.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

// Plain counted loops are what the optimizer unrolls into registers most reliably, and fastest.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
unsafe fn multiply<V: Vector, D: Dot<V>, const R: usize, const N: usize>(tile: &Tile) {
    // One vector of columns has too few sums to hide their latency, so steps take turns at two sets.
    let (mut sums, mut others) = ([[V::zero(); N]; R], [[V::zero(); N]; R]);
    // SAFETY: the caller vouches for `R` rows and `N` vectors of every operand, over these steps.
    unsafe {
        let mut term = Some(tile);
        while let Some(tile) = term {
            let (mut b, mut ahead, mut turn) = (tile.b, tile.ahead, 0);
            for &tap in tile.taps {
                let mut along = tap as usize * tile.tap_unit;
                let end = along + tile.steps * tile.a_step;
                while along != end {
                    let mut pause = end;
                    if tile.fetch.period > 0 {
                        tile.fetch.ask::<V, N>(turn, along);
                        (turn, pause) =
                            (turn + 1, end.min(along + tile.fetch.period * tile.a_step));
                    }
                    while along != pause {
                        simd::prefetch::<false>(ahead);
                        step::<V, D, R, N>(&tile.a, along, b, &mut sums);
                        along = opaque(along + tile.a_step);
                        b = b.wrapping_add(tile.b_step);
                        ahead = ahead.wrapping_add(tile.ahead_step);
                        if N == 1 && along != pause {
                            step::<V, D, R, N>(&tile.a, along, b, &mut others);
                            along = opaque(along + tile.a_step);
                            b = b.wrapping_add(tile.b_step);
                            ahead = ahead.wrapping_add(tile.ahead_step);
                        }
                    }
                }
            }
            term = tile.then.as_ref();
        }
        if N == 1 {
            for r in 0..R {
                sums[r][0] = sums[r][0] + others[r][0];
            }
        }
        store(tile, &sums);
    }
}

/// Adds the step that is `along` bytes into the rows of `a`, and at `b`.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
unsafe fn step<V: Vector, D: Dot<V>, const R: usize, const N: usize>(
    a: &[*const u8; ROWS],
    along: usize,
    b: *const u8,
    sums: &mut [[V; N]; R],
) {
    // SAFETY: the caller vouches for this step of `R` rows and `N` vectors.
    unsafe {
        for part in 0..D::PARTS {
            let mut columns = [V::zero(); N];
            for n in 0..N {
                columns[n] = D::part(V::read(b.cast::<f32>().add(n * V::LANES)), part);
            }
            for r in 0..R {
                let a = V::splat(a[r].add(along).cast::<f32>().add(part).read_unaligned());
                for n in 0..N {
                    sums[r][n] = D::accumulate(sums[r][n], a, columns[n]);
                }
            }
        }
    }
}
