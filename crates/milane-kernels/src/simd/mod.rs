//! Loops written once and compiled for each instruction set.
//!
//! Write the loop as an `#[inline(always)]` function that is generic over [`Vector`], and call it
//! through `dispatch!`. Everything between the two must be inlined, closures included, or it is
//! compiled without the instructions and runs many times slower. Plain scalar loops inside
//! `dispatch!` are vectorized by the compiler for the same instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

use std::ops::{Add, Div, Mul, Neg, Sub};

use half::{bf16, f16};

// The vector types stay inside the crate: naming one asserts that the CPU has its instructions.
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub(crate) use {
    avx2::Avx2,
    avx512::{Avx512, Avx512Bf16},
};

/// The most lanes that any [`Vector`] has.
pub const MAX_LANES: usize = 16;

/// Evaluates an expression with the current instruction set enabled. In `dispatch!(V => f::<V>(x))`
/// the type `V` is that set's [`Vector`]; `dispatch!(expression)` names no type.
/// `dispatch!(bf16 V => ..)` adds a copy for CPUs that round to bf16 in one instruction.
/// `dispatch!(short V => ..)` has vectors of at most eight lanes.
macro_rules! dispatch {
    (short $vector:ident => $body:expr) => {
        match $crate::Isa::current() {
            $crate::Isa::Scalar => $crate::simd::dispatch!(@with Scalar, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            _ => $crate::simd::dispatch!(@with Avx2, $vector, $body),
            #[cfg(not(target_arch = "x86_64"))]
            _ => $crate::simd::dispatch!($vector => $body),
        }
    };
    (bf16 $vector:ident => $body:expr) => {
        match $crate::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512Bf16 => $crate::simd::dispatch!(@with Avx512Bf16, $vector, $body),
            _ => $crate::simd::dispatch!($vector => $body),
        }
    };
    ($vector:ident => $body:expr) => {
        match $crate::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 | $crate::Isa::Avx512Vnni | $crate::Isa::Avx512Bf16 => {
                $crate::simd::dispatch!(@with Avx512, $vector, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $crate::simd::dispatch!(@with Avx2, $vector, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon | $crate::Isa::NeonDot | $crate::Isa::NeonBf16 => {
                $crate::simd::dispatch!(@with Neon, $vector, $body)
            }
            _ => $crate::simd::dispatch!(@with Scalar, $vector, $body),
        }
    };
    (@with $type:ident, $vector:ident, $body:expr) => {{
        type $vector = $crate::simd::$type;
        <$vector>::enable(
            #[inline(always)]
            || $body,
        )
    }};
    ($body:expr) => {
        $crate::simd::dispatch!(Enabled => $body)
    };
}
pub(crate) use dispatch;

/// A register of f32 lanes.
pub trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// How many lanes: 4, 8 or 16.
    const LANES: usize;
    /// How many such registers the CPU has.
    const REGISTERS: usize;
    /// One truth value for each lane.
    type Mask: Copy;

    /// `value` in every lane.
    fn splat(value: f32) -> Self;
    /// Reads `LANES` values.
    ///
    /// # Safety
    /// They must be readable. No alignment is needed.
    unsafe fn read(from: *const f32) -> Self;
    /// Writes `LANES` values.
    ///
    /// # Safety
    /// They must be writable. No alignment is needed.
    unsafe fn write(self, to: *mut f32);
    /// The first `LANES` values, widened.
    fn load_bf16(from: &[bf16]) -> Self;
    /// The first `LANES` values, widened.
    fn load_f16(from: &[f16]) -> Self;
    /// Writes the upper half of each lane's bits to the first `LANES` values.
    fn store_upper_halves(self, to: &mut [bf16]);
    /// Rounds to nearest even into the first `LANES` values.
    fn store_f16(self, to: &mut [f16]);
    /// The bits of `2 * LANES` bf16 values: these lanes, rounded, and then `next`'s.
    fn concatenate_bf16(self, next: Self) -> Self;

    /// `self * factor + addend`, with one rounding where the CPU has that.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self` where it is greater, else `other`: a NaN on either side gives `other`.
    fn max(self, other: Self) -> Self;
    /// `self` where it is less, else `other`: a NaN on either side gives `other`.
    fn min(self, other: Self) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// The nearest integer, ties to even.
    fn round(self) -> Self;
    /// The greatest integer not above.
    fn floor(self) -> Self;

    /// Lanes where `self < other`.
    fn lt(self, other: Self) -> Self::Mask;
    /// Lanes where `self <= other`.
    fn le(self, other: Self) -> Self::Mask;
    /// Lanes where `self == other`.
    fn eq(self, other: Self) -> Self::Mask;
    /// `yes` where the mask is set, else `no`.
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;

    /// Bitwise and.
    fn and(self, other: Self) -> Self;
    /// Bitwise or.
    fn or(self, other: Self) -> Self;
    /// Bitwise exclusive or.
    fn xor(self, other: Self) -> Self;
    /// Adds the lanes' bits as wrapping integers.
    fn add_bits(self, other: Self) -> Self;
    /// Shifts each lane's bits left, by less than 32.
    fn shift_left(self, count: u32) -> Self;
    /// Shifts each lane's bits right, by less than 32, filling with zeros.
    fn shift_right(self, count: u32) -> Self;
    /// Converts lanes whose bits are an i32 to its value.
    fn int_to_float(self) -> Self;

    /// The sum of the lanes.
    fn sum(self) -> f32;
    /// The greatest lane; unspecified if one is NaN.
    fn max_lane(self) -> f32;
    /// Transposes the square that the first `LANES` vectors form.
    fn transpose(rows: &mut [Self; MAX_LANES]);

    /// In lane `i`, the sum of the lanes of `rows[i]`.
    #[inline(always)]
    fn sum_each(mut rows: [Self; MAX_LANES]) -> Self {
        Self::transpose(&mut rows);
        let mut total = rows[0];
        for &column in &rows[1..Self::LANES] {
            total = total + column;
        }
        total
    }

    /// All zeros.
    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The bit pattern `bits` in every lane.
    #[inline(always)]
    fn splat_bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    /// The absolute value.
    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat_bits(0x7fff_ffff))
    }

    /// The first `LANES` values.
    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        // SAFETY: slicing checks the length.
        unsafe { Self::read(from[..Self::LANES].as_ptr()) }
    }

    /// Writes the first `LANES` values.
    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: slicing checks the length.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr()) }
    }

    /// Up to `LANES` values, as many as there are, then `fill`.
    #[inline(always)]
    fn load_or(from: &[f32], fill: f32) -> Self {
        if from.len() >= Self::LANES {
            return Self::load(from);
        }
        let mut lanes = [fill; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        Self::load(&lanes)
    }

    /// Writes up to `LANES` values, as many as fit.
    #[inline(always)]
    fn store_some(self, to: &mut [f32]) {
        if to.len() >= Self::LANES {
            return self.store(to);
        }
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// The nearest bf16 value, ties to even, so the lower 16 bits are zero. NaN stays NaN.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let odd = self.shift_right(16).and(Self::splat_bits(1));
        let rounded = self.add_bits(odd).add_bits(Self::splat_bits(0x7fff));
        let quiet_nan = self.or(Self::splat_bits(0x0040_0000));
        Self::select(self.eq(self), rounded, quiet_nan).and(Self::splat_bits(0xffff_0000))
    }

    /// Rounds to nearest even into the first `LANES` values.
    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        self.round_to_bf16().store_upper_halves(to);
    }

    /// Fewer than `LANES` values, widened, and then zeros.
    #[inline(always)]
    fn load_some_bf16(from: &[bf16]) -> Self {
        let mut lanes = [bf16::ZERO; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        Self::load_bf16(&lanes)
    }

    /// Rounds to nearest even into fewer than `LANES` values.
    #[inline(always)]
    fn store_some_bf16(self, to: &mut [bf16]) {
        let mut lanes = [bf16::ZERO; MAX_LANES];
        self.store_bf16(&mut lanes);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// In each lane, the bits of two bf16 values: this lane, rounded, and then `odd`'s.
    #[inline(always)]
    fn interleave_bf16(self, odd: Self) -> Self {
        self.round_to_bf16().shift_right(16).or(odd.round_to_bf16())
    }

    /// `self * 2^exponent`, for whole exponents from -126 to 127.
    #[inline(always)]
    fn scale_by_normal_power(self, exponent: Self) -> Self {
        // Adding 2^23 + 127 leaves the biased exponent in the lowest bits.
        self * (exponent + Self::splat(8_388_608.0 + 127.0)).shift_left(23)
    }

    /// The same from -252 to 254, for results that are subnormal or near overflow.
    #[inline(always)]
    fn scale_by_power_of_two(self, exponent: Self) -> Self {
        let half = (exponent * Self::splat(0.5)).floor();
        self.scale_by_normal_power(half)
            .scale_by_normal_power(exponent - half)
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought near: into the
/// first-level cache if `NEAREST`, else into the second.
#[inline(always)]
pub(crate) fn prefetch<const NEAREST: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAREST {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        use std::arch::asm;
        if NEAREST {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        } else {
            asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        }
    }
    let _ = address;
}

/// Asks for `len` bytes from `start` to be brought into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch_bytes(start: *const u8, len: usize) {
    for offset in (0..len).step_by(64) {
        prefetch::<false>(start.wrapping_add(offset));
    }
}

/// The greatest of some whole pairs of vectors. It skips NaN.
#[inline(always)]
pub(crate) fn greatest<V: Vector>(values: &[f32]) -> f32 {
    let mut maxima = [V::splat(f32::NEG_INFINITY); 2];
    for pair in values.chunks_exact(2 * V::LANES) {
        maxima = [
            V::load(pair).max(maxima[0]),
            V::load(&pair[V::LANES..]).max(maxima[1]),
        ];
    }
    maxima[0].max(maxima[1]).max_lane()
}

/// For a loop that reads memory once and in order, and now reads `len` bytes from `start`: asks for
/// as many further on. The CPU's own prefetcher stops at the end of each page.
#[inline(always)]
pub(crate) fn prefetch_stream(start: *const u8, len: usize) {
    const AHEAD: usize = 8 << 10;
    for offset in (0..len).step_by(64) {
        prefetch::<true>(start.wrapping_add(AHEAD + offset));
    }
}

/// `out[i] = f(input[i])`.
#[inline(always)]
pub fn map<V: Vector>(input: &[f32], out: &mut [f32], f: impl Fn(V) -> V) {
    assert_eq!(input.len(), out.len());
    let (mut inputs, mut outs) = (input.chunks_exact(V::LANES), out.chunks_exact_mut(V::LANES));
    for (x, y) in (&mut inputs).zip(&mut outs) {
        f(V::load(x)).store(y);
    }
    if !inputs.remainder().is_empty() {
        f(V::load_or(inputs.remainder(), 0.0)).store_some(outs.into_remainder());
    }
}

/// `data[i] = f(data[i])`.
#[inline(always)]
pub fn map_in_place<V: Vector>(data: &mut [f32], f: impl Fn(V) -> V) {
    let mut vectors = data.chunks_exact_mut(V::LANES);
    for x in &mut vectors {
        f(V::load(x)).store(x);
    }
    if let rest @ [_, ..] = vectors.into_remainder() {
        f(V::load_or(rest, 0.0)).store_some(rest);
    }
}

/// Implements the arithmetic operators of a one-field vector type from its intrinsics.
macro_rules! operators {
    ([$($generics:tt)*] $type:ty: $($rest:tt)*) => {
        operators!(@all [$($generics)*] $type: $($rest)*);
    };
    (@all $generics:tt $type:ty: $($trait:ident $method:ident $intrinsic:path),*) => {
        $(operators!(@binary $generics $type: $trait $method $intrinsic);)*
        operators!(@negate $generics $type);
    };
    (@binary [$($generics:tt)*] $type:ty: $trait:ident $method:ident $intrinsic:path) => {
        impl<$($generics)*> std::ops::$trait for $type {
            type Output = Self;

            methods! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    };
    (@negate [$($generics:tt)*] $type:ty) => {
        impl<$($generics)*> std::ops::Neg for $type {
            type Output = Self;

            methods! {
                fn neg(self) -> Self { self.xor(Self::splat(-0.0)) }
            }
        }
    };
}
use operators;

/// Defines inlined methods whose bodies are intrinsics that touch only registers, or memory
/// through a slice whose length they check.
macro_rules! methods {
    ($($visibility:vis fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {
        $(#[inline(always)]
        $visibility fn $name($($arguments)*) $(-> $result)? {
            // SAFETY: the type is only used on a CPU that has its instructions.
            #[allow(unused_unsafe)]
            unsafe { $body }
        })*
    };
}
pub(crate) use methods;
