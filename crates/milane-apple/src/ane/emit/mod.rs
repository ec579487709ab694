//! fp16 arithmetic in the forms that a Neural Engine is known to get right.
//!
//! A [`Half`] has a logical shape of any rank and size. Each operation views its operands in the
//! engine's four short axes, so that a reshape costs nothing until an op needs it. An operation
//! that cannot be emitted spoils the [`Emitter`], which reports the first cause at the end; so
//! lowerings read like their formulas.

mod integer;
mod math;
mod movement;
mod product;
mod shape;
mod window;

use std::cell::RefCell;
use std::collections::HashMap;

use milane_graph::Reason;
use milane_mil::{Binary, Builder, DType, Function, Op, Reduce, Tensor, Type, Var};

pub(super) use self::product::{CONTRACTION, Sides};
pub(super) use self::shape::Shape;
use self::shape::{fold, folded, lengths};
use super::layout::MAX_AXIS;
use super::{Capabilities, Feature};

/// The largest finite fp16 value.
pub(super) const LARGEST: f64 = 65504.0;
/// The smallest normal fp16 value. Smaller products are dropped.
pub(super) const SMALLEST: f64 = 1.0 / 16384.0;
/// Sums overflow at twice this.
pub(super) const SAFE_SUM: f64 = 16384.0;

/// Builds one MIL function.
pub(super) struct Emitter<'c> {
    capabilities: &'c Capabilities,
    /// Whether the function will be thrown away, so that tables need no contents.
    is_trial: bool,
    builder: RefCell<Builder>,
    /// Every op so far, so that each is emitted once however often a lowering asks for it.
    known: RefCell<HashMap<String, Var>>,
    failure: RefCell<Option<Reason>>,
    /// Magnitudes to report to the host, and whether each is a gradient's.
    watched: RefCell<Vec<(Var, bool)>>,
}

/// What is known of a value's magnitude, which decides how a product scales it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Size {
    Unknown,

    /// Weights that sum to 1 along the last axis.
    Probability,
    /// A staged weight.
    Weight,
    /// A constant, with its largest magnitude.
    Constant(f64),
    /// At most this in magnitude.
    Bounded(f64),
    /// Whole numbers, which this int8 value also holds.
    Steps(Var),
}

/// An fp16 tensor in the function.
#[derive(Clone, Copy)]
pub(super) struct Half<'e> {
    emitter: &'e Emitter<'e>,
    /// The elements in row-major order, under any shape. `None` after a failure.
    var: Option<Var>,
    pub shape: Shape,
    pub size: Size,
    /// Whether it grows with the scale of the loss.
    pub is_gradient: bool,
}

impl<'c> Emitter<'c> {
    pub fn new(capabilities: &'c Capabilities) -> Self {
        let builder = RefCell::new(Builder::new("main"));
        Self {
            capabilities,
            is_trial: false,
            builder,
            known: RefCell::default(),
            failure: RefCell::default(),
            watched: RefCell::default(),
        }
    }

    /// An emitter that only finds out whether something can be emitted.
    pub fn for_trial(capabilities: &'c Capabilities) -> Self {
        Self {
            is_trial: true,
            ..Self::new(capabilities)
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.capabilities.has(feature)
    }

    /// Spoils the function, unless `holds`.
    pub fn require(&self, holds: bool, cause: impl FnOnce() -> Reason) {
        if !holds {
            self.failure.borrow_mut().get_or_insert_with(cause);
        }
    }

    /// Spoils the function if `feature`, which `what` needs, has not passed its probe.
    pub fn need(&self, feature: Feature, what: &str) {
        self.require(self.has(feature), || {
            format!("{what} has not been shown to work on this engine")
        });
    }

    pub fn input(&self, name: &str, shape: &[usize]) -> Half<'_> {
        self.check_shape(shape);
        self.wrap(self.attempt(|b| b.input(name, Type::f16(shape))), shape)
    }

    pub fn output(&self, name: &str, value: Half<'_>) {
        if let Some(var) = value.view(&value.shape) {
            self.attempt(|b| b.output(name, var));
        }
    }

    pub fn scalar(&self, value: f64) -> Half<'_> {
        self.wrap(
            Some(self.builder.borrow_mut().scalar(DType::F16, value)),
            &[],
        )
        .sized(Size::Constant(value.abs()))
    }

    /// A constant of fp16 `bytes`, whose largest magnitude is `peak`.
    pub fn constant(&self, shape: &[usize], bytes: bytes::Bytes, peak: f64) -> Half<'_> {
        let stored = if shape.iter().all(|&length| length == 1) {
            Vec::new()
        } else {
            folded(shape)
        };
        let var = self.attempt(|b| Ok(b.constant(Tensor::new(Type::f16(stored), bytes)?)));
        self.wrap(var, shape).sized(Size::Constant(peak))
    }

    /// The constant called `name`, whose element `i` is `value(i)`.
    pub fn table(&self, name: &str, shape: &[usize], value: impl Fn(usize) -> f32) -> Half<'_> {
        let var = self.once(format!("{name}{shape:?}"), |b| {
            if self.is_trial {
                let name = format!("table{}", self.known.borrow().len());
                return b.input(&name, Type::f16(folded(shape)));
            }
            let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
            Ok(b.constant(Tensor::f16_from_f32(folded(shape), &values)?))
        });
        self.wrap(var, shape)
    }

    /// The largest of the watched magnitudes: of all but gradients, and of gradients.
    pub fn peaks(&self) -> [Half<'_>; 2] {
        let watched = self.watched.borrow().clone();
        let largest = |gradients: bool| {
            let chosen = watched.iter().filter(|entry| entry.1 == gradients);
            chosen
                .map(|&(var, _)| self.wrap(Some(var), &[1]))
                .reduce(Half::max)
                .unwrap_or(self.scalar(0.0))
        };
        [false, true].map(largest)
    }

    /// The first failure so far.
    pub fn check(&self) -> Result<(), Reason> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    pub fn finish(&self) -> Result<Function, Reason> {
        self.check()?;
        self.builder
            .replace(Builder::new("main"))
            .finish()
            .map_err(|cause| cause.to_string())
    }

    fn wrap(&self, var: Option<Var>, shape: &[usize]) -> Half<'_> {
        Half {
            emitter: self,
            var,
            shape: shape.into(),
            size: Size::Unknown,
            is_gradient: false,
        }
    }

    fn attempt<T>(&self, make: impl FnOnce(&mut Builder) -> milane_mil::Result<T>) -> Option<T> {
        let made = make(&mut self.builder.borrow_mut());
        made.map_err(|cause| self.require(false, || cause.to_string()))
            .ok()
    }

    fn once(
        &self,
        key: String,
        make: impl FnOnce(&mut Builder) -> milane_mil::Result<Var>,
    ) -> Option<Var> {
        if let Some(&var) = self.known.borrow().get(&key) {
            return Some(var);
        }
        let var = self.attempt(make)?;
        self.known.borrow_mut().insert(key, var);
        Some(var)
    }

    fn push(&self, op: Op) -> Option<Var> {
        self.once(format!("{op:?}"), |b| b.push(op))
    }

    fn check_shape(&self, shape: &[usize]) {
        let fits = shape.len() <= 5 && shape.iter().all(|&length| length <= MAX_AXIS);
        self.require(fits, || {
            format!("{shape:?} cannot be folded into 5 axes of at most {MAX_AXIS}")
        });
    }
}

impl<'e> Half<'e> {
    pub fn emitter(self) -> &'e Emitter<'e> {
        self.emitter
    }

    pub fn rank(self) -> usize {
        self.shape.len()
    }

    pub fn sized(self, size: Size) -> Self {
        Self { size, ..self }
    }

    /// Marks it, and all that is computed from it, as a gradient.
    pub fn gradient(self) -> Self {
        Self {
            is_gradient: true,
            ..self
        }
    }

    /// Reports this tensor of magnitudes to the host, and gives it back.
    pub fn watched(self) -> Self {
        if let Some(var) = self.reduce_all(Reduce::Max).var {
            let mut watched = self.emitter.watched.borrow_mut();
            if !watched.contains(&(var, self.is_gradient)) {
                watched.push((var, self.is_gradient));
            }
        }
        self
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        let keeps_rows = shape.last() == self.shape.last();
        let size = if self.size == Size::Probability && !keeps_rows {
            Size::Unknown
        } else {
            self.size
        };
        Self {
            shape: shape.into(),
            size,
            ..self
        }
    }

    fn is_scalar(self) -> bool {
        self.var
            .is_some_and(|var| self.emitter.builder.borrow().shape(var).is_empty())
    }

    /// The elements as a MIL value of exactly `shape`.
    fn view(self, shape: &[usize]) -> Option<Var> {
        self.emitter.check_shape(shape);
        let var = self.var?;
        self.emitter
            .once(format!("{var:?} as {shape:?}"), |b| b.reshape(var, shape))
    }

    /// The result of an op on this value.
    fn derive(self, var: Option<Var>, shape: Shape) -> Self {
        Self {
            var,
            shape,
            size: Size::Unknown,
            ..self
        }
    }

    /// Applies an element-wise op.
    fn map(self, op: impl FnOnce(Var) -> Op) -> Self {
        let var = self
            .view(&folded(&self.shape))
            .and_then(|x| self.emitter.push(op(x)));
        self.derive(var, self.shape)
    }

    fn binary(self, kind: Binary, other: Self) -> Self {
        let shape = self.shape.broadcast(other.shape);
        let (left, right) = (
            self.shape.raised(shape.len()),
            other.shape.raised(shape.len()),
        );
        let axes =
            fold((0..shape.len()).map(|axis| (shape[axis], [left[axis] > 1, right[axis] > 1])));
        // A scalar stays one, unless both are.
        let view = |side: usize, value: Self| match value.is_scalar()
            && (side == 1 || !other.is_scalar())
        {
            true => value.var,
            false => value.view(&lengths(&axes, |spans| spans[side])),
        };
        let operands = view(0, self).zip(view(1, other));
        let var = operands.and_then(|(x, y)| self.emitter.push(Op::Binary { kind, x, y }));
        Self {
            is_gradient: self.is_gradient || other.is_gradient,
            ..self.derive(var, shape)
        }
    }

    /// Applies `op` to a view in which it acts on the given positions as it would on `axes`.
    fn along(self, axes: &[usize], op: impl FnOnce(Var, Vec<i32>) -> Op) -> Option<Var> {
        let folded = fold(
            self.shape
                .iter()
                .enumerate()
                .map(|(axis, &length)| (length, axes.contains(&axis))),
        );
        let positions = (0..folded.len())
            .filter(|&at| folded[at].1)
            .map(|at| at as i32)
            .collect();
        self.emitter
            .push(op(self.view(&lengths(&folded, |_| true))?, positions))
    }

    /// A sum or a maximum over `axes`, which keep a length of 1.
    pub fn reduce(self, kind: Reduce, axes: &[usize]) -> Self {
        let shape = axes
            .iter()
            .fold(self.shape, |shape, &axis| shape.with(axis, 1));
        if shape == self.shape {
            return self;
        }
        let axes: Vec<usize> = axes
            .iter()
            .copied()
            .filter(|&axis| self.shape[axis] > 1)
            .collect();
        self.derive(
            self.along(&axes, |x, axes| Op::Reduce {
                kind,
                x,
                axes,
                keep_dims: true,
            }),
            shape,
        )
    }

    pub fn reduce_all(self, kind: Reduce) -> Self {
        self.reduce(kind, &(0..self.rank()).collect::<Vec<_>>())
    }

    pub fn sum(self, axis: usize) -> Self {
        self.reduce(Reduce::Sum, &[axis])
    }

    /// The largest magnitude over `axes`.
    pub fn peak(self, axes: &[usize]) -> Self {
        self.abs().reduce(Reduce::Max, axes)
    }
}
