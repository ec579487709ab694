//! What all micro-kernels share. Each sums a tile in registers: up to six rows by one panel of columns.

use std::{ptr, slice};

use super::{
    Format, Panels, Precision,
    fetch::{Fetch, Lines},
    float, integer,
};
use crate::{Isa, bf16, simd::Vector};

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
            (Format::F32, ..) => (RowType::F32, float::plain),
            (Format::Int8, ..) => (RowType::Int8, integer::kernel::<1>()),
            (Format::Int4, ..) => (RowType::Int8, integer::kernel::<2>()),
            (Format::Bf16, Precision::F32, _) => (RowType::F32, float::widening),
            #[cfg(target_arch = "x86_64")]
            (Format::Bf16, _, Isa::Avx512Bf16) => (RowType::Bf16, float::native::run),
            #[cfg(target_arch = "aarch64")]
            (Format::Bf16, _, Isa::NeonBf16) => (RowType::Bf16, float::native::run),
            (Format::Bf16, ..) => (RowType::RoundedF32, float::widening),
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

/// A micro-kernel for each size of tile.
pub(super) trait Multiply<V: Vector> {
    /// Computes a tile of `R` rows and `N` vectors, whose pointers must be valid for those sizes.
    unsafe fn multiply<const R: usize, const N: usize>(tile: &Tile);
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
