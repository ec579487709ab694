//! Spellings that mean the same in float32, and survive float16.

use milane_graph::{
    Array, DataType, Graph, Node, NodeId, Op, Operand, Result, Site, Value,
    ops::{BatchNorm, Binary, Clamp, Constant, Reduce, Reduction, Unary},
};

use super::{HALF_NORMAL, beyond_half, lone_value};

/// The smallest float16 above zero.
const HALF_TINY: f64 = HALF_NORMAL / 1024.0;
/// Stands for "as good as infinite". Two of them and a score still add up to a finite float16.
const HUGE: f32 = 16384.0;

/// Respells the float32 ops of a static graph that would overflow or vanish in float16.
pub fn rescale(graph: &Graph) -> Result<Graph> {
    let graph = graph.decompose(|graph, id| {
        let node = &graph.nodes()[id];
        let is_f32 = node
            .inputs()
            .any(|value| graph.ty(value).dtype == DataType::F32);
        !is_f32 || !hides_a_hazard(&node.op)
    })?;
    let rules = Rules {
        graph: &graph,
        readers: graph.readers(),
    };
    graph.rewrite(|site| Ok(rules.respell(site)?.map(|result| vec![result])))
}

/// Whether a fused op squares, exponentiates or multiplies out of sight of the rules.
fn hides_a_hazard(op: &Op) -> bool {
    match op {
        Op::LayerNorm(_) | Op::InstanceNorm(_) | Op::RmsNorm(_) | Op::RmsNormGrad(_) => true,
        Op::Attention(_) | Op::AttentionGrad(_) => true,
        Op::Reduce(reduce) => matches!(
            reduce.kind,
            Reduction::L2 | Reduction::SumSquare | Reduction::LogSumExp
        ),
        Op::Unary(unary) => *unary == Unary::Softplus,
        _ => false,
    }
}

struct Rules<'a> {
    graph: &'a Graph,
    readers: Vec<Vec<NodeId>>,
}

impl Rules<'_> {
    fn respell<'b>(&self, site: &Site<'_, 'b>) -> Result<Option<Operand<'b>>> {
        let node = site.node;
        if self.graph.ty(node.output()).dtype != DataType::F32 {
            return Ok(None);
        }
        match &node.op {
            Op::Constant(Constant(array)) => {
                with_finite_masks(array).map(|array| site.builder.constant(array?))
            }
            Op::Unary(Unary::Sqrt) => {
                self.root_of_squares(node.input(0))
                    .map(|(x, reduce, epsilon)| {
                        scaled_root(site.copy_of(x), reduce, epsilon)?
                            .reshape(&self.graph.ty(node.output()).shape)
                    })
            }
            Op::Binary(kind @ (Binary::Mul | Binary::Div)) => {
                self.scale_before_product(site, *kind)
            }
            Op::Binary(kind @ (Binary::Add | Binary::Max)) => self.keep_guard(site, *kind),
            Op::Clamp(clamp) if vanishes(clamp.min.to_f64()) => Some(site.input(0).apply(
                Clamp {
                    min: HALF_TINY.into(),
                    ..*clamp
                },
                [],
            )),
            Op::Unary(Unary::Tanh) => self.bound_cubic(site),
            Op::BatchNorm(norm) => self.fold_variance(site, *norm),
            _ => None,
        }
        .transpose()
    }

    fn number(&self, value: Value) -> Option<f64> {
        lone_value(self.graph.constant(value)?)
    }

    /// The other operand and the number, for a binary node that has a number on either side.
    fn with_number(&self, node: &Node) -> Option<(Value, f64)> {
        let (left, right) = (node.input(0), node.input(1));
        self.number(right)
            .map(|number| (left, number))
            .or_else(|| Some((right, self.number(left)?)))
    }

    /// Matches `sum(x²)` or `mean(x²)`, plus an optional epsilon.
    fn root_of_squares(&self, radicand: Value) -> Option<(Value, &Reduce, f64)> {
        let (total, epsilon) = match self.graph.producer(radicand) {
            node @ Node {
                op: Op::Binary(Binary::Add),
                ..
            } => self.with_number(node)?,
            _ => (radicand, 0.0),
        };
        let total = self.graph.producer(total);
        let Op::Reduce(
            reduce @ Reduce {
                kind: Reduction::Sum | Reduction::Mean,
                ..
            },
        ) = &total.op
        else {
            return None;
        };
        let square = self.graph.producer(total.input(0));
        let is_square = match square.op {
            Op::Binary(Binary::Mul) => square.input(0) == square.input(1),
            Op::Binary(Binary::Pow) => self.number(square.input(1)) == Some(2.0),
            _ => false,
        };
        let x = is_square.then(|| square.input(0))?;
        let ty = self.graph.ty(x);
        let is_plain = ty == self.graph.ty(square.output()) && ty.count() > 0;
        (is_plain && (0.0..=1.0).contains(&epsilon)).then_some((x, reduce, epsilon))
    }

    /// `(a · b) * factor` becomes `(a * factor) · b`, as attention's scores need.
    fn scale_before_product<'b>(
        &self,
        site: &Site<'_, 'b>,
        kind: Binary,
    ) -> Option<Result<Operand<'b>>> {
        let (scaled, factor) = match kind {
            Binary::Div => (site.node.input(0), self.number(site.node.input(1))?.recip()),
            _ => self.with_number(site.node)?,
        };
        let only_producer = |value: Value| {
            (self.readers[value.index()].len() == 1).then(|| self.graph.producer(value))
        };
        let product = match only_producer(scaled)? {
            reshape @ Node {
                op: Op::Reshape(_), ..
            } => only_producer(reshape.input(0))?,
            other => other,
        };
        let Op::MatMul(options) = product.op else {
            return None;
        };
        (HALF_NORMAL..1.0).contains(&factor.abs()).then(|| {
            let a = (site.copy_of(product.input(0)) * factor)?;
            a.apply(options, [site.copy_of(product.input(1))])?
                .reshape(&self.graph.ty(site.node.output()).shape)
        })
    }

    /// `tanh(c * (x + k * x³))`, as GELU's approximation has it, is ±1 long before `x³` overflows.
    fn bound_cubic<'b>(&self, site: &Site<'_, 'b>) -> Option<Result<Operand<'b>>> {
        const BOUND: f64 = 32.0;
        const SATURATED: f64 = 10.0;
        let binary = |value, kind: Binary| {
            Some(self.graph.producer(value)).filter(|node| node.op == kind.into())
        };
        let scaled = |value| {
            self.with_number(binary(value, Binary::Mul)?)
                .filter(|&(_, factor)| factor > 0.0)
        };
        let either_way =
            |node: &Node| [[0, 1], [1, 0]].map(|slots| slots.map(|slot| node.input(slot)));
        let is_cube = |cube, x| {
            let is_square =
                |square| binary(square, Binary::Mul).is_some_and(|node| node.inputs().eq([x, x]));
            binary(cube, Binary::Pow)
                .is_some_and(|node| node.input(0) == x && self.number(node.input(1)) == Some(3.0))
                || binary(cube, Binary::Mul).is_some_and(|node| {
                    either_way(node)
                        .iter()
                        .any(|&[a, b]| a == x && is_square(b))
                })
        };
        let (sum, c) = scaled(site.node.input(0))?;
        let mut terms = either_way(binary(sum, Binary::Add)?).into_iter();
        let (x, k) = terms.find_map(|[x, term]| {
            scaled(term)
                .filter(|&(cube, _)| is_cube(cube, x))
                .map(|(_, k)| (x, k))
        })?;
        (c * (BOUND + k * BOUND.powi(3)) >= SATURATED).then(|| {
            let x = site.copy_of(x).clamp(-BOUND, BOUND)?;
            (x * (x * x)?.linear(c * k, c))?
                .tanh()?
                .reshape(&self.graph.ty(site.node.output()).shape)
        })
    }

    /// An epsilon that guards a division must not round to zero.
    fn keep_guard<'b>(&self, site: &Site<'_, 'b>, kind: Binary) -> Option<Result<Operand<'b>>> {
        let (x, _) = self
            .with_number(site.node)
            .filter(|&(_, guard)| vanishes(guard))?;
        let (x, shape) = (site.copy_of(x), &self.graph.ty(site.node.output()).shape);
        Some(
            x.scalar(HALF_TINY)
                .and_then(|guard| x.apply(kind, [guard])?.reshape(shape)),
        )
    }

    /// Stored variances span more than float16 does, but `scale / deviation` does not.
    fn fold_variance<'b>(
        &self,
        site: &Site<'_, 'b>,
        norm: BatchNorm,
    ) -> Option<Result<Operand<'b>>> {
        let values = |slot| {
            self.graph
                .constant(site.node.optional(slot)?)?
                .values::<f32>()
                .ok()
        };
        let variance = values(2)?;
        let ones = vec![1.0; variance.len()];
        let scale = if site.node.optional(3).is_some() {
            values(3)?
        } else {
            &ones
        };
        let gain = |(&scale, &variance): (&f32, &f32)| {
            (f64::from(scale) / (f64::from(variance) + norm.epsilon).sqrt()) as f32
        };
        let gains = scale.iter().zip(variance).map(gain).collect();
        let constant = |values| {
            site.builder
                .constant(Array::new(&[variance.len()], values)?)
        };
        let bias = site.node.optional(4).map(|bias| site.copy_of(bias));
        Some(constant(gains).and_then(|gains| {
            let options = BatchNorm {
                epsilon: 0.0,
                ..norm
            };
            site.input(0).batch_normalization(
                site.input(1),
                constant(ones)?,
                Some(gains),
                bias,
                options,
            )
        }))
    }
}

fn vanishes(value: f64) -> bool {
    0.0 < value && value < HALF_TINY
}

/// Masks are often the least float32, or -1e9. As an infinity, one would give NaN when times zero.
fn with_finite_masks(array: &Array) -> Option<Result<Array>> {
    let is_mask = |value: f32| value.is_finite() && (value <= -1e9 || value >= 1e30);
    let values = beyond_half(array).filter(|values| values.iter().copied().any(is_mask))?;
    let tamed = values.iter().map(|&value| {
        if is_mask(value) {
            HUGE.copysign(value)
        } else {
            value
        }
    });
    Some(Array::new(&array.ty().sizes(), tamed.collect()))
}

/// `sqrt(reduce(x²) + epsilon)`, as `s * sqrt(reduce((x / s)²) + (sqrt(epsilon) / s)²)` with `s`
/// in proportion to the largest `|x|`. The reduced axes are kept.
fn scaled_root<'b>(x: Operand<'b>, reduce: &Reduce, epsilon: f64) -> Result<Operand<'b>> {
    let sizes = x.ty().sizes();
    let terms: usize = reduce.axes.iter().map(|&axis| sizes[axis]).product();
    // The largest `x / s` is a power of two that keeps the sum below 2^14, and small squares normal.
    let largest = (16384 / terms).clamp(1, 256).isqrt();
    let largest = f64::from(1 << largest.ilog2());
    let floor = x.scalar(epsilon.sqrt().max(HALF_NORMAL))?;
    let s =
        (x.abs()?.reduce_max(reduce.axes.iter().copied(), true)? * largest.recip())?.max(floor)?;
    let (unit, guard) = ((x / s)?, (floor / s)?);
    let total = (unit * unit)?.apply(
        Reduce {
            keep_dimensions: true,
            ..reduce.clone()
        },
        [],
    )?;
    let total = if epsilon > 0.0 {
        (total + (guard * guard)?)?
    } else {
        total
    };
    s * total.sqrt()?
}
