//! Random inputs, and comparisons with f64.

use milane_kernels::{Floats, FloatsMut, Isa, Pool, bf16, f16};

/// Calls `test` at each instruction set, with the same random numbers and three threads.
pub fn at_every_isa(test: impl Fn(&Pool, &mut fastrand::Rng)) {
    let pool = Pool::new(3);
    for isa in Isa::available() {
        println!("at {isa}");
        isa.scope(|| test(&pool, &mut fastrand::Rng::with_seed(1)));
    }
}

/// `len` values between -1 and 1.
pub fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

pub fn round_to_bf16(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

/// Values in a storage type.
pub enum Stored {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

impl Stored {
    /// `values`, rounded to a random type.
    pub fn any(rng: &mut fastrand::Rng, values: Vec<f32>) -> Self {
        match rng.u8(..5) {
            0 | 1 => Self::F32(values),
            2 | 3 => Self::Bf16(values.into_iter().map(bf16::from_f32).collect()),
            _ => Self::F16(values.into_iter().map(f16::from_f32).collect()),
        }
    }

    pub fn random(rng: &mut fastrand::Rng, len: usize) -> Self {
        let values = random(rng, len);
        Self::any(rng, values)
    }

    pub fn floats(&self) -> Floats<'_> {
        match self {
            Self::F32(values) => Floats::F32(values),
            Self::Bf16(values) => Floats::Bf16(values),
            Self::F16(values) => Floats::F16(values),
        }
    }

    pub fn floats_mut(&mut self) -> FloatsMut<'_> {
        match self {
            Self::F32(values) => FloatsMut::F32(values),
            Self::Bf16(values) => FloatsMut::Bf16(values),
            Self::F16(values) => FloatsMut::F16(values),
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        (0..self.floats().len())
            .map(|index| self.floats().get(index))
            .collect()
    }

    /// Checks each value to within `absolute`, beyond what rounding to this type costs.
    #[track_caller]
    pub fn assert_close(&self, expected: &[f64], absolute: f64) {
        let rounding = match self {
            Self::F32(_) => 1.0 / f64::from(1 << 22),
            Self::Bf16(_) => 1.0 / 256.0,
            Self::F16(_) => 1.0 / 2048.0,
        };
        assert_eq!(self.floats().len(), expected.len());
        for (index, (got, want)) in self.to_f32().into_iter().zip(expected).enumerate() {
            let got = f64::from(got);
            let close = got == *want || (got - want).abs() <= absolute + rounding * want.abs();
            assert!(
                close || (got.is_nan() && want.is_nan()),
                "at {index}: {got}, not {want}"
            );
        }
    }
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f64], absolute: f64) {
    Stored::F32(got.to_vec()).assert_close(expected, absolute);
}
