//! Ops that fill part of a tensor: borders and triangles.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::error::require;
use crate::{Array, Dim, Number, Operand, Result, Type};

/// What a border holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PadMode {
    /// One value, cast to the operand's type.
    Constant(Number),
    /// The nearest element.
    Edge,
    /// The mirror image, without the edge element.
    Reflection,
}

impl Default for PadMode {
    fn default() -> Self {
        Self::Constant(0.into())
    }
}

/// Adds a border along each axis.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pad {
    /// Its width before each axis.
    pub beginning: Vec<Dim>,
    /// Its width after each axis.
    pub ending: Vec<Dim>,
    /// What it holds.
    pub mode: PadMode,
}

impl Definition for Pad {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        require!(
            [self.beginning.len(), self.ending.len()] == [x.rank(); 2],
            "each padding must have {} entries",
            x.rank()
        );
        let borders = || x.shape.iter().zip(self.beginning.iter().zip(&self.ending));
        for (dim, width) in
            borders().flat_map(|(dim, (before, after))| [(dim, before), (dim, after)])
        {
            require!(width.range().1 >= 0, "the padding {width} is negative");
            let has_source = match self.mode {
                PadMode::Constant(_) => true,
                PadMode::Edge => *dim != 0,
                PadMode::Reflection => width.may_be_at_most(dim - 1),
            };
            require!(
                has_source || *width == 0,
                "an axis of {dim} is too short to fill a border of {width}"
            );
        }
        Ok(vec![x.with_shape(
            borders().map(|(dim, (before, after))| dim + before + after),
        )])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        if let PadMode::Constant(_) = self.mode {
            return Ok(None);
        }
        let [mut x] = args.first();
        for axis in x
            .axes()
            .filter(|&axis| self.beginning[axis] != 0 || self.ending[axis] != 0)
        {
            let last = known(&x.dims()[axis])? as i32 - 1;
            let source = |at: i32| {
                if self.mode == PadMode::Edge {
                    at.clamp(0, last)
                } else {
                    last - (last - at.abs()).abs()
                }
            };
            let span =
                -(known(&self.beginning[axis])? as i32)..=last + known(&self.ending[axis])? as i32;
            let sources: Vec<_> = span.map(source).collect();
            x = x.gather(
                x.builder()
                    .constant(Array::new(&[sources.len()], sources)?)?,
                axis,
            )?;
        }
        spelled(Ok(x))
    }

    fn rounds_once(&self) -> bool {
        false
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [x] = at.args.first();
        match self.mode {
            PadMode::Constant(_) => flows([at.dy.slice(&self.beginning, x.dims())?]),
            _ => Ok(None),
        }
    }

    fn dims_mut(&mut self) -> Vec<&mut Dim> {
        self.beginning.iter_mut().chain(&mut self.ending).collect()
    }
}

/// Keeps one triangle of each matrix, and zeroes the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Triangular {
    /// Whether the upper triangle is kept, or the lower.
    pub upper: bool,
    /// How far above the main diagonal its edge lies.
    pub diagonal: i32,
}

impl Default for Triangular {
    fn default() -> Self {
        Self {
            upper: true,
            diagonal: 0,
        }
    }
}

impl Definition for Triangular {
    fn name(&self) -> &'static str {
        "triangular"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [x] = given.exactly()?;
        check_dtype("the input", x, NUMBERS)?;
        require!(x.rank() >= 2, "the input must have rank 2 or more");
        Ok(vec![x.clone()])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [x] = args.first();
        let index = |axis: usize| {
            x.builder()
                .iota(&x.dims()[x.rank() - 2 + axis])?
                .along(axis, 2)
        };
        let above = (index(1)? - index(0)?)?;
        let edge = above.scalar(self.diagonal)?;
        let kept = if self.upper {
            above.greater_or_equal(edge)
        } else {
            above.lesser_or_equal(edge)
        };
        spelled(kept?.select(x, x.scalar(0)?))
    }

    fn rounds_once(&self) -> bool {
        false
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        flows([at.dy.triangular(*self)?])
    }
}

impl Operand<'_> {
    /// Adds a border along each axis.
    ///
    /// ```
    /// # use milane_graph::{Builder, Type, ops::*};
    /// # let builder = Builder::new();
    /// let signal = builder.input("signal", Type::f32([100]))?;
    /// let (beginning, ending) = (vec![2.into()], vec![3.into()]);
    /// let padded = signal.pad(Pad { beginning, ending, mode: PadMode::Reflection })?;
    /// assert_eq!(padded.dims(), [105]);
    /// # Ok::<(), milane_graph::Error>(())
    /// ```
    pub fn pad(self, options: Pad) -> Result<Self> {
        self.apply(options, [])
    }

    /// Keeps one triangle of each matrix, and zeroes the rest.
    pub fn triangular(self, options: Triangular) -> Result<Self> {
        self.apply(options, [])
    }
}
