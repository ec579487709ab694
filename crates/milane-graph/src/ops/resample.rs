//! Resizing images.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Definition, Spelling, spelled};
use crate::error::require;
use crate::{Array, Dim, Operand, Result, Type};

/// How a value between elements is found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interpolation {
    /// The nearest element; the earlier one on a tie.
    #[default]
    #[serde(alias = "nearest-neighbor")]
    NearestNeighbor,
    /// A weighted mean of the elements on either side.
    Linear,
}

/// Resizes two axes of a tensor of rank 4. Result `i` lies at `(i + 0.5) * old / new - 0.5`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resample2d {
    /// How values between elements are found.
    pub mode: Interpolation,
    /// The factor for each axis; the new size is rounded down.
    pub scales: [f32; 2],
    /// The new sizes, in place of `scales`.
    pub sizes: Option<[Dim; 2]>,
    /// The axes.
    pub axes: [usize; 2],
}

impl Default for Resample2d {
    fn default() -> Self {
        Self {
            mode: Interpolation::default(),
            scales: [1.0; 2],
            sizes: None,
            axes: [2, 3],
        }
    }
}

impl Resample2d {
    fn new_size(&self, which: usize, old: &Dim) -> Result<Dim> {
        if let Some(sizes) = &self.sizes {
            return Ok(sizes[which].clone());
        }
        let scale = f64::from(self.scales[which]);
        require!(
            scale.is_finite() && scale > 0.0,
            "scales must be finite and above 0"
        );
        Ok(if scale.fract() == 0.0 {
            old * scale as i64
        } else {
            ((known(old)? as f64 * scale) as i64).into()
        })
    }
}

impl Definition for Resample2d {
    fn name(&self) -> &'static str {
        "resample2d"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, &[F32, F16, U8, I8])?;
        dims_of::<4>("the input", x)?;
        check_axes(&self.axes, 4)?;
        let mut result = x.clone();
        for (which, &axis) in self.axes.iter().enumerate() {
            result.shape[axis] = self.new_size(which, &x.shape[axis])?;
        }
        require!(x.count() > 0 || result.count() == 0, "the input is empty");
        Ok(vec![result])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        // An empty result may still have one vast side, whose indices nothing would read.
        let result = &self.infer(Signature(&[Some(&x.ty())]))?[0];
        if result.count() == 0 {
            return spelled(x.builder().full(result, 0));
        }
        let is_linear = self.mode == Interpolation::Linear;
        let mut image = if is_linear { x.cast(F32)? } else { x };
        let mut sides = Vec::new();
        for (which, &axis) in self.axes.iter().enumerate() {
            let old = known(&x.dims()[axis])?;
            sides.push((axis, old, known(&self.new_size(which, &old.into())?)?));
        }
        // The inner axis is picked in the shortest runs, so it goes while the image is smallest.
        sides.sort_unstable();
        if sides[0].2 > sides[0].1 {
            sides.reverse();
        }
        for (axis, old, new) in sides.into_iter().filter(|(_, old, new)| old != new) {
            let place = |at: usize| {
                ((at as f64 + 0.5) * old as f64 / new as f64 - 0.5)
                    .min(old as f64 - 1.0)
                    .max(0.0)
            };
            let take = |index: fn(f64) -> f64| {
                let indices =
                    Array::new(&[new], (0..new).map(|at| index(place(at)) as i32).collect())?;
                image.gather(x.builder().constant(indices)?, axis)
            };
            image = if is_linear {
                let weights = Array::new(
                    &[new],
                    (0..new).map(|at| place(at).fract() as f32).collect(),
                )?;
                let weights = x.builder().constant(weights)?.along(axis, 4)?;
                let (before, after, rest) = (take(f64::floor)?, take(f64::ceil)?, (1.0 - weights)?);
                before * rest + (after * weights)?
            } else {
                take(|place| (place - 0.5).ceil())
            }?;
        }
        spelled(if is_linear && !x.dtype().is_float() {
            image.round_even()?.cast(x.dtype())
        } else {
            Ok(image)
        })
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.sizes.iter_mut().flatten().collect()
    }
}

impl Operand<'_> {
    /// Resizes two axes.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let image = builder.input("image", Type::f32([1, 3, 32, 32]))?;
    /// let options = Resample2d { scales: [2.0, 1.5], ..Resample2d::default() };
    /// assert_eq!(image.resample2d(options)?.dims(), [1, 3, 64, 48]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn resample2d(self, options: Resample2d) -> Result<Self> {
        self.apply(options, [])
    }
}
