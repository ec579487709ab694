//! Slices and matrices of floating-point values in any storage type, read and written as f32.
//!
//! The storage type is a run-time value. The branch on it is perfectly predicted and hides behind
//! the memory traffic, so one compiled loop serves every mix of types.

use std::{marker::PhantomData, ops::Range, slice};

use half::{bf16, f16};

use crate::simd::{MAX_LANES, Vector, dispatch};

/// Values to read.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

/// Values to write, rounded to nearest even.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum FloatsMut<'a> {
    F32(&'a mut [f32]),
    Bf16(&'a mut [bf16]),
    F16(&'a mut [f16]),
}

/// Evaluates an expression on the slice inside, whatever its type.
macro_rules! any {
    ($value:expr, $from:ident($slice:ident) => $to:ident($body:expr)) => {
        match $value {
            $from::F32($slice) => $to::F32($body),
            $from::Bf16($slice) => $to::Bf16($body),
            $from::F16($slice) => $to::F16($body),
        }
    };
    ($value:expr, $from:ident($slice:ident) => $body:expr) => {
        match $value {
            $from::F32($slice) => $body,
            $from::Bf16($slice) => $body,
            $from::F16($slice) => $body,
        }
    };
}

/// Evaluates an expression on the slice inside some [`Floats`], compiled once for each [`Stored`] type.
macro_rules! with_slice {
    ($values:expr, $slice:ident => $body:expr) => {
        match $values {
            $crate::Floats::F32($slice) => $body,
            $crate::Floats::Bf16($slice) => $body,
            $crate::Floats::F16($slice) => $body,
        }
    };
}
pub(crate) use with_slice;

/// A storage type, for loops that are too tight to test it each time.
pub(crate) trait Stored: Sized {
    const IS_BF16: bool;

    /// The vector at `at`.
    ///
    /// # Safety
    /// It must lie within `values`.
    unsafe fn read<V: Vector>(values: &[Self], at: usize) -> V;
}

macro_rules! stored {
    ($($type:ty => $load:ident $is_bf16:literal),*) => {$(
        impl Stored for $type {
            const IS_BF16: bool = $is_bf16;

            #[inline(always)]
            unsafe fn read<V: Vector>(values: &[Self], at: usize) -> V {
                // SAFETY: the caller vouches for the range.
                V::$load(unsafe { values.get_unchecked(at..at + V::LANES) })
            }
        }
    )*};
}
stored!(f32 => load false, bf16 => load_bf16 true, f16 => load_f16 false);

macro_rules! from_slices {
    ($($variant:ident $type:ty),*) => {$(
        impl<'a> From<&'a [$type]> for Floats<'a> {
            fn from(values: &'a [$type]) -> Self {
                Self::$variant(values)
            }
        }

        impl<'a> From<&'a mut [$type]> for FloatsMut<'a> {
            fn from(values: &'a mut [$type]) -> Self {
                Self::$variant(values)
            }
        }
    )*};
}
from_slices!(F32 f32, Bf16 bf16, F16 f16);

impl Floats<'_> {
    /// How many values.
    #[inline(always)]
    pub fn len(self) -> usize {
        any!(self, Floats(values) => values.len())
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The values in `range`.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        any!(self, Floats(values) => Floats(&values[range]))
    }

    /// One value.
    #[allow(clippy::useless_conversion)]
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        any!(self, Floats(values) => values[index].into())
    }

    /// The values from `at` on, and zeros past the end.
    #[inline(always)]
    pub(crate) fn load<V: Vector>(self, at: usize) -> V {
        // A masked load of nothing, from no valid address, costs some CPUs hundreds of cycles.
        if at >= self.len() {
            return V::zero();
        }
        match self {
            Self::F32(values) => V::load_or(&values[at..], 0.0),
            Self::Bf16(values) => match values.get(at..at + V::LANES) {
                Some(whole) => V::load_bf16(whole),
                None => V::load_some_bf16(&values[at..]),
            },
            Self::F16(values) => match values.get(at..at + V::LANES) {
                Some(whole) => V::load_f16(whole),
                None => V::load_f16(&padded(values, at)),
            },
        }
    }

    /// A whole vector from `at` on.
    ///
    /// # Safety
    /// It must have those values.
    #[inline(always)]
    pub(crate) unsafe fn read<V: Vector>(self, at: usize) -> V {
        let lanes = at..at + V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32(values) => V::read(values.as_ptr().add(at)),
                Self::Bf16(values) => V::load_bf16(values.get_unchecked(lanes)),
                Self::F16(values) => V::load_f16(values.get_unchecked(lanes)),
            }
        }
    }

    /// The first value's address, and the bytes that a value takes.
    #[inline(always)]
    pub(crate) fn raw(self) -> (*const u8, usize) {
        let size = if matches!(self, Self::F32(_)) { 4 } else { 2 };
        (any!(self, Floats(values) => values.as_ptr().cast()), size)
    }
}

#[inline(always)]
fn padded<T: Copy + Default>(values: &[T], at: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    let rest = &values[at..];
    lanes[..rest.len()].copy_from_slice(rest);
    lanes
}

#[inline(always)]
fn copy_start<T: Copy>(lanes: &[T], to: &mut [T]) {
    to.copy_from_slice(&lanes[..to.len()]);
}

impl<'a> FloatsMut<'a> {
    /// The slice inside.
    ///
    /// # Panics
    /// If it is of another type.
    pub fn into_f32(self) -> &'a mut [f32] {
        match self {
            Self::F32(values) => values,
            _ => panic!("the values are not f32"),
        }
    }

    /// The same values, to read.
    #[inline(always)]
    pub fn as_floats(&self) -> Floats<'_> {
        any!(self, FloatsMut(values) => Floats(values))
    }

    /// The values in `range`.
    #[inline(always)]
    pub fn slice(&mut self, range: Range<usize>) -> FloatsMut<'_> {
        any!(self, FloatsMut(values) => FloatsMut(&mut values[range]))
    }

    /// Sets every value to zero.
    pub fn clear(&mut self) {
        any!(self, FloatsMut(values) => bytemuck::fill_zeroes(values));
    }

    /// Converts as many values from `source`.
    pub fn copy_from(&mut self, source: Floats) {
        assert_eq!(self.as_floats().len(), source.len());
        dispatch!(bf16 V => for at in (0..source.len()).step_by(V::LANES) {
            self.store(at, source.load::<V>(at));
        });
    }

    /// Writes a whole vector from `at` on.
    ///
    /// # Safety
    /// It must have those values.
    #[inline(always)]
    pub(crate) unsafe fn write<V: Vector>(&mut self, at: usize, vector: V) {
        let lanes = at..at + V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32(values) => vector.write(values.as_mut_ptr().add(at)),
                Self::Bf16(values) => vector.store_bf16(values.get_unchecked_mut(lanes)),
                Self::F16(values) => vector.store_f16(values.get_unchecked_mut(lanes)),
            }
        }
    }

    /// Writes the lanes that fit from `at` on.
    #[inline(always)]
    pub(crate) fn store<V: Vector>(&mut self, at: usize, vector: V) {
        match self {
            Self::F32(values) => vector.store_some(&mut values[at..]),
            Self::Bf16(values) => match values.get_mut(at..at + V::LANES) {
                Some(whole) => vector.store_bf16(whole),
                None => vector.store_some_bf16(&mut values[at..]),
            },
            Self::F16(values) => match values.get_mut(at..at + V::LANES) {
                Some(whole) => vector.store_f16(whole),
                None => {
                    let mut lanes = [f16::ZERO; MAX_LANES];
                    vector.store_f16(&mut lanes);
                    copy_start(&lanes, &mut values[at..]);
                }
            },
        }
    }
}

/// How many values `rows` rows of `columns` span when they start `stride` apart.
#[inline(always)]
fn span(rows: usize, columns: usize, stride: usize) -> usize {
    match rows.checked_sub(1).filter(|_| columns > 0) {
        Some(last) => last.saturating_mul(stride).saturating_add(columns),
        None => 0,
    }
}

/// A matrix to read: evenly spaced rows, or the transpose of that.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) values: Floats<'a>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// Values from one stored line to the next: rows, or columns when transposed.
    pub(crate) stride: usize,
    pub(crate) transposed: bool,
}

impl<'a> Matrix<'a> {
    /// Rows that follow each other.
    pub fn new(values: impl Into<Floats<'a>>, rows: usize, columns: usize) -> Self {
        Self::strided(values.into(), rows, columns, columns)
    }

    /// Rows that start `stride` values apart. A stride of 0 repeats one row.
    #[inline]
    pub fn strided(values: Floats<'a>, rows: usize, columns: usize, stride: usize) -> Self {
        let values = values.slice(0..span(rows, columns, stride));
        let stride = if columns == 0 { 0 } else { stride };
        Self {
            values,
            rows,
            columns,
            stride,
            transposed: false,
        }
    }

    /// The transpose, with no copy.
    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            transposed: !self.transposed,
            ..self
        }
    }

    /// A rectangle of it.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let (lines, along) = if self.transposed {
            (columns, rows)
        } else {
            (rows, columns)
        };
        let start = (lines.start * self.stride + along.start).min(self.values.len());
        let values = self.values.slice(start..self.values.len());
        let block = Self::strided(values, lines.len(), along.len(), self.stride);
        if self.transposed {
            block.transposed()
        } else {
            block
        }
    }

    /// A stored line: a row, or a column when transposed.
    #[inline(always)]
    pub(crate) fn line(&self, index: usize) -> Floats<'a> {
        let len = if self.transposed {
            self.rows
        } else {
            self.columns
        };
        self.values
            .slice(index * self.stride..index * self.stride + len)
    }
}

#[derive(Clone, Copy, Debug)]
enum Start {
    F32(*mut f32),
    Bf16(*mut bf16),
    F16(*mut f16),
}

/// A matrix to write: evenly spaced rows, which the tasks of a kernel share out.
#[derive(Debug)]
pub struct MatrixMut<'a> {
    start: Start,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a mutable slice of numbers.
unsafe impl Send for MatrixMut<'_> {}
// SAFETY: writing through a shared one is unsafe, and those callers keep to their own elements.
unsafe impl Sync for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// Rows that follow each other.
    pub fn new(values: impl Into<FloatsMut<'a>>, rows: usize, columns: usize) -> Self {
        Self::strided(values.into(), rows, columns, columns)
    }

    /// Rows that start `stride` values apart.
    #[inline]
    pub fn strided(values: FloatsMut<'a>, rows: usize, columns: usize, stride: usize) -> Self {
        assert!(stride >= columns && span(rows, columns, stride) <= values.as_floats().len());
        let start = any!(values, FloatsMut(values) => Start(values.as_mut_ptr()));
        Self {
            start,
            rows,
            columns,
            stride,
            borrow: PhantomData,
        }
    }

    /// A rectangle of it.
    #[inline]
    pub fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        // SAFETY: the result borrows the whole matrix.
        unsafe { self.share(rows, columns) }
    }

    /// One row.
    #[inline(always)]
    pub fn row(&mut self, index: usize) -> FloatsMut<'_> {
        assert!(index < self.rows);
        let (at, len) = (index * self.stride, self.columns);
        // SAFETY: the row lies within the slice that this matrix was made from, and is borrowed.
        unsafe {
            any!(self.start, Start(start) => FloatsMut(slice::from_raw_parts_mut(start.wrapping_add(at), len)))
        }
    }

    /// A rectangle of it, for one task.
    ///
    /// # Safety
    /// Nothing else may touch those elements while the result lives.
    #[inline(always)]
    pub(crate) unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let at = rows.start * self.stride + columns.start;
        let start = any!(self.start, Start(start) => Start(start.wrapping_add(at)));
        Self {
            start,
            rows: rows.len(),
            columns: columns.len(),
            ..*self
        }
    }

    /// The first element's address, if the storage is f32.
    #[inline(always)]
    pub(crate) fn as_f32(&self) -> Option<*mut f32> {
        match self.start {
            Start::F32(start) => Some(start),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn is_bf16(&self) -> bool {
        matches!(self.start, Start::Bf16(_))
    }

    /// The first element's address, and the bytes that an element takes.
    #[inline(always)]
    pub(crate) fn raw(&self) -> (*const u8, usize) {
        let size = if self.as_f32().is_some() { 4 } else { 2 };
        (
            any!(self.start, Start(start) => start.cast_const().cast()),
            size,
        )
    }
}
