//! Micro-kernels: up to six rows by one panel of columns, summed in registers.
//!
//! A *step* is the depth that one 32-bit word of `b` holds: one f32, or two bf16. Each step loads
//! the panel's words, broadcasts a word from each row of `a`, and multiplies all pairs.

use std::{ptr, slice};

use super::{
    Format, Panels, Precision,
    fetch::{Fetch, Lines},
    integer,
};
use crate::{
    Isa, bf16,
    simd::{self, Vector, dispatch},
};

/// Rows in a full tile. With four vectors of columns, that fills 32 registers; with two, 16.
pub(super) const ROWS: usize = 6;
/// Columns in the widest tile of any instruction set.
pub(super) const MAX_COLUMNS: usize = 64;

/// The lanes in a vector and the columns in a full tile.
pub(super) fn lanes_and_columns(isa: Isa) -> (usize, usize) {
    match isa {
        Isa::Scalar => (4, 8),
        Isa::Avx2 => (8, 16),
        Isa::Avx512 | Isa::Avx512Vnni | Isa::Avx512Bf16 => (16, 64),
        Isa::Neon | Isa::NeonDot | Isa::NeonBf16 => (4, 16),
    }
}

/// Where one tile's operands are. It computes `out = clamp(scale · a·b + addend + bias)`.
pub(super) struct Tile<'a> {
    pub rows: usize,
    pub vectors: usize,
    pub a: [*const u8; ROWS],
    /// A row of `a` is one run of `steps` for each tap, that many times `tap_unit` bytes along.
    pub taps: &'a [u32],
    pub tap_unit: usize,
    pub steps: usize,
    /// The steps that share their scales, in integers.
    pub span: usize,
    /// The bytes from one step of a row of `a` to the next; not 0.
    pub a_step: usize,
    pub b: *const u8,
    pub b_step: usize,
    /// Memory that a later tile needs, asked for a little at each step. It need not be valid.
    pub ahead: *const u8,
    pub ahead_step: usize,
    pub scale: f32,
    /// It points to bf16 if `adds_bf16`. The stride counts values.
    pub addend: *const f32,
    pub addend_stride: usize,
    /// It points to bf16 if `is_bf16`. The stride counts values.
    pub out: *mut f32,
    pub out_stride: usize,
    pub fetch: Fetch,
    // Only kernels that [can end](Kernel::can_end) a product heed the rest.
    pub is_bf16: bool,
    pub adds_bf16: bool,
    /// It may be null.
    pub bias: *const f32,
    pub clamp: Option<[f32; 2]>,
    /// A tile whose factors' product is summed with this one's, before the scale. It may be null.
    pub then: *const Tile<'a>,
}

impl Tile<'_> {
    /// A plain product of `steps`, with no operands yet.
    #[inline(always)]
    pub fn new(steps: usize, a_step: usize) -> Self {
        let near = Lines::ZEROS.start;
        Self {
            rows: 0,
            vectors: 0,
            a: [near; ROWS],
            taps: &[0],
            tap_unit: 0,
            steps,
            span: 1,
            a_step,
            b: near,
            b_step: 0,
            ahead: near,
            ahead_step: 0,
            scale: 1.0,
            addend: near.cast(),
            addend_stride: 0,
            out: ptr::null_mut(),
            out_stride: 0,
            fetch: Fetch {
                period: 0,
                a: [near; ROWS],
                lines: [Lines::ZEROS; 2],
            },
            is_bf16: false,
            adds_bf16: false,
            bias: ptr::null(),
            clamp: None,
            then: ptr::null(),
        }
    }

    /// Makes it add these f32 or bf16 values.
    #[inline(always)]
    pub fn add(&mut self, lines: Lines) {
        (self.addend, self.adds_bf16) = (lines.start.cast(), lines.is_narrow());
        self.addend_stride = lines.stride >> if lines.is_narrow() { 1 } else { 2 };
    }
}

/// How a kernel wants the rows of `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RowType {
    F32,
    /// f32 values that bf16 can hold.
    RoundedF32,
    Bf16,
    /// Blocks of bytes, each with its scale.
    Int8,
}

/// A micro-kernel and the operands that it takes.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub row_type: RowType,
    pub format: Format,
    /// The steps that share their scales, in integers.
    pub span: usize,
    /// Safe to call when the tile's pointers are valid for its sizes.
    pub run: unsafe fn(&Tile),
}

impl Kernel {
    /// The current instruction set's kernel for `b` in `format`.
    pub fn new(format: Format, precision: Precision) -> Self {
        let (row_type, run): (_, unsafe fn(&Tile)) = match (format, precision, Isa::current()) {
            (Format::F32, ..) => (RowType::F32, plain),
            (Format::Int8, ..) => (RowType::Int8, integer::kernel::<1>()),
            (Format::Int4, ..) => (RowType::Int8, integer::kernel::<2>()),
            (Format::Bf16, Precision::F32, _) => (RowType::F32, widening),
            #[cfg(target_arch = "x86_64")]
            (Format::Bf16, _, Isa::Avx512Bf16) => (RowType::Bf16, native::run),
            #[cfg(target_arch = "aarch64")]
            (Format::Bf16, _, Isa::NeonBf16) => (RowType::Bf16, native::run),
            (Format::Bf16, ..) => (RowType::RoundedF32, widening),
        };
        Self {
            row_type,
            format,
            span: 1,
            run,
        }
    }

    /// The kernel for `b` in this layout.
    pub fn of(layout: &Panels, precision: Precision) -> Self {
        layout.check_isa();
        Self {
            span: layout.span,
            ..Self::new(layout.format, precision)
        }
    }

    /// A kernel that [can end](Self::can_end) another's sums, when it is given no steps.
    pub fn for_endings() -> Self {
        let precision = if Isa::current().has_bf16() {
            Precision::Bf16
        } else {
            Precision::F32
        };
        Self::new(precision.format(), precision)
    }

    /// Whether it can add a bias, clamp, and store bf16. Others keep their totals in the output.
    pub fn can_end(&self) -> bool {
        self.row_type != RowType::Int8
    }

    /// The bytes of a row of `a` that one step reads.
    pub fn row_step(&self) -> usize {
        match self.row_type {
            RowType::F32 | RowType::RoundedF32 => 4 * self.format.step(),
            RowType::Bf16 => 4,
            RowType::Int8 => 4 * integer::ROW_WORDS,
        }
    }
}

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

unsafe fn plain(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    dispatch!(V => unsafe { any_size::<V, Words<Plain>>(tile) });
}

unsafe fn widening(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    dispatch!(V => unsafe { any_size::<V, Words<Widening>>(tile) });
}

#[cfg(target_arch = "x86_64")]
mod native {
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
mod native {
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

/// A micro-kernel for each size of tile.
pub(super) trait Multiply<V: Vector> {
    /// Computes a tile of `R` rows and `N` vectors, whose pointers must be valid for those sizes.
    unsafe fn multiply<const R: usize, const N: usize>(tile: &Tile);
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

/// Runs the kernel that has the tile's rows and vectors as constants.
#[inline(always)]
pub(super) unsafe fn any_size<V: Vector, M: Multiply<V>>(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    unsafe {
        match tile.vectors {
            1 => any_rows::<V, M, 1>(tile),
            // Only sets with 32 registers have wider tiles.
            3 if const { V::REGISTERS == 32 } => any_rows::<V, M, 3>(tile),
            4 if const { V::REGISTERS == 32 } => any_rows::<V, M, 4>(tile),
            _ => any_rows::<V, M, 2>(tile),
        }
    }
}

#[inline(always)]
unsafe fn any_rows<V: Vector, M: Multiply<V>, const N: usize>(tile: &Tile) {
    // SAFETY: the caller vouches for the tile.
    unsafe {
        match tile.rows {
            1 => M::multiply::<1, N>(tile),
            2 => M::multiply::<2, N>(tile),
            3 => M::multiply::<3, N>(tile),
            4 => M::multiply::<4, N>(tile),
            5 => M::multiply::<5, N>(tile),
            _ => M::multiply::<6, N>(tile),
        }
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
    let mut sums = [[V::zero(); N]; R];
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
                        for part in 0..D::PARTS {
                            let mut columns = [V::zero(); N];
                            for n in 0..N {
                                columns[n] =
                                    D::part(V::read(b.cast::<f32>().add(n * V::LANES)), part);
                            }
                            for r in 0..R {
                                let a = V::splat(
                                    tile.a[r]
                                        .add(along)
                                        .cast::<f32>()
                                        .add(part)
                                        .read_unaligned(),
                                );
                                for n in 0..N {
                                    sums[r][n] = D::accumulate(sums[r][n], a, columns[n]);
                                }
                            }
                        }
                        along = opaque(along + tile.a_step);
                        b = b.wrapping_add(tile.b_step);
                        ahead = ahead.wrapping_add(tile.ahead_step);
                    }
                }
            }
            term = tile.then.as_ref();
        }
        store(tile, &sums);
    }
}

#[allow(clippy::needless_range_loop)]
#[inline(always)]
pub(super) unsafe fn store<V: Vector, const R: usize, const N: usize>(
    tile: &Tile,
    sums: &[[V; N]; R],
) {
    let Tile {
        addend,
        addend_stride,
        out,
        out_stride,
        bias,
        ..
    } = *tile;
    let (scale, mut sums) = (V::splat(tile.scale), *sums);
    // SAFETY: the caller vouches for `R` rows and `N` vectors of each operand.
    unsafe {
        if tile.adds_bf16 {
            for r in 0..R {
                let row = slice::from_raw_parts(
                    addend.cast::<bf16>().add(r * addend_stride),
                    N * V::LANES,
                );
                for n in 0..N {
                    sums[r][n] = sums[r][n].mul_add(scale, V::load_bf16(&row[n * V::LANES..]));
                }
            }
        } else {
            for r in 0..R {
                for n in 0..N {
                    sums[r][n] = sums[r][n]
                        .mul_add(scale, V::read(addend.add(r * addend_stride + n * V::LANES)));
                }
            }
        }
        if !bias.is_null() {
            for r in 0..R {
                for n in 0..N {
                    sums[r][n] = sums[r][n] + V::read(bias.add(n * V::LANES));
                }
            }
        }
        if let Some([min, max]) = tile.clamp {
            for r in 0..R {
                for n in 0..N {
                    sums[r][n] = V::splat(max).min(V::splat(min).max(sums[r][n]));
                }
            }
        }
        if tile.is_bf16 {
            for r in 0..R {
                let row = out.cast::<bf16>().add(r * out_stride);
                for n in 0..N / 2 {
                    sums[r][2 * n]
                        .concatenate_bf16(sums[r][2 * n + 1])
                        .write(row.add(2 * n * V::LANES).cast());
                }
                if N % 2 == 1 {
                    sums[r][N - 1].store_bf16(slice::from_raw_parts_mut(
                        row.add((N - 1) * V::LANES),
                        V::LANES,
                    ));
                }
            }
        } else {
            for r in 0..R {
                for n in 0..N {
                    sums[r][n].write(out.add(r * out_stride + n * V::LANES));
                }
            }
        }
    }
}
